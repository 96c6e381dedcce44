//! One scope's spend under one limit. Mirrored by `lua/meter.lua` in the Redis store.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::bucket::{self, Deficit};
use super::charge::{CarryOver, Charge};
use super::log::{Entry, Log};
use super::provider_count::ProviderCount;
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
    pub(super) log: Log,
    pub(super) deficit: Deficit,
    /// When a spread limit lets the next call go.
    next_turn: Time,
    #[serde(rename = "watch")]
    pub(super) provider_count: Option<Box<ProviderCount>>,
    /// The last change of shape. Only calls in flight need it, so it is not stored.
    #[serde(skip)]
    pub(super) carried: Option<Box<CarryOver>>,
}

/// A meter as operators see it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MeterReading {
    pub used: Amount,
    /// Until all that is used now has come back.
    pub reset: Duration,
    /// The provider's count, and how long that holds.
    pub observed: Option<(Amount, Duration)>,
    /// If that count has no stated reset, how long until a call may go whatever the count says.
    pub next_probe: Option<Duration>,
}

impl Meter {
    /// Must come before any other use at `now`. Returns whether the limit's shape is new.
    pub fn advance(&mut self, limit: &Limit, clock: ClockReading) -> bool {
        let now = clock.time;
        let reshaped = self.shape != limit.shape();
        while let Some(entry) = self.log.pop_ended(now) {
            if self.shape == Limit::BUCKET_SHAPE {
                if !reshaped {
                    self.refill_to(limit, entry.end);
                }
                self.deficit.add(entry.reserve_id, entry.amount);
            }
        }
        if reshaped {
            self.carry_over(limit, clock);
        }
        self.refill_to(limit, now);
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

    fn refill_to(&mut self, limit: &Limit, time: Time) {
        self.deficit.refill_to(limit, time);
        if let Some(count) = self.provider_count.as_mut().filter(|it| !it.others.is_empty()) {
            count.others.limit_to(&self.deficit.usage(&Usage::default()));
        }
    }

    /// When the limit gets another kind or window, all that is in use counts as just spent.
    fn carry_over(&mut self, limit: &Limit, clock: ClockReading) {
        let (usage, now) = (self.own_usage(), clock.time);
        let (provider_count, last) = (self.provider_count.take(), self.carried.take());
        *self = Meter { shape: limit.shape(), provider_count, ..Meter::default() };
        self.refill_to(limit, now);
        if usage.is_empty() {
            self.carried = last.map(|last| Box::new(CarryOver { end: Time::ZERO, ..*last }));
            return;
        }
        let last = last.map(|last| *last).unwrap_or_default();
        // No call holds the carried amount, so as concurrency slots it would never come back.
        let end = if limit.kind == Kind::Concurrency { Time::ZERO } else { limit.end_of(clock) };
        for (reserve_id, amount) in usage.by_reserve() {
            self.put(limit, Entry { end, reserve_id, amount }, now);
        }
        let at = now.max(last.at) + Duration::from_micros(1);
        let since = if now < last.end { last.since } else { last.at };
        self.carried = Some(Box::new(CarryOver { at, since, end }));
    }

    pub fn status(&self, claim: &Claim, clock: ClockReading) -> LimitStatus {
        let (usage, now) = (self.own_usage(), clock.time);
        let ours = usage.available(claim, None);
        let mut wait = (ours < claim.cost).then(|| self.time_to_fit(&usage, claim, clock));
        if matches!(claim.limit.kind, Kind::Rate { spread: true, .. }) && now < self.next_turn {
            wait = wait.max(Some(Wait::AtLeast(self.next_turn - now)));
        }
        let theirs = self.observed_wait(claim, now);
        let observed = theirs > wait;
        wait = wait.max(theirs);
        if let Some(timeout) = self.count_for(claim).and_then(|count| count.refresh_wait(now)) {
            wait = wait.max(Some(Wait::Unknown(Some(timeout))));
        }
        let (remaining, reset) = self.remaining(claim, clock);
        LimitStatus { remaining, reset, wait, observed }
    }

    /// How long the provider's count holds the claim back: until it fits, or until the next probe.
    fn observed_wait(&self, claim: &Claim, now: Time) -> Option<Wait> {
        let (count, usage) = (self.provider_count.as_ref()?, self.usage());
        let ours = usage.available(claim, None);
        let until_it_fits = if let Kind::Bucket { .. } = claim.limit.kind {
            let blocks = ours < claim.cost && !count.others.is_empty();
            blocks.then(|| bucket::time_to_fit(&usage, claim))?
        } else {
            let (theirs, lasts) = self.observed_available(&usage, claim, now)?;
            (theirs < claim.cost.min(ours)).then_some(Some(lasts))?
        };
        match until_it_fits.into_iter().chain(count.probe_wait(now)).min() {
            Some(wait) => (!wait.is_zero()).then_some(Wait::AtLeast(wait)),
            None => Some(Wait::Unknown(None)),
        }
    }

    /// [`LimitStatus::remaining`] and [`LimitStatus::reset`].
    pub fn remaining(&self, claim: &Claim, clock: ClockReading) -> (Amount, Duration) {
        let (usage, now) = (self.usage(), clock.time);
        let ours = usage.available(claim, None);
        let (available, reset) = match self.observed_available(&usage, claim, now) {
            Some((theirs, lasts)) if theirs < ours => {
                // A client that sleeps until the reset must come back in time for the probe.
                let probe = self.count_for(claim).and_then(|count| count.probe_wait(now));
                (theirs, lasts.min(probe.filter(|_| theirs < claim.cost).unwrap_or(lasts)))
            }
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
        let at = self.carried.as_ref().map_or(now, |carried| carried.at.max(now));
        let charge = Charge { at, end, reserved, shared: amount - reserved, in_flight_until: None };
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

    pub fn has_provider_count(&self) -> bool {
        let count = self.provider_count.as_ref();
        count.is_some_and(|count| count.reported.is_some() || !count.others.is_empty())
    }

    /// Forgets what the provider has said. What the gateway's own calls spent stays counted.
    pub fn clear_provider_count(&mut self) {
        let Some(count) = &mut self.provider_count else { return };
        for (reserve_id, amount) in count.clear().by_reserve() {
            self.deficit.add(reserve_id, Amount::ZERO - amount);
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
        let next_probe = self.provider_count.as_ref().and_then(|count| count.probe_wait(now));
        MeterReading { used: usage.total(), reset, observed, next_probe }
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

    /// Without the tokens that only the provider's counts have taken from a bucket.
    fn own_usage(&self) -> Usage {
        let mut usage = self.usage();
        let others = self.provider_count.iter().flat_map(|count| count.others.by_reserve());
        others.for_each(|(reserve_id, amount)| usage.remove(reserve_id, amount));
        usage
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

pub(super) fn grain(limit: &Limit) -> i64 {
    match limit.kind {
        Kind::Rate { window, .. } => (window.as_micros() as i64 / CELLS_PER_WINDOW).max(1),
        Kind::Bucket { .. } => BUCKET_GRAIN,
        Kind::Quota(_) | Kind::Concurrency => 1,
    }
}
