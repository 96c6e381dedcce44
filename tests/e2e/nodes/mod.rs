//! Several nodes that share a real Redis.

mod cache;
mod cluster;
mod connecting;
mod faults;
mod partitions;
mod released;
mod rollout;
mod sharing;

use futures_util::future::join_all;
use outpace_testkit::*;

const HOURLY: &str = "limits: { hour: { rate: 12, per: 1h } }";

/// Nodes before one provider, `api`, whose other keys are `yaml`.
async fn nodes<const N: usize>(mock: &Mock, yaml: &str) -> (RedisServer, [Gateway; N]) {
    let redis = RedisServer::start().await;
    let nodes = Gateway::nodes(&Policy::api(mock, yaml).sharing(&redis)).await;
    (redis, nodes)
}

async fn spend(node: &Gateway, calls: usize) {
    for _ in 0..calls {
        node.api().get("/").await.assert_ok();
    }
}

/// Offers each node 20 calls at once, and returns how many were served. Limits refuse the rest.
async fn spend_all<'a>(nodes: impl IntoIterator<Item = &'a Gateway>) -> usize {
    let calls = nodes.into_iter().flat_map(|node| (0..20).map(|_| node.api().post("/", "")));
    let replies = join_all(calls.map(|call| call.no_wait().into_future())).await;
    let (served, refused): (Vec<_>, Vec<_>) =
        replies.into_iter().partition(|reply| reply.status == 200);
    refused.into_iter().for_each(|reply| drop(reply.assert_refused(429, "limit")));
    served.len()
}

fn throttle(seconds: u32) -> MockReply {
    MockReply::status(429).header("retry-after", seconds)
}
