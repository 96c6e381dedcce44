//! What a call asks of its limits.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use smallvec::SmallVec;

use super::{
    Amount, AmountOrigin, BudgetKey, Kind, Limit, Name, Partition, ReserveId, Scope, Unit,
};

/// All that admission and the store need to know of a call.
#[derive(Clone, Debug)]
pub struct BudgetRequest {
    /// The provider's name, for messages.
    pub provider: Name,
    /// Where the call waits, and where its pauses are kept.
    pub partition: Partition,
    pub caller: Name,
    pub timing: Timing,
    pub priority: Priority,
    /// In order of key, which is also the order in which their locks are taken.
    pub claims: SmallVec<[Claim; 2]>,
    /// Every scope whose pause would stop this call.
    pub pause_scopes: SmallVec<[Scope; 4]>,
    /// How many of the first `pause_scopes` only an operator can pause: the caller's and its group's.
    pub operator_scopes: usize,
    /// The scope of the queue in which the call waits. Two calls that can need the same budget
    /// always have the same queue.
    pub queue: Scope,
    /// The longest time from admission until the provider has counted the call: the connect timeout
    /// plus `margin`.
    pub counted_within: Duration,
    /// The provider has counted a call within this long after it was sent.
    pub margin: Duration,
    pub max_scopes: usize,
    /// The method and the path without its ids, as in `GET /repos/a/b/issues/*`. It may hold a secret,
    /// so only its hash is kept. Empty unless a limit learns the provider's pools.
    pub endpoint: Name,
}

/// What a call needs from one limit.
#[derive(Clone, Debug)]
pub struct Claim {
    pub limit: Arc<Limit>,
    pub key: BudgetKey,
    /// The policy names every value in the scope, so the scope keeps a budget of its own even past
    /// `max_scopes`.
    pub listed: bool,
    /// The cost as it is known on admission. The reply may correct it.
    pub cost: Amount,
    /// The caller's reserve in this limit, or [`ReserveId::SHARED`] if it has none.
    pub reserve_id: ReserveId,
    /// How much of the shared part this call must leave.
    pub headroom: Amount,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

/// Whether a caller waits for the reply. A caller's live calls and its deferred calls take turns
/// separately, so that neither kind waits behind all of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timing {
    Live,
    Deferred,
}

impl BudgetRequest {
    pub fn is_deferred(&self) -> bool {
        self.timing == Timing::Deferred
    }

    /// How many of its first claims are on top-level limits.
    pub fn shared_claims(&self) -> usize {
        self.claims.iter().take_while(|claim| claim.key.partition != self.partition).count()
    }

    /// The pause scopes that a provider's throttle can have.
    pub fn throttle_scopes(&self) -> &[Scope] {
        self.pause_scopes.get(self.operator_scopes..).unwrap_or_default()
    }

    /// The pause scope that names the call's account and nothing else.
    pub fn account_scope(&self) -> Option<&Scope> {
        let is_account = |text: &str| text.starts_with("account=") && !text.contains(',');
        self.pause_scopes.iter().find(|scope| is_account(scope.as_str()))
    }

    /// The time between calls like this one, if they were evenly spaced under their tightest rate
    /// or bucket.
    pub fn steady_gap(&self) -> Option<Duration> {
        let paced = self.claims.iter().filter(|claim| {
            claim.limit.enforce
                && !claim.limit.is_open()
                && claim.limit.unit != Unit::Seconds
                && matches!(claim.limit.kind, Kind::Rate { .. } | Kind::Bucket { .. })
        });
        paced.filter_map(Claim::steady_gap).max()
    }
}

impl Claim {
    /// A claim that costs nothing, for a change to a meter that no call makes.
    pub fn new(key: BudgetKey, limit: Arc<Limit>) -> Claim {
        let (cost, headroom) = (Amount::ZERO, Amount::ZERO);
        Claim { limit, key, listed: false, cost, reserve_id: ReserveId::SHARED, headroom }
    }

    /// The same claim, counted as `current` counts. It is for a call that was planned before a
    /// reload, and keeps what decides that call's cost and whether the limit can refuse it.
    pub fn under(&self, current: &Limit) -> Claim {
        let (unit, enforce) = (self.limit.unit.clone(), self.limit.enforce);
        let has_reserve = current.reserve_of(self.reserve_id) > Amount::ZERO;
        Claim {
            limit: Arc::new(Limit { unit, enforce, ..current.clone() }),
            reserve_id: if has_reserve { self.reserve_id } else { ReserveId::SHARED },
            ..self.clone()
        }
    }

    /// An estimate may be wrong, so one that could never fit a typed limit asks for its whole budget.
    /// Money that is spent cannot be taken back, so a cap on it gets the whole estimate.
    pub fn set_estimate(&mut self, estimate: Amount) {
        let is_bounded = self.limit.origin == AmountOrigin::Typed
            && self.ceiling() > Amount::ZERO
            && !self.limit.is_money_cap;
        self.cost = if is_bounded { estimate.min(self.ceiling()) } else { estimate };
    }

    /// The most that this call could ever take at once.
    pub fn ceiling(&self) -> Amount {
        self.limit.reserve_of(self.reserve_id)
            + (self.limit.shared() - self.headroom).at_least_zero()
    }

    /// The part of the limit's window that this cost uses up: 100ms for a cost of 1 at 10 a second.
    pub fn steady_gap(&self) -> Option<Duration> {
        let share = self.cost.micros() as f64 / self.limit.amount().micros() as f64;
        let most = if self.limit.pace.is_some() { share } else { 1.0 };
        let micros = self.limit.window()?.as_micros() as f64 * share.min(most);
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
