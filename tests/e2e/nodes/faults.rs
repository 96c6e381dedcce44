//! A store that is down, slow, or back without its data or its scripts.

use futures_util::future::join_all;
use outpace_testkit::*;

use super::{HOURLY, nodes, spend, spend_all, throttle};

async fn kill(redis: &mut RedisServer, nodes: &[Gateway]) {
    redis.kill().await;
    join_all(nodes.iter().map(Gateway::has_lost_the_store)).await;
}

async fn revive(redis: &mut RedisServer, nodes: &[Gateway]) {
    redis.start_again().await;
    join_all(nodes.iter().map(|node| node.has_peers(nodes.len()))).await;
}

/// Until nodes have confirmed to each other what they have heard, their shares are smaller. They are asked
/// to at once, and do so with each heartbeat.
async fn catch_up(nodes: &[Gateway]) {
    tokio::time::sleep(secs(1)).await;
    // The store's news reaches a node before any later reply does.
    join_all(nodes.iter().map(Gateway::metrics)).await;
}

#[tokio::test]
async fn without_the_store_each_node_gets_an_equal_part_of_what_remained() {
    clear_of_midnight("UTC").await;
    for limit in ["rate: 12, per: 1h", "bucket: 12, refill: 1, per: 1h", "quota: 12, per: day"] {
        let mock = Mock::ok(Wire::Plain).await;
        let (mut redis, nodes) =
            nodes::<3>(&mock, &format!("limits: {{ a: {{ {limit} }} }}")).await;
        spend(&nodes[0], 4).await;
        catch_up(&nodes).await;

        kill(&mut redis, &nodes).await;

        for node in &nodes {
            assert_eq!(spend_all([node]).await, 8 / 3, "{limit}");
        }
    }
}

#[tokio::test]
async fn without_the_store_nodes_keep_a_short_window_and_a_cap() {
    let contract = Contract {
        windows: vec![(9, secs(1))],
        concurrency: Some(3),
        latency: |_| millis(50),
        ..Contract::default()
    };
    let provider = Strict::start(Wire::Plain, contract).await;
    let yaml = "{ limits: { second: { rate: 9, per: 1s }, parallel: { concurrency: 3 } },
        margin: 2s, latency_credit: false, queue: { max_wait: 1m } }";
    let (mut redis, nodes) = nodes::<3>(&provider, yaml).await;
    let wave = || join_all((0..18).map(|at| nodes[at % 3].api().post("/", "").into_future()));
    let mut replies = wave().await;
    catch_up(&nodes).await;
    catch_up(&nodes).await;

    kill(&mut redis, &nodes).await;
    replies.extend(wave().await);
    revive(&mut redis, &nodes).await;
    replies.extend(wave().await);

    replies.into_iter().for_each(|reply| drop(reply.assert_ok()));
    assert_eq!(provider.rejected(), 0);
}

#[tokio::test]
async fn a_node_that_held_more_than_its_part_of_the_slots_keeps_them() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let (mut redis, nodes) = nodes::<3>(&mock, "limits: { parallel: { concurrency: 6 } }").await;
    let mut calls: Vec<_> = (0..4).map(|_| nodes[0].api().post("/", "").spawn()).collect();
    mock.received(4).await;
    catch_up(&nodes).await;

    kill(&mut redis, &nodes).await;
    calls.extend(nodes[1..].iter().map(|node| node.api().post("/", "").spawn()));
    mock.received(6).await;
    assert_eq!(spend_all(&nodes).await, 0);

    revive(&mut redis, &nodes).await;
    assert_eq!(spend_all(&nodes).await, 0);
}

#[tokio::test]
async fn a_store_that_restarts_empty_or_from_an_old_snapshot_is_given_back_all_spend() {
    for has_snapshot in [false, true] {
        let mock = Mock::ok(Wire::Plain).await;
        let (mut redis, nodes) = nodes::<2>(&mock, HOURLY).await;
        spend(&nodes[0], 2).await;
        if has_snapshot {
            redis.query::<()>(&["SAVE"]).await;
        }
        spend(&nodes[1], 2).await;
        catch_up(&nodes).await;
        kill(&mut redis, &nodes).await;
        spend(&nodes[0], 2).await;
        spend(&nodes[1], 1).await;

        revive(&mut redis, &nodes).await;

        assert_eq!((spend_all([&nodes[1]]).await, mock.count()), (5, 12), "{has_snapshot}");
    }
}

#[tokio::test]
async fn a_store_that_loses_only_its_last_writes_frees_no_pause_and_no_short_window() {
    let mock = Mock::answering_first(Wire::Plain, throttle(600)).await;
    let yaml = "{ account: { header: Authorization }, limits: { short: { rate: 1, per: 5s } } }";
    let (mut redis, nodes) = nodes::<1>(&mock, yaml).await;
    let call = |key| nodes[0].api().get("/").key(key);
    redis.query::<()>(&["SAVE"]).await;
    call("paused").await.assert_status(429);
    call("spent").await.assert_ok();

    kill(&mut redis, &nodes).await;
    revive(&mut redis, &nodes).await;

    call("paused").await.assert_refused(429, "paused");
    call("spent").await.assert_ok();
    assert!(mock.last().at - mock.arrivals()[1].at >= secs(5));
}

#[tokio::test]
async fn a_store_that_is_emptied_while_it_runs_is_given_back_all_spend() {
    let mock = Mock::ok(Wire::Plain).await;
    let (redis, nodes) = nodes::<2>(&mock, HOURLY).await;
    spend(&nodes[0], 5).await;
    catch_up(&nodes).await;

    redis.query::<()>(&["FLUSHALL"]).await;

    spend_all(&nodes).await;
    join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    spend_all(&nodes).await;
    assert_eq!(mock.count(), 12);
}

#[tokio::test]
async fn pauses_from_before_and_during_a_failure_hold_on_every_node_afterwards() {
    let mock = Mock::answering(Wire::Plain, |_| throttle(600)).await;
    let (mut redis, nodes) = nodes::<2>(&mock, "account: { header: Authorization }").await;
    let call = |node: usize, key| nodes[node].api().get("/").key(key);
    call(0, "before").await.assert_status(429);
    catch_up(&nodes).await;

    kill(&mut redis, &nodes).await;
    call(1, "before").await.assert_refused(429, "paused");
    call(0, "during").await.assert_status(429);
    call(0, "during").await.assert_refused(429, "paused");
    revive(&mut redis, &nodes).await;

    call(1, "before").await.assert_refused(429, "paused");
    call(1, "during").await.assert_refused(429, "paused");
    assert_eq!(mock.count(), 2);
    let incidents = async || nodes[1].incidents().await.len();
    eventually("the incident to be written", async || incidents().await == 1).await;
}

#[tokio::test]
async fn refuse_answers_503_and_the_failure_shows_in_logs_metrics_and_readiness() {
    let (mock, mut redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, HOURLY).sharing(&redis);
    let nodes =
        Gateway::nodes::<1>(&policy.with("server: { store: { on_failure: refuse } }")).await;
    let node = &nodes[0];
    spend(node, 2).await;
    assert_eq!(node.metrics().await.sum("outpace_store_up", &[]), 1.0);

    kill(&mut redis, &nodes).await;

    node.api().get("/").await.assert_refused(503, "store_unavailable");
    assert!(node.metrics().await.0.contains("\noutpace_store_up 0\n"));
    assert_eq!(node.readiness().await["ready"], true);
    assert_eq!(node.events("the store cannot be used")[0]["calls"], "refuse");

    revive(&mut redis, &nodes).await;
    node.metric_reaches("outpace_store_up", &[], 1.0).await;
    assert_eq!(node.events("the store is in use").len(), 2);
    assert_eq!((spend_all(&nodes).await, mock.count()), (10, 12));
}

#[tokio::test]
async fn a_node_starts_while_the_store_is_down_and_answers_503_until_it_is_up() {
    let (mock, mut redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    redis.kill().await;

    let nodes = [Gateway::start(&Policy::api(&mock, HOURLY).sharing(&redis)).await];
    nodes[0].api().get("/").await.assert_refused(503, "store_unavailable");
    assert_eq!(mock.count(), 0);

    revive(&mut redis, &nodes).await;
    assert_eq!(spend_all(&nodes).await, 12);
}

#[tokio::test]
async fn no_call_hangs_on_a_store_that_stops_answering_and_late_steps_spend_nothing() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, HOURLY).sharing(&redis);
    let nodes = Gateway::nodes::<2>(&policy.with("server: { store: { timeout: 2s } }")).await;
    spend(&nodes[0], 2).await;
    catch_up(&nodes).await;

    redis.freeze().await;
    join_all(nodes.iter().map(|node| spend(node, 2))).await;
    let trouble = nodes[0].readiness().await["store"].to_string();
    assert!(trouble.contains("did not answer"), "{trouble}");
    redis.thaw().await;

    join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    assert_eq!((spend_all(&nodes).await, mock.count()), (6, 12));
}

#[tokio::test]
async fn a_store_that_is_out_of_memory_counts_as_down() {
    let mock = Mock::ok(Wire::Plain).await;
    let (redis, nodes) = nodes::<2>(&mock, HOURLY).await;
    spend(&nodes[0], 2).await;
    catch_up(&nodes).await;

    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    join_all(nodes.iter().map(Gateway::has_lost_the_store)).await;
    spend(&nodes[1], 3).await;
    nodes[1].logged("OOM").await;
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;

    join_all(nodes.iter().map(|node| node.has_peers(2))).await;
    assert_eq!(spend_all(&nodes).await, 7);
}

#[tokio::test]
async fn flushed_scripts_are_sent_again_and_no_call_notices() {
    let mock = Mock::ok(Wire::Plain).await;
    let (redis, nodes) = nodes::<2>(&mock, HOURLY).await;
    spend(&nodes[0], 5).await;

    redis.query::<()>(&["SCRIPT", "FLUSH"]).await;

    assert_eq!(spend_all(&nodes).await, 7);
    assert!(nodes.iter().all(|node| node.events("the store cannot be used").is_empty()));
}

#[tokio::test]
async fn a_node_stops_cleanly_while_the_store_is_down() {
    let mock = Mock::ok(Wire::Plain).await;
    let (mut redis, mut nodes) = nodes::<1>(&mock, HOURLY).await;
    kill(&mut redis, &nodes).await;
    spend(&nodes[0], 1).await;

    nodes[0].stop().await;

    assert!(nodes[0].log().contains("is not written back"));
}
