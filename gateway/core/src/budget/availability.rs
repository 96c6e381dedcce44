//! Whether a call can go now, and if not, what blocks it and for how long.

use std::time::Duration;

use serde::Deserialize;
use smallvec::SmallVec;

use super::Micros;
use crate::model::{Amount, BudgetRequest, Claim, Name, Reason, Scope};

/// The status of all of a call's limits and pauses.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Availability {
    /// One for each claim, in order.
    pub limits: SmallVec<[LimitStatus; 2]>,
    /// The pauses that block the call, by index in the request's `pause_scopes`.
    pub pauses: Vec<(usize, PauseBlock)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct LimitStatus {
    /// What this caller may still spend.
    pub remaining: Amount,
    /// How long until more becomes available.
    #[serde(with = "Micros")]
    pub reset: Duration,
    /// `None` if the call fits.
    #[serde(default)]
    pub wait: Option<Wait>,
    /// The wait comes from the provider's count, and not from what the gateway has counted.
    #[serde(default)]
    pub observed: bool,
}

/// Why a paused scope blocks a call, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct PauseBlock {
    pub reason: PauseReason,
    pub wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseReason {
    Exhausted,
    Operator,
    Held,
    Throttled,
    Probing,
    Ramping,
}

/// Waits sort by length, and any known wait sorts after any unknown one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "WireWait")]
pub enum Wait {
    /// Until another call ends, which may be at any moment. If there is a duration, check again
    /// after it even if no call has ended.
    Unknown(Option<Duration>),
    AtLeast(Duration),
}

/// A [`Wait`] as the Redis scripts give it.
#[derive(Deserialize)]
struct WireWait {
    known: bool,
    span: Option<Micros>,
}

/// What a call can be blocked on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Limit(Name, Scope),
    Pause(Scope),
}

/// The limit or pause that blocks a call longest.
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

    /// The enforced limits in which the call does not fit, by index in the request's claims.
    pub fn violated(&self, request: &BudgetRequest) -> impl Iterator<Item = (usize, Wait)> {
        let waits = request.claims.iter().zip(&self.limits).enumerate();
        waits.filter_map(|(index, (claim, status))| {
            Some((index, status.wait.filter(|_| claim.limit.enforce)?))
        })
    }

    pub fn block(&self, request: &BudgetRequest) -> Option<Block> {
        let limit = |index: usize| Resource::limit(&request.claims[index]);
        let limits = self.violated(request).map(|(index, wait)| (wait, limit(index)));
        let paused = |(index, block): &(usize, PauseBlock)| {
            (block.wait, Resource::Pause(request.pause_scopes[*index].clone()))
        };
        let exhausted =
            self.pauses.iter().find(|(_, block)| block.reason == PauseReason::Exhausted);
        let (wait, resource) = match exhausted {
            Some(block) => paused(block),
            None => limits.chain(self.pauses.iter().map(paused)).max_by_key(|(wait, _)| *wait)?,
        };
        let reason = match (exhausted, self.pauses.is_empty()) {
            (Some(_), _) => Reason::Exhausted,
            (None, false) => Reason::Paused,
            (None, true) => Reason::Limit,
        };
        Some(Block { resource, wait, reason })
    }

    /// Every pause that blocks the call, whether or not that is its longest wait.
    pub fn pause_blocks(&self, request: &BudgetRequest) -> impl Iterator<Item = Block> {
        self.pauses.iter().map(|(index, block)| Block {
            resource: Resource::Pause(request.pause_scopes[*index].clone()),
            wait: block.wait,
            reason: if block.reason == PauseReason::Exhausted {
                Reason::Exhausted
            } else {
                Reason::Paused
            },
        })
    }

    /// The least that the call must wait, as far as is known.
    pub fn longest_wait(&self, request: &BudgetRequest) -> Duration {
        let blocks = self.pauses.iter().map(|(_, block)| block.wait);
        let waits = self.violated(request).map(|(_, wait)| wait).chain(blocks);
        waits.map(Wait::minimum).max().unwrap_or_default()
    }
}

impl Resource {
    pub fn limit(claim: &Claim) -> Resource {
        Resource::Limit(claim.key.limit.clone(), claim.key.scope.clone())
    }

    pub fn all_of(request: &BudgetRequest) -> impl Iterator<Item = Resource> {
        let pauses = request.pause_scopes.iter().cloned().map(Resource::Pause);
        request.claims.iter().map(Resource::limit).chain(pauses)
    }
}

impl Wait {
    /// The least that the wait will be.
    pub fn minimum(self) -> Duration {
        match self {
            Wait::AtLeast(wait) => wait,
            Wait::Unknown(_) => Duration::ZERO,
        }
    }

    pub fn recheck_after(self) -> Option<Duration> {
        match self {
            Wait::AtLeast(wait) => Some(wait),
            Wait::Unknown(wait) => wait,
        }
    }
}

impl From<WireWait> for Wait {
    fn from(wait: WireWait) -> Wait {
        match wait.span.map(Duration::from) {
            Some(span) if wait.known => Wait::AtLeast(span),
            span => Wait::Unknown(span),
        }
    }
}

impl Block {
    /// Whether a call that may still wait for `max_wait` is to be refused now.
    pub fn outlasts(&self, max_wait: Duration) -> bool {
        self.reason == Reason::Exhausted || self.wait.minimum() > max_wait
    }
}
