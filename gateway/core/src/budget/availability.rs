use std::time::Duration;

use smallvec::SmallVec;

use super::{PauseBlock, PauseReason};
use crate::model::{Amount, BudgetRequest, Claim, Name, Reason, Scope};

/// Where a call stands with all its limits and pauses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Availability {
    /// One for each claim, in order.
    pub limits: SmallVec<[LimitStatus; 2]>,
    /// The gates that are shut, by their place in the ask.
    pub pauses: Vec<(usize, PauseBlock)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitStatus {
    /// What this caller may still spend.
    pub remaining: Amount,
    /// Until more comes.
    pub reset: Duration,
    /// `None` if the call fits.
    pub wait: Option<Wait>,
}

/// Sorts the wait that matters most last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// Until another call ends, which may be at any moment. Ask again after the given time even
    /// without word of that.
    Unknown(Option<Duration>),
    AtLeast(Duration),
}

/// What a call can be blocked on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Limit(Name, Scope),
    Pause(Scope),
}

/// The one thing that holds a call up longest.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub resource: Resource,
    pub wait: Wait,
    pub reason: Reason,
}

impl Availability {
    pub fn is_clear(&self, request: &BudgetRequest) -> bool {
        self.pauses.is_empty() && self.violated(request).next().is_none()
    }

    /// The enforced limits that have no room, with their place in the ask.
    pub fn violated(&self, request: &BudgetRequest) -> impl Iterator<Item = (usize, Wait)> {
        let waits = request.claims.iter().zip(&self.limits).enumerate();
        waits.filter_map(|(at, (claim, standing))| {
            Some((at, standing.wait.filter(|_| claim.limit.enforce)?))
        })
    }

    pub fn block(&self, request: &BudgetRequest) -> Option<Block> {
        let limits =
            self.violated(request).map(|(at, wait)| (wait, Resource::limit(&request.claims[at])));
        let gate = |(at, stop): &(usize, PauseBlock)| {
            (stop.wait, Resource::Pause(request.pause_scopes[*at].clone()))
        };
        let exhausted = self.pauses.iter().find(|(_, stop)| stop.why == PauseReason::Exhausted);
        let (wait, resource) = match exhausted {
            Some(stop) => gate(stop),
            None => limits.chain(self.pauses.iter().map(gate)).max_by_key(|(wait, _)| *wait)?,
        };
        let reason = match (exhausted, self.pauses.is_empty()) {
            (Some(_), _) => Reason::Exhausted,
            (None, false) => Reason::Paused,
            (None, true) => Reason::Limit,
        };
        Some(Block { resource, wait, reason })
    }

    /// The least that the call must wait, as far as is known.
    pub fn longest_wait(&self, request: &BudgetRequest) -> Duration {
        let stops = self.pauses.iter().map(|(_, stop)| stop.wait);
        let waits = self.violated(request).map(|(_, wait)| wait).chain(stops);
        waits.map(Wait::proven).max().unwrap_or_default()
    }
}

impl Resource {
    pub fn limit(claim: &Claim) -> Resource {
        Resource::Limit(claim.key.limit.clone(), claim.key.scope.clone())
    }

    pub fn all_of(request: &BudgetRequest) -> impl Iterator<Item = Resource> {
        let gates = request.pause_scopes.iter().cloned().map(Resource::Pause);
        request.claims.iter().map(Resource::limit).chain(gates)
    }
}

impl Wait {
    pub fn proven(self) -> Duration {
        match self {
            Wait::AtLeast(wait) => wait,
            Wait::Unknown(_) => Duration::ZERO,
        }
    }

    pub fn ask_again_after(self) -> Option<Duration> {
        match self {
            Wait::AtLeast(wait) => Some(wait),
            Wait::Unknown(wait) => wait,
        }
    }
}

impl Block {
    /// Whether a call that may still wait for `max_wait` is to be refused now.
    pub fn outlasts(&self, max_wait: Duration) -> bool {
        self.reason == Reason::Exhausted || self.wait.proven() > max_wait
    }
}
