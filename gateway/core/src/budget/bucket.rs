use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::usage::Usage;
use crate::model::{Amount, Claim, Kind, Limit, ReserveId, Time};

/// Waits are searched for up to about 140 years.
const LONGEST_WAIT_MICROS: u64 = 1 << 52;

/// The tokens that a bucket lacks. Each lane refills at its own share of the rate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deficit {
    /// In millionths of a unit, with the fraction kept so that a slow refill is not rounded away.
    lanes: SmallVec<[(ReserveId, f64); 1]>,
    at: Time,
}

impl Deficit {
    pub fn refill_to(&mut self, limit: &Limit, time: Time) {
        let elapsed = (time - self.at).as_micros() as f64;
        self.at = self.at.max(time);
        self.lanes.retain(|(lane, lacking)| {
            *lacking -= elapsed * refill_per_micro(limit, *lane);
            *lacking > 0.0
        });
    }

    pub fn shift(&mut self, step: SignedDuration) {
        self.at.shift(step);
    }

    /// A negative `amount` puts tokens back.
    pub fn add(&mut self, lane: ReserveId, amount: Amount) {
        match self.lanes.iter_mut().find(|(known, _)| *known == lane) {
            Some((_, lacking)) => *lacking += amount.micros() as f64,
            None => self.lanes.push((lane, amount.micros() as f64)),
        }
        self.lanes.retain(|(_, lacking)| *lacking > 0.0);
    }

    /// What is lacking, on top of the `open` units.
    pub fn usage(&self, open: &Usage) -> Usage {
        let mut usage = open.clone();
        for (lane, lacking) in &self.lanes {
            usage.add(*lane, Amount::from_micros(lacking.ceil() as i64));
        }
        usage
    }
}

/// How long until `claim` has room for `amount`, if all of `usage` refills from now.
pub fn time_to_fit(usage: &Usage, claim: &Claim, amount: Amount) -> Option<Duration> {
    let fits_after = |micros: u64| {
        let mut later = Usage::default();
        for (lane, used) in usage.lanes() {
            let refilled = (micros as f64 * refill_per_micro(&claim.limit, lane)).floor();
            later.add(lane, (used - Amount::from_micros(refilled as i64)).at_least_zero());
        }
        later.room(claim, None) >= amount
    };
    let (mut short, mut enough) = (0, 1024);
    while !fits_after(enough) {
        if enough >= LONGEST_WAIT_MICROS {
            return None;
        }
        (short, enough) = (enough, enough * 2);
    }
    while enough - short > 1 {
        let middle = short.midpoint(enough);
        *(if fits_after(middle) { &mut enough } else { &mut short }) = middle;
    }
    // One more microsecond covers the rounding of refills made on the way there.
    Some(Duration::from_micros(enough + 1))
}

/// How long until nothing of `usage` is lacking.
pub fn time_to_fill(usage: &Usage, limit: &Limit) -> Duration {
    let lanes =
        usage.lanes().map(|(lane, used)| used.micros() as f64 / refill_per_micro(limit, lane));
    Duration::from_micros(lanes.fold(0.0, f64::max).ceil() as u64)
}

fn refill_per_micro(limit: &Limit, lane: ReserveId) -> f64 {
    let Kind::Bucket { refill, per } = &limit.kind else { return 0.0 };
    // Spend in a lane that the policy no longer has must still drain.
    let shares = [limit.reserve_of(lane), limit.shared()];
    let share = match shares.into_iter().find(|share| *share > Amount::ZERO) {
        Some(share) => share.micros() as f64 / limit.capacity.micros() as f64,
        None => 1.0,
    };
    refill.micros() as f64 / per.as_micros() as f64 * share
}
