use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::SignedDuration;
use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Microseconds since the Unix epoch. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(i64);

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

    /// Moves a time onto a clock that is `step` ahead. `ZERO` and `NEVER` are on every clock.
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

/// The wall clock as it stood at the start, advanced by a clock that nobody sets.
///
/// A wall clock that jumps therefore neither creates budget nor ends a pause.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start: Time,
    /// When it read `start`. `None` for when the machine started.
    started: Option<Instant>,
}

impl Clock {
    pub fn system() -> Clock {
        let now = Time::from(SystemTime::now());
        // It may lie before 1970, on a machine that has yet to learn the time.
        Clock { start: Time(now.0 - micros(since_boot())), started: None }
    }

    /// Under Tokio's paused time this is the virtual clock that tests and the planner run on.
    pub fn starting_at(start: Time) -> Clock {
        Clock { start, started: Some(Instant::now()) }
    }

    pub fn now(&self) -> Time {
        self.start + self.started.map_or_else(since_boot, |started| started.elapsed())
    }

    /// `None` for a virtual clock.
    pub fn booted_at(&self) -> Option<Time> {
        self.started.is_none().then_some(self.start)
    }

    pub async fn sleep_until(&self, time: Time) {
        match self.started {
            Some(started) => tokio::time::sleep_until(started + (time - self.start)),
            None => tokio::time::sleep(time - self.now()),
        }
        .await;
    }
}

/// Unlike `Instant`, this runs on while the machine is suspended, as providers' calendars do.
fn since_boot() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::CLOCK_MONOTONIC;
    clock.now().expect("every system has this clock").into()
}
