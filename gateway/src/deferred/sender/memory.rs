//! Bounds how many of one provider's deferred calls are in memory, and the bytes of the large ones.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A part of a [`Pool`], which is given back when this is dropped.
pub type Allocation = OwnedSemaphorePermit;

pub struct Memory {
    /// Counts the calls in windows and in flight. The other pools count bytes.
    pub calls: Pool,
    pub requests: Pool,
    /// A reply takes from this a little at a time, as it comes.
    pub replies: Pool,
    /// Once `replies` is empty, a reply takes all that it may still need from here, in one step. If
    /// each reply held some memory and waited for a little more, none might ever finish.
    pub rest_of_replies: Pool,
}

pub struct Pool(Arc<Semaphore>);

impl Default for Memory {
    fn default() -> Memory {
        let pool = |size| Pool(Arc::new(Semaphore::new(size)));
        Memory {
            calls: pool(1536),
            requests: pool(128 << 20),
            replies: pool(96 << 20),
            rest_of_replies: pool(32 << 20),
        }
    }
}

impl Pool {
    pub async fn take(&self, count: usize) -> Option<Allocation> {
        self.0.clone().acquire_many_owned(count.try_into().ok()?).await.ok()
    }

    pub fn try_take(&self, count: usize) -> Option<Allocation> {
        self.0.clone().try_acquire_many_owned(count.try_into().ok()?).ok()
    }
}
