//! Deferred calls in a store that several nodes share.

use std::collections::HashSet;

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn any_node_answers_for_a_call_and_exactly_one_sends_it() {
    let (mock, store) = (Mock::ok(Wire::Plain).await, Store::redis().await);
    let nodes = Gateway::nodes::<3>(&store.policy(&mock, "")).await;

    let submit = async |n: usize| {
        let call =
            |node: &Gateway| node.api().post(&format!("/{n}"), "").header("idempotency-key", n);
        let locations = join_all(nodes.iter().map(|node| defer(call(node)))).await;
        assert!(locations.iter().all(|location| *location == locations[0]));
        let call = ended(&nodes[n % 3], &locations[0]).await;
        assert_eq!(summary(&call), ("done", "answered", 1));
        let reply = own(&nodes[(n + 1) % 3]).get(&format!("{}/response", locations[0])).await;
        assert_eq!(reply.text(), "ok");
    };
    join_all((0..30).map(submit)).await;

    assert_eq!((mock.count(), mock.targets().into_iter().collect::<HashSet<_>>().len()), (30, 30));
}

#[tokio::test]
async fn another_node_takes_over_from_one_that_dies_while_it_sends() {
    let ((mock, latch), store) = (Mock::latched(Wire::Plain).await, Store::redis().await);
    let policy = store.policy(&mock, "limits: { one: { concurrency: 1 } }");
    // The slot of a node that dies stays taken for this long.
    let policy = policy.with("server: { store: { share_for: 5s } }");
    let [mut dying, heir] = Gateway::nodes(&policy).await;
    let cut_off = defer(dying.api().post("/cut-off", "")).await;
    defer(dying.api().post("/1", "")).await;
    let cancelled = defer(dying.api().post("/cancelled", "")).await;
    let last = defer(heir.api().post("/2", "")).await;
    own(&heir).call("DELETE", &cancelled).await.assert_ok();
    mock.received(1).await;

    dying.kill().await;
    latch.open();

    assert_eq!(summary(&ended(&heir, &cut_off).await), ("unknown", "interrupted", 1));
    assert_eq!(ended(&heir, &last).await["state"], "done");
    assert_eq!(mock.targets(), ["/cut-off", "/1", "/2"]);
}

#[tokio::test]
async fn without_the_store_no_call_is_accepted_and_no_result_is_lost() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let mut redis = RedisServer::start().await;
    let gateway = Gateway::start(&Policy::api(&mock, "defer: true").sharing(&redis)).await;
    let location = defer(gateway.api().post("/private", "private").key("private")).await;
    mock.received(1).await;
    for key in redis.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
        let value = redis.attempt::<Vec<u8>>(&["GET", &key]).await.unwrap_or_default();
        assert!(!(key + &String::from_utf8_lossy(&value)).contains("private"));
    }
    redis.query::<()>(&["SAVE"]).await;

    redis.kill().await;
    gateway.has_lost_the_store().await;
    let refused = gateway.api().post("/refused", "").header("egress-defer", 60).await;
    assert_eq!(refused.assert_refused(503, "store_unavailable").json()["sent"], false);
    own(&gateway).get(&location).await.assert_refused(503, "store_unavailable");
    latch.open();
    gateway.logged("result cannot be stored yet").await;

    redis.start_again().await;
    gateway.has_peers(1).await;
    assert_eq!(summary(&ended(&gateway, &location).await), ("done", "answered", 1));
    assert_eq!(mock.targets(), ["/private"]);
}

#[tokio::test]
async fn calls_are_kept_in_one_slot_of_a_cluster() {
    let redis = RedisServer::configured("cluster-enabled yes", &[]).await;
    redis.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await;
    let info = async || redis.query::<String>(&["CLUSTER", "INFO"]).await;
    eventually("the cluster to form", async || info().await.contains("cluster_state:ok")).await;
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, "defer: true").sharing(&redis);
    let gateway = Gateway::start(&policy.with("server: { store: { cluster: true } }")).await;

    let location = defer(gateway.api().post("/", "").header("idempotency-key", "k")).await;

    assert_eq!(ended(&gateway, &location).await["state"], "done");
    let mut slots = HashSet::new();
    for key in redis.query::<Vec<String>>(&["KEYS", "*calls*"]).await {
        slots.insert(redis.query::<u16>(&["CLUSTER", "KEYSLOT", &key]).await);
    }
    assert_eq!(slots.len(), 1);
}

#[tokio::test]
async fn large_bodies_go_to_a_slow_store_two_at_a_time() {
    let (mock, store) = (Mock::ok(Wire::Plain).await, Store::redis().await);
    let Store::Redis(redis) = &store else { unreachable!() };
    let [gateway] = Gateway::nodes(&store.policy(&mock, "")).await;
    redis.freeze().await;

    let submit =
        async |_| gateway.api().post("/", vec![b' '; 100_000]).header("egress-defer", 60).await;
    let replies = join_all((0..6).map(submit)).await;

    let refusals = replies.into_iter().map(|reply| reply.assert_refused(503, "store_unavailable"));
    let in_doubt = refusals.filter(|refusal| refusal.json()["sent"] == true).count();
    assert!(in_doubt <= 2, "{in_doubt} bodies were sent to the store");
}
