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

/// Three nodes under one limit, the last of which reaches Redis through the relay.
async fn nodes_with_relay(
    provider: &Mock,
    limit: &str,
    store: &str,
) -> (RedisServer, Relay, [Gateway; 3]) {
    let redis = RedisServer::start().await;
    let keys = format!(
        "{{ margin: 1s, latency_credit: false, queue: {{ max_wait: 1s }}, limits: {{ it: {{ {limit} }} }} }}"
    );
    let policy = Policy::api(provider, &keys).sharing(&redis);
    let policy = policy.with(&format!("server: {{ store: {{ timeout: 1s, {store} }} }}"));
    let relay = Relay::start(([127, 0, 0, 1], redis.port).into(), Duration::ZERO).await;
    let far = policy
        .clone()
        .with(&format!("server: {{ store: {{ url: 'redis://{}' }} }}", relay.address));
    let nodes =
        [Gateway::start(&policy).await, Gateway::start(&policy).await, Gateway::start(&far).await];
    join_all(nodes.iter().map(|node| node.has_peers(3))).await;
    (redis, relay, nodes)
}

async fn forwarded(node: &Gateway) -> f64 {
    node.metrics().await.sum("outpace_requests_total", &[("outcome", "forwarded")])
}

/// Loads the nodes for 2 s, and for `seconds` more with one cut off. In that time the limit allows `most` calls.
async fn keeps_and_uses(limit: &str, contract: Contract, seconds: u64, most: f64) {
    let provider = Strict::start(Wire::Plain, contract).await;
    let (_redis, relay, nodes) = nodes_with_relay(&provider, limit, "").await;
    load(&nodes, secs(2)).await;

    relay.swallow();
    drop(relay);
    let (before, own_before) = (provider.count(), forwarded(&nodes[2]).await);
    load(&nodes, secs(seconds)).await;

    let (used, of_cut_off) =
        ((provider.count() - before) as f64 / most, forwarded(&nodes[2]).await - own_before);
    assert!(
        provider.rejected() == 0 && used > 0.6 && of_cut_off > 0.0,
        "{} {used} {of_cut_off}",
        provider.rejected()
    );
}

fn windows(windows: &[(usize, u64)]) -> Contract {
    Contract {
        windows: windows.iter().map(|(most, span)| (*most, secs(*span))).collect(),
        ..Contract::default()
    }
}

#[tokio::test]
async fn a_partition_keeps_a_short_window() {
    keeps_and_uses("rate: 60, per: 1s", windows(&[(60, 1)]), 12, 720.0).await;
}

#[tokio::test]
async fn a_partition_keeps_a_long_window() {
    keeps_and_uses("rate: 90, per: 11s", windows(&[(90, 11)]), 26, 180.0).await;
}

#[tokio::test]
async fn a_partition_keeps_a_bucket() {
    keeps_and_uses("bucket: 30, refill: 60, per: 1s", windows(&[(90, 1), (330, 5)]), 12, 720.0)
        .await;
}

#[tokio::test]
async fn a_partition_keeps_a_cap_on_concurrency() {
    let contract =
        Contract { concurrency: Some(6), latency: |_| millis(300), ..Contract::default() };
    keeps_and_uses("concurrency: 6", contract, 12, 240.0).await;
}

#[tokio::test]
async fn a_cut_off_node_keeps_the_slots_of_its_long_calls() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let (_redis, relay, nodes) = nodes_with_relay(&mock, "concurrency: 3", "").await;
    let _calls = [(); 3].map(|()| nodes[2].api().post("/", "").spawn());
    mock.received(3).await;

    drop(relay);
    nodes[0].has_peers(2).await;

    assert_eq!(spend_all(&nodes[..2]).await, 0);
}

#[tokio::test]
async fn a_burst_just_after_a_cut_leaves_the_cut_off_node_its_part_of_a_quota() {
    clear_of_midnight("UTC").await;
    let mock = Mock::ok(Wire::Plain).await;
    let (_redis, relay, nodes) = nodes_with_relay(&mock, "quota: 30, per: day", "").await;

    relay.swallow();
    drop(relay);
    let (connected, cut_off) = tokio::join!(spend_all(&nodes[..2]), spend_all(&nodes[2..]));

    assert_eq!((connected, cut_off, mock.count()), (20, 10, 30));
}

#[tokio::test]
async fn share_then_refuse_keeps_a_quota_however_long_the_partition_lasts() {
    clear_of_midnight("UTC").await;
    let (mock, store) =
        (Mock::ok(Wire::Plain).await, "on_failure: share_then_refuse, share_for: 6s");
    let (_redis, relay, nodes) = nodes_with_relay(&mock, "quota: 60, per: day", store).await;
    drop(relay);
    nodes[2].has_lost_the_store().await;
    assert_eq!(spend_all(&nodes[2..]).await, 60 / 3 / 10);

    // Past the time for which the others hold a share.
    tokio::time::sleep(secs(18)).await;

    let refused = nodes[2].api().get("/").await.assert_refused(503, "store_unavailable");
    assert!(
        nodes[2].log().contains("share_for") || refused.text().contains("share_for"),
        "{}",
        refused.text()
    );
    spend_all(&nodes[..2]).await;
    spend_all(&nodes[..2]).await;
    assert_eq!(mock.count(), 60);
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
