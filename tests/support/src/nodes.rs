//! Gateways that share a store.

use futures_util::future::join_all;
use serde_json::Value;

use super::{Gateway, Policy, eventually};

impl Gateway {
    /// Returns once each node uses the store and knows of the others. See [`Policy::sharing`].
    pub async fn nodes<const N: usize>(policy: &Policy) -> [Gateway; N] {
        let nodes = join_all((0..N).map(|_| Gateway::start(policy))).await;
        for node in &nodes {
            node.has_peers(N).await;
        }
        nodes.try_into().unwrap_or_else(|_| panic!("{N} nodes"))
    }

    /// The body of `/readyz`, which must say that the node is ready.
    pub async fn readiness(&self) -> Value {
        self.admin().get("/readyz").await.assert_ok().json()
    }

    /// Waits until it uses the store, as one of `nodes`.
    pub async fn has_peers(&self, nodes: usize) {
        eventually(&format!("{nodes} nodes at the store"), async || {
            let body = self.readiness().await;
            body["store"] == "ok" && body["peers"]["nodes"] == nodes
        })
        .await;
    }

    pub async fn has_lost_the_store(&self) {
        eventually("the store to be missed", async || self.readiness().await["store"] != "ok")
            .await;
    }
}
