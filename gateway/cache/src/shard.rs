//! One lock's share of the cache: its replies, its calls under way and its recent writes.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use lru::LruCache;

use super::entry::Entry;
use super::flight::{Flight, Landing};
use super::key::{Key, UrlHash};
use outpace_core::model::{Priority, Time};

/// What one reply costs in `entries` and `by_url`, when both are at their emptiest.
pub const SLOT_BYTES: usize = 224;
const RECENT_WRITES: usize = 1024;
const UNSHARED_TAGS: usize = 2048;

pub struct Shard {
    entries: LruCache<Key, Slot>,
    by_url: BTreeSet<Key>,
    flights: HashMap<Key, Arc<Flight>>,
    /// Keys whose last reply could not be kept. It is a fixed table, so that an API that is never
    /// cacheable displaces no reply; a forgotten key only makes equal calls wait once more.
    unshared: Box<[u64]>,
    /// How many invalidations and purges there have been.
    writes: u64,
    /// The URLs of the last of those, back to the last purge at most.
    recent_writes: VecDeque<UrlHash>,
}

struct Slot {
    entry: Arc<Entry>,
    used: Time,
}

impl Shard {
    pub fn new() -> Shard {
        Shard {
            entries: LruCache::unbounded(),
            by_url: BTreeSet::new(),
            flights: HashMap::new(),
            unshared: vec![0; UNSHARED_TAGS].into(),
            writes: 0,
            recent_writes: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, key: &Key, now: Time) -> Option<Arc<Entry>> {
        let slot = self.entries.get_mut(key)?;
        slot.used = now;
        Some(slot.entry.clone())
    }

    /// Stores `entry` under `key`, or beside it if another variant is there.
    pub fn put(&mut self, key: Key, entry: Arc<Entry>, now: Time) {
        let mut slot = key;
        if !entry.vary.names().is_empty() {
            let beside = key.beside(entry.vary.selected());
            let is_sibling = |first: &Slot| {
                first.entry.vary.names() == entry.vary.names()
                    && first.entry.vary.selected() != entry.vary.selected()
            };
            match self.entries.peek(&key).is_some_and(is_sibling) {
                true => slot = beside,
                false => self.remove(&beside),
            }
        }
        // A slow reply must not replace one that was asked for later.
        if self.entries.peek(&slot).is_none_or(|known| known.entry.sent <= entry.sent) {
            self.by_url.insert(slot);
            self.entries.put(slot, Slot { entry, used: now });
        }
    }

    pub fn remove(&mut self, key: &Key) {
        if self.entries.pop(key).is_some() {
            self.by_url.remove(key);
        }
    }

    pub fn oldest(&self) -> Option<Time> {
        self.entries.peek_lru().map(|(_, slot)| slot.used)
    }

    pub fn pop_oldest(&mut self) -> Option<Arc<Entry>> {
        let (key, slot) = self.entries.pop_lru()?;
        self.by_url.remove(&key);
        Some(slot.entry)
    }

    pub fn invalidate(&mut self, url: UrlHash) {
        let variants = Key { url, digest: [0; 32] }..=Key { url, digest: [u8::MAX; 32] };
        for key in self.by_url.extract_if(variants, |_| true) {
            self.entries.pop(&key);
        }
        if self.recent_writes.len() == RECENT_WRITES {
            self.recent_writes.pop_front();
        }
        self.recent_writes.push_back(url);
        self.writes += 1;
    }

    pub fn purge(&mut self, covers: impl Fn(&Entry) -> bool) -> usize {
        let covered = self.entries.iter().filter(|(_, slot)| covers(&slot.entry));
        let keys: Vec<Key> = covered.map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.remove(key));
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

    /// The call under way for `key`, unless a write has overtaken it.
    pub fn flight(&self, key: &Key) -> Option<&Arc<Flight>> {
        self.flights.get(key).filter(|flight| !self.is_written_since(key.url, flight.began))
    }

    /// The followers of a leader that is outranked move over to the new one.
    pub fn lead(&mut self, key: Key, priority: Priority) -> Arc<Flight> {
        let flight = Arc::new(Flight::new(priority, self.writes));
        let former = self.flights.insert(key, flight.clone());
        if let Some(former) = former.filter(|former| former.is_outranked_by(priority)) {
            former.land(Landing::Abandoned);
        }
        flight
    }

    pub fn forget_flight(&mut self, key: &Key, flight: &Arc<Flight>) {
        if self.flights.get(key).is_some_and(|known| Arc::ptr_eq(known, flight)) {
            self.flights.remove(key);
        }
    }

    pub fn is_unshared(&self, key: &Key) -> bool {
        self.unshared[tag_index(key)] == key.short()
    }

    pub fn set_unshared(&mut self, key: &Key, unshared: bool) {
        if unshared != self.is_unshared(key) {
            self.unshared[tag_index(key)] = if unshared { key.short() } else { 0 };
        }
    }
}

fn tag_index(key: &Key) -> usize {
    key.short() as usize % UNSHARED_TAGS
}
