//! Estimates a limit from calls that nothing holds back, as under `mode: watch`.
//!
//! No trial is possible then. But while a provider throttles, it accepts all that it will, so the
//! calls that get through show its rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::episode::{Episode, are_alike};

/// Episodes this close together are one stretch of overload.
const CLOSE: Duration = Duration::from_secs(2);
/// After a longer gap than this, the calls in between say nothing of the limit.
const FAR: Duration = Duration::from_secs(120);
/// Older runs fade once the sums cover this many seconds.
const MEMORY: f64 = 600.0;
/// This many episodes in a row at the same number in flight mean a cap.
const CAP_EPISODES: u32 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watched {
    close: Sum,
    all: Sum,
    best_second: f64,
    in_flight: f64,
    /// Rises with each episode at `in_flight`, and falls with each at another number.
    agreement: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Sum {
    calls: f64,
    seconds: f64,
}

impl Watched {
    /// `gap` is the time since the episode before.
    pub fn note(&mut self, episode: &Episode, gap: Duration) {
        if gap <= CLOSE {
            self.close.add(episode.accepted, gap);
        }
        if gap <= FAR {
            self.all.add(episode.accepted, gap);
        }
        self.best_second = self.best_second.max(episode.in_last_second);
        let fits = episode.in_flight >= 1.0 && !episode.rules_out_cap;
        if fits && are_alike(episode.in_flight, self.in_flight, 0.05, 0.5) {
            self.agreement = (self.agreement + 1).min(4 * CAP_EPISODES);
        } else {
            self.agreement = self.agreement.saturating_sub(2);
        }
        if self.agreement == 0 {
            self.in_flight = episode.in_flight.round();
        }
    }

    pub fn cap(&self) -> Option<f64> {
        (self.agreement >= CAP_EPISODES).then_some(self.in_flight)
    }

    /// In calls a second. A long window throttles everything until it ends, so the runs between its
    /// stretches of overload count too.
    pub fn rate(&self) -> f64 {
        match self.close.seconds < CLOSE.as_secs_f64() {
            true => self.best_second,
            false => self.close.rate().max(self.all.rate()),
        }
    }
}

impl Sum {
    fn add(&mut self, calls: f64, span: Duration) {
        let kept = (MEMORY / self.seconds).min(1.0);
        (self.calls, self.seconds) =
            (self.calls * kept + calls, self.seconds * kept + span.as_secs_f64());
    }

    fn rate(&self) -> f64 {
        self.calls / self.seconds.max(1.0)
    }
}
