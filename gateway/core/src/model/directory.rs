use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

/// Values by a key from the policy, made on first use and kept for good.
///
/// Every call looks some up, so each thread has an index and reference counts of its own: threads
/// then write to no memory that they share.
pub struct Directory<K: Send, T: Send + Sync> {
    all: Mutex<HashMap<K, Arc<T>>>,
    local: ThreadLocal<RefCell<HashMap<K, Handle<T>, RandomState>>>,
}

#[expect(clippy::redundant_allocation, reason = "the outer count is one thread's own")]
pub struct Handle<T>(Arc<Arc<T>>);

impl<K: Clone + Eq + Hash + Send, T: Send + Sync> Directory<K, T> {
    pub fn get(&self, name: &K, make: impl FnOnce() -> T) -> Handle<T> {
        let local = self.local.get_or_default();
        if let Some(handle) = local.borrow().get(name) {
            return handle.clone();
        }
        let shared = self.all.lock().entry(name.clone()).or_insert_with(|| make().into()).clone();
        local.borrow_mut().entry(name.clone()).or_insert(Handle(Arc::new(shared))).clone()
    }

    pub fn all(&self) -> Vec<(K, Arc<T>)> {
        self.all.lock().iter().map(|(name, thing)| (name.clone(), thing.clone())).collect()
    }
}

impl<K: Send, T: Send + Sync> Default for Directory<K, T> {
    fn default() -> Directory<K, T> {
        Directory { all: Mutex::default(), local: ThreadLocal::new() }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Handle<T> {
        Handle(self.0.clone())
    }
}

impl<T> Deref for Handle<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}
