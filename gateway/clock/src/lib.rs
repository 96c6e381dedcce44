//! The clock that the gateway runs on. Whatever needs the time is given a [`Clock`].

mod system;
mod virtual_time;

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use outpace_core::model::{ClockReading, Time};
use tokio::runtime::{Builder, Runtime};

pub use self::system::SystemClock;
pub use self::virtual_time::VirtualClock;

/// Clones tell the same time.
#[derive(Clone)]
pub enum Clock {
    System(Arc<SystemClock>),
    Virtual(Arc<VirtualClock>),
}

impl Clock {
    pub fn system() -> Clock {
        Clock::System(Arc::new(SystemClock::start()))
    }

    /// The clock of another process on this machine, given its [`SystemClock::booted_at`].
    pub fn system_booted_at(booted_at: Time) -> Clock {
        Clock::System(Arc::new(SystemClock::new(booted_at)))
    }

    /// A virtual clock, which stands at `start` until it is advanced.
    pub fn stopped_at(start: Time) -> Clock {
        Clock::Virtual(Arc::new(VirtualClock::new(start)))
    }

    /// A virtual clock with a runtime of its own. Whenever all of the runtime's tasks wait, the
    /// clock jumps to the end of the first sleep. The planner and tests run on it.
    pub fn simulated(start: Time) -> std::io::Result<(Clock, Runtime)> {
        let time = Arc::new(VirtualClock::new(start));
        let clock = Clock::Virtual(time.clone());
        let mut builder = Builder::new_current_thread();
        Ok((clock, builder.on_thread_park(move || time.skip_to_next_timer()).build()?))
    }

    pub fn now(&self) -> Time {
        match self {
            Clock::System(clock) => clock.now(),
            Clock::Virtual(clock) => clock.now(),
        }
    }

    /// The present time, for working out when a calendar period ends.
    pub fn read(&self) -> ClockReading {
        self.reading_at(self.now())
    }

    pub fn reading_at(&self, time: Time) -> ClockReading {
        let system_ahead = match self {
            Clock::System(clock) => clock.system_ahead(),
            Clock::Virtual(_) => SignedDuration::ZERO,
        };
        ClockReading { time, system_ahead }
    }

    pub async fn sleep_until(&self, time: Time) {
        match self {
            Clock::System(clock) => tokio::time::sleep(time - clock.now()).await,
            Clock::Virtual(clock) => clock.sleep_until(time).await,
        }
    }

    pub async fn sleep(&self, span: Duration) {
        self.sleep_until(self.now() + span).await;
    }
}
