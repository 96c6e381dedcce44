//! No call of a backlog passes one that was accepted before it.

use super::*;

#[tokio::test]
async fn calls_that_take_one_slot_in_turn_arrive_in_order() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let yaml = "{ limits: { one: { concurrency: 1 } }, throttle: { ramp: 0 } }";
        let gateway = store.gateway(&mock, yaml).await;
        let paths: Vec<_> = (0..100).map(|n| format!("/{n}")).collect();

        for burst in paths.chunks(5) {
            pause(&gateway).await;
            let mut last = String::new();
            for path in burst {
                last = defer(gateway.api().post(path, "")).await;
            }
            resume(&gateway).await;
            ended(&gateway, &last).await;
        }

        assert_eq!(mock.targets(), paths);
    })
    .await;
}

#[tokio::test]
async fn a_cheap_call_stays_behind_one_whose_turn_is_far_off() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let yaml = |points| {
            format!(
                "cost: {{ points: {{ estimate: {{ json: points }} }} }}
throttle: {{ ramp: 0 }}
limits: {{ one: {{ concurrency: 1 }}, points: {{ rate: {points}, per: 1h, unit: points }} }}"
            )
        };
        let gateway = store.gateway(&mock, &yaml(10)).await;
        let call =
            |path, points| gateway.api().call("POST", path).json(json!({ "points": points }));
        pause(&gateway).await;
        let first = defer(call("/first", 1)).await;
        defer(call("/dear", 10)).await;
        let cheap = defer(call("/cheap", 1)).await;

        resume(&gateway).await;
        ended(&gateway, &first).await;
        call("/live", 1).await.assert_ok();
        gateway.rewrite(&store.policy(&mock, &yaml(20)));

        assert_eq!(summary(&ended(&gateway, &cheap).await), ("done", "answered", 1));
        assert_eq!(mock.targets(), ["/first", "/live", "/dear", "/cheap"]);
    })
    .await;
}

#[tokio::test]
async fn a_call_that_a_new_policy_admits_early_gives_its_slot_back() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = store.gateway(&mock, "").await;
        pause(&gateway).await;
        let mut last = String::new();
        for path in ["/slow?1", "/slow?2", "/other"] {
            last = defer(gateway.api().post(path, "")).await;
        }
        let stricter = "routes: { slow: { match: POST /slow } }
throttle: { ramp: 0 }
timeout: { connect: 5m }
limits: { one: { concurrency: 1 }, slow: { rate: 1, per: 2s, routes: [slow] } }";
        gateway.rewrite(&store.policy(&mock, stricter));
        gateway.logged("reloaded").await;

        resume(&gateway).await;

        assert_eq!(summary(&ended(&gateway, &last).await), ("done", "answered", 1));
        assert_eq!(mock.targets(), ["/slow?1", "/slow?2", "/other"]);
    })
    .await;
}

#[tokio::test]
async fn with_one_slot_a_call_that_must_go_again_is_not_passed() {
    on_each_store(async |store| {
        let (latch, throttle) = (Latch::default(), "throttle: { backoff: { first: 50ms } }");
        let held = latch.clone();
        let mock = Mock::start(Wire::Plain, move |call| {
            let latch = held.clone();
            async move {
                latch.opened().await;
                if call.index % 2 == 0 { MockReply::reset() } else { MockReply::ok("ok") }
            }
        });
        let mock = mock.await;
        let yaml = format!("{throttle}\nlimits: {{ one: {{ concurrency: 1 }} }}");
        let gateway = store.gateway(&mock, &yaml).await;
        let put = |version: &str| defer(gateway.api().call("PUT", &format!("/item?{version}")));
        put("1").await;
        mock.received(1).await;
        put("2").await;
        let last = put("3").await;

        latch.open();

        assert_eq!(summary(&ended(&gateway, &last).await), ("done", "answered", 2));
        assert_eq!(mock.targets(), [1, 1, 2, 2, 3, 3].map(|version| format!("/item?{version}")));
    })
    .await;
}
