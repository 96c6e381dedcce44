//! The last steps before a stored call is sent: keeping its order, and marking it as being sent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::lane::Lane;
use super::rota::Shared;
use super::seats::Room;
use crate::deferred::StoredCall;
use crate::proxy::Courier;
use outpace_core::model::{Amount, BudgetRequest, Kind};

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

/// A call's place among the others of its backlog.
pub struct Convoy {
    pub lane: Arc<Lane>,
    /// [`Lane::setbacks`], from before the call was read.
    pub setbacks: watch::Receiver<()>,
    /// The calls that go before it, the nearest last.
    pub ahead: Vec<Arc<Progress>>,
    /// The backlog is short.
    pub is_near_end: bool,
}

pub struct Escort {
    pub shared: Arc<Shared>,
    pub call: StoredCall,
    pub convoy: Convoy,
    pub progress: Arc<Progress>,
    /// What the provider asked for, if it throttled the call.
    pub wait: OnceLock<Duration>,
    /// The shelf did not say whether the call may be sent.
    pub shelf_failed: AtomicBool,
    max_wait: Duration,
    place: OnceLock<Place>,
    /// From here on the shelf may have the call as being sent, so it cannot be called back.
    committed: AtomicBool,
    /// Both are held until the result is stored.
    baton: OnceLock<OwnedMutexGuard<()>>,
    reply_room: Mutex<Vec<Room>>,
}

/// How things stood when the call was admitted.
struct Place {
    /// Its limits allow one call at a time.
    goes_alone: bool,
    gives_head_start: bool,
    /// Its limits count on its being sent by then.
    lapses: Instant,
    pause_or_policy_changes: watch::Receiver<()>,
}

impl Escort {
    pub fn new(shared: Arc<Shared>, call: StoredCall, convoy: Convoy) -> Arc<Escort> {
        let (progress, wait, shelf_failed, place, committed, baton, reply_room) =
            Default::default();
        let max_wait = shared.max_wait();
        Arc::new(Escort {
            shared,
            call,
            convoy,
            progress,
            wait,
            shelf_failed,
            max_wait,
            place,
            committed,
            baton,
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
        for ahead in &self.convoy.ahead {
            point(ahead).cancelled().await;
        }
    }

    /// Waits for the calls ahead. Returns whether this one's admission is then still good.
    async fn follow(&self, place: &Place) -> bool {
        let Convoy { lane, setbacks, ahead, .. } = &self.convoy;
        let in_order = async {
            timeout(OUT_OF_TURN, self.all_ahead_are(|call| &call.admitted)).await.ok()?;
            self.all_ahead_are(|call| &call.connected).await;
            if place.goes_alone {
                self.baton.set(lane.baton.clone().lock_owned().await).ok()?;
            } else if let Some(last) = ahead.last().filter(|_| place.gives_head_start) {
                last.handed.cancelled().await;
                let _ = timeout(HEAD_START, last.answered.cancelled()).await;
            }
            Some(())
        };
        let is_marked = |news: &watch::Receiver<()>| news.has_changed().unwrap_or(true);
        // A pause may have begun while it waited.
        timeout_at(place.lapses, in_order).await == Ok(Some(()))
            && !is_marked(setbacks)
            && (ahead.is_empty() || !is_marked(&place.pause_or_policy_changes))
    }
}

#[async_trait]
impl Courier for Escort {
    fn max_wait(&self) -> Duration {
        self.max_wait
    }

    fn admitted(&self, budget_request: &BudgetRequest) {
        self.place.get_or_init(|| Place {
            goes_alone: budget_request.claims.iter().map(|claim| &claim.limit).any(|limit| {
                limit.enforce
                    && limit.kind == Kind::Concurrency
                    && limit.capacity == Amount::whole(1)
            }),
            gives_head_start: self.convoy.is_near_end
                || budget_request.steady_gap() >= Some(SLOW_GAP),
            lapses: Instant::now() + budget_request.reach.saturating_sub(budget_request.margin),
            pause_or_policy_changes: self
                .shared
                .gateway
                .admission
                .pause_or_policy_changes(&budget_request.partition),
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

    fn find_room(&self, bytes: usize) -> bool {
        let room = self.shared.seats.replies.try_take(bytes);
        room.map(|room| self.reply_room.lock().push(room)).is_some()
    }

    async fn await_room(&self, bytes: usize) {
        let room = self.shared.seats.rest_of_replies.take(bytes).await;
        self.reply_room.lock().extend(room);
    }

    fn throttled(&self, wait: Option<Duration>) {
        self.wait.get_or_init(|| wait.unwrap_or_default());
    }
}
