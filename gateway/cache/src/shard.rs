//! The part of the cache that one lock guards: its stored replies, its running fetches and its
//! recent writes.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use lru::LruCache;
use outpace_core::model::{Priority, Time};

use crate::disk::{Change, Disk, REPORT_USE_EVERY, SavedEntry};
use crate::entry::CacheEntry;
use crate::key::{CacheKey, UrlHash};
use crate::shared::{SharedFetch, SharedResult};

const RECENT_WRITES: usize = 1024;
const UNSHARED_KEYS: usize = 2048;

pub struct Shard {
    entries: LruCache<CacheKey, LruValue>,
    /// The same keys in order of URL, to find all the variants that a write invalidates.
    by_url: BTreeSet<CacheKey>,
    shared_fetches: HashMap<CacheKey, Arc<SharedFetch>>,
    /// Keys whose last reply could not be stored, so that equal calls do not wait for each other.
    /// The table has a fixed size, so an API that is never cacheable takes no memory from stored
    /// replies. If a key is overwritten, its calls only wait once more.
    unshared: Box<[u64]>,
    /// How many invalidations and purges there have been.
    writes: u64,
    /// The URLs of the latest invalidations, newest last. A purge clears the list, which makes
    /// every URL count as written.
    recent_writes: VecDeque<UrlHash>,
    /// It is told of changes under the lock, so that it gets them in their order.
    disk: Option<Arc<dyn Disk>>,
}

struct LruValue {
    entry: Arc<CacheEntry>,
    used: Time,
    /// The last use that the disk knows of.
    reported: Time,
}

impl Shard {
    pub fn new(disk: Option<Arc<dyn Disk>>) -> Shard {
        Shard {
            disk,
            entries: LruCache::unbounded(),
            by_url: BTreeSet::new(),
            shared_fetches: HashMap::new(),
            unshared: vec![0; UNSHARED_KEYS].into(),
            writes: 0,
            recent_writes: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, key: &CacheKey, now: Time) -> Option<Arc<CacheEntry>> {
        let slot = self.entries.get_mut(key)?;
        slot.used = now;
        if let Some(disk) = self.disk.as_ref().filter(|_| now - slot.reported > REPORT_USE_EVERY) {
            slot.reported = now;
            disk.apply(Change::Used(*key, now));
        }
        Some(slot.entry.clone())
    }

    /// Stores `entry` under `key`. If another variant is there, `entry` gets a key of its own.
    pub fn put(
        &mut self,
        key: CacheKey,
        entry: Arc<CacheEntry>,
        saved: Option<SavedEntry>,
        now: Time,
    ) {
        let mut slot = key;
        if !entry.vary.names.is_empty() {
            let variant = key.variant(&entry.vary.selected);
            let is_sibling = |first: &LruValue| {
                first.entry.vary.names == entry.vary.names
                    && first.entry.vary.selected != entry.vary.selected
            };
            match self.entries.peek(&key).is_some_and(is_sibling) {
                true => slot = variant,
                false => self.remove(&variant),
            }
        }
        // A slow reply must not replace one whose request was sent later.
        if self.entries.peek(&slot).is_none_or(|known| known.entry.sent <= entry.sent) {
            self.insert(slot, entry, now);
            self.report(saved.map_or(Change::Remove(slot), |saved| Change::Put(slot, saved, now)));
        }
    }

    /// Takes a reply that the disk had, unless a newer one has come meanwhile.
    pub fn restore(&mut self, key: CacheKey, entry: Arc<CacheEntry>, now: Time) {
        if !self.entries.contains(&key) && !self.is_unshared(&key) {
            self.insert(key, entry, now);
        }
    }

    fn insert(&mut self, key: CacheKey, entry: Arc<CacheEntry>, now: Time) {
        self.by_url.insert(key);
        self.entries.put(key, LruValue { entry, used: now, reported: now });
    }

    fn report(&self, change: Change) {
        if let Some(disk) = &self.disk {
            disk.apply(change);
        }
    }

    pub fn remove(&mut self, key: &CacheKey) {
        self.remove_from_memory(key);
        self.report(Change::Remove(*key));
    }

    fn remove_from_memory(&mut self, key: &CacheKey) {
        if self.entries.pop(key).is_some() {
            self.by_url.remove(key);
        }
    }

    pub fn oldest(&self) -> Option<Time> {
        self.entries.peek_lru().map(|(_, slot)| slot.used)
    }

    pub fn pop_oldest(&mut self) -> Option<Arc<CacheEntry>> {
        let (key, slot) = self.entries.pop_lru()?;
        self.by_url.remove(&key);
        Some(slot.entry)
    }

    /// Returns whether memory held a reply for the URL.
    pub fn invalidate(&mut self, url: UrlHash) -> bool {
        let before = self.len();
        let variants = CacheKey { url, digest: [0; 32] }..=CacheKey { url, digest: [u8::MAX; 32] };
        for key in self.by_url.extract_if(variants, |_| true) {
            self.entries.pop(&key);
        }
        if self.recent_writes.len() == RECENT_WRITES {
            self.recent_writes.pop_front();
        }
        self.recent_writes.push_back(url);
        self.writes += 1;
        self.report(Change::Invalidate(url));
        self.len() < before
    }

    pub fn purge(&mut self, covers: impl Fn(&CacheEntry) -> bool) -> usize {
        let covered = self.entries.iter().filter(|(_, slot)| covers(&slot.entry));
        let keys: Vec<CacheKey> = covered.map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.remove_from_memory(key));
        self.recent_writes.clear();
        self.writes += 1;
        keys.len()
    }

    pub fn writes(&self) -> u64 {
        self.writes
    }

    /// Whether `url` may have been written since [`Shard::writes`] was `then`.
    pub fn is_written_since(&self, url: UrlHash, then: u64) -> bool {
        let since = usize::try_from(self.writes - then).unwrap_or(usize::MAX);
        since > self.recent_writes.len()
            || self.recent_writes.iter().rev().take(since).any(|written| *written == url)
    }

    /// The fetch that calls for `key` may wait for. `None` if the URL was written after it began,
    /// since it may bring the old value.
    pub fn running_fetch(&self, key: &CacheKey) -> Option<&Arc<SharedFetch>> {
        self.shared_fetches.get(key).filter(|shared| !self.is_written_since(key.url, shared.writes))
    }

    /// Makes a call the leader for `key`. If it outranks a leader that is still queued, the waiters
    /// of that one are woken to wait for the new one.
    pub fn start_shared_fetch(&mut self, key: CacheKey, priority: Priority) -> Arc<SharedFetch> {
        let shared = Arc::new(SharedFetch::new(priority, self.writes));
        let former = self.shared_fetches.insert(key, shared.clone());
        if let Some(former) = former.filter(|former| former.is_outranked_by(priority)) {
            former.finish(SharedResult::Abandoned);
        }
        shared
    }

    pub fn remove_shared_fetch(&mut self, key: &CacheKey, shared: &Arc<SharedFetch>) {
        if self.shared_fetches.get(key).is_some_and(|known| Arc::ptr_eq(known, shared)) {
            self.shared_fetches.remove(key);
        }
    }

    pub fn is_unshared(&self, key: &CacheKey) -> bool {
        self.unshared[unshared_index(key)] == key.prefix()
    }

    pub fn set_unshared(&mut self, key: &CacheKey, unshared: bool) {
        if unshared != self.is_unshared(key) {
            self.unshared[unshared_index(key)] = if unshared { key.prefix() } else { 0 };
        }
    }
}

fn unshared_index(key: &CacheKey) -> usize {
    key.prefix() as usize % UNSHARED_KEYS
}
