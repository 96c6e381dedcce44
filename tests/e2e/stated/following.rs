use std::sync::atomic::AtomicUsize;

use super::*;

const IGNORED: &str = "outpace_stated_values_ignored_total";

fn hourly(keys: &str) -> String {
    format!("limits: {{ hourly: {{ per: 1h, observe: {{ limit: X-Most }}, {keys} }} }}")
}

/// States no count, so that only the amount can hold calls back.
fn size_alone(reply: MockReply, size: f64, _: f64) -> MockReply {
    reply.header("x-most", size)
}

#[tokio::test]
async fn a_cold_start_draws_no_throttle_however_the_amount_is_written() {
    let state = |reply: MockReply, size: f64, left: f64| {
        reply
            .header("x-most", size)
            .header("x-both", format!("5,{size}"))
            .header("x-docker", format!("{size};w=21600"))
            .header("x-zendesk", format!("total={size}; remaining={left}; resets=4100"))
            .header("x-words", format!("{left} of {size} left"))
            .header("ratelimit-policy", format!("\"a,b\";q=2;w=1, \"day\";q={size};w=86400"))
            .json(json!({ "quota": { "most": size } }))
    };
    on_each_store(async |store| {
        for source in [
            "X-Most",
            "{ header: X-Both, item: 2 }",
            "{ header: X-Docker, item: 1 }, window: { header: X-Docker, item: 1, member: w }",
            "{ header: X-Zendesk, member: total }",
            r"{ header: X-Words, pattern: 'of (\d+) left$' }",
            "{ header: RateLimit-Policy, item: day, member: q }",
            "{ json: quota.most }",
        ] {
            eprintln!("{source}");
            let allowance = Allowance::of(30);
            let mock = allowance.stating(state).await;
            let limit = format!("{{ rate: auto, per: 1h, observe: {{ limit: {source} }} }}");
            let gateway = store.gateway(&mock, &format!("limits: {{ hourly: {limit} }}")).await;
            allowance.serves_a_crowd(30, || gateway.api().post("/", "")).await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_amount_is_followed_down_and_up_but_not_past_a_typed_one() {
    on_each_store(async |store| {
        for (keys, later, served) in [
            ("rate: auto", 10, 10),
            ("rate: auto", 40, 40),
            ("rate: auto, start: 5", 40, 40),
            ("rate: 15", 40, 15),
            ("rate: 15", 10, 10),
        ] {
            let allowance = Allowance::of(20);
            let mock = allowance.stating(size_alone).await;
            let gateway = store.gateway(&mock, &hourly(keys)).await;
            for _ in 0..3 {
                gateway.api().get("/").await.assert_ok();
            }
            allowance.get().size = later.into();
            spend_all(|| gateway.api().get("/")).await;
            assert_eq!(allowance.counts(), (served, 0), "{keys}");
        }
    })
    .await;
}

#[tokio::test]
async fn each_account_has_its_own_amount() {
    on_each_store(async |store| {
        let echo = |call: &Arrival| MockReply::ok("").header("x-most", &call.path()[1..]);
        let mock = Mock::answering(Wire::Plain, echo).await;
        let keys =
            format!("account: {{ header: X-Key, pattern: '^(.+?)/' }}\n{}", hourly("rate: auto"));
        let gateway = store.gateway(&mock, &keys).await;
        let call = |path, key| gateway.api().get(path).header("x-key", key);
        assert_eq!(spend_all(|| call("/4", "a/monday")).await, 4);
        assert_eq!(spend_all(|| call("/9", "b/monday")).await, 9);
        assert_eq!(spend_all(|| call("/4", "a/tuesday")).await, 0);
    })
    .await;
}

#[tokio::test]
async fn reserves_and_headroom_in_percent_follow_the_amount() {
    on_each_store(async |store| {
        let allowance = Allowance::of(40);
        let mock = allowance.stating(size_alone).await;
        let keys = "rate: auto, start: 8, reserve: { orders: 25% }, headroom: { low: 50% }";
        let gateway = store.gateway(&mock, &hourly(keys)).await;
        let call = |caller| gateway.api().get("/").header("egress-caller", format!("{caller}:"));
        assert_eq!(spend_all(|| call("export").header("egress-priority", "low")).await, 15);
        assert_eq!(spend_all(|| call("export")).await, 15);
        assert_eq!(spend_all(|| call("orders")).await, 10);
    })
    .await;
}

#[tokio::test]
async fn a_quota_takes_its_amount_from_replies() {
    clear_of_midnight("UTC").await;
    on_each_store(async |store| {
        let allowance = Allowance::of(25);
        let mock = allowance.stating(size_alone).await;
        let keys = "limits: { daily: { quota: auto, per: day, observe: { limit: X-Most } } }";
        let gateway = store.gateway(&mock, keys).await;
        allowance.serves_a_crowd(25, || gateway.api().post("/", "")).await;
    })
    .await;
}

#[tokio::test]
async fn concurrency_takes_its_amount_from_replies() {
    on_each_store(async |store| {
        let stated = || MockReply::ok("").header("x-most", 3);
        let (mock, latch) = Mock::latched_after(Wire::Plain, Some(stated()), stated).await;
        let keys = "queue: { max_wait: 1m }\n\
                    limits: { parallel: { concurrency: auto, observe: { limit: X-Most } } }";
        let gateway = store.gateway(&mock, keys).await;
        gateway.api().post("/", "").await.assert_ok();
        let calls: Vec<_> = (0..10).map(|_| gateway.api().post("/", "").spawn()).collect();
        mock.received(4).await;
        gateway.queued(7).await;
        assert_eq!(mock.count(), 4);
        latch.open();
        for reply in join_all(calls).await {
            reply.unwrap().assert_ok();
        }
    })
    .await;
}

#[tokio::test]
async fn bad_values_neither_stop_calls_nor_lift_a_limit() {
    const BAD: [&str; 8] = ["0", "-1", "1e30", "NaN", "many", "", "0.4", "200,2000"];
    on_each_store(async |store| {
        let mock = Mock::answering(Wire::Plain, |call| match call.path() {
            "/bad" => MockReply::ok("").header("x-most", BAD[call.index % BAD.len()]),
            "/flapping" => MockReply::ok("").header("x-most", [100_000, 1][call.index % 2]),
            "/slip" => MockReply::ok("").header("x-most", 1),
            _ => MockReply::ok(""),
        })
        .await;
        let limits = "
            account: { header: Authorization }
            accounts: { typed: { keys: [typed], limits: { hourly: 20 } } }";
        let keys = format!("{limits}\n            {}", hourly("rate: auto, start: 16"));
        let gateway = store.gateway(&mock, &keys).await;
        let call = |path, key| gateway.api().get(path).key(key);

        assert_eq!(spend_all(|| call("/bad", "a")).await, 16);
        assert_eq!(gateway.metrics().await.sum(IGNORED, &[("limit", "hourly")]), 16.0);
        assert_eq!(spend_all(|| call("/missing", "b")).await, 16);
        assert_eq!(spend_all(|| call("/flapping", "typed")).await, 20);
        assert_eq!(gateway.metrics().await.sum(IGNORED, &[]), 16.0);
        call("/slip", "d").await.assert_ok();
        for _ in 0..30 {
            call("/flapping", "d").await.assert_ok();
        }
    })
    .await;
}

#[tokio::test]
async fn a_limit_that_is_never_stated_stays_open() {
    on_each_store(async |store| {
        let allowance = Allowance::of(1_000_000);
        let mock = allowance.stating(|reply, _, _| reply).await;
        let gateway = store.gateway(&mock, &hourly("rate: auto")).await;
        allowance.serves_a_crowd(400, || gateway.api().post("/", "")).await;
    })
    .await;
}

#[tokio::test]
async fn a_reload_keeps_the_amount_and_the_spend() {
    on_each_store(async |store| {
        let first = MockReply::ok("").header("x-most", 6);
        let mock = Mock::answering_first(Wire::Plain, first).await;
        let gateway = store.gateway(&mock, &hourly("rate: auto")).await;
        gateway.api().get("/").await.assert_ok();

        let changed = store.policy(&mock, &hourly("rate: auto, start: 100"));
        let other = Mock::ok(Wire::Plain).await;
        gateway.rewrite(&changed.provider("new", &other, ""));
        eventually("the reload", async || gateway.base_url("new").get("/").await.status == 200)
            .await;
        assert_eq!(spend_all(|| gateway.api().get("/")).await, 5);
    })
    .await;
}

#[tokio::test]
async fn a_cached_reply_states_no_amount() {
    on_each_store(async |store| {
        let allowance = Allowance::of(3);
        let fresh = |reply, size, left| {
            size_alone(reply, size, left).header("cache-control", "max-age=600")
        };
        let mock = allowance.stating(fresh).await;
        let gateway = store.gateway(&mock, &hourly("rate: auto")).await;
        assert_eq!(gateway.api().get("/kept").await.number("x-most"), 3);
        allowance.get().size = 6.0;
        gateway.api().post("/", "").await.assert_ok();

        assert_eq!(gateway.api().get("/kept").await.assert_ok().header("x-most"), None);
        assert_eq!(spend_all(|| gateway.api().post("/", "")).await, 4);
    })
    .await;
}

#[tokio::test]
async fn deferred_calls_start_slowly_and_go_when_the_amount_grows() {
    on_each_store(async |store| {
        let (allowance, sent) = (Allowance::of(8), AtomicUsize::new(0));
        let mock = allowance.stating(size_alone).await;
        let keys = format!("defer: true\n{}", hourly("rate: auto, reserve: { live: 1 }"));
        let gateway = store.gateway(&mock, &keys).await;
        let defer = async || {
            let call = gateway.api().post("/", sent.fetch_add(1, Ordering::SeqCst).to_string());
            call.header("egress-defer", 86_400).await.assert_status(202);
        };
        join_all((0..30).map(|_| defer())).await;
        mock.received(7).await;
        gateway.api().post("/", "").await.assert_status(429);
        assert_eq!(allowance.counts(), (7, 0));

        allowance.get().size = 16.0;
        gateway.api().post("/", "").header("egress-caller", "live:").await.assert_ok();
        mock.received(16).await;
        gateway.api().post("/", "").await.assert_status(429);
        assert_eq!(allowance.counts(), (16, 0));
    })
    .await;
}
