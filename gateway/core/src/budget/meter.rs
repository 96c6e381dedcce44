//! One scope's spend under one limit. Mirrored by `lua/meter.lua` in the Redis store.

use std::iter::zip;
use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::bucket::{self, Deficit};
use super::log::{Entry, Log};
use super::provider_count::{Observation, ProviderCount};
use super::usage::Usage;
use super::{LimitStatus, Wait};
use crate::model::{Amount, Claim, ClockReading, Kind, Limit, ReserveId, Time};

/// A sliding window is logged in at most this many cells, which costs under 0.1% of it.
const CELLS_PER_WINDOW: i64 = 1024;
const BUCKET_GRAIN: i64 = 1_000;
/// A spread limit keeps its rhythm when a timer fires this much late.
pub(super) const TIMER_SLACK: Duration = Duration::from_millis(5);

/// What one scope has spent of one limit.
///
/// Every kind keeps a log of amounts with their ends. A rate's unit ends one window after the
/// provider counted it, a quota's with its period, and a concurrency slot when it is given back.
/// A bucket's unit leaves the log once counted, and from then on refills.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    /// The [`Limit::shape`] that the ends in `log` were worked out for.
    shape: i64,
    log: Log,
    deficit: Deficit,
    /// When a spread limit lets the next call go.
    next_turn: Time,
    #[serde(rename = "watch")]
    provider_count: Option<Box<ProviderCount>>,
}

/// What one call has taken from a meter, and when that stops counting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    pub end: Time,
    pub reserved: Amount,
    pub shared: Amount,
    /// Set while an observed limit counts the call as in flight.
    pub in_flight_until: Option<Time>,
}

/// Replaces a charge, once more is known of the call: when it was counted, or what it cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Correction {
    pub from: Charge,
    /// Never of a greater amount than `from`.
    pub to: Charge,
    /// Cost beyond what was charged, and when that stops counting.
    pub debt: Option<(Amount, Time)>,
    pub observation: Option<Observation>,
}

/// A meter as operators see it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeterReading {
    pub used: Amount,
    /// Until all that is used now has come back.
    pub reset: Duration,
    /// The provider's count, and how long that holds.
    pub observed: Option<(Amount, Duration)>,
}

impl Meter {
    /// Must come before any other use at `now`. Returns whether the limit's shape is new.
    pub fn advance(&mut self, limit: &Limit, clock: ClockReading) -> bool {
        let now = clock.time;
        let reshaped = self.shape != limit.shape();
        let refills = !reshaped && matches!(limit.kind, Kind::Bucket { .. });
        while let Some(entry) = self.log.pop_ended(now) {
            if refills {
                self.deficit.refill_to(limit, entry.end);
                self.deficit.add(entry.reserve_id, entry.amount);
            }
        }
        if reshaped {
            self.carry_over(limit, clock);
        }
        self.deficit.refill_to(limit, now);
        if limit.observe.is_none() {
            self.provider_count = None;
        }
        if let Some(count) = &mut self.provider_count {
            let ours = limit.capacity - self.log.usage().total();
            let low = ours.min(Amount::from_micros(limit.capacity.micros() / 2));
            count.advance(low, now);
        }
        reshaped
    }

    /// When the limit gets another kind or window, all that is in use counts as just spent.
    fn carry_over(&mut self, limit: &Limit, clock: ClockReading) {
        let (usage, now) = (self.usage(), clock.time);
        let provider_count = self.provider_count.take();
        *self = Meter { shape: limit.shape(), provider_count, ..Meter::default() };
        self.deficit.refill_to(limit, now);
        // No call holds the carried amount, so as concurrency slots it would never come back.
        if limit.kind != Kind::Concurrency {
            for (reserve_id, amount) in usage.by_reserve() {
                self.put(limit, Entry { end: limit.end_of(clock), reserve_id, amount }, now);
            }
        }
    }

    pub fn status(&self, claim: &Claim, clock: ClockReading) -> LimitStatus {
        let (usage, now) = (self.usage(), clock.time);
        let ours = usage.available(claim, None);
        let mut wait = (ours < claim.cost).then(|| self.time_to_fit(&usage, claim, clock));
        if matches!(claim.limit.kind, Kind::Rate { spread: true, .. }) && now < self.next_turn {
            wait = wait.max(Some(Wait::AtLeast(self.next_turn - now)));
        }
        if let Some((theirs, lasts)) = self.observed_available(&usage, claim, now)
            && theirs < claim.cost
            && theirs < ours
        {
            wait = wait.max(Some(Wait::AtLeast(lasts)));
        }
        if let Some(timeout) = self.count_for(claim).and_then(|count| count.refresh_wait(now)) {
            wait = wait.max(Some(Wait::Unknown(Some(timeout))));
        }
        let (remaining, reset) = self.remaining(claim, clock);
        LimitStatus { remaining, reset, wait }
    }

    /// [`LimitStatus::remaining`] and [`LimitStatus::reset`].
    pub fn remaining(&self, claim: &Claim, clock: ClockReading) -> (Amount, Duration) {
        let (usage, now) = (self.usage(), clock.time);
        let ours = usage.available(claim, None);
        let (available, reset) = match self.observed_available(&usage, claim, now) {
            Some((theirs, lasts)) if theirs < ours => (theirs, lasts),
            _ => (ours, self.time_to_more(&usage, claim, clock)),
        };
        (available.at_least_zero(), reset)
    }

    /// What the claim may take by the provider's count, and how long that count holds.
    fn observed_available(
        &self,
        usage: &Usage,
        claim: &Claim,
        now: Time,
    ) -> Option<(Amount, Duration)> {
        let count = self.count_for(claim)?;
        Some((usage.available(claim, count.ceiling()), count.reported?.until - now))
    }

    /// The provider's count, if it bounds the claim. In a bucket, an observation has already
    /// lowered the level.
    fn count_for(&self, claim: &Claim) -> Option<&ProviderCount> {
        self.provider_count.as_deref().filter(|_| !matches!(claim.limit.kind, Kind::Bucket { .. }))
    }

    /// Charges the claim until `end`, which is the latest that it can stop counting.
    pub fn take(&mut self, claim: &Claim, end: Time, now: Time) -> Charge {
        if let Kind::Rate { spread: true, .. } = claim.limit.kind {
            let on_time = now - self.next_turn <= TIMER_SLACK && now >= self.next_turn;
            let turn = if on_time { self.next_turn } else { now };
            self.next_turn = turn + claim.steady_gap().unwrap_or_default();
        }
        let mut charge = self.charge(claim, claim.cost, end, now);
        if claim.limit.observe.is_some() {
            charge.in_flight_until =
                Some(self.provider_count.get_or_insert_default().start_call(claim.cost, now));
        }
        charge
    }

    /// Records spend whether or not it fits.
    pub fn charge(&mut self, claim: &Claim, amount: Amount, end: Time, now: Time) -> Charge {
        let reserved = self.usage().reserved_part(claim, amount);
        let charge = Charge { end, reserved, shared: amount - reserved, in_flight_until: None };
        for entry in charge.entries(claim) {
            self.put(&claim.limit, entry, now);
        }
        charge
    }

    /// Records an amount with its end and reserve, as [`Meter::spend`] gives them.
    pub fn put(&mut self, limit: &Limit, entry: impl Into<Entry>, now: Time) {
        let entry: Entry = entry.into();
        if entry.end > now {
            self.log.add(entry, grain(limit));
        } else if let Kind::Bucket { .. } = limit.kind {
            self.deficit.add(entry.reserve_id, entry.amount);
        }
    }

    /// All that is in use, soonest end first. What a bucket lacks ends `now`.
    pub fn spend(&self, now: Time) -> Vec<(Time, ReserveId, Amount)> {
        let lacking = self.deficit.usage(&Usage::default());
        let lacking = lacking.by_reserve().map(|(reserve_id, amount)| (now, reserve_id, amount));
        lacking.chain(self.log.entries().map(|entry| (*entry).into())).collect()
    }

    /// A meter whose whole limit was spent at `counted`.
    pub fn full(limit: &Limit, counted: ClockReading) -> Meter {
        let mut meter = Meter { shape: limit.shape(), ..Meter::default() };
        let shared = (ReserveId::SHARED, limit.shared());
        for (reserve_id, amount) in limit.reserves.iter().copied().chain([shared]) {
            meter.log.add(Entry { end: limit.end_of(counted), reserve_id, amount }, grain(limit));
        }
        meter
    }

    /// Returns false, having changed nothing, if the limit's kind or window has changed since the
    /// call was admitted.
    pub fn revise(&mut self, claim: &Claim, correction: &Correction, now: Time) -> bool {
        let limit = &claim.limit;
        if self.shape != limit.shape() {
            return false;
        }
        // The shape is the same, so no calendar is consulted.
        self.advance(limit, now.into());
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
        if let Some((amount, end)) = correction.debt {
            self.charge(claim, amount, end, now);
        }
        self.follow_provider(claim, correction, now);
        true
    }

    fn follow_provider(&mut self, claim: &Claim, correction: &Correction, now: Time) {
        let Some(count) = &mut self.provider_count else { return };
        let mut unreported = correction.debt.map_or(Amount::ZERO, |(amount, _)| amount);
        if let (Some(end), None) = (correction.from.in_flight_until, correction.to.in_flight_until)
        {
            count.finish_call(claim.cost, end);
            unreported += correction.to.amount();
        }
        let Some(observation) = correction.observation else { return count.deduct(unreported) };
        if count.observe(observation, now) && matches!(claim.limit.kind, Kind::Bucket { .. }) {
            let counted = self.deficit.usage(&Usage::default()).total();
            let others = claim.limit.capacity - observation.remaining - counted;
            let has_shared = claim.limit.shared() > Amount::ZERO;
            let reserve_id = if has_shared { ReserveId::SHARED } else { claim.reserve_id };
            self.deficit.add(reserve_id, others.at_least_zero());
        }
    }

    pub fn reading(&self, limit: &Limit, clock: ClockReading) -> MeterReading {
        let (usage, now) = (self.usage(), clock.time);
        let reset = match limit.kind {
            Kind::Rate { .. } => self.log.last_end().min(limit.end_of(clock)) - now,
            Kind::Bucket { .. } => bucket::time_to_fill(&usage, limit),
            Kind::Quota(_) => limit.end_of(clock) - now,
            Kind::Concurrency => Duration::ZERO,
        };
        let reported = self.provider_count.as_ref().and_then(|count| count.reported);
        let observed =
            reported.map(|reported| (reported.remaining.at_least_zero(), reported.until - now));
        MeterReading { used: usage.total(), reset, observed }
    }

    /// From when the meter is empty and can be dropped, if nothing more is spent.
    pub fn idle_at(&self, limit: &Limit, now: Time) -> Time {
        let mut idle_at = self.log.last_end();
        if let Kind::Bucket { .. } = limit.kind {
            idle_at = idle_at.max(now) + bucket::time_to_fill(&self.usage(), limit);
        }
        let observed_until =
            self.provider_count.as_ref().map_or(Time::ZERO, |count| count.idle_at());
        idle_at.max(observed_until).max(self.next_turn)
    }

    /// See [`Time::shift`].
    pub fn shift(&mut self, step: SignedDuration) {
        self.log.shift(step);
        self.deficit.shift(step);
        self.next_turn.shift(step);
        if let Some(count) = &mut self.provider_count {
            count.shift(step);
        }
    }

    fn usage(&self) -> Usage {
        self.deficit.usage(self.log.usage())
    }

    /// Units that the provider may not have counted yet are treated as if it counted them now.
    fn time_to_fit(&self, usage: &Usage, claim: &Claim, clock: ClockReading) -> Wait {
        let wait = match claim.limit.kind {
            Kind::Concurrency => None,
            Kind::Bucket { .. } => bucket::time_to_fit(usage, claim),
            Kind::Rate { .. } | Kind::Quota(_) => {
                let mut later = usage.clone();
                let freeing = self.log.entries().find(|entry| {
                    later.remove(entry.reserve_id, entry.amount);
                    later.available(claim, None) >= claim.cost
                });
                freeing.map(|entry| entry.end.min(claim.limit.end_of(clock)) - clock.time)
            }
        };
        wait.map_or(Wait::Unknown(None), Wait::AtLeast)
    }

    fn time_to_more(&self, usage: &Usage, claim: &Claim, clock: ClockReading) -> Duration {
        let (limit, now) = (&claim.limit, clock.time);
        match limit.kind {
            Kind::Concurrency => Duration::ZERO,
            Kind::Quota(_) => limit.end_of(clock) - now,
            Kind::Rate { .. } => {
                let first = self.log.entries().next();
                first.map_or(now, |entry| entry.end.min(limit.end_of(clock))) - now
            }
            Kind::Bucket { .. } => {
                let lacking = Amount::ONE.min(usage.total()).micros() as f64;
                let window = limit.window().unwrap_or_default().as_micros() as f64;
                Duration::from_micros((window * lacking / limit.capacity.micros() as f64) as u64)
            }
        }
    }
}

impl Charge {
    pub fn amount(&self) -> Amount {
        self.reserved + self.shared
    }

    /// The shared part is given back first, since the reserve is spent first.
    pub fn reduced_to(self, amount: Amount) -> Charge {
        let reserved = self.reserved.min(amount);
        Charge { reserved, shared: self.shared.min(amount - reserved), ..self }
    }

    fn entries(&self, claim: &Claim) -> [Entry; 2] {
        [(claim.reserve_id, self.reserved), (ReserveId::SHARED, self.shared)]
            .map(|(reserve_id, amount)| Entry { end: self.end, reserve_id, amount })
    }
}

fn grain(limit: &Limit) -> i64 {
    match limit.kind {
        Kind::Rate { window, .. } => (window.as_micros() as i64 / CELLS_PER_WINDOW).max(1),
        Kind::Bucket { .. } => BUCKET_GRAIN,
        Kind::Quota(_) | Kind::Concurrency => 1,
    }
}
