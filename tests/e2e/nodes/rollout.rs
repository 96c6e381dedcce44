//! Nodes that come, go and disagree.

use outpace_testkit::*;

use super::{HOURLY, nodes, spend, spend_all};

#[tokio::test]
async fn nodes_with_different_limits_are_reported_and_keep_the_larger() {
    for larger in ["rate: 15, per: 1h", "rate: 15, per: 30m", "bucket: 14, refill: 1, per: 1h"] {
        let mock = Mock::ok(Wire::Plain).await;
        let (redis, [old]) = nodes(&mock, HOURLY).await;
        spend(&old, 2).await;
        let policy = Policy::api(&mock, &format!("limits: {{ hour: {{ {larger} }} }}"));
        let new = Gateway::start(&policy.sharing(&redis)).await;

        for node in [&old, &new] {
            node.logged("the nodes have different policies").await;
            node.metric_reaches("outpace_store_policies", &[], 2.0).await;
        }
        spend_all([&old, &new]).await;
        assert!((12..=15).contains(&mock.count()), "{} under {larger}", mock.count());
    }
}

#[tokio::test]
async fn a_new_window_takes_over_once_every_node_has_it() {
    let mock = Mock::ok(Wire::Plain).await;
    let (redis, nodes) = nodes::<2>(&mock, HOURLY).await;
    assert_eq!(spend_all(&nodes).await, 12);
    let policy = Policy::api(&mock, "limits: { hour: { rate: 14, per: 2h } }").sharing(&redis);

    nodes[0].rewrite(&policy);
    nodes[0].metric_reaches("outpace_store_policies", &[], 2.0).await;
    assert_eq!(spend_all(&nodes).await, 0);
    nodes[1].rewrite(&policy);
    nodes[1].logged("reloaded the policy").await;
    for node in &nodes {
        node.metric_reaches("outpace_store_policies", &[], 1.0).await;
    }

    assert_eq!(spend_all(&nodes).await, 2);
}

#[tokio::test]
async fn a_node_with_another_secret_is_reported_and_spends_no_budget_a_second_time() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let yaml = "{ account: { header: Authorization }, accounts: { named: { keys: [known] } },
        limits: { hour: { rate: 1, per: 1h } } }";
    let policy = Policy::api(&mock, yaml).sharing(&redis);
    let [mut first] = Gateway::nodes(&policy).await;
    first.api().get("/").key("a").await.assert_ok();

    let odd = Gateway::start(&policy.with("server: { secret: the-secret-of-one-node }")).await;

    odd.api().get("/").key("a").await.assert_refused(503, "store_unavailable");
    odd.api().get("/").key("known").await.assert_ok();
    first.api().get("/").key("known").await.assert_refused(429, "limit");
    let readiness = odd.admin().get("/readyz").await.assert_status(503).json();
    assert!(readiness["store"].to_string().contains("server.secret"));
    for node in [&first, &odd] {
        node.logged("the nodes differ in server.secret").await;
        node.metric_reaches("outpace_store_secrets", &[], 2.0).await;
    }
    first.stop().await;
    eventually("the node to be ready", async || odd.admin().get("/readyz").await.status == 200)
        .await;
    odd.has_peers(1).await;
}

#[tokio::test]
async fn a_node_that_stops_serves_its_waiting_calls_and_gives_back_its_slots() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let yaml = "{ limits: { parallel: { concurrency: 1 } }, queue: { max_wait: 1m } }";
    let (_redis, [mut leaving, staying]) = nodes(&mock, yaml).await;
    let calls = [(); 3].map(|()| leaving.api().post("/", "").spawn());
    leaving.queued(2).await;

    leaving.signal("TERM").await;
    leaving.logged("draining").await;
    latch.open();

    for call in calls {
        call.await.unwrap().assert_ok();
    }
    assert!(leaving.exited().await.success());
    staying.api().get("/").no_wait().await.assert_ok();
    staying.has_peers(1).await;
}
