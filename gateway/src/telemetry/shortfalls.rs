//! The budgets that have lately had too little for a call.
//!
//! What is left does not show that by itself: 100 points are plenty for one route and too few for another.

use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;
use outpace_core::budget::{Availability, Wait};
use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Limit, Name, Scope, Time};
use parking_lot::Mutex;

use super::spending::owner_of;

const BUDGETS: NonZeroUsize = NonZeroUsize::new(8192).expect("it is not zero");
const CALLERS: usize = 8;
/// A shortfall counts for at least this long. A short window has room again before anyone looks.
const LEAST_TIME: Duration = Duration::from_secs(5);
/// It counts for at most this long once cheaper calls have got through.
const TIME_AMONG_OTHERS: Duration = Duration::from_secs(120);

/// The owner, the limit and the stored scope.
type Budget = (Name, Name, Scope);

pub struct Shortfalls(Mutex<LruCache<Budget, Shortfall>>);

/// The latest call that a budget refused or kept waiting.
#[derive(Clone)]
pub struct Shortfall {
    pub cost: Amount,
    /// The latest callers that it happened to.
    pub callers: Vec<Name>,
    /// The call's cost, and what it had to leave to other callers.
    needed: Amount,
    /// What the call could have spent. Zero if that is not known.
    available: Amount,
    capacity: Amount,
    at: Time,
    until: Time,
}

impl Default for Shortfalls {
    fn default() -> Shortfalls {
        Shortfalls(Mutex::new(LruCache::sparse(BUDGETS)))
    }
}

impl Shortfalls {
    pub fn note_refused(&self, request: &BudgetRequest, availability: &Availability, now: Time) {
        for (index, wait) in availability.violated(request) {
            let claim = &request.claims[index];
            let needed = claim.cost + (claim.limit.capacity - claim.ceiling()).at_least_zero();
            self.note(request, claim, (needed, availability.limits[index].remaining, wait), now);
        }
    }

    /// For a call that waits, perhaps for another limit. [`Shortfall::lasts`] tells which.
    pub fn note_waiting(&self, request: &BudgetRequest, now: Time) {
        let is_long =
            |claim: &&Claim| claim.limit.window().is_some_and(|window| window > LEAST_TIME);
        for claim in request.claims.iter().filter(|claim| claim.limit.enforce).filter(is_long) {
            self.note(
                request,
                claim,
                (claim.cost + claim.headroom, Amount::ZERO, Wait::Unknown(None)),
                now,
            );
        }
    }

    pub fn get(&self, owner: &Name, limit: &Name, stored: &Scope, now: Time) -> Option<Shortfall> {
        let key = (owner.clone(), limit.clone(), stored.clone());
        self.0.lock().peek(&key).filter(|it| now < it.until).cloned()
    }

    pub fn all(&self, now: Time) -> Vec<(Budget, Shortfall)> {
        let all = self.0.lock();
        all.iter()
            .filter(|(_, it)| now < it.until)
            .map(|(key, it)| (key.clone(), it.clone()))
            .collect()
    }

    fn note(
        &self,
        request: &BudgetRequest,
        claim: &Claim,
        (needed, available, wait): (Amount, Amount, Wait),
        now: Time,
    ) {
        if claim.limit.kind == Kind::Concurrency {
            return;
        }
        let key = (
            owner_of(claim, &request.provider).clone(),
            claim.limit.name.clone(),
            claim.key.scope.clone(),
        );
        let mut all = self.0.lock();
        let mut callers =
            all.pop(&key).filter(|it| now < it.until).map(|it| it.callers).unwrap_or_default();
        if !callers.contains(&request.caller) {
            callers.truncate(CALLERS - 1);
            callers.insert(0, request.caller.clone());
        }
        let (capacity, until) = (claim.limit.capacity, now + wait.minimum().max(LEAST_TIME));
        all.put(
            key,
            Shortfall { cost: claim.cost, callers, needed, available, capacity, at: now, until },
        );
    }
}

impl Shortfall {
    /// Whether such a call would still be held back, now that `left` is left of `limit`.
    pub fn lasts(&self, limit: &Limit, left: Amount, now: Time) -> bool {
        let is_short = limit.window().is_some_and(|window| window <= LEAST_TIME);
        let others_get_through = left < self.available;
        (is_short && limit.capacity == self.capacity)
            || (left < self.needed && !(others_get_through && now > self.at + TIME_AMONG_OTHERS))
    }
}
