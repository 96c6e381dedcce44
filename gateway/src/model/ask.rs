use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Amount, Kind, Lane, Limit, Name, Scope, Unit};

/// No caller's name has it.
const DEFERRED: char = '\n';

/// All that admission and the store need to know of a call.
#[derive(Clone, Debug)]
pub struct Ask {
    pub provider: Name,
    pub caller: Name,
    pub priority: Priority,
    /// In order of limit name, which is also the order in which their locks are taken.
    pub claims: SmallVec<[Claim; 2]>,
    /// Every scope whose pause would stop this call.
    pub gates: SmallVec<[Scope; 4]>,
    /// Where the call waits. Any two calls that can need the same limit and scope share this.
    pub queue: Scope,
    /// The longest that the provider can take to count the call: connecting, then `margin`.
    pub reach: Duration,
    /// The provider counts a call within this long of being handed it.
    pub margin: Duration,
    pub max_scopes: usize,
}

/// What a call needs from one limit.
#[derive(Clone, Debug)]
pub struct Claim {
    pub limit: Arc<Limit>,
    pub scope: Scope,
    /// The policy names every value in `scope`, so it never falls into the overflow.
    pub listed: bool,
    /// As known on admission.
    pub cost: Amount,
    /// The caller's reserve in this limit, or [`Lane::SHARED`] if it has none.
    pub lane: Lane,
    /// How much of the shared part this call must leave.
    pub headroom: Amount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

impl Ask {
    /// Has the call take turns apart from its caller's live calls, so that neither waits behind
    /// all of the other.
    pub fn defer(&mut self) {
        self.caller.push(DEFERRED);
    }

    pub fn is_deferred(&self) -> bool {
        Ask::stands_for_backlog(&self.caller)
    }

    pub fn stands_for_backlog(caller: &str) -> bool {
        caller.ends_with(DEFERRED)
    }

    /// The gate that is the account's alone.
    pub fn account_scope(&self) -> Option<&Scope> {
        let is_account = |text: &str| text.starts_with("account=") && !text.contains(',');
        self.gates.iter().find(|gate| is_account(gate.as_str()))
    }

    /// The steady gap between calls like this one under their tightest rate or bucket.
    pub fn steady_gap(&self) -> Option<Duration> {
        let paced = self.claims.iter().filter(|claim| {
            claim.limit.enforce
                && claim.limit.unit != Unit::Seconds
                && matches!(claim.limit.kind, Kind::Rate { .. } | Kind::Bucket { .. })
        });
        paced.filter_map(Claim::steady_gap).max()
    }
}

impl Claim {
    /// The most that this call could ever take at once.
    pub fn ceiling(&self) -> Amount {
        self.limit.reserve_of(self.lane) + (self.limit.shared() - self.headroom).at_least_zero()
    }

    /// The share of the limit's window that this call's cost stands for.
    pub fn steady_gap(&self) -> Option<Duration> {
        let share = self.cost.micros() as f64 / self.limit.capacity.micros() as f64;
        let micros = self.limit.window()?.as_micros() as f64 * share.min(1.0);
        Some(Duration::from_micros(micros as u64))
    }
}

impl Priority {
    pub const ALL: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

    pub fn name(self) -> &'static str {
        match self {
            Priority::Low => "low",
            Priority::Normal => "normal",
            Priority::High => "high",
        }
    }

    pub fn named(name: &str) -> Option<Priority> {
        Priority::ALL.into_iter().find(|priority| priority.name().eq_ignore_ascii_case(name))
    }
}
