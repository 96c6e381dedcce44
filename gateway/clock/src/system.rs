use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use jiff::SignedDuration;
use nix::time::ClockId;
use outpace_core::model::Time;

/// The wall clock as it stood when the gateway started, plus the time that has passed since.
///
/// Setting the system's clock does not move this one, so it neither frees budget nor ends a pause.
pub struct SystemClock {
    booted_at: Time,
    /// How far the system's clock has been set ahead of this one, in microseconds.
    system_ahead: AtomicI64,
}

impl SystemClock {
    pub(crate) fn start() -> SystemClock {
        // This may lie before 1970, on a machine that has yet to learn the time.
        let booted_at = Time::from(SystemTime::now()).micros() - since_boot().as_micros() as i64;
        SystemClock::new(Time::from_micros(booted_at))
    }

    pub(crate) fn new(booted_at: Time) -> SystemClock {
        SystemClock { booted_at, system_ahead: AtomicI64::new(0) }
    }

    pub fn now(&self) -> Time {
        self.booted_at + since_boot()
    }

    /// When the machine started, on this clock.
    pub fn booted_at(&self) -> Time {
        self.booted_at
    }

    pub(crate) fn system_ahead(&self) -> SignedDuration {
        SignedDuration::from_micros(self.system_ahead.load(Ordering::Relaxed))
    }

    /// Notes that the system's clock has been set. See [`outpace_core::model::ClockReading`].
    pub fn set_system_ahead(&self, ahead: SignedDuration) {
        self.system_ahead.store(ahead.as_micros() as i64, Ordering::Relaxed);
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
