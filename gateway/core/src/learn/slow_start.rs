//! Lets calls go slowly while nothing is known of their limit: one, and then twice as many in flight
//! after each reply or each second.

use std::time::Duration;

use crate::model::Time;

const DOUBLE_EVERY: Duration = Duration::from_secs(1);
/// After this many doublings the start is over.
const MAX_DOUBLINGS: u32 = 14;

#[derive(Clone, Copy, Default)]
pub struct SlowStart {
    in_flight: u32,
    doublings: u32,
    /// When the number last doubled, or when a call went with none in flight.
    since: Time,
}

impl SlowStart {
    /// Takes a place among the calls in flight, or says when there will be another.
    pub fn enter(&mut self, now: Time) -> Result<(), Duration> {
        if self.in_flight == 0 {
            self.since = now;
        }
        if self.in_flight >= 1 << self.doublings {
            if now < self.since + DOUBLE_EVERY {
                return Err(self.since + DOUBLE_EVERY - now);
            }
            self.double(now);
        }
        self.in_flight += 1;
        Ok(())
    }

    pub fn leave(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    pub fn double(&mut self, now: Time) {
        (self.doublings, self.since) = ((self.doublings + 1).min(MAX_DOUBLINGS), now);
    }

    pub fn finish(&mut self) {
        self.doublings = MAX_DOUBLINGS;
    }

    pub fn is_over(&self) -> bool {
        self.doublings == MAX_DOUBLINGS
    }
}
