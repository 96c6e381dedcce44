//! Bounds how many of one provider's stored calls are in memory, and their bytes.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// For the calls in windows and those in flight.
const MAX_CALLS: usize = 1536;
/// For their requests, and as much again for their large replies.
const MAX_BYTES: usize = 128 << 20;

pub struct Seats {
    calls: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    /// Apart from `requests`, so that a call in flight never waits for one that is not.
    replies: Arc<Semaphore>,
}

/// Room for some calls and their requests, until it is dropped.
pub struct Seat {
    calls: OwnedSemaphorePermit,
    bytes: OwnedSemaphorePermit,
}

impl Default for Seats {
    fn default() -> Seats {
        let [calls, requests, replies] =
            [MAX_CALLS, MAX_BYTES, MAX_BYTES].map(|most| Arc::new(Semaphore::new(most)));
        Seats { calls, requests, replies }
    }
}

impl Seats {
    pub async fn reserve(&self, calls: usize, bytes: usize) -> Option<Seat> {
        Some(Seat {
            calls: take(&self.calls, calls).await?,
            bytes: take(&self.requests, bytes).await?,
        })
    }

    pub async fn reserve_reply(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        take(&self.replies, bytes).await
    }
}

impl Seat {
    /// Takes out one call's room. Its request may be larger than the policy now allows.
    pub fn split(&mut self, bytes: usize) -> Option<Seat> {
        let bytes = bytes.min(self.bytes.num_permits());
        Some(Seat { calls: self.calls.split(1)?, bytes: self.bytes.split(bytes)? })
    }
}

async fn take(pool: &Arc<Semaphore>, count: usize) -> Option<OwnedSemaphorePermit> {
    pool.clone().acquire_many_owned(count.try_into().ok()?).await.ok()
}
