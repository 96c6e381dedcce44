//! Nodes work on the clock of Redis, so that their own clocks need not agree.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::model::Time;

/// A concurrency slot whose lease is not renewed comes back after this long.
const LEASE: Duration = Duration::from_secs(10);

/// This node's estimate of the store's time.
pub struct StoreClock {
    pub own: Clock,
    /// How far the store is ahead, in microseconds.
    ahead: AtomicI64,
    /// A test's time, or zero.
    pinned: AtomicI64,
}

impl StoreClock {
    pub fn new(own: Clock) -> StoreClock {
        StoreClock { own, ahead: AtomicI64::new(0), pinned: AtomicI64::new(0) }
    }

    pub fn now(&self) -> Time {
        let estimate = || self.own.now().micros() + self.ahead.load(Ordering::Relaxed);
        self.pinned().unwrap_or_else(|| Time::from_micros(estimate()))
    }

    /// The store read `time` at some moment since `sent` on our own clock. The estimate moves only
    /// as far as that proves it wrong, so a slow reply does not disturb it.
    pub fn correct(&self, time: Time, sent: Time) {
        let least = time.micros() - self.own.now().micros();
        let most = time.micros() - sent.micros();
        let ahead = self.ahead.load(Ordering::Relaxed).max(least).min(most);
        self.ahead.store(ahead, Ordering::Relaxed);
    }

    pub fn pinned(&self) -> Option<Time> {
        Some(Time::from_micros(self.pinned.load(Ordering::Relaxed))).filter(|at| *at != Time::ZERO)
    }

    /// The length of a lease. Renewals run on real time, so on a test's time leases do not expire.
    pub fn lease(&self) -> Duration {
        self.pinned().map_or(LEASE, |_| Duration::from_secs(3650 * 86_400))
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn pin(&self, time: Time) {
        self.pinned.store(time.micros(), Ordering::Relaxed);
    }
}
