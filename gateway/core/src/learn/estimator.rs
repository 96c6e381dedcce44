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
use super::strays::Strays;
use super::watched::Watched;
use crate::model::Time;

/// One call in ten minutes.
const LEAST_RATE: f64 = 1.0 / 600.0;
/// The part of a pace that is used once the search has ended.
const SAFETY: f64 = 0.98;
/// The search ends when what failed is within this factor of what held.
const CLOSE_ENOUGH: f64 = 1.06;
/// The first step up from a rough estimate, and the first from a value that has held for a while.
const FIRST_STEP: f64 = 0.2;
const CAREFUL_STEP: f64 = 0.05;
const STEP_GROWTH: f64 = 1.6;
const LARGEST_STEP: f64 = 0.5;
const LEAST_TRIAL_CALLS: f64 = 10.0;
/// Searches are far enough apart that their pauses take one part in this many of the time...
const TIME_FOR_EACH_PAUSE: f64 = 60.0;
/// ...and that their throttles are one call in this many.
const CALLS_FOR_EACH_THROTTLE: f64 = 400.0;
const LONGEST_REST: Duration = Duration::from_secs(6 * 3600);
/// This many signs of a cap lead to its trial. Each trial doubles the number.
const CAP_SIGNS: u32 = 3;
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
    /// How often in a row the present trial has failed.
    failures: u32,
    /// Where the last search ended. Zero before that, and once that value has failed.
    settled: f64,
    step: f64,
    /// How many calls a pace must carry to have held.
    trial_calls: f64,
    /// A pace has failed just after it had held, so the provider may have a bucket after all.
    needs_long_trials: bool,
    /// How long to rest when the search ends, in seconds, and until when the present rest lasts.
    rest: f64,
    rests_until: Time,
    /// The number in flight that a cap must throttle at again. Zero once it has.
    suspected_cap: f64,
    /// How many runs in a row since the burst had far fewer calls than it. `None` once one had more.
    short_runs: Option<u32>,
    /// How many episodes in a row, under a pace, came at the same number in flight after different
    /// numbers of calls. That is how a cap throttles.
    cap_signs: u32,
    /// How often those signs have led to a trial of a cap.
    cap_trials: u32,
    /// How many episodes since the search ended were taken for strays.
    ignored: u32,
    last_run: Run,
    strays: Strays,
    watched: Watched,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Run {
    began: Time,
    accepted: f64,
    rate: f64,
    in_flight: f64,
    was_trial: bool,
}

impl Estimator {
    /// How many calls must go at the full value before [`Estimator::hold`].
    pub fn calls_to_hold(&self) -> f64 {
        match self.control {
            Control::Cap => 3.0 * self.value + 4.0,
            // A bucket hides a pace that is too high until its tokens are gone.
            _ if self.value > self.held
                && (self.control == Control::Bucket || self.needs_long_trials) =>
            {
                let tokens = if self.settled > 0.0 { 1.2 * self.burst } else { 1.5 * self.value };
                let calls = tokens * self.value / (self.value - self.held);
                self.trial_calls.max(calls.min(self.strays.longest_trial()))
            }
            // In under a second, a pace would hold before a throttle could come back.
            _ => self.trial_calls.min(self.strays.longest_trial()).max(self.value),
        }
    }

    /// Whether [`Estimator::hold`] would change anything.
    pub fn is_searching(&self, now: Time) -> bool {
        self.control != Control::None && now >= self.rests_until
    }

    /// Demand has filled the present value for long enough, and nothing was throttled.
    pub fn hold(&mut self, now: Time) {
        let (held, is_cap) = (self.value, self.control == Control::Cap);
        if self.rests_until > self.changed {
            let step = if self.control == Control::Bucket { FIRST_STEP } else { CAREFUL_STEP };
            (self.failed, self.step) = (None, step);
        }
        self.held = held;
        let next = match self.failed {
            Some(failed) if failed <= held * CLOSE_ENOUGH || (is_cap && failed <= held + 1.0) => {
                return self.settle(held, now);
            }
            Some(failed) => (held * failed).sqrt(),
            None if is_cap && held < self.suspected_cap => self.suspected_cap,
            None => {
                let next = held * (1.0 + self.step);
                self.step = (self.step * STEP_GROWTH).min(LARGEST_STEP);
                next
            }
        };
        self.set(if is_cap { next.floor().max(held + 1.0) } else { next }, now);
    }

    pub fn note(&mut self, episode: &Episode, now: Time) {
        let (last, was_trial) = (self.last_run, self.value > self.held);
        let is_first_run = last.accepted == 0.0;
        let is_short = !is_first_run && episode.accepted < self.burst / 3.0;
        let short_runs = self.short_runs.filter(|_| is_short || is_first_run);
        if episode.accepted < 0.5 && !is_first_run {
            self.note_throttled_probe(episode, now);
            return self.count(episode);
        }
        self.short_runs = short_runs.map(|runs| runs + u32::from(is_short));
        let is_real = self.is_real(episode);
        self.strays.note(episode, if was_trial && is_real { 0.3 } else { 1.0 });
        let in_flight = episode.in_flight.round();
        self.last_run = Run {
            began: episode.began,
            accepted: episode.accepted,
            rate: episode.rate(),
            in_flight,
            was_trial,
        };
        let has_same_count = are_alike(episode.accepted, last.accepted, 0.04, 0.5);
        let is_like_cap = episode.is_at_peak
            && in_flight >= 1.0
            && in_flight == last.in_flight
            && !has_same_count;
        self.cap_signs =
            if is_like_cap && self.control != Control::Cap { self.cap_signs + 1 } else { 0 };
        // A window takes the same number of calls each time, however many of them are in flight.
        let is_like_window =
            has_same_count && self.settled == 0.0 && episode.accepted > 1.5 * in_flight + 2.0;
        if is_real {
            let wait = (episode.resumes - episode.at).as_secs_f64();
            // The first search may have been misled by strays, so the second comes soon.
            let is_first_search = self.settled == 0.0 && self.control == Control::Pace;
            let throttles = if is_first_search { 0.0 } else { episode.throttled.min(10.0) };
            let calls = CALLS_FOR_EACH_THROTTLE * throttles;
            self.rest = (TIME_FOR_EACH_PAUSE * wait)
                .max(calls / self.value.max(episode.rate()).max(LEAST_RATE));
        }
        // Both runs together, for when the second alone would show too little.
        let pooled =
            (last.accepted + episode.accepted) / (episode.resumes - last.began).as_secs_f64();
        match self.control {
            _ if self.short_runs == Some(2)
                && are_alike(episode.accepted, last.accepted, 0.4, 1.5) =>
            {
                self.begin_bucket(episode, last, now)
            }
            Control::Pace if self.cap_signs >= CAP_SIGNS << self.cap_trials.min(8) => {
                self.cap_trials += 1;
                self.begin_cap(in_flight, 2.0 * in_flight + 1.0, now);
            }
            Control::Pace if !is_real && !was_trial => self.ignore(now),
            _ if !is_real => {}
            Control::None | Control::Cap if is_like_window => {
                self.begin_pace(episode.rate(), episode.accepted, now)
            }
            Control::None | Control::Cap
                if is_short && self.held == 0.0 && in_flight < 0.55 * last.in_flight =>
            {
                self.begin_pace(pooled, last.accepted, now)
            }
            Control::None => self.begin(episode, now),
            Control::Cap if was_trial => self.fail_cap(episode, now),
            Control::Cap => self.begin(episode, now),
            Control::Bucket => self.lower_refill(episode, was_trial, now),
            Control::Pace if was_trial => {
                self.failed = Some(self.value);
                self.set(self.held, now);
            }
            Control::Pace => {
                // A bucket gives the same rate between any two throttles, whatever the pace.
                self.needs_long_trials =
                    last.was_trial && are_alike(episode.rate(), last.rate, 0.1, 0.0);
                self.lower_pace(episode, now);
            }
        }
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
        (self.held, self.suspected_cap) = (self.value, 0.0);
    }

    fn count(&mut self, episode: &Episode) {
        if self.accepted == 0.0 {
            (self.burst, self.short_runs) = (episode.in_last_second, Some(0));
        }
        (self.last_episode, self.resumed) = (episode.at, episode.resumes);
        self.throttled += episode.throttled;
        self.accepted += episode.accepted;
    }

    /// Whether the episode shows that the value is too high, and is no stray.
    fn is_real(&mut self, episode: &Episode) -> bool {
        if self.value > self.held {
            self.failures += 1;
            let calls = episode.accepted.min(self.calls_to_hold());
            return episode.is_heavy() || self.failures >= self.strays.failures_to_believe(calls);
        }
        // A value that has only just held may have had too short a trial.
        let follows_trial =
            self.last_run.was_trial && self.strays.chance_in(episode.accepted) < 0.05;
        follows_trial || self.strays.rule_out(episode)
    }

    /// Starts the trial that tells a cap from a rate, unless the episode already has.
    fn begin(&mut self, episode: &Episode, now: Time) {
        let in_flight = episode.in_flight.round();
        self.burst = self.burst.max(episode.in_last_second);
        let is_long = episode.resumes - episode.at > LONGEST_WAIT_OF_A_CAP;
        let is_first = self.control == Control::None;
        if in_flight < 1.0 || (episode.rules_out_cap && is_first) || is_long {
            return self.begin_pace(episode.rate(), episode.accepted, now);
        }
        // If calls had built up slowly, the trial lets more go at once. Otherwise it lets fewer.
        let was_gradual = is_first && episode.accepted > 2.0 * in_flight + 2.0;
        let trial = if was_gradual { 2.0 * in_flight + 1.0 } else { (in_flight / 2.0).floor() };
        self.begin_cap(in_flight, trial, now);
    }

    fn begin_cap(&mut self, suspected: f64, trial: f64, now: Time) {
        (self.control, self.suspected_cap, self.short_runs) =
            (Control::Cap, suspected, self.short_runs.filter(|_| trial < suspected));
        (self.held, self.failed, self.step, self.settled) = (0.0, None, CAREFUL_STEP, 0.0);
        self.set(trial, now);
    }

    fn fail_cap(&mut self, episode: &Episode, now: Time) {
        let (in_flight, suspected) =
            (episode.in_flight.round().min(self.value - 1.0), self.suspected_cap);
        let is_as_before = in_flight > 0.55 * suspected && in_flight < 1.25 * suspected + 0.5;
        // Past the number that first throttled, every trial has held that a rate would have failed.
        let is_proven = self.held >= suspected;
        if !is_proven && (episode.rules_out_cap || !is_as_before) {
            self.burst = self.burst.max(episode.in_last_second);
            return self.begin_pace(episode.rate(), episode.accepted, now);
        }
        if self.held == 0.0 {
            self.held = in_flight.min(suspected).max(1.0);
        }
        (self.failed, self.suspected_cap) = (Some(self.value), 0.0);
        self.set(self.held, now);
    }

    /// `rate` is taken to be safe, and `accepted` calls went before a throttle.
    fn begin_pace(&mut self, rate: f64, accepted: f64, now: Time) {
        (self.control, self.failed, self.step) = (Control::Pace, None, FIRST_STEP);
        (self.held, self.settled, self.trial_calls) = (rate.max(LEAST_RATE), 0.0, 0.0);
        self.fit_trials_to(accepted.min(2.0 * self.burst.max(rate)));
        self.set(self.held * (1.0 + FIRST_STEP), now);
    }

    /// After its burst, a bucket gives only what it has gained since the throttle before.
    fn begin_bucket(&mut self, episode: &Episode, last: Run, now: Time) {
        let rate =
            (last.accepted + episode.accepted) / (episode.resumes - last.began).as_secs_f64();
        self.begin_pace(rate, 0.0, now);
        (self.control, self.short_runs) = (Control::Bucket, None);
    }

    fn lower_pace(&mut self, episode: &Episode, now: Time) {
        // Where strays are common this may be one after all, so the search may pass the old value.
        let is_certain = self.strays.chance_in(self.trial_calls) < 0.2;
        (self.failed, self.step, self.settled) =
            (is_certain.then_some(self.value), FIRST_STEP, 0.0);
        let least = if episode.is_heavy() {
            0.25
        } else if is_certain {
            0.4
        } else {
            0.7
        };
        self.held = episode.rate().clamp(least * self.value, SAFETY * self.value).max(LEAST_RATE);
        if is_certain {
            self.fit_trials_to(episode.accepted);
        }
        self.set(self.held, now);
    }

    /// A pace that is barely too high is throttled as irregularly as by strays. So the first few of
    /// those cost it a little.
    fn ignore(&mut self, now: Time) {
        self.ignored += 1;
        if self.settled > 0.0 && matches!(self.ignored, 2 | 4) {
            let rests_until = self.rests_until;
            self.set(self.value * SAFETY * SAFETY, now);
            (self.held, self.settled, self.rests_until) =
                (self.value, self.value, rests_until.max(now + Duration::from_secs(1)));
        }
    }

    /// A window throttles only once it is full, so a trial must be longer than a run that failed.
    fn fit_trials_to(&mut self, accepted: f64) {
        let calls = (1.3 * accepted).min(120.0 * self.held);
        self.trial_calls = self.trial_calls.max(calls).max(LEAST_TRIAL_CALLS);
    }

    fn lower_refill(&mut self, episode: &Episode, was_trial: bool, now: Time) {
        if episode.is_heavy() && episode.in_last_second > 2.0 * self.value + 3.0 {
            self.burst = episode.in_last_second - self.value;
            return self.settle(self.held, now);
        }
        // A bucket is empty at every throttle, so the calls between two show its refill. They show
        // too little if it was full for a while, as it is after a rest.
        let rate = episode.accepted / (episode.at - self.last_episode).as_secs_f64().max(0.1);
        let floor =
            if was_trial && self.settled > 0.0 { self.held / SAFETY } else { 0.4 * self.held };
        self.settle(rate.min(self.value).max(floor), now);
    }

    /// The pause was too short for the provider, so the last run took longer to earn than it seemed.
    fn note_throttled_probe(&mut self, episode: &Episode, now: Time) {
        let last = self.last_run;
        let rate = last.accepted / (episode.resumes - last.began).as_secs_f64();
        self.short_runs = None;
        match self.control {
            Control::None | Control::Cap if self.settled == 0.0 => {
                self.begin_pace(rate, last.accepted, now);
                self.fit_trials_to(last.accepted);
            }
            Control::Pace | Control::Bucket
                if rate < self.held && !(last.was_trial && self.value <= self.held) =>
            {
                // A provider that refuses everything for a while has not lowered its limit by as much.
                let least =
                    if self.strays.chance_in(1.0) > 0.002 { self.held } else { self.settled / 4.0 };
                (self.held, self.step) = (rate.max(least).max(LEAST_RATE), FIRST_STEP);
                self.set(self.held * (1.0 + FIRST_STEP), now);
            }
            _ => {}
        }
    }

    fn settle(&mut self, value: f64, now: Time) {
        let has_margin = self.control == Control::Cap || value == self.settled;
        self.set(if has_margin { value } else { value * SAFETY }, now);
        // Winning back what `ignore` took is no new amount, or strays would lower it without end.
        self.ignored = if value > self.settled * CLOSE_ENOUGH.powi(2) { 0 } else { self.ignored };
        (self.held, self.settled) = (self.value, self.value);
        let rest = Duration::try_from_secs_f64(self.rest).unwrap_or(LONGEST_REST);
        self.rests_until = now + rest.clamp(Duration::from_secs(1), LONGEST_REST);
    }

    fn set(&mut self, value: f64, now: Time) {
        let least = if self.control == Control::Cap { 1.0 } else { LEAST_RATE };
        (self.value, self.changed) = (value.clamp(least, 1e9), now);
        (self.rests_until, self.failures) = (Time::ZERO, 0);
    }
}
