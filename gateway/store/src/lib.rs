//! Where spend, pauses and incidents are kept. A store makes the steps of `budget` atomic and
//! lasting; it decides nothing itself.

mod embedded;
pub mod redis;
pub mod sqlite;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use smallvec::SmallVec;

pub use self::redis::Redis;
pub use embedded::Embedded;

use outpace_core::budget::{
    Availability, Charge, Correction, Meter, PauseState, PauseUpdate, Recovery, Resource,
};
use outpace_core::model::{BudgetRequest, Incident, Name, Partition, PolicySummary, Scope, Time};

/// A window this short is not kept safe. After a crash, or without a shared store, it counts as
/// full.
const SHORT_WINDOW: Duration = Duration::from_secs(10);

#[async_trait]
pub trait Store: Send + Sync {
    /// Takes from all the call's limits, or from none.
    async fn take(&self, request: &Arc<BudgetRequest>) -> Result<TakeOutcome, StoreError>;

    /// As [`Store::take`], for a call that will wait this much longer. If it is blocked, it gets a
    /// place among other nodes' calls, and [`News`] when there may be room.
    async fn take_waiting(
        &self,
        request: &Arc<BudgetRequest>,
        _: Duration,
    ) -> Result<TakeOutcome, StoreError> {
        self.take(request).await
    }

    /// Where the call stands. Spends nothing.
    async fn peek(&self, request: &BudgetRequest) -> Result<Availability, StoreError>;

    /// Returns the gate as it then stands, once that would outlast a crash.
    async fn order(
        &self,
        provider: &Partition,
        scope: &Scope,
        order: PauseUpdate,
    ) -> Result<PauseState, StoreError>;

    /// Every gate that still matters, with its provider and scope.
    async fn gates(&self) -> Result<Vec<(Partition, Scope, PauseState)>, StoreError>;

    /// Shows `visit` every meter of one limit, or only those of the `only` scopes.
    async fn meters(
        &self,
        provider: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> Result<(), StoreError>;

    /// The time on the store's clock, which is the one that meters and gates are in.
    fn now(&self) -> Time;

    /// Off the caller's path.
    fn record(&self, incident: Incident);

    /// Newest first, starting after the id `before`.
    async fn incidents(
        &self,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Incident>, StoreError>;

    /// What is wrong with the store now, if anything.
    fn trouble(&self) -> Option<String>;

    /// Has `listener` told what other nodes change. There is one listener.
    fn listen(&self, _listener: Listener) {}

    /// This policy is now in force.
    fn follow(&self, _policy: PolicySummary) {}

    /// For whatever else nodes keep together. `None` for a store that is not shared.
    fn shared(self: Arc<Self>) -> Option<Arc<Redis>> {
        None
    }

    /// `None` for a store that is not shared.
    fn peers(&self) -> Option<Peers> {
        None
    }

    /// Writes out all state, so that the next start forfeits nothing.
    async fn close(&self) -> Result<(), StoreError>;
}

/// The store's side of one admitted call.
#[async_trait]
pub trait Reservation: Send + Sync {
    /// Whether [`Reservation::recorded`] has anything to wait for.
    fn is_pending(&self) -> bool;

    /// Waits until the spend would outlast a crash.
    async fn recorded(&mut self) -> Result<(), StoreError>;

    /// Applies `changes` to claims and `orders` to gates, each by its place in the ask. It never
    /// waits; if it is lost, more stays counted than need be.
    fn revise(
        &mut self,
        request: &BudgetRequest,
        changes: &[(usize, Correction)],
        orders: &[(usize, PauseUpdate)],
    );
}

pub enum TakeOutcome {
    Granted(Grant),
    Blocked(Availability),
}

impl TakeOutcome {
    fn into_outlook(self) -> Availability {
        match self {
            TakeOutcome::Blocked(availability)
            | TakeOutcome::Granted(Grant { availability, .. }) => availability,
        }
    }
}

pub struct Grant {
    /// On the store's clock.
    pub at: Time,
    /// One for each claim.
    pub holds: SmallVec<[Charge; 2]>,
    /// The gates at which the call is part of a recovery.
    pub passes: Vec<(usize, Recovery)>,
    /// After the take. A wait in it is that of a limit which is not enforced.
    pub availability: Availability,
    /// Some claim went to the meter that the scopes past `max_scopes` share.
    pub overflowed: bool,
    /// The call as it was admitted, if that was under a limit of another node's policy.
    pub request: Option<Arc<BudgetRequest>>,
    pub reservation: Box<dyn Reservation>,
}

pub type Listener = Box<dyn Fn(News) + Send + Sync>;

/// A change that this node's calls did not make. The names are providers'.
pub enum News {
    /// The resource may have room, or with `None` any may.
    Room(Partition, Option<Resource>),
    Pause(Partition, Scope),
    /// The store has failed or come back.
    Anything,
}

/// The nodes that share a store, this one included, and how many policies and secrets they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Peers {
    pub nodes: usize,
    pub policies: usize,
    pub secrets: usize,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);
