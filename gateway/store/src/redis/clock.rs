//! Nodes work on the clock of Redis, so that their own clocks need not agree.

use std::sync::atomic::{AtomicI64, Ordering};

use outpace_clock::Clock;
use outpace_core::model::Time;

/// This node's estimate of the store's time.
pub struct StoreClock {
    own: Box<dyn Fn() -> Time + Send + Sync>,
    /// How far the store is ahead, in microseconds.
    ahead: AtomicI64,
    is_virtual: bool,
}

impl StoreClock {
    /// A virtual clock stands in for the store's too.
    pub fn new(own: Clock) -> StoreClock {
        let is_virtual = matches!(own, Clock::Virtual(_));
        StoreClock { is_virtual, ..StoreClock::reading(move || own.now()) }
    }

    pub fn reading(own: impl Fn() -> Time + Send + Sync + 'static) -> StoreClock {
        StoreClock { own: Box::new(own), ahead: AtomicI64::new(0), is_virtual: false }
    }

    pub fn own(&self) -> Time {
        (self.own)()
    }

    pub fn now(&self) -> Time {
        Time::from_micros(self.own().micros() + self.ahead.load(Ordering::Relaxed))
    }

    /// The store read `time` at some moment since `sent` on our own clock. The estimate moves only
    /// as far as that proves it wrong, so a slow reply does not disturb it.
    pub fn correct(&self, time: Time, sent: Time) {
        let least = time.micros() - self.own().micros();
        let most = time.micros() - sent.micros();
        let ahead = self.ahead.load(Ordering::Relaxed).max(least).min(most);
        self.ahead.store(ahead, Ordering::Relaxed);
    }

    /// The time that the scripts are to take, if not the server's.
    pub fn for_scripts(&self) -> Option<Time> {
        self.is_virtual.then(|| self.own())
    }
}
