//! The last steps before a stored call is sent: keeping its order, and marking it as being sent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::rota::Shared;
use crate::deferred::StoredCall;
use crate::model::Ask;
use crate::proxy::Courier;

/// Calls that leave together on several connections can arrive in any order. So where there is
/// time to spare, a call waits this long for the reply to the one before.
const HEAD_START: Duration = Duration::from_millis(20);
/// Calls that their limits space this far apart have that time.
const SLOW_GAP: Duration = Duration::from_millis(50);

/// The progress of the call of a window that was admitted last.
#[derive(Clone, Default)]
pub struct Convoy(Arc<Mutex<Option<Progress>>>);

/// Calls that are admitted together connect and are marked together, yet are sent in order. Each
/// token is cancelled when its call is past that point, or will never get there.
#[derive(Clone, Default)]
pub struct Progress {
    pub connected: CancellationToken,
    pub handed: CancellationToken,
    pub answered: CancellationToken,
}

pub struct Escort {
    pub shared: Arc<Shared>,
    pub call: StoredCall,
    pub progress: Progress,
    /// What the provider asked for, if it throttled the call.
    pub wait: OnceLock<Duration>,
    /// The shelf did not say whether the call may be sent.
    pub shelf_failed: AtomicBool,
    patience: Duration,
    convoy: Convoy,
    is_near_end: bool,
    place: OnceLock<Place>,
    recall: CancellationToken,
    /// From here on the shelf may have the call as being sent, so it cannot be called back.
    committed: AtomicBool,
}

/// How things stood when the call was admitted.
struct Place {
    ahead: Option<Progress>,
    gives_head_start: bool,
    upheavals: watch::Receiver<()>,
}

impl Escort {
    /// `is_near_end` says that its backlog is short.
    pub fn new(
        shared: Arc<Shared>,
        call: StoredCall,
        convoy: Convoy,
        recall: CancellationToken,
        is_near_end: bool,
    ) -> Arc<Escort> {
        let (progress, wait, shelf_failed, place, committed) = Default::default();
        let patience = shared.patience();
        Arc::new(Escort {
            shared,
            call,
            progress,
            wait,
            shelf_failed,
            patience,
            convoy,
            is_near_end,
            place,
            recall,
            committed,
        })
    }

    /// Ends if the call is called back while that is still possible.
    pub async fn recalled(&self) {
        self.recall.cancelled().await;
        if self.committed.load(Ordering::SeqCst) {
            std::future::pending().await
        }
    }
}

#[async_trait]
impl Courier for Escort {
    fn patience(&self) -> Duration {
        self.patience
    }

    fn admitted(&self, ask: &Ask) {
        self.place.get_or_init(|| Place {
            ahead: self.convoy.0.lock().replace(self.progress.clone()),
            gives_head_start: self.is_near_end || ask.steady_gap() >= Some(SLOW_GAP),
            upheavals: self.shared.gateway.admission.upheavals(&ask.provider),
        });
    }

    async fn hand_over(&self, repeatable: bool) -> bool {
        let Some(Place { ahead, gives_head_start, upheavals }) = self.place.get() else {
            return false;
        };
        if let Some(ahead) = ahead.as_ref().filter(|ahead| !ahead.answered.is_cancelled()) {
            ahead.connected.cancelled().await;
            if *gives_head_start {
                ahead.handed.cancelled().await;
                let _ = timeout(HEAD_START, ahead.answered.cancelled()).await;
            }
        }
        // A pause may have begun while it waited, so it asks for its turn again.
        if ahead.is_some() && upheavals.has_changed().unwrap_or(true) {
            return false;
        }
        if self.recall.is_cancelled() {
            return false;
        }
        self.committed.store(true, Ordering::SeqCst);
        self.progress.connected.cancel();
        let deferred = &self.shared.gateway.deferred;
        let begun = deferred.shelf.begin(&self.call, repeatable, deferred.now()).await;
        self.shelf_failed.store(begun.is_err(), Ordering::SeqCst);
        if !begun.unwrap_or(false) {
            return false;
        }
        if let Some(ahead) = ahead {
            ahead.handed.cancelled().await;
        }
        self.progress.handed.cancel();
        true
    }

    fn answered(&self) {
        // Otherwise it is about to be planned again, or to make way.
        if self.progress.handed.is_cancelled() {
            self.progress.answered.cancel();
        }
    }

    fn throttled(&self, wait: Option<Duration>) {
        self.wait.get_or_init(|| wait.unwrap_or_default());
    }
}
