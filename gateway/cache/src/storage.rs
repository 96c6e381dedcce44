//! The cache's shards and its memory: finding, dropping and evicting stored replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http::{HeaderMap, header};
use outpace_core::model::{Origin, Time};
use parking_lot::{Mutex, MutexGuard};

use crate::entry::CacheEntry;
use crate::key::{CacheKey, KeyHasher, UrlHash};
use crate::memory::{CacheMemory, CountedBytes};
use crate::shard::Shard;
use crate::{CacheRequest, ForwardReason, Purge, urls};

const SHARDS: usize = 16;

type ShardGuard<'a> = MutexGuard<'a, Shard>;

pub struct Cache {
    pub(crate) hasher: KeyHasher,
    pub(crate) memory: Arc<CacheMemory>,
    /// All variants of one URL live in one shard.
    shards: [Mutex<Shard>; SHARDS],
    evictions: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheUsage {
    pub capacity: u64,
    /// The memory of stored replies, of bodies that are still being copied, and of dropped replies
    /// that are still being sent to a caller.
    pub bytes: u64,
    pub entries: u64,
    pub evictions: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Cache {
        let memory = Arc::<CacheMemory>::default();
        memory.set_capacity(capacity);
        let shards = std::array::from_fn(|_| Mutex::new(Shard::new()));
        Cache { hasher: KeyHasher::new(), memory, shards, evictions: AtomicU64::new(0) }
    }

    /// Drops every stored variant of a URL. Fetches of that URL that are already running will not
    /// be stored, since they may have read the old value.
    pub fn invalidate(&self, origin: &Origin, target: &str) {
        let url = self.hasher.url(origin, target);
        self.shard(url).invalidate(url);
    }

    /// Invalidates the URLs in the `Location` and `Content-Location` of a write's reply, if they
    /// are on the same origin (RFC 9111, section 4.4).
    pub fn invalidate_named(&self, origin: &Origin, target: &str, reply: &HeaderMap) {
        for name in [header::LOCATION, header::CONTENT_LOCATION] {
            let reference = reply.get(name).and_then(|value| value.to_str().ok());
            if let Some(named) = reference.and_then(|text| urls::resolve(origin, target, text)) {
                self.invalidate(origin, &named);
            }
        }
    }

    /// Returns how many replies were dropped. No fetch that is already running will be stored.
    pub fn purge(&self, purge: &Purge) -> usize {
        let covers = purge.matcher(&self.hasher);
        self.shards.iter().map(|shard| shard.lock().purge(|entry| covers(&entry.url))).sum()
    }

    pub fn resize(&self, capacity: u64) {
        self.memory.set_capacity(capacity);
        while self.memory.used() > self.memory.capacity() && self.evict() {}
    }

    pub fn usage(&self) -> CacheUsage {
        CacheUsage {
            capacity: self.memory.capacity() as u64,
            bytes: self.memory.used() as u64,
            entries: self.shards.iter().map(|shard| shard.lock().len() as u64).sum(),
            evictions: self.evictions.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn shard(&self, url: UrlHash) -> ShardGuard<'_> {
        self.shards[url.0 as usize % SHARDS].lock()
    }

    pub(crate) fn find(&self, request: &CacheRequest<'_>, now: Time) -> (ShardGuard<'_>, Found) {
        let key = self.hasher.key(request);
        let mut shard = self.shard(key.url);
        let (entry, reason) = (shard.get(&key, now), ForwardReason::UriMiss);
        let mut found = Found { key, slot: key, entry, reason, writes: shard.writes() };
        if let Some(first) = found.entry.take_if(|entry| !entry.vary.matches(request.headers)) {
            found.slot = key.variant(&first.vary.select(request.headers));
            found.entry = shard.get(&found.slot, now);
            found.reason = ForwardReason::VaryMiss;
        }
        (shard, found)
    }

    /// Takes `bytes` from the capacity, and evicts replies until they fit. The caller must hold no
    /// lock on a shard, since eviction locks each of them.
    pub(crate) fn allocate(&self, bytes: usize) -> Option<CountedBytes> {
        loop {
            if let Some(allocation) = self.memory.allocate(bytes) {
                return Some(allocation);
            }
            if bytes > self.memory.capacity() || !self.evict() {
                return None;
            }
        }
    }

    /// Drops the least recently used reply. Returns `false` if the cache is empty.
    fn evict(&self) -> bool {
        let oldest = self.shards.iter().filter_map(|shard| Some((shard.lock().oldest()?, shard)));
        let Some((_, shard)) = oldest.min_by_key(|(used, _)| *used) else { return false };
        let evicted = shard.lock().pop_oldest();
        self.evictions.fetch_add(u64::from(evicted.is_some()), Ordering::Relaxed);
        true
    }
}

/// What the cache holds for a request.
pub(crate) struct Found {
    pub key: CacheKey,
    /// Where this request's variant is stored. It differs from `key` when the reply under `key`
    /// varies on a header outside the key, such as `User-Agent`, and this request has another
    /// value.
    pub slot: CacheKey,
    pub entry: Option<Arc<CacheEntry>>,
    pub reason: ForwardReason,
    /// [`Shard::writes`] at the time of the lookup, to tell later whether a write came since.
    pub writes: u64,
}
