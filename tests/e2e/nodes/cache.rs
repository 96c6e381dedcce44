//! A write or a purge on one node reaches the caches of the others.

use outpace_testkit::*;
use serde_json::{Value, json};

use crate::cache::fresh;
use crate::cache_disk::DISK;

/// Two nodes, of which the second has `/a` and `/b` in its cache.
async fn start() -> (Mock, RedisServer, [Gateway; 2]) {
    let mock = Mock::answering(Wire::Plain, |call| fresh(call.index)).await;
    let redis = RedisServer::configured("rdbcompression no", &[]).await;
    let nodes = Gateway::nodes(&Policy::api(&mock, "").sharing(&redis).with(DISK)).await;
    for path in ["/a?token=planted", "/b"] {
        nodes[1].api().get(path).await.assert_ok();
    }
    (mock, redis, nodes)
}

async fn has(node: &Gateway, path: &str) -> bool {
    node.api().get(path).header("cache-control", "only-if-cached").await.status == 200
}

async fn loses_only_a(node: &Gateway) {
    eventually("the reply to be dropped", async || !has(node, "/a?token=planted").await).await;
    assert!(has(node, "/b").await);
}

async fn purge_a(node: &Gateway, mock: &Mock) -> Value {
    let purge = json!({ "prefix": mock.url("/a?token=planted") });
    node.admin().call("POST", "/v1/cache/purge").json(purge).await.assert_ok().json()
}

#[tokio::test]
async fn a_write_reaches_the_other_node() {
    for method in ["PUT", "POST"] {
        let (_mock, _redis, [writer, reader]) = start().await;

        writer.api().call(method, "/a?token=planted").await.assert_ok();

        loses_only_a(&reader).await;
    }
}

#[tokio::test]
async fn a_purge_reaches_the_other_node_and_redis_cannot_read_it() {
    let (mock, redis, [writer, reader]) = start().await;

    assert_eq!(purge_a(&writer, &mock).await, json!({ "purged": 0, "sent_to_nodes": true }));

    loses_only_a(&reader).await;
    let log: Vec<String> = redis.query(&["ZRANGE", "outpace:2:{*cache}:log", "0", "-1"]).await;
    assert!(log.len() == 1 && !log[0].contains("planted"), "{log:?}");
}

#[tokio::test]
async fn a_node_that_was_not_running_catches_up_before_it_uses_its_disk() {
    for is_purge in [false, true] {
        let (mock, _redis, [writer, mut reader]) = start().await;
        reader.stop().await;

        match is_purge {
            true => drop(purge_a(&writer, &mock).await),
            false => drop(writer.api().call("PUT", "/a?token=planted").await.assert_ok()),
        }
        reader.start_again().await;

        assert!(!has(&reader, "/a?token=planted").await);
        eventually("the disk to be used", async || has(&reader, "/b").await).await;
    }
}

#[tokio::test]
async fn a_purge_while_redis_hangs_is_sent_when_it_is_back() {
    let (mock, redis, [writer, reader]) = start().await;
    redis.freeze().await;
    writer.has_lost_the_store().await;

    assert_eq!(purge_a(&writer, &mock).await["sent_to_nodes"], false);
    redis.thaw().await;

    loses_only_a(&reader).await;
}

#[tokio::test]
async fn a_node_empties_its_cache_if_the_log_is_lost() {
    let (_mock, redis, [_writer, reader]) = start().await;

    redis.query::<u32>(&["DEL", "outpace:2:{*cache}"]).await;

    reader.logged("the cache was emptied").await;
    eventually("the cache to be empty", async || !has(&reader, "/b").await).await;
}
