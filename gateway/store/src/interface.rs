//! What both stores offer to admission.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outpace_core::budget::{
    Availability, BatchBlocks, Charge, Correction, Meter, PauseState, PauseUpdate, Recovery,
    Resource, Taken,
};
use outpace_core::learn::Learned;
use outpace_core::model::{
    BudgetKey, BudgetRequest, Claim, Incident, Limit, Name, Partition, PauseKey, PolicySummary,
    Scope, Time,
};
use smallvec::SmallVec;

use crate::learners::{Learner, Learners};

/// Spend in a window of at most this length is not made durable. So after a crash, or when Redis
/// fails, such a window counts as full.
pub(crate) const SHORT_WINDOW: Duration = Duration::from_secs(10);

/// Each claim is counted under its own `key`. That is in the request's partition, or in that of
/// the top-level limits.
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

    /// How many calls [`Store::take_in_order`] can decide in one round trip.
    fn max_batch(&self) -> usize {
        1
    }

    /// Does [`Store::take_waiting`] for one call after another, but skips those that must stay
    /// behind a call that it has blocked. It may stop at any call after the first. An error is the
    /// first call's.
    ///
    /// The next batch will come no sooner than `round_trip` from now. Under a rate, a store may
    /// admit the calls that are due by then, each with its [`Decision::delay`].
    async fn take_in_order(
        &self,
        calls: &[WaitingCall],
        _round_trip: Duration,
    ) -> StoreResult<Vec<Decision>> {
        let (mut decisions, mut blocks) = (Vec::new(), BatchBlocks::default());
        for (index, call) in calls.iter().enumerate() {
            let Some(request) = blocks.request_for(&call.request) else { continue };
            let outcome = match self.take_waiting(&request, call.max_wait).await {
                Ok(outcome) => outcome,
                Err(error) if index == 0 => return Err(error),
                Err(_) => break,
            };
            if let TakeOutcome::Blocked(availability) = &outcome {
                blocks.add(&call.request, availability);
            }
            decisions.push(Decision { index, outcome, delay: Duration::ZERO });
        }
        Ok(decisions)
    }

    /// Whether the call could go now. Spends nothing.
    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability>;

    /// What the call's limits have left, as far as can be told without a round trip.
    async fn estimate(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        self.peek(request).await
    }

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
        (name, _limit): (&Name, &Limit),
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<bool> {
        self.meters(partition, name, None, visit).await.map(|()| false)
    }

    /// Forgets the provider's counts of one limit in `scopes`. Returns once that would survive a crash.
    async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()>;

    fn learners(&self) -> &Arc<Learners>;

    /// The learner of `key`, which is made if there is none. A limit keeps at most `max_scopes`.
    fn learner(&self, key: &BudgetKey, max_scopes: usize) -> Learner {
        let (learner, dropped) = self.learners().open(key, max_scopes);
        if !dropped.is_empty() {
            self.delete_learned(&key.partition, &key.limit, dropped);
        }
        learner
    }

    /// Stores what the learner of `key` now knows, and tells the other nodes. It returns at once, but
    /// the key's meter counts under the new limit before any later operation.
    fn save_learned(&self, key: &BudgetKey, learned: Learned, max_scopes: usize);

    fn delete_learned(&self, partition: &Partition, limit: &Name, scopes: Vec<Scope>);

    /// The time on the store's clock. All times in meters and pauses are on that clock.
    fn now(&self) -> Time;

    /// Returns at once, and writes the incident in the background.
    fn record(&self, incident: Incident);

    /// Newest first, starting after the id `before`.
    async fn incidents(&self, before: Option<&str>, limit: usize) -> StoreResult<Vec<Incident>>;

    /// What is wrong with the store now, if anything.
    fn trouble(&self) -> Option<String>;

    /// What an operator should change in a store that works.
    fn warning(&self) -> Option<String> {
        None
    }

    /// Has `listener` called for what other nodes change. Only the first listener is kept.
    fn listen(&self, _listener: Listener) {}

    /// Tells the store of a policy, before any call is planned under it. From then on the store
    /// counts by `limits`, even for calls that bring an earlier policy's.
    fn set_policy(&self, policy: PolicySummary, limits: CurrentLimits);

    /// `None` for a store that is not shared.
    fn peers(&self) -> Option<Peers> {
        None
    }

    /// How many nodes share the store.
    fn nodes(&self) -> usize {
        1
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

    /// As [`Reservation::revise`], for a grant that never reached its call. So the store itself wakes
    /// this node's calls that wait for what it frees.
    fn give_back(
        &mut self,
        request: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        self.revise(request, corrections, updates);
    }
}

#[derive(Clone)]
pub struct WaitingCall {
    pub request: Arc<BudgetRequest>,
    /// How much longer the call will wait.
    pub max_wait: Duration,
}

/// What became of the call at `index` in a batch.
pub struct Decision {
    pub index: usize,
    pub outcome: TakeOutcome,
    /// How long an admitted call must wait before it goes.
    pub delay: Duration,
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
    /// The request as it was admitted, if that was under a limit of a newer policy or of another
    /// node's.
    pub request: Option<Arc<BudgetRequest>>,
    pub reservation: Box<dyn Reservation>,
}

/// The limits of the policy in force. The default is for a store that has been told of none.
#[derive(Clone, Default)]
pub struct CurrentLimits(Option<Arc<LimitLookup>>);

type LimitLookup = dyn Fn(&BudgetKey) -> Option<Arc<Limit>> + Send + Sync;

pub type Listener = Box<dyn Fn(StoreEvent) + Send + Sync>;

/// A change that this node's calls did not make.
#[derive(Debug, PartialEq)]
pub enum StoreEvent {
    /// A call that is blocked on this resource may now fit. With `None`, any blocked call may.
    Freed(Partition, Option<Resource>),
    PauseChanged(PauseKey),
    /// The store has failed or come back, or another node has, so anything may have changed.
    ConnectionChanged,
}

/// The nodes that share a store, this one included, and how many policies and secrets they have.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Peers {
    pub nodes: usize,
    pub policies: usize,
    pub secrets: usize,
    /// This node's secret is not that of the others, so it refuses calls that they would serve.
    #[serde(skip)]
    pub has_wrong_secret: bool,
    /// Nodes of an earlier release are using the store, so this one refuses calls.
    #[serde(skip)]
    pub awaits_upgrade: bool,
}

#[derive(Clone, Debug, Default, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

pub type StoreResult<T> = Result<T, StoreError>;

impl CurrentLimits {
    pub fn new(lookup: impl Fn(&BudgetKey) -> Option<Arc<Limit>> + Send + Sync + 'static) -> Self {
        CurrentLimits(Some(Arc::new(lookup)))
    }

    /// The same limits, with the amounts that have been learned.
    pub(crate) fn with_learned(self, learners: &Arc<Learners>) -> CurrentLimits {
        let Some(declared) = self.0 else { return self };
        let learners = learners.clone();
        CurrentLimits::new(move |key| Some(learners.limit(key, &declared(key)?)))
    }

    /// `None` with no policy, and for a limit that the policy no longer has.
    pub(crate) fn of(&self, key: &BudgetKey) -> Option<Arc<Limit>> {
        self.0.as_ref()?(key)
    }

    /// As [`CurrentLimits::of`], but with no policy it is the claim's own.
    pub(crate) fn for_claim(&self, claim: &Claim) -> Option<Arc<Limit>> {
        self.0.as_ref().map_or_else(|| Some(claim.limit.clone()), |lookup| lookup(&claim.key))
    }
}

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

/// The limit's window, if that is no longer than [`SHORT_WINDOW`]. An open limit is never full.
pub(crate) fn short_window(limit: &Limit) -> Option<Duration> {
    limit.window().filter(|window| *window <= SHORT_WINDOW && !limit.is_open())
}
