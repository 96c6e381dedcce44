//! What the old process's last calls do to the state that the new one has.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_cost_that_is_known_only_after_the_take_over_is_settled() {
    let yaml = "{ cost: { points: { estimate: 100, settle: { header: x-cost } } },
        limits: { points: { quota: 1000, per: month, unit: points } } }";
    let replies: [(fn() -> MockReply, u64); 2] =
        [(|| ok().header("x-cost", 10), 890), (|| ok().header("x-cost", 700), 200)];
    for (reply, left) in replies {
        let (mock, latch) = slow(Wire::Plain, reply).await;
        let mut gateway = Gateway::before(&mock, yaml).await;
        let in_flight = gateway.api().get("/slow").spawn();
        mock.received(1).await;
        let old = gateway.take_over().await;

        latch.open();
        in_flight.await.unwrap().assert_ok();
        exits_cleanly(old).await;

        gateway.stop().await;
        gateway.start_again().await;
        assert_eq!(gateway.api().get("/a").await.remaining("points"), left);
        let usage = gateway.admin().get("/v1/usage").await.json();
        assert!(usage["total"]["calls"].as_u64() >= Some(1), "{usage}");
    }
}

#[tokio::test]
async fn a_throttle_that_the_old_process_gets_pauses_the_new_one() {
    let (mock, latch) =
        slow(Wire::Plain, || MockReply::status(429).header("retry-after", 600)).await;
    let mut gateway = Gateway::before(&mock, "{}").await;
    let in_flight = gateway.api().get("/slow").spawn();
    mock.received(1).await;
    let old = gateway.take_over().await;

    latch.open();
    in_flight.await.unwrap().assert_status(429);
    exits_cleanly(old).await;

    gateway.api().get("/a").await.assert_refused(429, "paused");
    assert_eq!((mock.count(), gateway.incidents_reach(1).await.len()), (1, 1));
}

#[tokio::test]
async fn the_disk_cache_is_kept_and_a_write_in_flight_still_outdates_it() {
    let latch = Latch::default();
    let held = latch.clone();
    let mock = Mock::start(Wire::Plain, move |call| {
        let latch = held.clone();
        async move {
            if call.method == "PUT" {
                latch.opened().await;
            }
            MockReply::ok(call.index.to_string()).header("cache-control", "max-age=600")
        }
    })
    .await;
    let mut gateway =
        Gateway::start(&Policy::api(&mock, "{}").with("server: { cache_disk: 64MiB }")).await;
    let read = async |gateway: &Gateway, path| gateway.api().get(path).await.text();
    assert_eq!(read(&gateway, "/kept").await, "0");
    let write = gateway.api().call("PUT", "/item").spawn();
    mock.received(2).await;
    let _old = gateway.take_over().await;
    assert_eq!([read(&gateway, "/kept").await, read(&gateway, "/item").await], ["0", "2"]);

    latch.open();
    write.await.unwrap().assert_ok();

    assert_eq!(read(&gateway, "/item").await, "3");
}

#[tokio::test]
async fn deferred_calls_go_once_and_in_order_and_their_replies_are_kept() {
    for is_old_killed in [false, true] {
        let (mock, latch) = slow(Wire::Plain, || MockReply::ok("the first reply")).await;
        let mut gateway =
            Gateway::before(&mock, "{ defer: true, limits: { one: { concurrency: 1 } } }").await;
        let defer = async |gateway: &Gateway, path| {
            let accepted = gateway.api().post(path, "body").header("egress-defer", 600).await;
            accepted.assert_status(202).header("location").unwrap()
        };
        let first = defer(&gateway, "/slow").await;
        defer(&gateway, "/second").await;
        mock.received(1).await;
        let mut old = gateway.take_over().await;
        defer(&gateway, "/third").await;
        assert_eq!(gateway.api().get(&first).await.json()["state"], "running");

        match is_old_killed {
            true => old.kill().await.unwrap(),
            false => latch.open(),
        }

        mock.received(3).await;
        assert_eq!(mock.targets(), ["/slow", "/second", "/third"]);
        let state = if is_old_killed { "unknown" } else { "done" };
        assert_eq!(gateway.api().get(&first).await.json()["state"], json!(state));
        if !is_old_killed {
            assert_eq!(
                gateway.api().get(&format!("{first}/response")).await.text(),
                "the first reply"
            );
        }
    }
}

#[tokio::test]
async fn the_new_process_may_have_other_limits_and_ports_and_reloads_as_usual() {
    let (mock, latch) = slow(Wire::Plain, ok).await;
    let policy = |limit| Policy::api(&mock, &format!("limits: {{ calls: {limit} }}"));
    let mut gateway = Gateway::start(&policy("{ rate: 5, per: 1h }")).await;
    let (in_flight, earlier) = (gateway.api().get("/slow").spawn(), gateway.admin_address);
    mock.received(1).await;
    gateway.rewrite(&policy("{ rate: 5, per: 2h }").with("server: { admin: '127.0.0.2:0' }"));

    let old = gateway.take_over().await;
    latch.open();
    in_flight.await.unwrap().assert_ok();
    exits_cleanly(old).await;

    assert!(Raw::connect(earlier).await.is_err());
    assert_eq!(gateway.api().get("/a").await.remaining("calls"), 3);
    gateway.reload(&policy("{ rate: 10, per: 2h }")).await;
    assert_eq!(gateway.api().get("/b").await.remaining("calls"), 7);
}
