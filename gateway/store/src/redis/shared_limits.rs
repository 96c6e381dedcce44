//! Takes for calls that also have top-level limits.
//!
//! One run of the script covers one partition, so such a call takes in two steps: from the top-level
//! limits, and then from its provider's. If the second is refused, the first is given back. A failure
//! in between leaves too much counted, never too little.

use std::sync::Arc;

use outpace_core::budget::{Availability, Correction, PauseUpdate};
use outpace_core::model::{BudgetRequest, Partition};
use smallvec::SmallVec;

use super::node::Redis;
use super::reservation::Undelivered;
use super::wire::Intent;
use crate::{Grant, Reservation, StoreResult, TakeOutcome};

/// The reservations of both steps, each with its part of the request.
struct BothReservations([(Box<dyn Reservation>, Arc<BudgetRequest>); 2]);

impl Redis {
    pub(super) async fn take_or_peek(
        &self,
        request: &Arc<BudgetRequest>,
        intent: Intent,
    ) -> StoreResult<TakeOutcome> {
        match request.shared_claims() {
            0 => self.take_in_partition(request, intent).await,
            count => Box::pin(self.take_in_two_steps(request, count, intent)).await,
        }
    }

    async fn take_in_two_steps(
        &self,
        request: &BudgetRequest,
        count: usize,
        intent: Intent,
    ) -> StoreResult<TakeOutcome> {
        let (partition, claims) = (Partition::SHARED, request.claims[..count].into());
        let shared = Arc::new(BudgetRequest {
            partition,
            claims,
            pause_scopes: SmallVec::new(),
            ..request.clone()
        });
        let own =
            Arc::new(BudgetRequest { claims: request.claims[count..].into(), ..request.clone() });
        let first = match self.take_in_partition(&shared, intent).await? {
            TakeOutcome::Granted(grant) => grant,
            TakeOutcome::Blocked(first) => {
                let second = self.take_in_partition(&own, Intent::Peek).await?.into_availability();
                return Ok(TakeOutcome::Blocked(joined(first, second)));
            }
        };
        let (mut before, shared) =
            (first.availability.clone(), first.request.clone().unwrap_or(shared));
        // Dropping this gives the first step back.
        let held = Undelivered(Some(first), shared.clone());
        let second = match self.take_in_partition(&own, intent).await? {
            TakeOutcome::Granted(grant) => grant,
            TakeOutcome::Blocked(second) => {
                before
                    .limits
                    .iter_mut()
                    .zip(&shared.claims)
                    .for_each(|(status, claim)| status.remaining += claim.cost);
                return Ok(TakeOutcome::Blocked(joined(before, second)));
            }
        };
        let Some(first) = held.deliver() else { return Ok(TakeOutcome::Granted(second)) };
        let is_changed = first.request.is_some() || second.request.is_some();
        let own = second.request.unwrap_or(own);
        let claims = || shared.claims.iter().chain(&own.claims).cloned().collect();
        Ok(TakeOutcome::Granted(Grant {
            at: second.at,
            charges: first.charges.into_iter().chain(second.charges).collect(),
            recoveries: second.recoveries,
            availability: joined(first.availability, second.availability),
            overflowed: first.overflowed || second.overflowed,
            request: is_changed
                .then(|| Arc::new(BudgetRequest { claims: claims(), ..request.clone() })),
            reservation: Box::new(BothReservations([
                (first.reservation, shared),
                (second.reservation, own),
            ])),
        }))
    }
}

fn joined(shared: Availability, own: Availability) -> Availability {
    Availability {
        limits: shared.limits.into_iter().chain(own.limits).collect(),
        pauses: own.pauses,
    }
}

impl Reservation for BothReservations {
    fn revise(
        &mut self,
        _: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        let [(first, shared), (second, own)] = &mut self.0;
        let (of_shared, mut of_own): (Vec<_>, Vec<_>) =
            corrections.iter().cloned().partition(|(index, _)| *index < shared.claims.len());
        of_own.iter_mut().for_each(|(index, _)| *index -= shared.claims.len());
        first.revise(shared, &of_shared, &[]);
        second.revise(own, &of_own, updates);
    }
}
