//! A rollout from the last release. `tests/rollout/run` builds that, and runs this.

use futures_util::future::join_all;
use outpace_testkit::*;
use tokio_util::sync::CancellationToken;

const KEYS: &str =
    "{ account: { header: Authorization }, defer: true, margin: 1s, queue: { max_wait: 1m },
    routes: { scarce: { match: POST / } },
    limits: { second: { rate: 30, per: 1s, by: [] }, parallel: { concurrency: 4, by: [] },
              hour: { rate: 25, per: 1h, routes: [scarce] } } }";

#[tokio::test]
#[ignore = "tests/rollout/run builds the release that it needs"]
async fn new_nodes_take_over_budgets_pauses_and_deferred_calls_under_load() {
    for servers in [vec![RedisServer::start().await], RedisServer::cluster().await] {
        take_over(&servers).await;
    }
}

async fn take_over(servers: &[RedisServer]) {
    let binary = std::env::var("OUTPACE_RELEASED").expect("run tests/rollout/run");
    let contract = Contract {
        windows: vec![(30, secs(1))],
        concurrency: Some(4),
        latency: |_| millis(20),
        ..Contract::default()
    };
    let provider = Strict::start(Wire::Plain, contract).await;
    let policy = Policy::api(&provider, KEYS).sharing(&servers[0]);
    let policy = policy.with(&format!("server: {{ store: {{ cluster: {} }} }}", servers.len() > 1));
    let start_old = || Setup::new(&policy).binary(&binary).start();
    let mut old = join_all([start_old(), start_old()]).await;
    join_all(old.iter().map(|node| node.has_peers(2))).await;
    let pause = serde_json::json!({ "provider": "api", "key": "paused", "reason": "audit" });
    old[0].admin().call("POST", "/v1/pauses").json(pause).await.assert_ok();
    for _ in 0..10 {
        old[0].api().post("/", "").await.assert_ok();
    }

    let new = join_all([Gateway::start(&policy), Gateway::start(&policy)]).await;
    new[0].api().get("/").await.assert_refused(503, "store_unavailable");
    new[0].admin().get("/readyz").await.assert_status(503);
    for node in old.iter().cycle().take(150) {
        node.api().get("/later").key("a").header("egress-defer", 600).await.assert_status(202);
    }
    let is_over = CancellationToken::new();
    let load = join_all(old.iter().chain(&new).map(Gateway::api).map(async |client| {
        while !is_over.is_cancelled() {
            let _ = client.get("/").key("a").attempt().await;
            tokio::time::sleep(millis(10)).await;
        }
    }));
    let roll_out = async {
        tokio::time::sleep(secs(1)).await;
        join_all(old.iter_mut().map(Gateway::stop)).await;
        for node in &new {
            eventually("a new node to be ready", async || {
                node.admin().get("/readyz").await.status == 200
            })
            .await;
        }
        join_all(new.iter().map(|node| node.has_peers(2))).await;
        let backlog = async || new[1].admin().get("/v1/calls").await.json()["backlogs"][0].take();
        assert_ne!(backlog().await["waiting"], 0, "no deferred call was left to move");
        eventually("every deferred call to be done", async || backlog().await["done"] == 150).await;
        is_over.cancel();
    };
    tokio::join!(load, roll_out);

    let sent_later = provider.targets().iter().filter(|target| *target == "/later").count();
    for node in new.iter().cycle().take(15) {
        node.api().post("/", "").await.assert_ok();
    }
    new[0].api().post("/", "").await.assert_status(429);
    assert_eq!((provider.rejected(), sent_later), (0, 150));
    new[0].api().get("/").key("paused").await.assert_refused(429, "paused");
    start_old().await.api().get("/").await.assert_refused(503, "store_unavailable");
}
