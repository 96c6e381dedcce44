//! What both stores offer to admission.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outpace_core::budget::{
    Availability, Charge, Correction, Meter, PauseState, PauseUpdate, Recovery, Resource, Taken,
};
use outpace_core::model::{
    BudgetRequest, Incident, Limit, Name, Partition, PauseKey, PolicySummary, Scope, Time,
};
use smallvec::SmallVec;

/// Spend in a window of at most this length is not made durable. So after a crash, or when Redis
/// fails, such a window counts as full.
pub(crate) const SHORT_WINDOW: Duration = Duration::from_secs(10);

/// Each claim is counted under its own `key`. On Redis one run of the script covers one partition,
/// so there all of a request's claims must be in the request's partition.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// Takes from all the call's limits, or from none.
    async fn take(&self, request: &Arc<BudgetRequest>) -> StoreResult<TakeOutcome>;

    /// As [`Store::take`], for a call that will wait up to `max_wait` longer. If it is blocked, this
    /// node gets a turn among the nodes that wait, and a [`StoreEvent`] when the call may fit.
    async fn take_waiting(
        &self,
        request: &Arc<BudgetRequest>,
        _max_wait: Duration,
    ) -> StoreResult<TakeOutcome> {
        self.take(request).await
    }

    /// Whether the call could go now. Spends nothing.
    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability>;

    /// Returns the new state, once it would survive a crash.
    async fn update_pause(&self, key: &PauseKey, update: PauseUpdate) -> StoreResult<PauseState>;

    /// Every pause that has not been forgotten. Some may have ended.
    async fn pauses(&self) -> StoreResult<Vec<(PauseKey, PauseState)>>;

    /// Calls `visit` with every meter of one limit, or with those of the `only` scopes. `limit` is
    /// the limit's identity, as in a `BudgetKey`.
    async fn meters(
        &self,
        partition: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()>;

    /// As [`Store::meters`] for every scope, but quick with any number of them. Where reading a meter
    /// is slow, `visit` gets an estimate of it. Returns whether it did.
    async fn estimate_meters(
        &self,
        partition: &Partition,
        limit: &Limit,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<bool> {
        self.meters(partition, &limit.name, None, visit).await.map(|()| false)
    }

    /// The time on the store's clock. All times in meters and pauses are on that clock.
    fn now(&self) -> Time;

    /// Returns at once, and writes the incident in the background.
    fn record(&self, incident: Incident);

    /// Newest first, starting after the id `before`.
    async fn incidents(&self, before: Option<&str>, limit: usize) -> StoreResult<Vec<Incident>>;

    /// What is wrong with the store now, if anything.
    fn trouble(&self) -> Option<String>;

    /// Has `listener` called for what other nodes change. Only the first listener is kept.
    fn listen(&self, _listener: Listener) {}

    /// Tells the store which policy is now in force on this node.
    fn set_policy(&self, _policy: PolicySummary) {}

    /// `None` for a store that is not shared.
    fn peers(&self) -> Option<Peers> {
        None
    }

    /// Writes out all state, so that the next start need not count anything extra as spent.
    async fn close(&self) -> StoreResult<()>;
}

/// The store's side of one admitted call.
#[async_trait]
pub trait Reservation: Send + Sync {
    /// Whether [`Reservation::recorded`] has anything to wait for.
    fn is_pending(&self) -> bool {
        false
    }

    /// Waits until the spend would survive a crash.
    async fn recorded(&mut self) -> StoreResult<()> {
        Ok(())
    }

    /// Applies `corrections` by index in the request's claims, and `updates` by index in its pause
    /// scopes. It never waits. If a correction is lost, more stays counted than need be.
    fn revise(
        &mut self,
        request: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    );
}

pub enum TakeOutcome {
    Granted(Grant),
    Blocked(Availability),
}

pub struct Grant {
    /// When the call was admitted, on the store's clock.
    pub at: Time,
    /// One for each claim.
    pub charges: SmallVec<[Charge; 2]>,
    /// The pauses whose recovery the call is part of, by index in the request's `pause_scopes`.
    pub recoveries: Vec<(usize, Recovery)>,
    /// What is left after the take. A wait in it is that of a limit which is not enforced.
    pub availability: Availability,
    /// Some claim went to the meter that the scopes past `max_scopes` share.
    pub overflowed: bool,
    /// The request as it was admitted, if that was under a limit of another node's policy.
    pub request: Option<Arc<BudgetRequest>>,
    pub reservation: Box<dyn Reservation>,
}

pub type Listener = Box<dyn Fn(StoreEvent) + Send + Sync>;

/// A change that this node's calls did not make.
#[derive(Debug, PartialEq)]
pub enum StoreEvent {
    /// A call that is blocked on this resource may now fit. With `None`, any blocked call may.
    Freed(Partition, Option<Resource>),
    PauseChanged(PauseKey),
    /// The store has failed or come back, so anything may have changed.
    ConnectionChanged,
}

/// The nodes that share a store, this one included, and how many policies and secrets they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Peers {
    pub nodes: usize,
    pub policies: usize,
    pub secrets: usize,
}

#[derive(Clone, Debug, Default, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

pub type StoreResult<T> = Result<T, StoreError>;

impl TakeOutcome {
    pub(crate) fn into_availability(self) -> Availability {
        match self {
            TakeOutcome::Blocked(availability) => availability,
            TakeOutcome::Granted(grant) => grant.availability,
        }
    }
}

impl Grant {
    pub(crate) fn new(
        at: Time,
        availability: Availability,
        Taken { charges, recoveries }: Taken,
        overflowed: bool,
        reservation: Box<dyn Reservation>,
    ) -> Grant {
        Grant { at, charges, recoveries, availability, overflowed, request: None, reservation }
    }
}

/// The limit's window, if that is no longer than [`SHORT_WINDOW`].
pub(crate) fn short_window(limit: &Limit) -> Option<Duration> {
    limit.window().filter(|window| *window <= SHORT_WINDOW)
}
