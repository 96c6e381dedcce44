//! A map that many threads can read without contending.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

/// Values under keys from the policy. Each is made on first use and never removed.
///
/// Every call looks some values up. Each thread therefore caches what it has looked up, with a
/// reference count of its own, so that a lookup writes to no memory that threads share.
pub struct ThreadCachedMap<K: Send, T: Send + Sync> {
    all: Mutex<HashMap<K, Arc<T>>>,
    local: ThreadLocal<RefCell<HashMap<K, LocalArc<T>, RandomState>>>,
}

/// An `Arc` behind a second `Arc` that belongs to one thread. Cloning it changes only that thread's
/// count.
#[expect(clippy::redundant_allocation, reason = "the outer count is one thread's own")]
pub struct LocalArc<T>(Arc<Arc<T>>);

impl<K: Clone + Eq + Hash + Send, T: Send + Sync> ThreadCachedMap<K, T> {
    pub fn get(&self, key: &K, make: impl FnOnce() -> T) -> LocalArc<T> {
        let local = self.local.get_or_default();
        if let Some(handle) = local.borrow().get(key) {
            return handle.clone();
        }
        let shared = self.all.lock().entry(key.clone()).or_insert_with(|| make().into()).clone();
        local.borrow_mut().entry(key.clone()).or_insert(shared.into()).clone()
    }

    pub fn all(&self) -> Vec<(K, Arc<T>)> {
        self.all.lock().iter().map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl<K: Send, T: Send + Sync> Default for ThreadCachedMap<K, T> {
    fn default() -> ThreadCachedMap<K, T> {
        ThreadCachedMap { all: Mutex::default(), local: ThreadLocal::new() }
    }
}

impl<T> From<Arc<T>> for LocalArc<T> {
    fn from(shared: Arc<T>) -> LocalArc<T> {
        LocalArc(Arc::new(shared))
    }
}

impl<T> Clone for LocalArc<T> {
    fn clone(&self) -> LocalArc<T> {
        LocalArc(self.0.clone())
    }
}

impl<T> Deref for LocalArc<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}
