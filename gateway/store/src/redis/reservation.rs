//! Passes what an admitted call learns, and its end, to the state machine.

use std::sync::Arc;

use outpace_core::budget::{Charge, Correction, PauseUpdate};
use outpace_core::model::{Amount, BudgetRequest, Scope};
use smallvec::SmallVec;

use super::node::Redis;
use super::state::{Job, RedisCall};
use super::wire::Granted;
use crate::{Grant, Reservation};

/// A grant on its way to its call. If it is dropped instead, because the caller has left, all that
/// was taken is given back.
pub struct Undelivered(pub Option<Grant>, pub Arc<BudgetRequest>);

struct RedisReservation {
    store: Arc<Redis>,
    call: RedisCall,
}

impl Redis {
    pub(super) fn grant(self: Arc<Self>, call: RedisCall, granted: Granted) -> Grant {
        let overflowed = granted.scopes.contains(&Scope::OVERFLOW);
        let reservation = Box::new(RedisReservation { store: self, call });
        Grant::new(granted.at, granted.availability, granted.taken, overflowed, reservation)
    }
}

impl Undelivered {
    pub fn deliver(mut self) -> Option<Grant> {
        self.0.take()
    }
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        let Some(mut grant) = self.0.take() else { return };
        let undo = |from: Charge| {
            let to = Charge { in_flight_until: None, ..from.reduced_to(Amount::ZERO) };
            Correction { to, ..Correction::of(from) }
        };
        let corrections: Vec<_> = grant.charges.iter().copied().map(undo).enumerate().collect();
        let lost = grant.recoveries.iter().map(|&(index, part)| (index, PauseUpdate::Lost(part)));
        grant.reservation.revise(&self.1, &corrections, &lost.collect::<Vec<_>>());
    }
}

impl Reservation for RedisReservation {
    fn revise(
        &mut self,
        _: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        // Encoded before the lock is taken.
        let job =
            |(index, correction): &(_, _)| Job::correction(&self.call, *index, correction, None);
        let jobs: SmallVec<[_; 2]> = corrections.iter().map(job).collect();
        self.store.update(|state, now| {
            for ((index, correction), job) in corrections.iter().zip(jobs) {
                state.handle_correction(&self.call, *index, correction, job, now);
            }
            for (index, update) in updates {
                state.handle_recovery_update(&self.call, *index, update, now);
            }
        });
    }
}

impl Drop for RedisReservation {
    fn drop(&mut self) {
        if self.call.concurrency_claims().next().is_some() {
            self.store.state.lock().handle_call_ended(&self.call);
        }
    }
}
