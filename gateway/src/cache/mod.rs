//! The cache with its I/O: memory, the disk behind it, and what other nodes must be told.
//! `outpace-cache` decides what is stored and served, and `proxy::cached` applies that to a call.

mod database;
mod disk;
mod disk_thread;
mod local;
mod nodes;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use outpace_cache::{Purge, UrlHash};
use outpace_core::model::SecretKeys;
use outpace_core::policy::Server;
use outpace_store::{Redis, Store};

pub use self::local::LocalCache;
use self::nodes::Nodes;

pub struct Caches {
    pub local: Arc<LocalCache>,
    nodes: Option<Arc<Nodes>>,
    successor: OnceLock<Box<Successor>>,
}

/// Has the process that has taken over drop the replies of these URLs.
type Successor = dyn Fn(&[UrlHash]) -> BoxFuture<'static, ()> + Send + Sync;

impl Caches {
    pub async fn open(
        server: &Server,
        keys: &SecretKeys,
        store: &Arc<dyn Store>,
    ) -> anyhow::Result<Caches> {
        let local = Arc::new(LocalCache::open(server, keys)?);
        let nodes = match Redis::downcast(store.clone()) {
            Some(redis) => Some(Nodes::join(redis, local.clone(), keys).await?),
            None => None,
        };
        Ok(Caches { local, nodes, successor: OnceLock::new() })
    }

    /// Drops what a write has outdated, and returns once a crash cannot undo that. It also waits until
    /// the other nodes have been told, with `is_likely_cached` or if this node had a reply to drop.
    pub async fn invalidate(&self, urls: &[UrlHash], is_likely_cached: bool) {
        let dropped = urls.iter().filter(|url| self.local.memory.invalidate(**url)).count();
        let nodes = self.nodes.as_ref();
        let told = nodes.and_then(|nodes| nodes.invalidate(urls, dropped > 0 || is_likely_cached));
        self.local.sync().await;
        if let Some(successor) = self.successor.get() {
            successor(urls).await;
        }
        if let Some(told) = told {
            told.wait().await;
        }
    }

    /// Returns how many replies this node dropped, and, if there is a shared store, whether the other
    /// nodes have been told yet.
    pub async fn purge(&self, purge: &Purge) -> (usize, Option<bool>) {
        let purged = self.local.purge(purge);
        let is_told = match &self.nodes {
            Some(nodes) => Some(nodes.purge(purge).wait().await),
            None => None,
        };
        (purged.await, is_told)
    }

    /// Closes the disk cache. From now on `successor` is told of every write.
    pub async fn hand_over(&self, successor: Box<Successor>) {
        self.successor.get_or_init(|| successor);
        if let Some(disk) = &self.local.disk {
            disk.close().await;
        }
    }

    /// Writes out what is still queued.
    pub async fn close(&self) {
        if let Some(nodes) = &self.nodes {
            nodes.flush().await;
        }
        self.local.flush().await;
    }
}
