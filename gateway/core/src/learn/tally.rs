//! One node's count of a scope's calls, from which the estimator gets its episodes and its trials.

use std::time::Duration;

use super::episode::Episode;
use super::estimator::{Control, Estimator};
use crate::model::Time;

/// Throttles within this long of the first are one episode. It is shorter than the usual pause, so
/// that what is learned applies when calls go again.
pub const EPISODE_LENGTH: Duration = Duration::from_millis(600);
const SECOND: Duration = Duration::from_secs(1);
/// A pace counts as filled if this part of it is used.
const FILLED: f64 = 0.85;

#[derive(Default)]
pub struct Tally {
    in_flight: u32,
    /// The start of the present second, and the calls that went in it and in the one before.
    second: (Time, [u32; 2]),
    run: Run,
    episode: Option<OpenEpisode>,
    trial: Trial,
}

/// What is noted of a call when it is admitted.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    admitted: Time,
    others_in_flight: u32,
    /// All nodes' calls, for each of this node's.
    scale: f64,
}

#[derive(Default)]
struct Run {
    /// The [`Estimator::last_episode`] that it follows.
    follows: Time,
    began: Option<Time>,
    accepted: u32,
    /// The most other calls in flight with which a call was accepted, and how often that was.
    peak: (u32, u32),
}

struct OpenEpisode {
    at: Time,
    resumes: Time,
    scale: f64,
    /// These two lose each call that turns out to be throttled.
    in_flight: u32,
    in_last_second: f64,
    throttled: u32,
}

/// Calls that have filled the estimator's value.
#[derive(Default)]
struct Trial {
    since: Time,
    calls: f64,
}

impl Tally {
    /// `used` is what all nodes have of the limit, with this call: those in flight under a cap, and
    /// otherwise those of the last window.
    pub fn admit(&mut self, estimator: &Estimator, used: f64, nodes: f64, now: Time) -> Ticket {
        if self.run.follows != estimator.last_episode {
            self.run = Run { follows: estimator.last_episode, ..Run::default() };
        }
        self.run.began.get_or_insert(now);
        self.run.accepted = self.run.accepted.saturating_add(1);
        self.in_flight += 1;
        let recent = self.in_last_second(now) + 1.0;
        self.second.1[0] += 1;
        let scale = match estimator.control {
            _ if nodes <= 1.0 => 1.0,
            Control::None => (used / recent).clamp(1.0, 4.0 * nodes),
            Control::Cap => (used / f64::from(self.in_flight)).max(1.0),
            Control::Pace | Control::Bucket => nodes,
        };
        Ticket { admitted: now, others_in_flight: self.in_flight - 1, scale }
    }

    /// Notes a call that had to wait for the limit, or that took the last place under a cap. Returns
    /// whether the estimator's value has now held.
    pub fn fill(&mut self, estimator: &Estimator, nodes: f64, now: Time) -> bool {
        if self.trial.since < estimator.changed.max(estimator.resumed) {
            self.trial = Trial { since: now, calls: 0.0 };
        }
        self.trial.calls += nodes;
        let needed = estimator.calls_to_hold();
        let allowed = (now - self.trial.since).as_secs_f64() * estimator.value;
        let is_cap = estimator.control == Control::Cap;
        if self.episode.is_some() || (if is_cap { self.trial.calls } else { allowed }) < needed {
            return false;
        }
        let calls = std::mem::replace(&mut self.trial, Trial { since: now, calls: 0.0 }).calls;
        is_cap || calls >= FILLED * allowed
    }

    pub fn accept(&mut self, ticket: Ticket) {
        if self.episode.is_none() && self.run.began.is_some_and(|began| began <= ticket.admitted) {
            match ticket.others_in_flight.cmp(&self.run.peak.0) {
                std::cmp::Ordering::Greater => self.run.peak = (ticket.others_in_flight, 1),
                std::cmp::Ordering::Equal => self.run.peak.1 += 1,
                std::cmp::Ordering::Less => {}
            }
        }
    }

    /// Returns whether this begins an episode, which [`Tally::close`] is to end after [`EPISODE_LENGTH`].
    pub fn throttle(&mut self, ticket: Ticket, resumes: Time, now: Time) -> bool {
        // The episode that this call belongs to has been closed.
        if self.run.began.is_none_or(|began| ticket.admitted < began) {
            return false;
        }
        let (is_first, in_last_second) = (self.episode.is_none(), self.in_last_second(now));
        let (in_flight, scale) = (self.in_flight, ticket.scale);
        let new = OpenEpisode { at: now, resumes, scale, in_flight, in_last_second, throttled: 0 };
        let episode = self.episode.get_or_insert(new);
        episode.resumes = episode.resumes.max(resumes);
        episode.throttled += 1;
        if ticket.admitted <= episode.at {
            episode.in_flight = episode.in_flight.saturating_sub(1);
            episode.in_last_second -= 1.0;
        }
        self.run.accepted = self.run.accepted.saturating_sub(1);
        is_first
    }

    pub fn end(&mut self, was_sent: bool) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.run.accepted = self.run.accepted.saturating_sub(u32::from(!was_sent));
    }

    /// `None` if another node has already reported the episode.
    pub fn close(&mut self, estimator: &Estimator) -> Option<Episode> {
        let (open, run) = (self.episode.take()?, std::mem::take(&mut self.run));
        if run.follows != estimator.last_episode {
            return None;
        }
        // After a pause that calls had waited out, the run began when that ended.
        let first = run.began?;
        let began =
            if first < estimator.resumed + SECOND { first.min(estimator.resumed) } else { first };
        let most = match estimator.control {
            Control::Pace if open.scale > 1.0 => {
                1.0 + estimator.value * (open.at - began).as_secs_f64()
            }
            _ => f64::MAX,
        };
        let accepted = (f64::from(run.accepted) * open.scale).min(most);
        let (peak, times) = run.peak;
        // Until its throttles have come back, a burst seems to have more in flight than it does.
        let was_higher =
            f64::from(open.in_flight) < 0.7 * f64::from(peak) && run.accepted > 2 * peak;
        let was_as_high = peak >= open.in_flight && times > open.in_flight + 4;
        Some(Episode {
            began,
            at: open.at,
            resumes: open.resumes,
            accepted,
            in_last_second: (open.in_last_second.max(0.0) * open.scale).min(accepted),
            in_flight: f64::from(open.in_flight) * open.scale,
            throttled: f64::from(open.throttled) * open.scale,
            // One node's part of the calls in flight changes too much to tell.
            rules_out_cap: open.scale == 1.0 && (was_higher || was_as_high),
            is_at_peak: open.scale == 1.0 && peak <= open.in_flight,
        })
    }

    /// An estimate: 0.3 s into a second, it is that second's count plus 70% of the one before.
    fn in_last_second(&mut self, now: Time) -> f64 {
        let (began, [this, last]) = &mut self.second;
        if now >= *began + 2 * SECOND {
            (*began, *this, *last) = (now, 0, 0);
        } else if now >= *began + SECOND {
            (*began, *last) = (*began + SECOND, std::mem::take(this));
        }
        f64::from(*this) + f64::from(*last) * (1.0 - (now - *began).as_secs_f64())
    }
}
