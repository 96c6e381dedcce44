//! How long a provider's deferred calls will take, if they have its limits to themselves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::deferred::{State, Tally};
use crate::proxy::{Gateway, ask_of};
use outpace_core::budget::{LimitStatus, Resource};
use outpace_core::model::{Claim, Kind, Unit};

/// A longer pause is one that lasts until it is resumed.
const OPEN_ENDED: Duration = Duration::from_secs(3_661 * 86_400);

/// `None` if there is no telling, as under a pause that only an operator can end.
pub async fn seconds(gateway: &Arc<Gateway>, tally: &Tally) -> Option<f64> {
    let (deferred, mut longest) = (&gateway.deferred, 0_f64);
    let mut demands = HashMap::new();
    for (calls, first) in &tally.backlogs {
        let sealed = deferred.shelf.content(first).await.ok()?;
        // The call may have ended since, and one that the policy refuses ends at once.
        let Some(request) = sealed.and_then(|sealed| deferred.open_request(first, sealed)) else {
            continue;
        };
        let Some(ask) = ask_of(gateway, first, &request).await else { continue };
        let availability = gateway.admission.peek(&ask).await.ok()?;
        let pauses = availability.pauses.iter().map(|(_, stop)| stop.wait.proven());
        let start = pauses.fold(first.eligible - deferred.now(), Duration::max);
        let start = (start < OPEN_ENDED).then_some(start.as_secs_f64())?;
        longest = longest.max(start);
        for (claim, standing) in ask.claims.iter().zip(&availability.limits) {
            let demand = demands.entry(Resource::limit(claim)).or_insert(0.0);
            *demand += claim.cost.as_f64() * *calls as f64;
            longest = longest.max(time_for(*demand, claim, standing, start));
        }
    }
    Some(if tally.count(State::Waiting) == 0 { 0.0 } else { longest })
}

/// Until the last of `demand` units can go, if none goes before `start`.
fn time_for(demand: f64, claim: &Claim, standing: &LimitStatus, start: f64) -> f64 {
    let limit = &claim.limit;
    let is_paced = limit.enforce && limit.unit != Unit::Seconds;
    let Some(window) = limit.window().filter(|_| is_paced) else { return 0.0 };
    let (window, capacity) = (window.as_secs_f64(), claim.ceiling().as_f64());
    let lacking = demand - standing.remaining.as_f64();
    if lacking <= 0.0 || capacity <= 0.0 {
        return 0.0;
    }
    let rounds = |units: f64| ((units / capacity).ceil() - 1.0) * window;
    match limit.kind {
        Kind::Quota(_) => (standing.reset.as_secs_f64() + rounds(lacking)).max(start),
        Kind::Rate { spread: true, .. } => start + demand / capacity * window,
        Kind::Rate { .. } => {
            (standing.reset.as_secs_f64() + rounds(lacking)).max(start + rounds(demand))
        }
        _ => (lacking / capacity * window).max(start + (demand / capacity - 1.0) * window),
    }
}
