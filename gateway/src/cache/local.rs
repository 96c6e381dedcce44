//! This node's cache: memory, and the disk if it has one.

use std::sync::Arc;

use outpace_cache::{Cache, Change, Disk as _, Missing, Purge, UrlHash};
use outpace_clock::Clock;
use outpace_core::model::SecretKeys;
use outpace_core::policy::Server;

use super::disk::Disk;

pub struct LocalCache {
    pub memory: Cache,
    pub disk: Option<Arc<Disk>>,
}

impl LocalCache {
    pub(super) fn open(server: &Server, keys: &SecretKeys) -> anyhow::Result<LocalCache> {
        let disk = match server.cache_disk {
            Some(capacity) => Some(Arc::new(Disk::open(&server.state_dir, capacity, keys)?)),
            None => Disk::remove(&server.state_dir).map(|()| None)?,
        };
        let memory = Cache::new(server.cache_size, keys, disk.clone().map(|disk| disk as _));
        Ok(LocalCache { memory, disk })
    }

    /// Brings a reply from the disk into memory, if it is there.
    pub async fn read(self: &Arc<Self>, missing: Missing, clock: &Clock) {
        let Some(disk) = &self.disk else { return };
        let (cache, clock) = (self.clone(), clock.clone());
        disk.read(missing.key, clock.now(), move |saved| {
            cache.memory.restore(&missing, saved, clock.now())
        })
        .await;
    }

    /// For a write that is about to be sent. If the process dies before the reply, nobody will
    /// invalidate the URL, so the disk drops it now.
    pub fn expect_write(&self, url: impl FnOnce(&Cache) -> UrlHash) {
        if let Some(disk) = &self.disk {
            disk.apply(Change::Invalidate(url(&self.memory)));
        }
    }

    /// From when this is called, no reply that `purge` covers is served. The future gives their
    /// number once they are off the disk, and need not be polled.
    pub(super) fn purge(&self, purge: &Purge) -> impl Future<Output = usize> + use<> {
        let in_memory = self.memory.purge(purge);
        let on_disk = self.disk.as_ref().map(|disk| {
            let on_disk = disk.purge(self.memory.matcher(purge));
            // This stops the reads that reached the disk between the two purges.
            self.memory.purge(purge);
            on_disk
        });
        async move {
            let Some(on_disk) = on_disk else { return in_memory };
            // What is in memory is on the disk too.
            in_memory.max(on_disk.await.unwrap_or(0))
        }
    }

    /// Drops everything, as [`LocalCache::purge`] would, but without going through the disk's entries.
    pub(super) fn clear(&self) {
        self.memory.purge(&Purge::default());
        if let Some(disk) = &self.disk {
            disk.clear();
            self.memory.purge(&Purge::default());
        }
    }

    pub(super) async fn sync(&self) {
        if let Some(disk) = &self.disk {
            disk.sync().await;
        }
    }

    pub(super) async fn flush(&self) {
        if let Some(disk) = &self.disk {
            disk.flush().await;
        }
    }
}
