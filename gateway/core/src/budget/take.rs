//! The rule for admitting a call: it takes from all its limits, or from none.
//!
//! The Redis store's `lua/take.lua` is the same rule in Lua.

use std::time::Duration;

use smallvec::SmallVec;

use super::{Availability, Charge, Meter, PauseState, Recovery};
use crate::model::{BudgetRequest, ClockReading, Scope};

/// The meters and pauses of one request, which nothing else may change during [`take_all`].
pub trait RequestBudgets {
    /// The meter of the claim at `index`, already advanced to the present.
    fn meter(&mut self, index: usize) -> &mut Meter;

    fn pause(&mut self, scope: &Scope) -> Option<&mut PauseState>;
}

/// What an admitted call has taken.
#[derive(serde::Deserialize)]
pub struct Taken {
    /// One for each claim.
    pub charges: SmallVec<[Charge; 2]>,
    /// The pauses whose recovery the call is part of, by index in the request's `pause_scopes`.
    pub recoveries: Vec<(usize, Recovery)>,
}

/// Checks every pause and limit of `request`. If none blocks it and `spend` is set, takes from all.
///
/// `gap` is the full pace that a ramp climbs to; see [`BudgetRequest::steady_gap`]. After a take,
/// the availability tells what is left, and any wait in it is of a limit that is not enforced.
pub fn take_all(
    request: &BudgetRequest,
    budgets: &mut impl RequestBudgets,
    gap: Option<Duration>,
    spend: bool,
    clock: ClockReading,
) -> (Availability, Option<Taken>) {
    let now = clock.time;
    let claims = || request.claims.iter().enumerate();
    let scopes = || request.pause_scopes.iter().enumerate();
    let block = |(index, scope)| Some((index, budgets.pause(scope)?.block(gap, now)?));
    let pauses = scopes().filter_map(block).collect();
    let limits = claims().map(|(index, claim)| budgets.meter(index).status(claim, clock));
    let mut availability = Availability { limits: limits.collect(), pauses };
    if !spend || !availability.is_clear(request) {
        return (availability, None);
    }

    let admit = |(index, scope)| Some((index, budgets.pause(scope)?.admit(gap, now)?));
    let recoveries = scopes().filter_map(admit).collect();
    let mut charges = SmallVec::new();
    for (index, claim) in claims() {
        let (meter, status) = (budgets.meter(index), &mut availability.limits[index]);
        charges.push(meter.take(claim, claim.limit.end_of(clock + request.counted_within), now));
        (status.remaining, status.reset) = meter.remaining(claim, clock);
    }
    (availability, Some(Taken { charges, recoveries }))
}
