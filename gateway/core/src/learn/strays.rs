//! Tells a provider's limit from stray throttles, which come by chance at any pace.

use serde::{Deserialize, Serialize};

use super::episode::{Episode, are_alike};

/// Until more is known, a stray is expected once in this many calls.
const CALLS_FOR_EACH_STRAY: f64 = 2000.0;
/// Two runs in a row are too short for chance if this few strays were to be expected in them. Chance
/// gives that once in 200 times.
const UNLIKELY: f64 = 0.1;
/// Older episodes fade once there are this many.
const MEMORY: f64 = 50.0;
const MOST_FAILURES: f64 = 6.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Strays {
    episodes: f64,
    calls: f64,
    /// How many calls the last two runs had, the latest first.
    runs: [f64; 2],
}

impl Strays {
    /// The chance that a call is throttled for no reason, as far as it is known.
    fn chance(&self) -> f64 {
        (self.episodes + 1.0) / (self.calls + CALLS_FOR_EACH_STRAY)
    }

    /// The chance of at least one stray in so many calls.
    pub fn chance_in(&self, calls: f64) -> f64 {
        1.0 - (-self.chance() * calls).exp()
    }

    /// A trial of more calls than this would seldom pass without a stray.
    pub fn longest_trial(&self) -> f64 {
        0.7 / self.chance()
    }

    /// How often in a row a trial of so many calls must fail before strays are unlikely to be the cause.
    pub fn failures_to_believe(&self, calls: f64) -> u32 {
        (0.15_f64.ln() / self.chance_in(calls).min(0.99).ln()).ceil().clamp(1.0, MOST_FAILURES)
            as u32
    }

    /// A limit throttles many calls at once, or again and again after as many calls, or far more often
    /// than strays have come.
    pub fn rule_out(&self, episode: &Episode) -> bool {
        let [last, before] = self.runs;
        let is_soon = last > 0.0 && (episode.accepted + last) * self.chance() < UNLIKELY;
        let is_like = |run: f64| run > 0.0 && are_alike(episode.accepted, run, 0.08, 0.5);
        episode.is_heavy() || is_soon || (is_like(last) && is_like(before))
    }

    /// `weight` is how far the episode counts as a stray.
    pub fn note(&mut self, episode: &Episode, weight: f64) {
        let kept = if self.episodes > MEMORY { 1.0 - 1.0 / MEMORY } else { 1.0 };
        (self.episodes, self.calls) =
            (self.episodes * kept + weight, self.calls * kept + episode.accepted);
        self.runs = [episode.accepted, self.runs[0]];
    }
}
