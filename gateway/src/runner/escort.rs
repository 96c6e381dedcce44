//! The last steps before a stored call is sent: keeping its order, and marking it as being sent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout, timeout_at};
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
/// A call that is admitted before one ahead of it may hold what that one needs, so after this long
/// it gives its turn back.
const OUT_OF_TURN: Duration = Duration::from_millis(250);

/// Calls that are admitted together connect and are marked together, yet are sent in order. Each
/// token is cancelled when its call is past that point, or will never get there.
#[derive(Default)]
pub struct Progress {
    pub admitted: CancellationToken,
    pub connected: CancellationToken,
    pub handed: CancellationToken,
    pub answered: CancellationToken,
    /// The window wants the call back.
    pub recall: CancellationToken,
}

pub struct Escort {
    pub shared: Arc<Shared>,
    pub call: StoredCall,
    pub progress: Arc<Progress>,
    /// What the provider asked for, if it throttled the call.
    pub wait: OnceLock<Duration>,
    /// The shelf did not say whether the call may be sent.
    pub shelf_failed: AtomicBool,
    patience: Duration,
    /// The calls that go before it, the nearest last.
    ahead: Vec<Arc<Progress>>,
    is_near_end: bool,
    place: OnceLock<Place>,
    /// From here on the shelf may have the call as being sent, so it cannot be called back.
    committed: AtomicBool,
    /// Held until the reply is stored.
    reply_room: OnceLock<Option<OwnedSemaphorePermit>>,
}

/// How things stood when the call was admitted.
struct Place {
    gives_head_start: bool,
    /// Its limits count on its being sent by then.
    lapses: Instant,
    upheavals: watch::Receiver<()>,
}

impl Escort {
    /// `is_near_end` says that its backlog is short.
    pub fn new(
        shared: Arc<Shared>,
        call: StoredCall,
        ahead: Vec<Arc<Progress>>,
        is_near_end: bool,
    ) -> Arc<Escort> {
        let (progress, wait, shelf_failed, place, committed, reply_room) = Default::default();
        let patience = shared.patience();
        Arc::new(Escort {
            shared,
            call,
            progress,
            wait,
            shelf_failed,
            patience,
            ahead,
            is_near_end,
            place,
            committed,
            reply_room,
        })
    }

    /// Ends if the call is called back while that is still possible.
    pub async fn recalled(&self) {
        self.progress.recall.cancelled().await;
        if self.committed.load(Ordering::SeqCst) {
            std::future::pending().await
        }
    }

    async fn all_ahead_are(&self, point: fn(&Progress) -> &CancellationToken) {
        for ahead in &self.ahead {
            point(ahead).cancelled().await;
        }
    }

    /// Waits for the calls ahead. Returns whether this one's admission is then still good.
    async fn follow(&self, place: &Place) -> bool {
        let Some(last) = self.ahead.last() else { return true };
        let in_order = async {
            timeout(OUT_OF_TURN, self.all_ahead_are(|call| &call.admitted)).await.ok()?;
            self.all_ahead_are(|call| &call.connected).await;
            if place.gives_head_start {
                last.handed.cancelled().await;
                let _ = timeout(HEAD_START, last.answered.cancelled()).await;
            }
            Some(())
        };
        // A pause may have begun while it waited.
        timeout_at(place.lapses, in_order).await == Ok(Some(()))
            && !place.upheavals.has_changed().unwrap_or(true)
    }
}

#[async_trait]
impl Courier for Escort {
    fn patience(&self) -> Duration {
        self.patience
    }

    fn admitted(&self, ask: &Ask) {
        self.place.get_or_init(|| Place {
            gives_head_start: self.is_near_end || ask.steady_gap() >= Some(SLOW_GAP),
            lapses: Instant::now() + ask.reach.saturating_sub(ask.margin),
            upheavals: self.shared.gateway.admission.upheavals(&ask.provider),
        });
        self.progress.admitted.cancel();
    }

    async fn hand_over(&self, repeatable: bool) -> bool {
        let Some(place) = self.place.get() else { return false };
        if !self.follow(place).await || self.progress.recall.is_cancelled() {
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
        self.all_ahead_are(|call| &call.handed).await;
        self.progress.handed.cancel();
        true
    }

    fn answered(&self) {
        // Otherwise it is about to be planned again, or to make way.
        if self.progress.handed.is_cancelled() {
            self.progress.answered.cancel();
        }
    }

    async fn make_room(&self, bytes: usize) {
        let room = self.shared.seats.reserve_reply(bytes).await;
        self.reply_room.get_or_init(|| room);
    }

    fn throttled(&self, wait: Option<Duration>) {
        self.wait.get_or_init(|| wait.unwrap_or_default());
    }
}
