//! What a provider says is left of a limit. Mirrored by `lua/provider_count.lua` in the Redis store.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::Micros;
use super::log::{Entry, Log};
use super::usage::Usage;
use crate::model::{Amount, ClockReading, Kind, Limit, ReserveId, Time};
use crate::throttle::StatedCount;

/// A call still without a reply after this long is taken to be in the provider's count.
const MAX_IN_FLIGHT: Duration = Duration::from_secs(60);
const IN_FLIGHT_GRAIN: i64 = 1_000_000;
/// The longest that other calls wait for the reply that refreshes the count.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// Only a reply can correct a count. So if the provider has not said when its count resets, one
/// call goes this often whatever the count says.
const PROBE_EVERY: Duration = Duration::from_secs(300);

/// The provider's own count, from one reply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub remaining: Amount,
    /// How long the count holds.
    #[serde(with = "Micros")]
    pub lasts: Duration,
    /// The reply said when the count resets. Otherwise `lasts` is only the longest that it can hold.
    pub reset_stated: bool,
    /// The reset if the reply gave it as a point in time, and otherwise zero. Two replies with the
    /// same reset are about the same window of the provider's.
    pub resets_at: Time,
    /// The reply's `Date`, or zero.
    pub dated: Time,
    /// When the call was admitted.
    pub admitted: Time,
}

/// Follows the provider's count of one limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProviderCount {
    /// Calls whose replies have not come, which the provider's count may not show yet.
    #[serde(rename = "flying")]
    in_flight: Log,
    #[serde(rename = "seen")]
    pub reported: Option<Reported>,
    /// A count that had run low has expired, and other clients may already have spent from the
    /// new window. So the next call goes alone, to refresh the count.
    #[serde(default, rename = "wants_scout")]
    needs_refresh: bool,
    /// Until when other calls wait for that call's reply.
    #[serde(default, rename = "scouting_until")]
    refreshing_until: Time,
    /// Of the tokens that a bucket lacks, those that counts have taken off beyond our own spend.
    #[serde(default, skip_serializing_if = "Usage::is_empty")]
    pub others: Usage,
}

/// The newest [`Observation`], less what has been spent since.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reported {
    pub remaining: Amount,
    pub until: Time,
    received: Time,
    resets_at: Time,
    dated: Time,
    /// The reply stated the reset as a span, so `resets_at` is zero although the reset is known.
    #[serde(default)]
    span_stated: bool,
    /// When a probe last went, or zero.
    #[serde(default)]
    probed: Time,
}

impl Observation {
    /// A count with no stated reset holds for as long as spend under `limit` can.
    pub fn of(count: StatedCount, limit: &Limit, now: ClockReading) -> Observation {
        let longest = || match limit.kind {
            Kind::Quota(_) => limit.end_of(now) - now.time,
            _ => limit.window().unwrap_or_default(),
        };
        Observation {
            remaining: count.remaining,
            lasts: count.lasts.unwrap_or_else(longest),
            reset_stated: count.lasts.is_some(),
            resets_at: count.resets_at.unwrap_or_default(),
            dated: count.dated.unwrap_or_default(),
            admitted: Time::ZERO,
        }
    }
}

impl ProviderCount {
    /// `resets_at` and `dated` stay, since they are on the provider's clock.
    pub fn shift(&mut self, step: SignedDuration) {
        self.in_flight.shift(step);
        self.refreshing_until.shift(step);
        if let Some(reported) = &mut self.reported {
            reported.until.shift(step);
            reported.received.shift(step);
            reported.probed.shift(step);
        }
    }

    /// Drops what has expired. A count that expires with less than `low` left must be refreshed.
    pub fn advance(&mut self, low: Amount, now: Time) {
        while self.in_flight.pop_ended(now).is_some() {}
        let ran_low = self.ceiling().is_some_and(|left| left < low);
        if self.reported.take_if(|reported| reported.until <= now).is_some() {
            self.needs_refresh = ran_low;
        }
    }

    /// How much longer calls wait for the count to be refreshed, at most.
    pub fn refresh_wait(&self, now: Time) -> Option<Duration> {
        (now < self.refreshing_until).then(|| self.refreshing_until - now)
    }

    /// How long until a call may go to check the count. `None` if its reset is known.
    pub fn probe_wait(&self, now: Time) -> Option<Duration> {
        let reported = self.reported.filter(|it| !it.span_stated && it.resets_at == Time::ZERO)?;
        Some(reported.received.max(reported.probed) + PROBE_EVERY - now)
    }

    /// The call that was admitted at `admitted` cost nothing, as when it was never sent. If it was
    /// the probe, another may go.
    pub fn cancel_probe(&mut self, admitted: Time) {
        if let Some(reported) = self.reported.as_mut().filter(|it| it.probed == admitted) {
            reported.probed = Time::ZERO;
        }
    }

    /// Forgets the count, so that the next call goes alone to refresh it. Returns `others`.
    pub fn clear(&mut self) -> Usage {
        self.needs_refresh |= self.reported.take().is_some();
        std::mem::take(&mut self.others)
    }

    pub fn has_calls_in_flight(&self) -> bool {
        !self.in_flight.usage().is_empty()
    }

    /// What the provider's count leaves, after calls in flight.
    pub fn ceiling(&self) -> Option<Amount> {
        self.reported.map(|reported| reported.remaining - self.in_flight.usage().total())
    }

    pub fn idle_at(&self) -> Time {
        self.in_flight.last_end().max(self.reported.map_or(Time::ZERO, |reported| reported.until))
    }

    /// Counts a call as in flight. Returns the `end` to give to [`ProviderCount::finish_call`].
    pub fn start_call(&mut self, amount: Amount, now: Time) -> Time {
        if std::mem::take(&mut self.needs_refresh) {
            self.refreshing_until = now + REFRESH_TIMEOUT;
        }
        if self.probe_wait(now) == Some(Duration::ZERO)
            && let Some(reported) = &mut self.reported
        {
            reported.probed = now;
        }
        let end = now + MAX_IN_FLIGHT;
        self.in_flight.add(Entry { end, reserve_id: ReserveId::SHARED, amount }, IN_FLIGHT_GRAIN);
        end
    }

    pub fn finish_call(&mut self, amount: Amount, end: Time) {
        self.in_flight
            .remove(Entry { end, reserve_id: ReserveId::SHARED, amount }, IN_FLIGHT_GRAIN);
    }

    /// Lowers the count by spend that no reply has shown yet.
    pub fn deduct(&mut self, amount: Amount) {
        if let Some(reported) = &mut self.reported {
            reported.remaining -= amount;
        }
    }

    /// Returns whether the observation is the newest known.
    pub fn observe(&mut self, new: Observation, now: Time) -> bool {
        let mut until = now + new.lasts;
        if let Some(reported) = &mut self.reported {
            // Of two calls that overlapped, either may have been counted first. Then the reply's
            // own times tell which, and failing that the lower count is the later one.
            let overlapped = new.admitted < reported.received;
            if overlapped && (new.dated < reported.dated || new.resets_at < reported.resets_at) {
                return false;
            }
            let same_reset = new.resets_at == reported.resets_at;
            if same_reset && new.resets_at != Time::ZERO {
                // `Date` is rounded down, so each reply overstates the time that is left.
                until = until.min(reported.until);
                reported.until = until;
            }
            if overlapped && same_reset && new.remaining >= reported.remaining {
                return false;
            }
        }
        let Observation { remaining, resets_at, dated, .. } = new;
        let (span_stated, probed) = (new.reset_stated && resets_at == Time::ZERO, Time::ZERO);
        self.reported = Some(Reported {
            remaining,
            until,
            received: now,
            resets_at,
            dated,
            span_stated,
            probed,
        });
        (self.needs_refresh, self.refreshing_until) = (false, Time::ZERO);
        true
    }
}
