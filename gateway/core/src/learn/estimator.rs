//! Infers a scope's limit from throttles: a cap on calls in flight, an even pace, or a bucket.
//!
//! The estimator keeps the highest value that has held, and the lowest that has failed. It tries one
//! in between, or a step higher if none has failed, until the two are close. It then settles, and
//! searches again after a while. A throttle during a trial only ends that trial. A throttle at a
//! value that has held lowers it only if it is unlikely to be a stray.
//!
//! A cap and a rate look alike at first, so the first trial tells them apart. It changes how many
//! calls are in flight: a cap throttles at the same number as before, and a rate at another.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::episode::{Episode, are_alike};
use super::watched::Watched;
use crate::model::Time;

/// One call in ten minutes.
const LEAST_RATE: f64 = 1.0 / 600.0;
/// The part of a pace that is used once the search has ended.
const SAFETY: f64 = 0.97;
/// The search ends when what failed is within this factor of what held.
const CLOSE_ENOUGH: f64 = 1.07;
/// The first step up while nothing has held for long, and the first of a later search.
const FIRST_STEP: f64 = 0.2;
const CAREFUL_STEP: f64 = 0.05;
const STEP_GROWTH: f64 = 1.5;
const LEAST_TRIAL_CALLS: f64 = 10.0;
/// Searches are far enough apart that their pauses take one part in this many of the time...
const TIME_FOR_EACH_PAUSE: f64 = 50.0;
/// ...and that their throttles are one call in this many.
const CALLS_FOR_EACH_THROTTLE: f64 = 400.0;
const LONGEST_REST: Duration = Duration::from_secs(6 * 3600);
/// Until more is known, a stray is expected once in this many calls.
const CALLS_FOR_EACH_STRAY: f64 = 2000.0;
/// Two runs in a row are too short for chance if this few strays were to be expected in them. Chance
/// gives that once in 200 times.
const UNLIKELY: f64 = 0.1;
/// A provider that asks for a longer wait than this has no cap in mind.
const LONGEST_WAIT_OF_A_CAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    #[default]
    None,
    /// The value is the most calls in flight.
    Cap,
    /// The value is in calls a second, evenly spaced.
    Pace,
    /// The value is the refill, in calls a second.
    Bucket,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Estimator {
    pub control: Control,
    pub value: f64,
    /// The most calls that the provider has accepted at once after a rest.
    pub burst: f64,
    /// How many calls have been throttled, and how many accepted up to the last of those.
    pub throttled: f64,
    pub accepted: f64,
    /// When the last episode began, and when its pause ended.
    pub(super) last_episode: Time,
    pub(super) resumed: Time,
    /// When `value` was set.
    pub(super) changed: Time,
    /// While `value` is higher than this, it is on trial.
    held: f64,
    failed: Option<f64>,
    /// What had held when the present search began.
    before_search: f64,
    step: f64,
    /// How many calls a pace must carry to have held.
    trial_calls: f64,
    /// How long to rest when the search ends, in seconds, and until when the present rest lasts.
    rest: f64,
    rests_until: Time,
    /// The number in flight that a cap must throttle at again.
    suspected_cap: f64,
    /// The last two runs, the latest first.
    runs: [Run; 2],
    /// Episodes at values that had held, and the calls between them.
    strays: f64,
    calls_between_strays: f64,
    watched: Watched,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Run {
    began: Time,
    accepted: f64,
    rate: f64,
    was_trial: bool,
}

impl Estimator {
    /// How many calls must go at the full value before [`Estimator::hold`].
    pub fn calls_to_hold(&self) -> f64 {
        if self.control == Control::Cap { 3.0 * self.value + 4.0 } else { self.trial_calls }
    }

    /// Whether [`Estimator::hold`] would change anything.
    pub fn is_searching(&self, now: Time) -> bool {
        self.control != Control::None && now >= self.rests_until
    }

    /// Demand has filled the present value for long enough, and nothing was throttled.
    pub fn hold(&mut self, now: Time) {
        if !self.is_searching(now) {
            return;
        }
        if self.rests_until > self.changed {
            (self.failed, self.step, self.before_search) = (None, CAREFUL_STEP, self.value);
        }
        let (held, is_cap) = (self.value, self.control == Control::Cap);
        self.held = held;
        let next = match self.failed {
            Some(failed) if failed <= held * CLOSE_ENOUGH || (is_cap && failed <= held + 1.0) => {
                return self.settle(held, now);
            }
            Some(failed) => (held * failed).sqrt(),
            None if is_cap && held < self.suspected_cap => self.suspected_cap,
            None => {
                let next = held * (1.0 + self.step);
                self.step = (self.step * STEP_GROWTH).min(1.0);
                next
            }
        };
        self.set(if is_cap { next.floor().max(held + 1.0) } else { next }, now);
    }

    pub fn note(&mut self, episode: &Episode, now: Time) {
        let was_trial = self.value > self.held;
        if episode.accepted < 0.5 && self.runs[0].accepted > 0.0 {
            self.note_throttled_probe(episode, now);
            return self.count(episode);
        }
        let run = Run {
            began: episode.began,
            accepted: episode.accepted,
            rate: episode.rate(),
            was_trial,
        };
        let is_real = was_trial || self.is_no_stray(&run, episode);
        if is_real {
            let wait = (episode.resumes - episode.at).as_secs_f64();
            let calls = CALLS_FOR_EACH_THROTTLE * episode.throttled.min(10.0);
            self.rest = (TIME_FOR_EACH_PAUSE * wait).max(calls / run.rate.max(LEAST_RATE));
        }
        match self.control {
            _ if !is_real => {}
            Control::None => self.begin(&run, episode, now),
            Control::Cap if was_trial => self.fail_cap(&run, episode, now),
            Control::Cap => self.begin(&run, episode, now),
            Control::Pace if self.is_bucket(&run, episode) => {
                self.control = Control::Bucket;
                self.lower_refill(&run, episode, now);
            }
            Control::Pace if was_trial && self.held > 0.0 => {
                self.failed = Some(self.value);
                self.set(self.held, now);
            }
            Control::Pace => self.lower_pace(&run, now),
            Control::Bucket => self.lower_refill(&run, episode, now),
        }
        self.runs = [run, self.runs[0]];
        self.count(episode);
    }

    /// For an episode of calls that were not held to the value.
    pub fn note_watched(&mut self, episode: &Episode, now: Time) {
        self.watched.note(episode, episode.at - self.last_episode);
        self.count(episode);
        // The next call follows at once, whatever the provider asked for.
        self.resumed = episode.at;
        let is_frequent = self.throttled >= 3.0 && self.throttled * 50.0 >= self.accepted;
        if !(is_frequent || episode.is_heavy() || self.control != Control::None) {
            return;
        }
        let (control, value) = match self.watched.cap() {
            Some(cap) => (Control::Cap, cap),
            None => (Control::Pace, self.watched.rate() * SAFETY),
        };
        (self.control, self.failed, self.step) = (control, None, CAREFUL_STEP);
        self.trial_calls = (2.0 * value).max(LEAST_TRIAL_CALLS);
        self.set(value, now);
        (self.held, self.suspected_cap) = (self.value, self.value);
    }

    fn count(&mut self, episode: &Episode) {
        (self.last_episode, self.resumed) = (episode.at, episode.resumes);
        self.throttled += episode.throttled;
        self.accepted += episode.accepted;
    }

    /// A real limit throttles many calls at once, or again and again after as many calls, or far
    /// more often than strays have come.
    fn is_no_stray(&mut self, run: &Run, episode: &Episode) -> bool {
        let [last, before] = self.runs;
        let expected = (self.strays + 1.0) / (self.calls_between_strays + CALLS_FOR_EACH_STRAY);
        let is_soon = last.accepted > 0.0 && (run.accepted + last.accepted) * expected < UNLIKELY;
        let is_like = |other: Run| are_alike(run.accepted, other.accepted, 0.1, 1.0);
        // A value that has only just held may have had too short a trial.
        let follows_trial = last.was_trial && run.accepted < 3.0 * self.trial_calls;
        let is_drained = self.control == Control::Bucket
            && are_alike(run.rate, last.rate, 0.05, 0.0)
            && run.rate < SAFETY * self.value;
        let kept = if self.strays > 50.0 { 0.98 } else { 1.0 };
        self.strays = self.strays * kept + 1.0;
        self.calls_between_strays = self.calls_between_strays * kept + run.accepted;
        let is_regular = before.accepted > 0.0 && is_like(last) && is_like(before);
        episode.is_heavy()
            || is_soon
            || is_regular
            || is_drained
            || (follows_trial && expected < 1e-3)
    }

    /// Starts the trial that tells a cap from a rate, unless the episode already has.
    fn begin(&mut self, run: &Run, episode: &Episode, now: Time) {
        let in_flight = episode.in_flight.round();
        self.burst = episode.in_last_second;
        let is_long = episode.resumes - episode.at > LONGEST_WAIT_OF_A_CAP;
        if in_flight < 1.0 || episode.rules_out_cap || is_long {
            return self.begin_pace(run, now);
        }
        // If calls had built up slowly, the trial lets more go at once. Otherwise it lets fewer.
        let was_gradual = self.control == Control::None && run.accepted > 2.0 * in_flight + 2.0;
        let trial = if was_gradual { 2.0 * in_flight + 1.0 } else { (in_flight / 2.0).floor() };
        (self.control, self.suspected_cap) = (Control::Cap, in_flight);
        (self.held, self.failed, self.step) = (0.0, None, CAREFUL_STEP);
        self.set(trial, now);
    }

    fn fail_cap(&mut self, run: &Run, episode: &Episode, now: Time) {
        let in_flight = episode.in_flight.round().min(self.value - 1.0);
        let expected = self.held.max(self.suspected_cap);
        let is_as_before = in_flight > 0.55 * expected && in_flight < 1.4 * expected + 1.0;
        if (self.held > 0.0 && in_flight >= self.held) && !episode.rules_out_cap
            || is_as_before && !episode.rules_out_cap
        {
            if self.held == 0.0 {
                self.held = in_flight.min(self.suspected_cap);
            }
            self.failed = Some(self.value.min(in_flight.max(self.held) + 1.0));
            self.suspected_cap = self.held;
            return self.set(self.held, now);
        }
        self.burst = self.burst.max(episode.in_last_second);
        // A bucket that has just been emptied gives far less than it did at first.
        let is_bucket = self.held == 0.0 && self.is_bucket(run, episode);
        self.begin_pace(run, now);
        if is_bucket {
            self.control = Control::Bucket;
        }
    }

    fn begin_pace(&mut self, run: &Run, now: Time) {
        (self.control, self.failed, self.step) = (Control::Pace, None, FIRST_STEP);
        (self.trial_calls, self.before_search) = (0.0, 0.0);
        self.fit_trials_to(run.accepted.min(2.0 * self.burst.max(run.rate)), run);
        self.held = run.rate.max(LEAST_RATE);
        self.set(self.held * (1.0 + FIRST_STEP), now);
    }

    fn lower_pace(&mut self, run: &Run, now: Time) {
        (self.failed, self.step) = (Some(self.value), FIRST_STEP);
        self.fit_trials_to(run.accepted, run);
        self.set(run.rate.min(self.value * SAFETY), now);
        (self.held, self.before_search) = (self.value, 0.0);
    }

    /// A window throttles only once it is full, so a trial must be longer than a run that failed.
    fn fit_trials_to(&mut self, accepted: f64, run: &Run) {
        let calls = (1.3 * accepted).min(120.0 * run.rate);
        self.trial_calls = self.trial_calls.max(calls).max(LEAST_TRIAL_CALLS);
    }

    /// A bucket is empty at every throttle, so between any two it gives the same rate, whatever the
    /// pace was. After the first it also gives far less at once than it did before.
    fn is_bucket(&self, run: &Run, episode: &Episode) -> bool {
        let last = self.runs[0];
        let slack = 1.0 / (episode.resumes - run.began).as_secs_f64();
        let repeats = !run.was_trial
            && last.was_trial
            && are_alike(run.rate, last.rate, 0.08, slack)
            && !are_alike(run.accepted, last.accepted, 0.25, 1.0);
        let was_emptied = self.control == Control::Cap && run.accepted < self.burst / 3.0;
        repeats || was_emptied
    }

    /// A bucket hides a pace that is too high for as long as it has tokens, so a trial that seemed
    /// to hold proves nothing. The run's own rate does.
    fn lower_refill(&mut self, run: &Run, episode: &Episode, now: Time) {
        if episode.is_heavy() && episode.in_last_second > 2.0 * self.value {
            self.burst = episode.in_last_second - self.value;
            return self.settle(self.held, now);
        }
        let rate = run.accepted / (episode.at - self.last_episode).as_secs_f64().max(0.1);
        // If demand was low for part of the run, the bucket overflowed, and the rate shows too little.
        let floor = if run.was_trial { self.before_search / SAFETY } else { 0.0 };
        self.settle(rate.min(self.value).max(floor), now);
    }

    /// The pause was too short for the provider, so the last run took longer to earn than it seemed.
    fn note_throttled_probe(&mut self, episode: &Episode, now: Time) {
        let last = &mut self.runs[0];
        last.rate = last.rate.min(last.accepted / (episode.resumes - last.began).as_secs_f64());
        let last = *last;
        match self.control {
            Control::None | Control::Cap => {
                self.burst = self.burst.max(last.rate);
                self.begin_pace(&last, now);
                self.fit_trials_to(last.accepted, &last);
            }
            _ if last.was_trial && self.value <= self.held => {}
            // A provider that refuses everything for a while has not lowered its limit by as much.
            _ if self.before_search > 0.0 && last.rate < self.before_search / 4.0 => {}
            _ if last.rate < self.held => {
                let (was_trial, before_search) = (self.value > self.held, self.before_search);
                self.failed = self.failed.or((!was_trial).then_some(self.value));
                (self.held, self.step, self.before_search) =
                    (last.rate.max(LEAST_RATE), FIRST_STEP, before_search);
                self.set(self.held * if was_trial { 1.0 + FIRST_STEP } else { 1.0 }, now);
            }
            _ => {}
        }
    }

    fn settle(&mut self, value: f64, now: Time) {
        self.set(if self.control == Control::Cap { value } else { value * SAFETY }, now);
        (self.held, self.before_search) = (self.value, self.value);
        let rest = Duration::try_from_secs_f64(self.rest).unwrap_or(LONGEST_REST);
        self.rests_until = now + rest.clamp(Duration::from_secs(1), LONGEST_REST);
    }

    fn set(&mut self, value: f64, now: Time) {
        let least = if self.control == Control::Cap { 1.0 } else { LEAST_RATE };
        (self.value, self.changed, self.rests_until) = (value.clamp(least, 1e9), now, Time::ZERO);
    }
}
