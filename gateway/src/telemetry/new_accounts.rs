//! Notices when nearly every call to a provider has an account that was never seen before. Its
//! `account` then reads something that changes with each call, and limits by account stop nothing.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, Ordering::Relaxed};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use outpace_core::model::Name;
use parking_lot::RwLock;

/// The warning is decided anew after this many calls.
const BATCH: u32 = 50;
/// It begins when this many of a batch had a new account, and ends when under half had.
const NEARLY_ALL: u32 = 47;
/// Accounts that share a slot look new to each other. With 100,000 accounts, about half do.
const SLOTS: usize = 1 << 17;

#[derive(Default)]
pub struct NewAccounts(RwLock<HashMap<Name, Counter>>);

struct Counter {
    /// A few bits of the hash of the last account that fell in each slot.
    seen: Box<[AtomicU16]>,
    calls: AtomicU32,
    new: AtomicU32,
    is_warning: AtomicBool,
}

impl NewAccounts {
    /// `hashed` is the call's account, unless that has a name.
    pub fn note(&self, provider: &Name, hashed: Option<&Name>) {
        if let Some(counter) = self.0.read().get(provider) {
            return counter.note(provider, hashed);
        }
        if hashed.is_some() {
            self.0
                .write()
                .entry(provider.clone())
                .or_insert_with(Counter::new)
                .note(provider, hashed);
        }
    }

    pub fn are_nearly_all_calls(&self, provider: &Name) -> bool {
        self.0.read().get(provider).is_some_and(|counter| counter.is_warning.load(Relaxed))
    }
}

impl Counter {
    fn new() -> Counter {
        let seen = (0..SLOTS).map(|_| AtomicU16::new(0)).collect();
        Counter { seen, calls: 0.into(), new: 0.into(), is_warning: false.into() }
    }

    fn note(&self, provider: &Name, hashed: Option<&Name>) {
        if let Some(hash) = hashed.map(|account| FixedState::default().hash_one(account)) {
            let mark = (hash >> 48) as u16 | 1;
            if self.seen[hash as usize % SLOTS].swap(mark, Relaxed) != mark {
                self.new.fetch_add(1, Relaxed);
            }
        }
        if self.calls.fetch_add(1, Relaxed) % BATCH != BATCH - 1 {
            return;
        }
        match self.new.swap(0, Relaxed) {
            NEARLY_ALL.. if !self.is_warning.swap(true, Relaxed) => tracing::warn!(
                %provider,
                "nearly every call makes a new account, so limits by account stop nothing; \
                 if the key is signed or changes, give `account` a `pattern`"
            ),
            new if new < BATCH / 2 => self.is_warning.store(false, Relaxed),
            _ => {}
        }
    }
}
