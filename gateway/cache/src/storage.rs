//! The cache's shards and its memory: finding, dropping and evicting stored replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http::{HeaderMap, header};
use outpace_core::model::{Origin, SecretKeys, Time};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::entry::CacheEntry;
use crate::key::{CacheKey, KeyHasher, UrlHash};
use crate::memory::{CacheMemory, CountedBytes};
use crate::shard::Shard;
use crate::{CacheRequest, Disk, EntryUrl, ForwardReason, Missing, Purge, SavedEntry, urls};

const SHARDS: usize = 16;

type ShardGuard<'a> = MutexGuard<'a, Shard>;

pub struct Cache {
    pub(crate) hasher: KeyHasher,
    pub(crate) memory: Arc<CacheMemory>,
    pub(crate) has_disk: bool,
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
    pub fn new(capacity: u64, keys: &SecretKeys, disk: Option<Arc<dyn Disk>>) -> Cache {
        let memory = Arc::<CacheMemory>::default();
        memory.set_capacity(capacity);
        let shards = std::array::from_fn(|_| Mutex::new(Shard::new(disk.clone())));
        let (hasher, has_disk) = (KeyHasher(keys.clone()), disk.is_some());
        Cache { hasher, memory, has_disk, shards, evictions: AtomicU64::new(0) }
    }

    /// The URLs that a write outdates: its own, and those in the `Location` and `Content-Location` of
    /// its reply that are on the same origin (RFC 9111, section 4.4).
    pub fn outdated_by(
        &self,
        origin: &Origin,
        target: &str,
        reply: Option<&HeaderMap>,
    ) -> SmallVec<[UrlHash; 2]> {
        let named = [header::LOCATION, header::CONTENT_LOCATION]
            .into_iter()
            .filter_map(|name| urls::resolve(origin, target, reply?.get(name)?.to_str().ok()?));
        let named = named.map(|target| self.hasher.url(origin, &target));
        [self.hasher.url(origin, target)].into_iter().chain(named).collect()
    }

    /// Drops every stored variant of a URL, and returns whether memory held one. Fetches of that URL
    /// that are already running will not be stored, since they may have read the old value.
    pub fn invalidate(&self, url: UrlHash) -> bool {
        self.shard(url).invalidate(url)
    }

    /// Returns how many replies were dropped from memory. No fetch that is already running will be
    /// stored. The disk is not told.
    pub fn purge(&self, purge: &Purge) -> usize {
        let covers = self.matcher(purge);
        self.shards.iter().map(|shard| shard.lock().purge(|entry| covers(&entry.url))).sum()
    }

    /// Tells the replies that `purge` covers.
    pub fn matcher(&self, purge: &Purge) -> impl Fn(&EntryUrl) -> bool + Send + use<> {
        purge.clone().matcher(&self.hasher)
    }

    /// Takes the reply that the disk had for `missing`, unless its URL has been written since.
    pub fn restore(&self, missing: &Missing, saved: SavedEntry<&[u8]>, now: Time) {
        let Missing { key, writes } = *missing;
        let entry = (saved.body.len() <= self.memory.max_body())
            .then(|| saved.entry(|bytes| self.allocate(bytes)));
        // If the clock has been put back, the age of a reply from later is not known.
        let Some(entry) = entry.flatten().filter(|it| it.freshness.received <= now) else { return };
        let mut shard = self.shard(key.url);
        if !shard.is_written_since(key.url, writes) {
            shard.restore(key, Arc::new(entry), now);
        }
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
