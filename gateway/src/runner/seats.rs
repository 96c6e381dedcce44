//! Bounds how many of one provider's stored calls are in memory, and the bytes of the large ones.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Held until it is dropped.
pub type Room = OwnedSemaphorePermit;

pub struct Seats {
    /// For the calls in windows and those in flight.
    pub calls: Pool,
    pub requests: Pool,
    /// Taken as replies come.
    pub replies: Pool,
    /// Once that is full, a reply takes all that it may still need from here. Replies that each
    /// waited for a little more could wait for ever.
    pub rest_of_replies: Pool,
}

pub struct Pool(Arc<Semaphore>);

/// What one call holds while it is in memory.
pub struct Seat {
    pub _call: Room,
    pub _request: Option<Room>,
}

impl Default for Seats {
    fn default() -> Seats {
        let pool = |size| Pool(Arc::new(Semaphore::new(size)));
        Seats {
            calls: pool(1536),
            requests: pool(128 << 20),
            replies: pool(96 << 20),
            rest_of_replies: pool(32 << 20),
        }
    }
}

impl Pool {
    pub async fn take(&self, count: usize) -> Option<Room> {
        self.0.clone().acquire_many_owned(count.try_into().ok()?).await.ok()
    }

    pub fn try_take(&self, count: usize) -> Option<Room> {
        self.0.clone().try_acquire_many_owned(count.try_into().ok()?).ok()
    }
}
