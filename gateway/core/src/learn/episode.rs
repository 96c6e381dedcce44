//! What the estimator is told of throttles.

use crate::model::Time;

/// Throttles that came together, and the run of calls since the episode before. Counts of calls are
/// estimates for all nodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Episode {
    /// When the run began.
    pub began: Time,
    /// When the first throttle came.
    pub at: Time,
    /// When the pause ends.
    pub resumes: Time,
    /// The calls of the run that were not throttled.
    pub accepted: f64,
    /// Those of them that went in its last second.
    pub in_last_second: f64,
    /// Those of them that were in flight when the first throttle came.
    pub in_flight: f64,
    pub throttled: f64,
    /// The run had many calls accepted with that many others in flight, so no cap explains it.
    pub rules_out_cap: bool,
    /// No call of the run was accepted with more others in flight.
    pub is_at_peak: bool,
}

impl Episode {
    /// Calls a second over the run and its pause. If the pause is long enough, no provider that
    /// accepted the run can refuse that pace.
    pub fn rate(&self) -> f64 {
        let seconds = |from: Time| (self.resumes - from).as_secs_f64().max(0.1);
        (self.accepted / seconds(self.began)).max(self.in_last_second / (seconds(self.at) + 1.0))
    }

    /// Too many were throttled for chance to explain it.
    pub fn is_heavy(&self) -> bool {
        self.throttled >= 3.0 && self.throttled >= self.in_flight / 3.0
    }
}

/// Whether two figures differ by no more than this part of the greater, plus `slack`.
pub fn are_alike(one: f64, other: f64, part: f64, slack: f64) -> bool {
    (one - other).abs() <= part * one.max(other) + slack
}
