//! Counts of one partition's calls on this node, and the latency of its replies.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use outpace_core::budget::LatencyFloor;
use outpace_core::model::{Name, Time};
use parking_lot::Mutex;
use thread_local::ThreadLocal;

const DECAY: f64 = 0.98;

/// Each thread keeps its own counts, so that calls on different threads share no lock.
#[derive(Default)]
pub struct Traffic {
    floor: ArcSwap<LatencyFloor>,
    threads: ThreadLocal<Mutex<ThreadCounts>>,
}

/// Aligned so that no two share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct ThreadCounts {
    /// Negative on a thread that has ended more calls than it began, since tasks move between
    /// threads.
    in_flight: isize,
    second: i64,
    this_second: u32,
    last_second: u32,
    /// The seconds that calls took, and their number: for all, and for each concurrency limit. Older calls
    /// count for less.
    durations: Vec<(Option<Name>, f64, f64)>,
}

impl Traffic {
    pub fn note_admission(&self) {
        self.threads.get_or_default().lock().in_flight += 1;
    }

    /// `took` is `None` for a call that was not sent. `limits` are its concurrency limits.
    pub fn note_end<'a>(&self, took: Option<Duration>, limits: impl Iterator<Item = &'a Name>) {
        let mut counts = self.threads.get_or_default().lock();
        counts.in_flight -= 1;
        let Some(took) = took.map(|it| it.as_secs_f64()) else { return };
        for limit in limits.map(Some).chain([None]) {
            match counts.durations.iter_mut().find(|(known, ..)| known.as_ref() == limit) {
                Some((_, seconds, calls)) => {
                    (*seconds, *calls) = (*seconds * DECAY + took, *calls * DECAY + 1.0)
                }
                None => counts.durations.push((limit.cloned(), took, 1.0)),
            }
        }
    }

    /// The mean time from sending a call to its end, over about the last fifty calls of each thread.
    /// With `limit`, it is of the calls under that concurrency limit.
    pub fn usual_duration(&self, limit: Option<&Name>) -> Option<Duration> {
        let all = self.threads.iter().filter_map(|counts| {
            counts.lock().durations.iter().find(|it| it.0.as_ref() == limit).map(|it| (it.1, it.2))
        });
        let (seconds, calls) = all.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        Duration::try_from_secs_f64(seconds / calls).ok()
    }

    pub fn in_flight(&self) -> usize {
        let calls: isize = self.threads.iter().map(|counts| counts.lock().in_flight).sum();
        calls.max(0).unsigned_abs()
    }

    pub fn note_reply(&self, now: Time) {
        let mut counts = self.threads.get_or_default().lock();
        counts.advance(now);
        counts.this_second = counts.this_second.saturating_add(1);
    }

    /// Replies in the last second. This is an estimate: 0.3 s into a second, it is this second's
    /// count plus 70% of the previous second's.
    pub fn rate(&self, now: Time) -> f64 {
        let elapsed = (now.micros() % 1_000_000) as f64 / 1e6;
        let rates = self.threads.iter().map(|counts| {
            let mut counts = counts.lock();
            counts.advance(now);
            f64::from(counts.this_second) + f64::from(counts.last_second) * (1.0 - elapsed)
        });
        rates.fold(0.0, |sum, rate| sum + rate).round()
    }

    pub fn floor(&self) -> LatencyFloor {
        **self.floor.load()
    }

    /// Records a reply's latency. Returns the part that every call pays (see [`LatencyFloor`]). The
    /// provider is taken to have counted the call that long before its reply came.
    pub fn record_latency(&self, latency: Duration, now: Time) -> Duration {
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

impl ThreadCounts {
    fn advance(&mut self, now: Time) {
        let second = now.micros() / 1_000_000;
        if second > self.second {
            self.last_second = if second == self.second + 1 { self.this_second } else { 0 };
            (self.second, self.this_second) = (second, 0);
        }
    }
}
