//! Estimates how long a provider's deferred calls will take to send, if no other calls use its
//! limits.

use std::collections::HashMap;
use std::time::Duration;

use outpace_core::budget::{LimitStatus, Resource};
use outpace_core::model::{Claim, Kind, Unit};

use super::state::Admin;
use crate::deferred::{ProviderTotals, State, budget_request_of};

/// An operator can give a pause at most ten years, so a longer one lasts until it is resumed.
const OPEN_ENDED: Duration = Duration::from_secs(3_661 * 86_400);

/// Returns `None` if the time cannot be known, as under a pause that only an operator can end.
pub async fn seconds_to_send(admin: &Admin, totals: &ProviderTotals) -> Option<f64> {
    let (gateway, deferred) = (&admin.gateway, &admin.deferred);
    let mut longest = 0_f64;
    let mut demands = HashMap::new();
    for (calls, first) in &totals.backlogs {
        let sealed = deferred.calls.content(first).await.ok()?;
        // Skip a call that has ended since it was counted, and one that the policy now refuses,
        // since that will end at once.
        let Some(stored) = sealed.and_then(|sealed| deferred.open_request(first, sealed)) else {
            continue;
        };
        let Some(request) = budget_request_of(gateway, first, &stored).await else { continue };
        let availability = gateway.admission.peek(&request).await.ok()?;
        let request = gateway.admission.as_known(&request);
        let pauses = availability.pauses.iter().map(|(_, block)| block.wait.minimum());
        let start = pauses.fold(first.eligible - deferred.now(), Duration::max);
        let start = (start < OPEN_ENDED).then_some(start.as_secs_f64())?;
        longest = longest.max(start);
        for (claim, status) in request.claims.iter().zip(&availability.limits) {
            let demand = demands.entry(Resource::limit(claim)).or_insert(0.0);
            *demand += claim.cost.as_f64() * *calls as f64;
            longest = longest.max(time_under_limit(*demand, claim, status, start));
        }
    }
    Some(if totals.count(State::Waiting) == 0 { 0.0 } else { longest })
}

/// The seconds until the last of `demand` units can be sent, if none is sent before `start`.
fn time_under_limit(demand: f64, claim: &Claim, status: &LimitStatus, start: f64) -> f64 {
    let limit = &claim.limit;
    let is_paced = limit.enforce && limit.unit != Unit::Seconds;
    let Some(window) = limit.window().filter(|_| is_paced) else { return 0.0 };
    let (window, capacity) = (window.as_secs_f64(), claim.ceiling().min(limit.amount()).as_f64());
    let shortfall = demand - limit.amount_left(status.remaining).as_f64();
    if shortfall <= 0.0 || capacity <= 0.0 {
        return 0.0;
    }
    let extra_windows = |units: f64| ((units / capacity).ceil() - 1.0) * window;
    match limit.kind {
        Kind::Quota(_) => (status.reset.as_secs_f64() + extra_windows(shortfall)).max(start),
        Kind::Rate { spread: true, .. } => start + demand / capacity * window,
        Kind::Rate { .. } => (status.reset.as_secs_f64() + extra_windows(shortfall))
            .max(start + extra_windows(demand)),
        _ => (shortfall / capacity * window).max(start + (demand / capacity - 1.0) * window),
    }
}
