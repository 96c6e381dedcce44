use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

use outpace_core::budget::LatencyFloor;
use outpace_core::model::Time;

/// What one provider's calls and replies show. Each thread keeps a count of its own.
#[derive(Default)]
pub struct Pulse {
    floor: ArcSwap<LatencyFloor>,
    tallies: ThreadLocal<Mutex<Tally>>,
}

/// Aligned so that no two share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Tally {
    /// Below zero on a thread where calls end that began on another.
    in_flight: isize,
    second: i64,
    this_second: u32,
    last_second: u32,
}

impl Pulse {
    pub fn add_in_flight(&self, calls: isize) {
        self.tallies.get_or_default().lock().in_flight += calls;
    }

    pub fn in_flight(&self) -> usize {
        let calls: isize = self.tallies.iter().map(|tally| tally.lock().in_flight).sum();
        calls.max(0).unsigned_abs()
    }

    pub fn note_reply(&self, now: Time) {
        let mut tally = self.tallies.get_or_default().lock();
        tally.turn_to(now);
        tally.this_second = tally.this_second.saturating_add(1);
    }

    /// Replies over the last second, taking the second before this one to have been even.
    pub fn rate(&self, now: Time) -> f64 {
        let gone = (now.micros() % 1_000_000) as f64 / 1e6;
        let rates = self.tallies.iter().map(|tally| {
            let mut tally = tally.lock();
            tally.turn_to(now);
            f64::from(tally.this_second) + f64::from(tally.last_second) * (1.0 - gone)
        });
        rates.fold(0.0, |sum, rate| sum + rate).round()
    }

    pub fn floor(&self) -> LatencyFloor {
        **self.floor.load()
    }

    /// Notes a reply's latency, and returns how much of it comes off the reply's time.
    pub fn credit(&self, latency: Duration, now: Time) -> Duration {
        let before = self.floor();
        let mut after = before.after_reply(latency, now);
        if after != before {
            self.floor.rcu(|floor| {
                after = floor.after_reply(latency, now);
                Arc::new(after)
            });
        }
        after.credit()
    }
}

impl Tally {
    fn turn_to(&mut self, now: Time) {
        let second = now.micros() / 1_000_000;
        if second > self.second {
            self.last_second = if second == self.second + 1 { self.this_second } else { 0 };
            (self.second, self.this_second) = (second, 0);
        }
    }
}
