use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::Wait;
use super::meter::TIMER_SLACK;
use crate::model::{Backoff, Time};

/// A probe without a reply is replaced after this long.
const PROBE_LEASE: Duration = Duration::from_secs(30);
/// A pause that nobody has come back to for this long after its end is forgotten.
const MEMORY: Duration = Duration::from_secs(600);
const MAX_JITTER: Duration = Duration::from_secs(1);

/// Whether a scope is paused, and how it comes back: wait, one probe, then a ramp.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PauseState {
    pub pause: Option<Pause>,
    pub ramp: Option<Ramp>,
    pub operator: Option<OperatorPause>,
}

/// The provider said stop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Time,
    pub until: Time,
    pub exhausted: bool,
    /// Until an operator resumes it, since the provider's wait could not be read.
    pub held: bool,
    /// Throttled probes so far.
    doublings: u32,
    /// Throttles that make up this pause.
    replies: u32,
    /// When the probe that is out was admitted.
    probe: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ramp {
    since: Time,
    pub until: Time,
    next_turn: Time,
    sent: u32,
    answered: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperatorPause {
    pub since: Time,
    /// [`Time::NEVER`] until resumed.
    pub until: Time,
    pub reason: String,
}

/// Why a gate is shut, and for how long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PauseBlock {
    pub why: PauseReason,
    pub wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseReason {
    Exhausted,
    Operator,
    Held,
    Throttled,
    Probing,
    Ramping,
}

/// The part that a call plays in a recovery, and the start of that probe or ramp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    Probe(Time),
    Ramp(Time),
}

#[derive(Clone, Debug, PartialEq)]
pub enum PauseUpdate {
    /// A reply said stop. The pass is its call's at this gate.
    Throttle(Throttle, Option<Recovery>),
    /// The body of the one reply that caused the pause showed that it was no such throttle.
    Retract,
    /// The call got a reply that was no throttle.
    Answered {
        pass: Recovery,
        ramp: Duration,
    },
    /// The call ended without showing anything about this scope.
    Lost(Recovery),
    Pause {
        span: Option<Duration>,
        reason: String,
    },
    /// Ends an operator's pause or a hold, and with `force` the provider's own wait.
    Resume {
        force: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Throttle {
    /// What the provider asked for; zero if it did not say.
    pub wait: Duration,
    pub backoff: Backoff,
    pub exhausted: bool,
    pub hold: bool,
    /// From 0 to 1.
    pub jitter: f64,
}

impl PauseState {
    /// See [`Time::shift`].
    pub fn shift(&mut self, step: SignedDuration) {
        let mut times = Vec::new();
        if let Some(Pause { since, until, probe, .. }) = &mut self.pause {
            times.extend([since, until].into_iter().chain(probe));
        }
        if let Some(Ramp { since, until, next_turn, .. }) = &mut self.ramp {
            times.extend([since, until, next_turn]);
        }
        if let Some(OperatorPause { since, until, .. }) = &mut self.operator {
            times.extend([since, until]);
        }
        times.into_iter().for_each(|time| time.shift(step));
    }

    /// `gap` is the call's [`crate::model::BudgetRequest::steady_gap`].
    pub fn stop(&self, gap: Option<Duration>, now: Time) -> Option<PauseBlock> {
        let operator = self.operator.as_ref().filter(|pause| now < pause.until);
        let operator =
            operator.map(|pause| PauseBlock::until(PauseReason::Operator, pause.until, now));
        let provider = match &self.pause {
            Some(pause) => pause.stop(now),
            None => self.ramp.as_ref().and_then(|ramp| ramp.stop(gap, now)),
        };
        let stops = operator.into_iter().chain(provider);
        stops.max_by_key(|stop| (stop.why == PauseReason::Exhausted, stop.wait))
    }

    /// Lets a call through a gate that [`PauseState::stop`] found open.
    pub fn admit(&mut self, gap: Option<Duration>, now: Time) -> Option<Recovery> {
        if let Some(pause) = &mut self.pause {
            pause.probe = Some(now);
            return Some(Recovery::Probe(now));
        }
        let ramp = self.ramp.as_mut().filter(|ramp| now < ramp.until)?;
        ramp.admit(gap, now);
        Some(Recovery::Ramp(ramp.since))
    }

    pub fn apply(&mut self, order: &PauseUpdate, now: Time) {
        match *order {
            PauseUpdate::Throttle(throttle, pass) => self.throttle(throttle, pass, now),
            PauseUpdate::Retract => drop(self.pause.take_if(|pause| pause.replies == 1)),
            PauseUpdate::Answered { pass: Recovery::Probe(probe), ramp } => {
                // A replaced probe counts too, or replies slower than the lease would never end
                // a pause. Any throttle since it went out has moved `until` past it.
                if self.pause.take_if(|pause| probe >= pause.until).is_some() {
                    let until = now + ramp;
                    self.ramp =
                        Some(Ramp { since: now, until, next_turn: now, sent: 0, answered: 0 });
                }
            }
            PauseUpdate::Lost(Recovery::Probe(probe)) => {
                if let Some(pause) = &mut self.pause {
                    pause.probe.take_if(|out| *out == probe);
                }
            }
            PauseUpdate::Answered { pass: Recovery::Ramp(since), .. } => {
                if let Some(ramp) = self.ramp.as_mut().filter(|ramp| ramp.since == since) {
                    ramp.answered += 1;
                }
            }
            PauseUpdate::Lost(Recovery::Ramp(since)) => {
                if let Some(ramp) = self.ramp.as_mut().filter(|ramp| ramp.since == since) {
                    ramp.sent = ramp.sent.saturating_sub(1);
                }
            }
            PauseUpdate::Pause { span, ref reason } => {
                let until = span.map_or(Time::NEVER, |span| now + span);
                self.operator = Some(OperatorPause { since: now, until, reason: reason.clone() });
            }
            PauseUpdate::Resume { force } => {
                self.operator = None;
                if let Some(pause) = &mut self.pause {
                    pause.held = false;
                    if force {
                        pause.until = pause.until.min(now);
                        pause.exhausted = false;
                    }
                }
            }
        }
    }

    fn throttle(&mut self, throttle: Throttle, pass: Option<Recovery>, now: Time) {
        self.ramp = None;
        let pause = self.pause.get_or_insert(Pause {
            since: now,
            until: now,
            exhausted: false,
            held: false,
            doublings: 0,
            replies: 0,
            probe: None,
        });
        // Whatever a probe that is still out will say is older news than this.
        if pause.probe.take().is_some_and(|probe| pass == Some(Recovery::Probe(probe))) {
            pause.doublings = pause.doublings.saturating_add(1);
            pause.exhausted = false;
        }
        let Backoff { first, max } = throttle.backoff;
        let backoff = first.saturating_mul(1 << pause.doublings.min(30)).min(max);
        let wait = throttle.wait.max(backoff);
        let jitter = (wait / 10).min(MAX_JITTER).mul_f64(throttle.jitter);
        pause.until = pause.until.max(now + wait + jitter);
        pause.exhausted |= throttle.exhausted;
        pause.held |= throttle.hold;
        pause.replies = pause.replies.saturating_add(1);
    }

    /// For a gate from before a restart, whose probe will never report.
    pub fn forget_probe(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.probe = None;
        }
    }

    /// From when the gate can be forgotten.
    pub fn idle_at(&self) -> Time {
        let pause = self.pause.as_ref().map(|pause| match pause.held {
            true => Time::NEVER,
            false => pause.until.max(pause.probe.unwrap_or_default()) + MEMORY,
        });
        let ramp = self.ramp.as_ref().map(|ramp| ramp.until);
        let operator = self.operator.as_ref().map(|pause| pause.until);
        pause.max(ramp).max(operator).unwrap_or_default()
    }
}

impl Pause {
    fn stop(&self, now: Time) -> Option<PauseBlock> {
        let why = |otherwise| if self.exhausted { PauseReason::Exhausted } else { otherwise };
        if self.held {
            return Some(PauseBlock::until(why(PauseReason::Held), Time::NEVER, now));
        }
        if now < self.until {
            return Some(PauseBlock::until(why(PauseReason::Throttled), self.until, now));
        }
        let lease = self.probe.map(|probe| probe + PROBE_LEASE).filter(|end| now < *end)?;
        Some(PauseBlock { why: why(PauseReason::Probing), wait: Wait::Unknown(Some(lease - now)) })
    }
}

impl Ramp {
    fn stop(&self, gap: Option<Duration>, now: Time) -> Option<PauseBlock> {
        if now >= self.until {
            return None;
        }
        let wait = match gap {
            Some(_) => (now < self.next_turn).then(|| Wait::AtLeast(self.next_turn - now))?,
            // Each reply makes room for two calls, so calls in flight double.
            None => (self.sent > self.answered.saturating_mul(2))
                .then(|| Wait::Unknown(Some(self.until - now)))?,
        };
        Some(PauseBlock { why: PauseReason::Ramping, wait })
    }

    /// The pace at `t` is `t / ramp` of the full one, so the next call is due where the area under
    /// that line has grown by one `gap`.
    fn admit(&mut self, gap: Option<Duration>, now: Time) {
        self.sent = self.sent.saturating_add(1);
        let Some(gap) = gap else { return };
        let micros = |span: Duration| span.as_micros() as f64;
        let last = micros(self.next_turn.max(now - TIMER_SLACK) - self.since);
        let next = (last * last + 2.0 * micros(self.until - self.since) * micros(gap)).sqrt();
        self.next_turn = (self.since + Duration::from_micros(next as u64)).min(self.until);
    }
}

impl PauseBlock {
    fn until(why: PauseReason, end: Time, now: Time) -> PauseBlock {
        PauseBlock { why, wait: Wait::AtLeast(end - now) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::START;

    const SECOND: Duration = Duration::from_secs(1);

    /// A gate whose first probe has been replaced, with that probe's pass and the time.
    fn with_a_slow_probe() -> (PauseState, Recovery, Time) {
        let mut gate = PauseState::default();
        gate.apply(&throttle(), START);
        let slow = gate.admit(None, START + SECOND).unwrap();
        let now = START + SECOND + PROBE_LEASE;
        assert_eq!(gate.stop(None, now), None);
        gate.admit(None, now);
        (gate, slow, now)
    }

    fn throttle() -> PauseUpdate {
        let backoff = Backoff { first: SECOND, max: SECOND };
        let throttle =
            Throttle { wait: Duration::ZERO, backoff, exhausted: false, hold: false, jitter: 0.0 };
        PauseUpdate::Throttle(throttle, None)
    }

    #[test]
    fn a_probe_that_is_slower_than_its_lease_still_ends_the_pause() {
        let (mut gate, pass, now) = with_a_slow_probe();
        gate.apply(&PauseUpdate::Answered { pass, ramp: SECOND }, now);
        assert_eq!(gate.pause, None);
    }

    #[test]
    fn a_slow_probe_does_not_end_a_pause_that_was_renewed_meanwhile() {
        let (mut gate, pass, now) = with_a_slow_probe();
        gate.apply(&throttle(), now);
        gate.apply(&PauseUpdate::Answered { pass, ramp: SECOND }, now + 2 * SECOND);
        assert!(gate.pause.is_some());
    }
}
