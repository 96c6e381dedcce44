//! A rollout from the last release. `tests/rollout/run` builds that, and runs this.

use futures_util::future::join_all;
use outpace_testkit::*;

use super::spend_all;

const KEYS: &str =
    "{ account: { header: Authorization }, defer: true, margin: 1s, queue: { max_wait: 1m },
    routes: { scarce: { match: POST / } },
    limits: { second: { rate: 30, per: 1s, by: [] }, parallel: { concurrency: 4, by: [] },
              hour: { rate: 25, per: 1h, routes: [scarce] } } }";

#[tokio::test]
#[ignore = "tests/rollout/run builds the release that it needs"]
async fn old_and_new_nodes_share_budgets_pauses_and_deferred_calls_under_load() {
    let binary = std::env::var("OUTPACE_RELEASED").expect("run tests/rollout/run");
    let contract = Contract {
        windows: vec![(30, secs(1))],
        concurrency: Some(4),
        latency: |_| millis(20),
        ..Contract::default()
    };
    let (provider, redis) =
        (Strict::start(Wire::Plain, contract).await, RedisServer::start().await);
    let policy = Policy::api(&provider, KEYS).sharing(&redis);
    let mut nodes = join_all((0..2).map(|_| Setup::new(&policy).binary(&binary).start())).await;
    join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    let pause = serde_json::json!({ "provider": "api", "key": "paused", "reason": "audit" });
    nodes[0].admin().call("POST", "/v1/pauses").json(pause).await.assert_ok();
    let (mut scarce, mut deferred) = (spend_all(&nodes[..1]).await, 0);

    for old in 0..2 {
        nodes.push(Gateway::start(&policy).await);
        join_all(nodes[old..].iter().map(|node| node.has_peers(3))).await;
        for node in &nodes[old..] {
            for _ in 0..30 {
                node.api()
                    .get("/later")
                    .key("a")
                    .header("egress-defer", 600)
                    .await
                    .assert_status(202);
                deferred += 1;
            }
        }
        let live = nodes[old..]
            .iter()
            .flat_map(|node| (0..30).map(|_| node.api().get("/").key("a").into_future()));
        join_all(live).await.into_iter().for_each(|reply| drop(reply.assert_ok()));
        for node in &nodes[old..] {
            for _ in 0..5 {
                scarce += usize::from(node.api().post("/", "").await.status == 200);
            }
        }
        nodes[old].stop().await;
    }

    let backlog = async || nodes[3].admin().get("/v1/calls").await.json()["backlogs"][0].take();
    eventually("every deferred call to be done", async || backlog().await["done"] == deferred)
        .await;
    let sent_later = provider.targets().iter().filter(|target| *target == "/later").count();
    assert_eq!((provider.rejected(), scarce, sent_later), (0, 25, deferred));
    nodes[3].api().get("/").key("paused").await.assert_refused(429, "paused");
}
