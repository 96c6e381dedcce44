//! Passes what an admitted call learns to the state machine.

use std::sync::Arc;

use outpace_core::budget::{Charge, Correction, PauseUpdate};
use outpace_core::model::{Amount, BudgetRequest, Scope};

use super::shard::Shard;
use super::state::RedisCall;
use super::wire::Granted;
use crate::{Grant, Reservation};

/// A grant on its way to its call. If it is dropped instead, because the caller has left, all that
/// was taken is given back.
pub struct Undelivered(pub Option<Grant>, pub Arc<BudgetRequest>);

struct RedisReservation {
    shard: Arc<Shard>,
    call: RedisCall,
}

impl Shard {
    pub(super) fn grant(self: Arc<Self>, call: RedisCall, granted: Granted) -> Grant {
        let overflowed = granted.scopes.contains(&Scope::OVERFLOW);
        let reservation = Box::new(RedisReservation { shard: self, call });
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
        grant.reservation.give_back(&self.1, &corrections, &lost.collect::<Vec<_>>());
    }
}

impl RedisReservation {
    fn apply(
        &self,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
        wakes_own: bool,
    ) {
        let has_postponed = self.shard.update(|state, now| {
            let had_postponed = state.has_postponed();
            for (index, correction) in corrections {
                state.handle_correction((&self.call, *index, correction), wakes_own, now);
            }
            for (index, update) in updates {
                state.handle_recovery_update(&self.call, *index, update, now);
            }
            state.has_postponed() && !had_postponed
        });
        if has_postponed {
            self.shard.has_postponed.notify_one();
        }
    }
}

impl Reservation for RedisReservation {
    fn revise(
        &mut self,
        _: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        self.apply(corrections, updates, false);
    }

    fn give_back(
        &mut self,
        _: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        self.apply(corrections, updates, true);
    }
}
