//! What one provider's windows and attempts share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use outpace_core::model::Time;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::memory::Memory;
use crate::deferred::service::Deferred;
use crate::proxy::Gateway;

/// How soon a step is tried again after the store failed.
pub const STORE_RETRY: Duration = Duration::from_secs(1);
const MAX_CALLS_PER_WINDOW: usize = 64;
const MAX_CALLS_IN_ALL_WINDOWS: usize = 512;
/// A call joins the admission queue only if its turn may come within this long. A waiting call
/// blocks later ones that need the same limit, which it must not do to live calls for hours.
const MAX_WAIT: Duration = Duration::from_secs(90);
/// While other backlogs wait for a window or for memory, a window stays open for only this long.
const TIME_SLICE: Duration = Duration::from_secs(2);

pub struct Context {
    pub gateway: Arc<Gateway>,
    pub deferred: Arc<Deferred>,
    pub memory: Memory,
    /// A stop waits for these.
    pub tasks: TaskTracker,
    pub stop: CancellationToken,
    pub open_windows: AtomicUsize,
    /// Some backlog waits for a window, or has lately waited for memory.
    is_contended: watch::Sender<bool>,
    short_of_memory_until: Mutex<Time>,
}

impl Context {
    pub fn new(
        gateway: Arc<Gateway>,
        deferred: Arc<Deferred>,
        stop: CancellationToken,
        tasks: TaskTracker,
    ) -> Arc<Context> {
        Arc::new(Context {
            gateway,
            deferred,
            memory: Memory::default(),
            tasks,
            stop,
            open_windows: AtomicUsize::new(0),
            is_contended: watch::Sender::new(false),
            short_of_memory_until: Mutex::new(Time::ZERO),
        })
    }

    /// How many calls a window may hold.
    pub fn window_size(&self) -> usize {
        let windows = self.open_windows.load(Ordering::Relaxed).max(1);
        (MAX_CALLS_IN_ALL_WINDOWS / windows).min(MAX_CALLS_PER_WINDOW)
    }

    /// How long a call may wait in the admission queue.
    pub fn max_wait(&self) -> Duration {
        if *self.is_contended.borrow() { TIME_SLICE } else { MAX_WAIT }
    }

    /// Returns when a window that opens now must close so that other backlogs can have one.
    pub async fn end_of_time_slice(&self) {
        tokio::time::sleep(TIME_SLICE).await;
        let _ = self.is_contended.subscribe().wait_for(|is_contended| *is_contended).await;
    }

    /// There is no memory for a request. Calls whose turn is far off may be holding it, so windows
    /// get time slices for a while.
    pub fn note_memory_shortage(&self) {
        *self.short_of_memory_until.lock() = self.gateway.clock.now() + MAX_WAIT;
        self.set_contended(true);
    }

    pub fn set_contended(&self, backlogs_wait: bool) {
        self.is_contended.send_if_modified(|was| {
            let is = backlogs_wait || self.gateway.clock.now() < *self.short_of_memory_until.lock();
            std::mem::replace(was, is) != is
        });
    }
}
