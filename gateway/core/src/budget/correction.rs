//! Corrects a call's charge once more is known of it. Mirrored by `lua/correction.lua` in the Redis
//! store.

use std::iter::zip;

use serde::{Deserialize, Serialize};

use super::charge::Charge;
use super::log::Entry;
use super::meter::{Meter, grain};
use super::provider_count::Observation;
use super::usage::Usage;
use crate::model::{Amount, Claim, ClockReading, Kind, Limit, ReserveId, Time};

/// Replaces a charge, once more is known of the call: when it was counted, or what it cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Correction {
    pub from: Charge,
    /// Never of a greater amount than `from`.
    pub to: Charge,
    /// Cost beyond what was charged, and when that stops counting.
    pub debt: Option<(Amount, Time)>,
    pub observation: Option<Observation>,
    /// Set when a call is sent after a reload: the provider will have counted it by this time. If the
    /// limit now has another shape, the charge's end is worked out from this and not from `to`.
    pub counted_by: Option<Time>,
}

impl Correction {
    /// A correction that changes nothing yet.
    pub fn of(charge: Charge) -> Correction {
        Correction { from: charge, to: charge, debt: None, observation: None, counted_by: None }
    }
}

impl Meter {
    /// `claim` is the one that the call was admitted with, and `limit` is the one that the meter
    /// counts under now. They differ after a reload, and only `limit` decides when spend ends.
    pub fn revise(
        &mut self,
        claim: &Claim,
        limit: &Limit,
        correction: &Correction,
        clock: ClockReading,
    ) {
        let now = clock.time;
        self.advance(limit, clock);
        let reshaped = self.is_reshaped_since(claim, limit, &correction.from);
        match reshaped {
            true => self.move_carried_charge(claim, limit, correction, clock),
            false => self.move_charge(claim, limit, correction, now),
        }
        // No call would give back a debt of concurrency slots.
        if let Some((amount, end)) = correction.debt.filter(|_| limit.kind != Kind::Concurrency) {
            let end = if reshaped { limit.end_of(clock) } else { end };
            let current = (!std::ptr::eq(limit, &*claim.limit)).then(|| claim.under(limit));
            self.charge(current.as_ref().unwrap_or(claim), amount, end, now);
        }
        self.follow_provider(claim, limit, correction, now);
    }

    /// Whether the limit has had another kind or window since `charge` was made for `claim`.
    pub fn is_reshaped_since(&self, claim: &Claim, limit: &Limit, charge: &Charge) -> bool {
        claim.limit.shape() != limit.shape()
            || self.carried.as_ref().is_some_and(|carried| charge.at < carried.at)
    }

    fn move_charge(&mut self, claim: &Claim, limit: &Limit, correction: &Correction, now: Time) {
        let refilling = matches!(limit.kind, Kind::Bucket { .. }) && correction.from.end <= now;
        for (from, to) in zip(correction.from.entries(claim), correction.to.entries(claim)) {
            if refilling {
                self.deficit.add(from.reserve_id, to.amount - from.amount);
            } else if from != to {
                if from.end > now {
                    self.log.remove(from, grain(limit));
                }
                self.put(limit, to, now);
            }
        }
    }

    /// For a charge that was made under another shape, so that its own end says nothing of where it
    /// is. A refund is dropped unless the charge is certainly still counted, since it would
    /// otherwise come out of other calls' spend.
    fn move_carried_charge(
        &mut self,
        claim: &Claim,
        limit: &Limit,
        correction: &Correction,
        clock: ClockReading,
    ) {
        // Giving back a slot is no refund: the call was made, and stays counted.
        if claim.limit.kind == Kind::Concurrency || limit.kind == Kind::Concurrency {
            return;
        }
        let now = clock.time;
        let carried = self.carried.as_deref().filter(|it| it.includes(&correction.from, now));
        let old_end = carried.map(|carried| carried.end);
        let new_end =
            correction.counted_by.map(|time| limit.end_of(ClockReading { time, ..clock }));
        for (from, to) in zip(correction.from.entries(claim), correction.to.entries(claim)) {
            let amount = if new_end.is_some() { from.amount } else { from.amount - to.amount };
            if let Some(end) = old_end {
                self.log.remove(Entry { end, amount, ..from }, grain(limit));
            }
            if let Some(end) = new_end {
                self.put(limit, Entry { end, ..to }, now);
            }
        }
    }

    fn follow_provider(
        &mut self,
        claim: &Claim,
        limit: &Limit,
        correction: &Correction,
        now: Time,
    ) {
        // The call that brings a scope's first count may have been admitted before any was expected.
        if correction.observation.is_some() && limit.observe.is_some() {
            self.provider_count.get_or_insert_default();
        }
        let Some(count) = &mut self.provider_count else { return };
        let Correction { from, to, debt, observation, .. } = *correction;
        let mut unreported = debt.map_or(Amount::ZERO, |(amount, _)| amount);
        if let (Some(end), None) = (from.in_flight_until, to.in_flight_until) {
            count.finish_call(claim.cost, end);
            unreported += to.amount();
            if unreported == Amount::ZERO {
                count.cancel_probe(from.at);
            }
        }
        let Some(observation) = observation else { return count.deduct(unreported) };
        if !(count.observe(observation, now) && matches!(limit.kind, Kind::Bucket { .. })) {
            return;
        }
        let counted = self.deficit.usage(&Usage::default()).total();
        let missing = limit.capacity - observation.remaining - counted;
        let reserve_id =
            if limit.shared() > Amount::ZERO { ReserveId::SHARED } else { claim.reserve_id };
        // The level goes up only by what earlier counts took off it, and only if this count cannot
        // have missed a call in flight.
        let undone =
            if count.has_calls_in_flight() { Amount::ZERO } else { count.others.of(reserve_id) };
        let change = missing.max(Amount::ZERO - undone);
        self.deficit.add(reserve_id, change);
        count.others.add(reserve_id, change);
        count.others.limit_to(&self.deficit.usage(&Usage::default()));
    }
}
