use std::time::Duration;

use smallvec::SmallVec;

use super::{Stop, Why};
use crate::model::{Amount, Ask, Claim, Name, Reason, Scope};

/// Where a call stands with all its limits and pauses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outlook {
    /// One for each claim, in order.
    pub standings: SmallVec<[Standing; 2]>,
    /// The gates that are shut, by their place in the ask.
    pub stops: Vec<(usize, Stop)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standing {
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
    Gate(Scope),
}

/// The one thing that holds a call up longest.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub resource: Resource,
    pub wait: Wait,
    pub reason: Reason,
}

impl Outlook {
    pub fn is_clear(&self, ask: &Ask) -> bool {
        self.stops.is_empty() && self.violated(ask).next().is_none()
    }

    /// The enforced limits that have no room, with their place in the ask.
    pub fn violated(&self, ask: &Ask) -> impl Iterator<Item = (usize, Wait)> {
        let waits = ask.claims.iter().zip(&self.standings).enumerate();
        waits.filter_map(|(at, (claim, standing))| {
            Some((at, standing.wait.filter(|_| claim.limit.enforce)?))
        })
    }

    pub fn block(&self, ask: &Ask) -> Option<Block> {
        let limits = self.violated(ask).map(|(at, wait)| (wait, Resource::limit(&ask.claims[at])));
        let gate = |(at, stop): &(usize, Stop)| (stop.wait, Resource::Gate(ask.gates[*at].clone()));
        let exhausted = self.stops.iter().find(|(_, stop)| stop.why == Why::Exhausted);
        let (wait, resource) = match exhausted {
            Some(stop) => gate(stop),
            None => limits.chain(self.stops.iter().map(gate)).max_by_key(|(wait, _)| *wait)?,
        };
        let reason = match (exhausted, self.stops.is_empty()) {
            (Some(_), _) => Reason::Exhausted,
            (None, false) => Reason::Paused,
            (None, true) => Reason::Limit,
        };
        Some(Block { resource, wait, reason })
    }

    /// The least that the call must wait, as far as is known.
    pub fn longest_wait(&self, ask: &Ask) -> Duration {
        let stops = self.stops.iter().map(|(_, stop)| stop.wait);
        let waits = self.violated(ask).map(|(_, wait)| wait).chain(stops);
        waits.map(Wait::proven).max().unwrap_or_default()
    }
}

impl Resource {
    pub fn limit(claim: &Claim) -> Resource {
        Resource::Limit(claim.limit.name.clone(), claim.scope.clone())
    }

    pub fn all_of(ask: &Ask) -> impl Iterator<Item = Resource> {
        let gates = ask.gates.iter().cloned().map(Resource::Gate);
        ask.claims.iter().map(Resource::limit).chain(gates)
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
    /// Whether a call that may still wait for `patience` is to be refused now.
    pub fn outlasts(&self, patience: Duration) -> bool {
        self.reason == Reason::Exhausted || self.wait.proven() > patience
    }
}
