//! Calls under `mode: watch`: counted, but held back by nothing, not even by the store.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Availability, Charge, Correction, LimitStatus, PauseUpdate};
use outpace_core::model::{Amount, BudgetRequest, Claim, Limit, LocalArc, Reason, Time};
use outpace_core::policy;
use outpace_store::{Grant, Reservation, TakeOutcome};
use smallvec::SmallVec;

use crate::learning::{self, Prepared};
use crate::partition::PartitionState;
use crate::permit::Permit;

/// A watched call waits no longer than this for an answer from the store.
pub const STORE_PATIENCE: Duration = Duration::from_millis(250);

/// What enforcing would have done to a call, where that is not to send it at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WouldHave {
    /// Otherwise it would have waited.
    pub refused: bool,
    pub reason: Reason,
}

/// The reservation of a call that the store has not counted.
struct Uncounted;

pub async fn admit(
    state: LocalArc<PartitionState<Permit>>,
    declared: &Arc<BudgetRequest>,
    max_wait: Duration,
) -> (Box<Permit>, Option<WouldHave>) {
    let in_pools = learning::in_pools(&*state.store, declared).map(Arc::new);
    let declared = in_pools.as_ref().unwrap_or(declared);
    let (request, learning) = match learning::prepare(&state, declared) {
        Prepared::Ready(request, learning) => (request, learning),
        // Another call's reply has moved a pool in this very instant. One call teaches little.
        Prepared::Held(_) | Prepared::Moved => (declared.clone(), None),
    };
    let requested_at = state.clock.now();
    let taken = tokio::select! {
        biased;
        taken = take(&state, &request) => taken,
        () = state.clock.sleep(STORE_PATIENCE) => None,
    };
    let (grant, would_have) = match taken {
        Some((grant, availability)) => (grant, would_have(&request, &availability, max_wait)),
        None => {
            let would_have = WouldHave { refused: true, reason: Reason::StoreUnavailable };
            (uncounted(&request, state.store.now()), Some(would_have))
        }
    };
    (Permit::new(state, request, grant, requested_at).learning(learning, false), would_have)
}

/// Also gives what stood in the call's way. `None` if the store cannot count the call.
async fn take(
    state: &PartitionState<Permit>,
    request: &Arc<BudgetRequest>,
) -> Option<(Grant, Availability)> {
    // Pauses run their usual course, so that they are right when enforcing begins.
    let paused = match state.store.take(request).await.ok()? {
        TakeOutcome::Granted(grant) => {
            let availability = grant.availability.clone();
            return Some((grant, availability));
        }
        TakeOutcome::Blocked(availability) => availability,
    };
    let unpaused =
        Arc::new(BudgetRequest { pause_scopes: SmallVec::new(), ..BudgetRequest::clone(request) });
    match state.store.take(&unpaused).await.ok()? {
        TakeOutcome::Granted(grant) => Some((grant, paused)),
        TakeOutcome::Blocked(_) => None,
    }
}

fn would_have(
    request: &BudgetRequest,
    availability: &Availability,
    max_wait: Duration,
) -> Option<WouldHave> {
    if availability.pauses.is_empty() && availability.limits.iter().all(|it| it.wait.is_none()) {
        return None;
    }
    let mut enforced = request.clone();
    for Claim { limit, .. } in enforced.claims.iter_mut().filter(|claim| claim.limit.is_watched) {
        *limit = Arc::new(Limit { enforce: true, ..Limit::clone(limit) });
    }
    if let Err(refusal) = policy::fits(&enforced) {
        return Some(WouldHave { refused: true, reason: refusal.reason });
    }
    let block = availability.block(&enforced)?;
    // A deferred call waits in its store for as long as it takes.
    let refused = !request.is_deferred() && (max_wait.is_zero() || block.outlasts(max_wait));
    Some(WouldHave { refused, reason: block.reason })
}

fn uncounted(request: &BudgetRequest, at: Time) -> Grant {
    let charge = |claim: &Claim| Charge {
        at,
        end: at,
        reserved: Amount::ZERO,
        shared: claim.cost,
        in_flight_until: None,
    };
    let status = |claim: &Claim| LimitStatus {
        remaining: claim.limit.capacity,
        reset: Duration::ZERO,
        wait: None,
        observed: false,
    };
    let limits = request.claims.iter().map(status).collect();
    Grant {
        at,
        charges: request.claims.iter().map(charge).collect(),
        recoveries: Vec::new(),
        availability: Availability { limits, pauses: Vec::new() },
        overflowed: false,
        request: None,
        reservation: Box::new(Uncounted),
    }
}

impl WouldHave {
    pub fn action(self) -> &'static str {
        if self.refused { "refused" } else { "waited" }
    }
}

impl Reservation for Uncounted {
    fn revise(&mut self, _: &BudgetRequest, _: &[(usize, Correction)], _: &[(usize, PauseUpdate)]) {
    }
}
