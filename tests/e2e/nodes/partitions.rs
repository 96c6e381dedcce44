//! One node is cut off from Redis, or dies, while the others go on.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outpace_testkit::*;

use super::spend_all;

/// Each node gets calls from four callers that never rest.
async fn load(nodes: &[Gateway], length: Duration) {
    let began = Instant::now();
    let callers = nodes.iter().flat_map(|node| [node; 4]).map(async |node| {
        while began.elapsed() < length {
            node.api().post("/", "").await;
        }
    });
    join_all(callers).await;
}

#[tokio::test]
async fn a_partition_puts_no_call_over_a_short_limit_and_leaves_little_unused() {
    let cases = [
        ("rate: 60, per: 1s", Contract { windows: vec![(60, secs(1))], ..Contract::default() }),
        (
            "bucket: 30, refill: 60, per: 1s",
            Contract { windows: vec![(90, secs(1)), (330, secs(5))], ..Contract::default() },
        ),
    ];
    for (limit, contract) in cases {
        let (provider, redis) =
            (Strict::start(Wire::Plain, contract).await, RedisServer::start().await);
        let keys =
            format!("{{ margin: 1s, latency_credit: false, limits: {{ it: {{ {limit} }} }} }}");
        let policy = Policy::api(&provider, &keys)
            .sharing(&redis)
            .with("server: { store: { timeout: 1s } }");
        let relay = Relay::start(([127, 0, 0, 1], redis.port).into(), Duration::ZERO).await;
        let far = policy
            .clone()
            .with(&format!("server: {{ store: {{ url: 'redis://{}' }} }}", relay.address));
        let nodes = [
            Gateway::start(&policy).await,
            Gateway::start(&policy).await,
            Gateway::start(&far).await,
        ];
        join_all(nodes.iter().map(|node| node.has_peers(3))).await;
        load(&nodes, secs(2)).await;

        relay.swallow();
        drop(relay);
        let (before, began) = (provider.count(), Instant::now());
        load(&nodes, secs(12)).await;

        let used = (provider.count() - before) as f64 / (60.0 * began.elapsed().as_secs_f64());
        let of_cut_off =
            nodes[2].metrics().await.sum("outpace_requests_total", &[("outcome", "forwarded")]);
        assert!(
            provider.rejected() == 0 && used > 0.6 && of_cut_off > 100.0,
            "{limit}: {} {used} {of_cut_off}",
            provider.rejected()
        );
    }
}

#[tokio::test]
async fn a_node_that_dies_holds_its_share_for_share_for_and_one_that_stops_holds_none() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, "limits: { short: { rate: 12, per: 10s } }").sharing(&redis);
    let [first, mut stops, mut dies] =
        Gateway::nodes(&policy.with("server: { store: { share_for: 12s } }")).await;
    let left_is = async |left: u64| {
        let budget = async || first.api().get("/.well-known/outpace/budget").await.json();
        eventually(&format!("{left} to be left"), async || {
            budget().await["limits"]["short"]["remaining"] == left
        })
        .await;
    };

    dies.kill().await;
    stops.stop().await;

    left_is(8).await;
    left_is(12).await;
    assert_eq!(spend_all([&first]).await, 12);
}
