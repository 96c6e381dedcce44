//! Points in time. The core never reads a clock, so they always come as arguments.

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(i64);

/// A time on the gateway's own clock, and how far the system's clock has been set ahead of that.
///
/// When the two differ, nothing tells which of them has the provider's date. So a calendar period
/// ends only once it has ended on both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockReading {
    pub time: Time,
    pub system_ahead: SignedDuration,
}

impl Time {
    pub const ZERO: Time = Time(0);
    /// Later than any real time, yet exact in the doubles that Redis scripts count in.
    pub const NEVER: Time = Time(9_000_000_000_000_000);

    pub const fn from_micros(micros: i64) -> Time {
        Time(micros)
    }

    pub const fn micros(self) -> i64 {
        self.0
    }

    /// Converts the time to a clock that is `step` ahead. `ZERO` and `NEVER` stay as they are.
    pub fn shift(&mut self, step: SignedDuration) {
        if ![Time::ZERO, Time::NEVER].contains(self) {
            let span = step.unsigned_abs();
            *self = if step.is_negative() { *self - span } else { *self + span };
        }
    }

    pub fn timestamp(self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.0).unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Time {
        Time::ZERO + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl From<jiff::Timestamp> for Time {
    fn from(time: jiff::Timestamp) -> Time {
        Time(time.as_microsecond()).clamp(Time::ZERO, Time::NEVER)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(micros(span))).min(Time::NEVER)
    }
}

/// For a clock with no system clock to compare it to: a shared store's, or a simulated one.
impl From<Time> for ClockReading {
    fn from(time: Time) -> ClockReading {
        ClockReading { time, system_ahead: SignedDuration::ZERO }
    }
}

impl Add<Duration> for ClockReading {
    type Output = ClockReading;

    fn add(self, span: Duration) -> ClockReading {
        ClockReading { time: self.time + span, ..self }
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    fn sub(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(micros(span))).max(Time::ZERO)
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Time) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

fn micros(span: Duration) -> i64 {
    i64::try_from(span.as_micros()).unwrap_or(i64::MAX)
}
