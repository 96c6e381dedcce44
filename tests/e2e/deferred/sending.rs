//! When a deferred call goes, and when it goes again.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::net::{TcpListener, TcpStream};

use super::*;

const QUICK: &str = "throttle: { backoff: { first: 50ms, max: 100ms }, ramp: 0 }";

#[tokio::test]
async fn a_backlog_keeps_to_the_limit() {
    on_each_store(async |store| {
        let contract = Contract { windows: vec![(20, millis(500))], ..Contract::default() };
        let mock = Strict::start(Wire::Plain, contract).await;
        let gateway =
            store.gateway(&mock, "{ limits: { s: { rate: 20, per: 500ms } }, margin: 5s }").await;

        let calls = (0..100).map(|n| defer(gateway.api().post(&format!("/{n}"), "")));
        for location in join_all(calls).await {
            assert_eq!(ended(&gateway, &location).await["status"], 200);
        }

        assert_eq!((mock.count(), mock.rejected()), (100, 0));
    })
    .await;
}

#[tokio::test]
async fn a_throttled_call_goes_again_after_the_wait_only_if_that_is_safe() {
    on_each_store(async |store| {
        let mock = Mock::answering(Wire::Plain, |call| match call.index {
            0 | 2 => MockReply::status(429).header("retry-after", 1).body("slow"),
            _ => MockReply::ok("ok"),
        });
        let mock = mock.await;
        let gateway =
            store.gateway(&mock, "{ retry: { attempts: 3 }, throttle: { ramp: 0 } }").await;

        let put = defer(gateway.api().call("PUT", "/put").body("x")).await;
        assert_eq!(summary(&ended(&gateway, &put).await), ("done", "answered", 2));
        let post = defer(gateway.api().post("/post", "x")).await;
        assert_eq!(summary(&ended(&gateway, &post).await), ("failed", "throttled", 1));

        let reply = own(&gateway).get(&format!("{post}/response")).await.assert_status(429);
        assert_eq!(reply.text(), "slow");
        let arrivals = mock.arrivals();
        assert_eq!(mock.targets(), ["/put", "/put", "/post"]);
        assert!(arrivals[1].at - arrivals[0].at >= secs(1) && arrivals[1].body == "x");
    })
    .await;
}

#[tokio::test]
async fn attempts_run_out_and_a_write_without_a_reply_is_unknown() {
    on_each_store(async |store| {
        let mock = Mock::answering(Wire::Plain, |_| MockReply::reset()).await;
        let gateway = store.gateway(&mock, &format!("defer: {{ attempts: 3 }}\n{QUICK}")).await;

        let read = defer(gateway.api().get("/read")).await;
        assert_eq!(summary(&ended(&gateway, &read).await), ("failed", "upstream_failed", 3));
        let write = defer(gateway.api().post("/write", "")).await;
        assert_eq!(summary(&ended(&gateway, &write).await), ("unknown", "upstream_failed", 1));

        assert_eq!(mock.targets(), ["/read", "/read", "/read", "/write"]);
    })
    .await;
}

#[tokio::test]
async fn a_write_waits_for_a_provider_that_cannot_be_reached() {
    let (untrusted, mock) = (Mock::ok(Wire::TlsUntrusted).await, Mock::ok(Wire::Tls).await);
    let gateway = Store::Embedded.gateway(&untrusted, QUICK).await;
    let location = defer(gateway.api().post("/", "")).await;
    let has_tried = async || look(&gateway, &location).await["reason"] == "upstream_tls";
    eventually("a try", has_tried).await;

    gateway.rewrite(&Store::Embedded.policy(&mock, QUICK));

    assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 1));
    assert_eq!((untrusted.count(), mock.count()), (0, 1));
}

#[tokio::test]
async fn a_call_goes_under_the_policy_of_the_moment() {
    let mock = Mock::ok(Wire::Plain).await;
    let limit = |rate| format!("limits: {{ week: {{ rate: {rate}, per: 7d }} }}");
    let gateway = Store::Embedded.gateway(&mock, &limit(1)).await;
    let mut calls = Vec::new();
    for path in ["/1", "/2", "/3"] {
        calls.push(defer(gateway.api().post(path, "")).await);
    }
    ended(&gateway, &calls[0]).await;

    gateway.rewrite(&Store::Embedded.policy(&mock, &format!("defer: false\n{}", limit(2))));
    assert_eq!(ended(&gateway, &calls[1]).await["state"], "done");
    gateway.rewrite(&Store::Embedded.policy(&mock, "").with("providers: { api: null }"));
    assert_eq!(summary(&ended(&gateway, &calls[2]).await), ("failed", "not_found", 0));

    assert_eq!(mock.targets(), ["/1", "/2"]);
}

#[tokio::test]
async fn a_forced_resume_lets_a_throttled_call_go() {
    on_each_store(async |store| {
        let throttle = MockReply::status(429).header("retry-after", 3000);
        let mock = Mock::answering_first(Wire::Plain, throttle).await;
        let gateway = store.gateway(&mock, "throttle: { pause: [] }").await;
        let location = defer(gateway.api().get("/")).await;
        let waits =
            async || summary(&look(&gateway, &location).await) == ("waiting", "throttled", 1);
        eventually("the throttle", waits).await;

        resume(&gateway).await;

        assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 2));
    })
    .await;
}

#[tokio::test]
async fn a_backlog_and_live_calls_take_turns() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let yaml = "{ limits: { one: { concurrency: 1 } }, queue: { max_wait: 5m, max_size: 20 } }";
    let gateway = Store::Embedded.gateway(&mock, yaml).await;
    for _ in 0..100 {
        defer(gateway.api().post("/deferred", "")).await;
    }
    mock.received(1).await;
    // As many as the queue holds: the backlog takes none of their places.
    let live: Vec<_> = (0..20).map(|_| gateway.api().post("/live", "").spawn()).collect();
    gateway.queued(20).await;

    latch.open();
    for reply in join_all(live).await {
        reply.unwrap().assert_ok();
    }
    mock.received(120).await;

    let live_among_first = mock.targets()[..30].iter().filter(|path| *path == "/live").count();
    assert!((13..=17).contains(&live_among_first), "{:?}", mock.targets());
}

#[tokio::test]
async fn more_backlogs_than_are_held_in_memory_all_get_their_turn() {
    on_each_store(async |store| {
        let (mock, latch) = Mock::latched(Wire::Plain).await;
        let yaml = "{ account: { header: Authorization }, limits: { one: { concurrency: 1 } } }";
        let gateway = store.gateway(&mock, yaml).await;
        for _ in 0..2 {
            let calls = (0..300).map(|n| defer(gateway.api().post("/", "").key(&n.to_string())));
            stream::iter(calls).buffer_unordered(16).count().await;
        }

        // Each of those accounts has a call in flight that does not end, and one behind it.
        defer(gateway.api().post("/", "").key("last")).await;
        mock.received(301).await;
        assert_eq!(mock.count(), 301);

        latch.open();
        gateway.metric_reaches("outpace_deferred_calls", &[("state", "done")], 601.0).await;
        assert_eq!(mock.count(), 601);
    })
    .await;
}

#[tokio::test]
async fn a_backlog_that_must_make_way_for_others_still_finishes_a_slow_handshake() {
    let (mock, slow) =
        (Mock::ok(Wire::TlsH1).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (address, port) = (mock.address, slow.local_addr().unwrap().port());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = slow.accept().await {
            tokio::spawn(async move {
                tokio::time::sleep(secs(4)).await;
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(address).await?)
                    .await
            });
        }
    });
    let yaml = format!(
        "base_url: https://localhost:{port}
account: {{ header: Authorization }}
timeout: {{ connect: 1m }}"
    );
    let gateway = Store::Embedded.gateway(&mock, &yaml).await;
    pause(&gateway).await;
    let calls = (0..300).map(|n| defer(gateway.api().post("/", "").key(&n.to_string())));
    stream::iter(calls).buffer_unordered(16).count().await;

    resume(&gateway).await;

    gateway.metric_reaches("outpace_deferred_calls", &[("state", "done")], 300.0).await;
    assert_eq!(mock.count(), 300);
}

#[tokio::test]
async fn a_reply_too_large_to_keep_still_ends_the_call() {
    let mock =
        Mock::answering(Wire::Plain, |_| MockReply::status(200).stream(Body::filler(1 << 40)));
    let mock = mock.await;
    let gateway = Store::Embedded.gateway(&mock, "defer: { max_reply: 1KiB }").await;

    let call = ended(&gateway, &defer(gateway.api().get("/")).await).await;

    assert_eq!(summary(&call), ("done", "reply_too_large", 1));
    assert_eq!((&call["status"], &call["response"]), (&json!(200), &Value::Null));
}

#[tokio::test]
async fn a_deferred_write_outdates_the_cache() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Store::Embedded.gateway(&mock, "cache: { ttl: 1h }").await;
    gateway.api().get("/item").await.assert_ok();

    ended(&gateway, &defer(gateway.api().call("PUT", "/item")).await).await;
    gateway.api().get("/item").await.assert_ok();

    assert_eq!(mock.count(), 3);
}
