use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::log::{Entry, Log};
use crate::model::{Amount, ReserveId, Time};

/// A call still without a reply after this long is taken to be in the provider's count.
const LONGEST_FLIGHT: Duration = Duration::from_secs(60);
const FLIGHT_GRAIN: i64 = 1_000_000;
/// The longest that other calls wait for a scout's reply.
const SCOUT_LEASE: Duration = Duration::from_secs(1);

/// The provider's own count, from one reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observation {
    pub remaining: Amount,
    /// How long the count holds.
    pub lasts: Duration,
    /// The reset, if it was stated as a point in time, which then names the provider's window.
    /// Otherwise zero.
    pub resets_at: Time,
    /// The reply's `Date`, or zero.
    pub dated: Time,
    /// When the call was admitted.
    pub admitted: Time,
}

/// Follows the provider's count of one limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    /// Calls whose replies have not come, which the provider's count may not show yet.
    flying: Log,
    seen: Option<Seen>,
    /// A count that had run low has lapsed, and others may already have spent from the new window.
    /// So the next call goes alone, as a scout.
    #[serde(default)]
    wants_scout: bool,
    /// Until when calls wait for the count that the scout brings.
    #[serde(default)]
    scouting_until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub remaining: Amount,
    pub until: Time,
    received: Time,
    resets_at: Time,
    dated: Time,
}

impl Watch {
    /// `resets_at` and `dated` stay, since they are on the provider's clock.
    pub fn shift(&mut self, step: SignedDuration) {
        self.flying.shift(step);
        let seen = self.seen.iter_mut().flat_map(|seen| [&mut seen.until, &mut seen.received]);
        seen.chain([&mut self.scouting_until]).for_each(|time| time.shift(step));
    }

    /// A count that lapses with less than `low` left calls for a scout.
    pub fn advance(&mut self, low: Amount, now: Time) {
        while self.flying.pop_ended(now).is_some() {}
        let ran_low = self.ceiling().is_some_and(|left| left < low);
        if self.seen.take_if(|seen| seen.until <= now).is_some() {
            self.wants_scout = ran_low;
        }
    }

    /// How much longer calls wait for a scout, at most.
    pub fn scouting(&self, now: Time) -> Option<Duration> {
        (now < self.scouting_until).then(|| self.scouting_until - now)
    }

    pub fn seen(&self) -> Option<Seen> {
        self.seen
    }

    /// What the provider's count leaves, after calls in flight.
    pub fn ceiling(&self) -> Option<Amount> {
        self.seen.map(|seen| seen.remaining - self.flying.usage().total())
    }

    pub fn idle_at(&self) -> Time {
        self.flying.last_end().max(self.seen.map_or(Time::ZERO, |seen| seen.until))
    }

    /// Returns what [`Watch::land`] needs.
    pub fn take_off(&mut self, amount: Amount, now: Time) -> Time {
        if std::mem::take(&mut self.wants_scout) {
            self.scouting_until = now + SCOUT_LEASE;
        }
        let end = now + LONGEST_FLIGHT;
        self.flying.add(Entry { end, lane: ReserveId::SHARED, amount }, FLIGHT_GRAIN);
        end
    }

    pub fn land(&mut self, amount: Amount, end: Time) {
        self.flying.remove(Entry { end, lane: ReserveId::SHARED, amount }, FLIGHT_GRAIN);
    }

    /// Spend that no reply has shown yet.
    pub fn deduct(&mut self, amount: Amount) {
        if let Some(seen) = &mut self.seen {
            seen.remaining -= amount;
        }
    }

    /// Returns whether the observation is the newest known.
    pub fn observe(&mut self, new: Observation, now: Time) -> bool {
        let mut until = now + new.lasts;
        if let Some(seen) = &mut self.seen {
            // Of two calls that overlapped, either may have been counted first. Then the reply's
            // own times tell which, and failing that the lower count is the later one.
            let overlapped = new.admitted < seen.received;
            if overlapped && (new.dated < seen.dated || new.resets_at < seen.resets_at) {
                return false;
            }
            if new.resets_at != Time::ZERO && new.resets_at == seen.resets_at {
                // `Date` is rounded down, so each reply overstates the time that is left.
                until = until.min(seen.until);
                seen.until = until;
            }
            if overlapped && new.resets_at == seen.resets_at && new.remaining >= seen.remaining {
                return false;
            }
        }
        let Observation { remaining, resets_at, dated, .. } = new;
        self.seen = Some(Seen { remaining, until, received: now, resets_at, dated });
        (self.wants_scout, self.scouting_until) = (false, Time::ZERO);
        true
    }
}
