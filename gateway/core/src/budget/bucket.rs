//! The refill of a token bucket. Mirrored by `lua/bucket.lua` in the Redis store.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::usage::Usage;
use crate::model::{Amount, Claim, Kind, Limit, ReserveId, Time};

/// Waits are searched for up to about 140 years.
const LONGEST_WAIT_MICROS: u64 = 1 << 52;

/// The tokens that a bucket lacks. Each reserve, and the shared part, refills in proportion to its
/// size: a reserve of a fifth of the bucket gets a fifth of the rate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deficit {
    /// In millionths of a unit, with the fraction kept so that a slow refill is not rounded away.
    #[serde(rename = "lanes")]
    by_reserve: SmallVec<[(ReserveId, f64); 1]>,
    /// The time up to which the refill has been counted.
    at: Time,
}

impl Deficit {
    pub fn refill_to(&mut self, limit: &Limit, time: Time) {
        let elapsed = (time - self.at).as_micros() as f64;
        self.at = self.at.max(time);
        self.by_reserve.retain(|(reserve_id, lacking)| {
            *lacking -= elapsed * refill_per_micro(limit, *reserve_id);
            *lacking > 0.0
        });
    }

    pub fn shift(&mut self, step: SignedDuration) {
        self.at.shift(step);
    }

    /// A negative `amount` puts tokens back.
    pub fn add(&mut self, reserve_id: ReserveId, amount: Amount) {
        match self.by_reserve.iter_mut().find(|(known, _)| *known == reserve_id) {
            Some((_, lacking)) => *lacking += amount.micros() as f64,
            None => self.by_reserve.push((reserve_id, amount.micros() as f64)),
        }
        self.by_reserve.retain(|(_, lacking)| *lacking > 0.0);
    }

    /// The lacking tokens plus `open`: the units that the provider may not have counted yet, which
    /// therefore have not begun to refill.
    pub fn usage(&self, open: &Usage) -> Usage {
        let mut usage = open.clone();
        for (reserve_id, lacking) in &self.by_reserve {
            usage.add(*reserve_id, Amount::from_micros(lacking.ceil() as i64));
        }
        usage
    }
}

/// How long until the claim fits, if all of `usage` refills from now.
pub fn time_to_fit(usage: &Usage, claim: &Claim) -> Option<Duration> {
    let fits_after = |micros: u64| {
        let mut later = Usage::default();
        for (reserve_id, used) in usage.by_reserve() {
            let refilled = (micros as f64 * refill_per_micro(&claim.limit, reserve_id)).floor();
            later.add(reserve_id, (used - Amount::from_micros(refilled as i64)).at_least_zero());
        }
        later.available(claim, None) >= claim.cost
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

/// How long until all of `usage` has refilled.
pub fn time_to_fill(usage: &Usage, limit: &Limit) -> Duration {
    let micros = |(id, used): (_, Amount)| used.micros() as f64 / refill_per_micro(limit, id);
    Duration::from_micros(usage.by_reserve().map(micros).fold(0.0, f64::max).ceil() as u64)
}

fn refill_per_micro(limit: &Limit, reserve_id: ReserveId) -> f64 {
    let Kind::Bucket { refill, per } = &limit.kind else { return 0.0 };
    // Spend from a reserve that the policy no longer has must still drain.
    let shares = [limit.reserve_of(reserve_id), limit.shared()];
    let share = match shares.into_iter().find(|share| *share > Amount::ZERO) {
        Some(share) => share.micros() as f64 / limit.capacity.micros() as f64,
        None => 1.0,
    };
    refill.micros() as f64 / per.as_micros() as f64 * share
}
