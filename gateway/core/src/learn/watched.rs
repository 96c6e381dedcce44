//! Estimates a limit from calls that nothing holds back, as under `mode: watch`.
//!
//! No trial is possible then. But while a provider throttles, it accepts all that it will, so the
//! calls that get through show its rate.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::episode::Episode;
use crate::model::Time;

/// Episodes this close together are one stretch of overload.
const CLOSE: Duration = Duration::from_secs(2);
/// After a longer gap than this, the calls in between say nothing of the limit.
const FAR: Duration = Duration::from_secs(120);
/// Older runs fade once the sums cover this many seconds.
const MEMORY: f64 = 600.0;
/// After this many episodes in a row with calls accepted, no long window is in the way any more.
const OPEN_EPISODES: u32 = 200;
/// A cap takes this many episodes to show, and is judged by about the last so many.
const CAP_EPISODES: (f64, f64) = (5.0, 30.0);
/// Under a cap, the number in flight at a throttle strays from its mean by no more than this part.
const CAP_SPREAD: f64 = 0.15;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watched {
    close: Sum,
    all: Sum,
    best_second: f64,
    in_flight: InFlight,
    /// How many episodes in a row have had a call accepted.
    accepting: u32,
    /// The rate as it stood when the provider last began to accept calls again.
    at_reopening: Option<f64>,
}

/// How many accepted calls were in flight when throttles came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct InFlight {
    episodes: f64,
    mean: f64,
    deviation: f64,
    /// At the start of the latest stretch of overload.
    after_rest: f64,
}

/// One node's count of replies since the last episode.
///
/// An episode takes each call to be accepted unless its throttle comes before the episode is closed.
/// That is right when a pause follows. When none does, many throttles are always on their way.
#[derive(Default)]
pub struct Replies {
    /// When the episode before began.
    follows: Time,
    nodes: f64,
    accepted: u32,
    throttled: u32,
    /// Those of `throttled` that came before the present episode began.
    throttled_before: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Sum {
    calls: f64,
    seconds: f64,
}

impl Watched {
    /// `gap` is the time since the episode before.
    pub fn note(&mut self, episode: &Episode, gap: Duration) {
        if episode.accepted < 0.5 {
            self.accepting = 0;
        } else {
            if self.accepting == 0 && self.has_measured() {
                self.at_reopening = Some(self.mean_rate());
            }
            self.accepting = self.accepting.saturating_add(1);
        }
        self.at_reopening.take_if(|_| self.accepting > OPEN_EPISODES || gap > FAR);
        if gap <= CLOSE {
            self.close.add(episode.accepted, gap);
        }
        if gap <= FAR {
            self.all.add(episode.accepted, gap);
        } else {
            // The calls that filled a long window came before its first throttle.
            let run = episode.at - episode.began;
            let recent = episode.accepted * (FAR.as_secs_f64() / run.as_secs_f64()).min(1.0);
            // However fast they came, they used up a window, and few windows are shorter than a second.
            self.all
                .add(recent.max(episode.in_last_second), run.clamp(Duration::from_secs(1), FAR));
        }
        self.best_second = self.best_second.max(episode.in_last_second);
        self.in_flight.add(if episode.rules_out_cap { 0.0 } else { episode.in_flight });
        if gap > CLOSE {
            self.in_flight.after_rest = episode.in_flight;
        }
    }

    /// An empty bucket also keeps the number in flight steady, but a full one lets more go at once.
    pub fn cap(&self) -> Option<f64> {
        let InFlight { episodes, mean, deviation, after_rest } = self.in_flight;
        let is_steady = episodes >= CAP_EPISODES.0 && mean >= 0.9 && deviation <= CAP_SPREAD * mean;
        // The count includes calls on their way to and from the provider, so the cap is at its low end.
        (is_steady && after_rest <= 1.4 * mean + 1.0).then(|| (mean - 2.0 * deviation).round())
    }

    /// In calls a second. The mean is too high just after a long window has opened, because its calls
    /// are counted and its length is not.
    pub fn rate(&self) -> f64 {
        match self.has_measured() {
            true => self.mean_rate().min(self.at_reopening.unwrap_or(f64::MAX)),
            false => self.best_second,
        }
    }

    fn has_measured(&self) -> bool {
        self.close.seconds >= CLOSE.as_secs_f64()
    }

    /// A long window throttles everything until it ends, so the runs between its stretches of
    /// overload count too.
    fn mean_rate(&self) -> f64 {
        self.close.rate().max(self.all.rate())
    }
}

impl Replies {
    /// Starts again if there has been an episode, as when another node has reported one.
    pub fn follow(&mut self, last_episode: Time, nodes: f64) {
        if self.follows != last_episode {
            *self = Replies { follows: last_episode, ..Replies::default() };
        }
        self.nodes = nodes;
    }

    pub fn accept(&mut self) {
        self.accepted = self.accepted.saturating_add(1);
    }

    pub fn throttle(&mut self, begins_episode: bool) {
        if begins_episode {
            self.throttled_before = self.throttled;
        }
        self.throttled = self.throttled.saturating_add(1);
    }

    /// `episode` with these counts. The other nodes are taken to have had as many calls.
    pub fn close(&mut self, episode: &Episode) -> Episode {
        let next = Replies { follows: episode.at, nodes: self.nodes, ..Replies::default() };
        let own = std::mem::replace(self, next);
        let all = |calls: u32| f64::from(calls) * own.nodes.max(1.0);
        let missed = (all(own.throttled - own.throttled_before) - episode.throttled).max(0.0);
        Episode {
            accepted: all(own.accepted),
            throttled: all(own.throttled),
            in_last_second: episode.in_last_second.min(all(own.accepted)),
            in_flight: (episode.in_flight - missed).max(0.0),
            ..*episode
        }
    }
}

impl InFlight {
    fn add(&mut self, calls: f64) {
        self.episodes = (self.episodes + 1.0).min(CAP_EPISODES.1);
        self.mean += (calls - self.mean) / self.episodes;
        self.deviation += ((calls - self.mean).abs() - self.deviation) / self.episodes;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_burst_that_fills_the_first_window_does_not_raise_the_rate() {
        let (mut watched, second) = (Watched::default(), Duration::from_secs(1));
        let full = Episode { accepted: 40.0, in_last_second: 40.0, ..Episode::default() };

        watched.note(&Episode { at: full.began + second / 10, ..full }, FAR * 2);
        (0..3).for_each(|_| watched.note(&full, second));

        assert_eq!(watched.rate(), 40.0);
    }
}
