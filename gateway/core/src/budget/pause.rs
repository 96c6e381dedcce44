//! Pauses, and the recovery from them. Mirrored by `lua/pause.lua` in the Redis store.

use std::time::Duration;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::meter::TIMER_SLACK;
use super::{Micros, PauseBlock, PauseReason, Wait};
use crate::model::{Backoff, Time};

/// A throttle comes back fast. So when a call after a pause has had no reply for this long, more
/// calls may follow it.
const SILENCE: Duration = Duration::from_secs(2);
/// While the probes stay silent after that, twice as many go this often.
const NEXT_ROUND: Duration = Duration::from_secs(1);
/// A pause that nobody has come back to for this long after its end is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(600);
const MAX_JITTER: Duration = Duration::from_secs(1);

/// Whether a scope is paused, and how it comes back: wait, one probe, then a ramp.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PauseState {
    pub pause: Option<Pause>,
    pub ramp: Option<Ramp>,
    pub operator: Option<OperatorPause>,
}

/// A pause that follows a throttled reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Time,
    pub until: Time,
    pub exhausted: bool,
    /// The pause lasts until an operator resumes it, because the provider's wait could not be read.
    pub held: bool,
    /// Throttled probes so far.
    doublings: u32,
    /// How many throttled replies have caused or lengthened this pause.
    replies: u32,
    /// When the latest of the probes in flight was admitted.
    probe: Option<Time>,
    /// How many probes are in flight besides the first.
    #[serde(default)]
    more_probes: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ramp {
    since: Time,
    pub until: Time,
    /// When the next call is due. For calls with no rate to follow, when the last one went.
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

/// The part that a call plays in a recovery, and the start of that probe or ramp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    Probe(Time),
    Ramp(Time),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseUpdate {
    /// A reply was a throttle. With it comes the part that its call played in this scope's recovery.
    Throttle(Throttle, Option<Recovery>),
    /// Undoes a pause that a single reply caused, because the reply's body, read later, showed that
    /// it did not throttle this scope.
    Retract,
    /// The call got a reply that was no throttle.
    Answered {
        recovery: Recovery,
        #[serde(with = "Micros")]
        ramp: Duration,
    },
    /// The call ended without showing anything about this scope.
    Lost(Recovery),
    /// An operator pauses the scope, for `span` or until resumed.
    Pause {
        #[serde(with = "Micros")]
        span: Option<Duration>,
        reason: String,
    },
    /// Ends the operator's pause, the provider's, or both. Without `force`, ending the provider's only
    /// clears [`Pause::held`], and the wait that the provider asked for goes on.
    Resume { force: bool, ends: Ends },
}

/// Which of a scope's two pauses a resume ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ends {
    Both,
    Operators,
    Providers,
    /// It only makes the calls that wait look again, on every node.
    Neither,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    /// What the provider asked for; zero if it did not say.
    #[serde(with = "Micros")]
    pub wait: Duration,
    #[serde(serialize_with = "write_backoff", deserialize_with = "read_backoff")]
    pub backoff: Backoff,
    pub exhausted: bool,
    /// See [`Pause::held`].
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
    pub fn block(&self, gap: Option<Duration>, now: Time) -> Option<PauseBlock> {
        let operator = self.operator.as_ref().filter(|pause| now < pause.until);
        let operator =
            operator.map(|pause| PauseBlock::until(PauseReason::Operator, pause.until, now));
        let provider = match &self.pause {
            Some(pause) => pause.block(now),
            None => self.ramp.as_ref().and_then(|ramp| ramp.block(gap, now)),
        };
        let blocks = operator.into_iter().chain(provider);
        blocks.max_by_key(|block| (block.reason == PauseReason::Exhausted, block.wait))
    }

    /// Admits a call that [`PauseState::block`] did not block. Returns its part in the recovery.
    pub fn admit(&mut self, gap: Option<Duration>, now: Time) -> Option<Recovery> {
        if let Some(pause) = &mut self.pause {
            pause.more_probes = pause.probe.map_or(0, |_| pause.more_probes.saturating_add(1));
            pause.probe = Some(now);
            return Some(Recovery::Probe(now));
        }
        let ramp = self.ramp.as_mut().filter(|ramp| now < ramp.until)?;
        ramp.admit(gap, now);
        Some(Recovery::Ramp(ramp.since))
    }

    pub fn apply(&mut self, update: &PauseUpdate, now: Time) {
        match *update {
            PauseUpdate::Throttle(throttle, recovery) => self.throttle(throttle, recovery, now),
            PauseUpdate::Retract => drop(self.pause.take_if(|pause| pause.replies == 1)),
            PauseUpdate::Answered { recovery: Recovery::Probe(probe), ramp } => {
                // Any of the probes will do. A throttle since it went out has moved `until` past it.
                if self.pause.take_if(|pause| probe >= pause.until).is_some() {
                    let until = now + ramp;
                    self.ramp =
                        Some(Ramp { since: now, until, next_turn: now, sent: 0, answered: 0 });
                }
            }
            PauseUpdate::Lost(Recovery::Probe(probe)) => {
                if let Some(pause) = self.pause.as_mut().filter(|pause| pause.awaits(probe)) {
                    match pause.more_probes {
                        0 => pause.probe = None,
                        _ => pause.more_probes -= 1,
                    }
                }
            }
            PauseUpdate::Answered { recovery: Recovery::Ramp(since), .. } => {
                if let Some(ramp) = self.ramp.as_mut().filter(|ramp| ramp.since == since) {
                    ramp.answered = (ramp.answered + 1).min(ramp.sent);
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
            PauseUpdate::Resume { force, ends } => {
                if matches!(ends, Ends::Both | Ends::Operators) {
                    self.operator = None;
                }
                if let (Some(pause), Ends::Both | Ends::Providers) = (&mut self.pause, ends) {
                    pause.held = false;
                    if force {
                        pause.until = pause.until.min(now);
                        pause.exhausted = false;
                    }
                }
            }
        }
    }

    fn throttle(&mut self, throttle: Throttle, recovery: Option<Recovery>, now: Time) {
        self.ramp = None;
        let pause = self.pause.get_or_insert(Pause { since: now, until: now, ..Pause::default() });
        if matches!(recovery, Some(Recovery::Probe(probe)) if pause.awaits(probe)) {
            pause.doublings = pause.doublings.saturating_add(1);
            pause.exhausted = false;
        }
        // The probes that are still in flight were sent before this throttle, so they are dropped.
        (pause.probe, pause.more_probes) = (None, 0);
        let Backoff { first, max } = throttle.backoff;
        let backoff = first.saturating_mul(1 << pause.doublings.min(30)).min(max);
        let wait = throttle.wait.max(backoff);
        let jitter = (wait / 10).min(MAX_JITTER).mul_f64(throttle.jitter);
        pause.until = pause.until.max(now + wait + jitter);
        pause.exhausted |= throttle.exhausted;
        pause.held |= throttle.hold;
        pause.replies = pause.replies.saturating_add(1);
    }

    /// For state from before a restart, whose probe will never be answered.
    pub fn forget_probe(&mut self) {
        if let Some(pause) = &mut self.pause {
            pause.probe = None;
        }
    }

    /// From when this state can be dropped.
    pub fn idle_at(&self) -> Time {
        let pause = self.pause.as_ref().map(|pause| match pause.held {
            true => Time::NEVER,
            false => pause.until.max(pause.probe.unwrap_or_default()) + FORGET_AFTER,
        });
        let ramp = self.ramp.as_ref().map(|ramp| ramp.until);
        let operator = self.operator.as_ref().map(|pause| pause.until);
        pause.max(ramp).max(operator).unwrap_or_default()
    }
}

impl Pause {
    /// Whether the probe that was admitted at `probe` went out after the latest throttle.
    fn awaits(&self, probe: Time) -> bool {
        self.probe.is_some() && probe >= self.until
    }

    fn block(&self, now: Time) -> Option<PauseBlock> {
        let reason = |otherwise| if self.exhausted { PauseReason::Exhausted } else { otherwise };
        if self.held {
            return Some(PauseBlock::until(reason(PauseReason::Held), Time::NEVER, now));
        }
        if now < self.until {
            return Some(PauseBlock::until(reason(PauseReason::Throttled), self.until, now));
        }
        // Probes go in rounds of 1, 2, 4 and so on, so a round is full with 1, 3 or 7 in flight.
        let in_flight = u64::from(self.more_probes) + 1;
        let next_round = self.probe? + if in_flight == 1 { SILENCE } else { NEXT_ROUND };
        if now >= next_round || !(in_flight + 1).is_power_of_two() {
            return None;
        }
        let wait = Wait::Unknown(Some(next_round - now));
        Some(PauseBlock { reason: reason(PauseReason::Probing), wait })
    }
}

impl Ramp {
    fn block(&self, gap: Option<Duration>, now: Time) -> Option<PauseBlock> {
        if now >= self.until {
            return None;
        }
        let wait = match gap {
            Some(_) => (now < self.next_turn).then(|| Wait::AtLeast(self.next_turn - now))?,
            None => {
                let silent_at = (self.next_turn + SILENCE).min(self.until);
                (self.is_full() && now < silent_at).then(|| Wait::Unknown(Some(silent_at - now)))?
            }
        };
        Some(PauseBlock { reason: PauseReason::Ramping, wait })
    }

    /// With no rate to follow, each reply lets two more calls go, so calls in flight double.
    fn is_full(&self) -> bool {
        self.sent > self.answered.saturating_mul(2)
    }

    /// The pace at `t` is `t / ramp` of the full one, so the next call is due where the area under
    /// that line has grown by one `gap`.
    fn admit(&mut self, gap: Option<Duration>, now: Time) {
        if gap.is_none() && self.is_full() {
            // The calls in flight have stayed silent, which counts as their reply.
            self.answered = self.sent;
        }
        self.sent = self.sent.saturating_add(1);
        let Some(gap) = gap else {
            self.next_turn = self.next_turn.max(now);
            return;
        };
        let micros = |span: Duration| span.as_micros() as f64;
        let last = micros(self.next_turn.max(now - TIMER_SLACK) - self.since);
        let next = (last * last + 2.0 * micros(self.until - self.since) * micros(gap)).sqrt();
        self.next_turn = (self.since + Duration::from_micros(next as u64)).min(self.until);
    }
}

impl PauseBlock {
    fn until(reason: PauseReason, end: Time, now: Time) -> PauseBlock {
        PauseBlock { reason, wait: Wait::AtLeast(end - now) }
    }
}

fn read_backoff<'de, D: Deserializer<'de>>(from: D) -> Result<Backoff, D::Error> {
    let [first, max] = <[Micros; 2]>::deserialize(from)?.map(Duration::from);
    Ok(Backoff { first, max })
}

fn write_backoff<S: Serializer>(backoff: &Backoff, serializer: S) -> Result<S::Ok, S::Error> {
    [backoff.first, backoff.max].map(Micros::from).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::START;

    const SECOND: Duration = Duration::from_secs(1);

    /// A pause whose first probe has stayed silent and been followed by another, that probe, and the time.
    fn with_a_slow_probe() -> (PauseState, Recovery, Time) {
        let mut state = PauseState::default();
        state.apply(&throttle(), START);
        let slow = state.admit(None, START + SECOND).unwrap();
        let now = START + SECOND + SILENCE;
        assert_eq!(state.block(None, now), None);
        state.admit(None, now);
        (state, slow, now)
    }

    fn throttle() -> PauseUpdate {
        let backoff = Backoff { first: SECOND, max: SECOND };
        let throttle =
            Throttle { wait: Duration::ZERO, backoff, exhausted: false, hold: false, jitter: 0.0 };
        PauseUpdate::Throttle(throttle, None)
    }

    #[test]
    fn a_slow_probe_still_ends_the_pause() {
        let (mut state, recovery, now) = with_a_slow_probe();
        state.apply(&PauseUpdate::Answered { recovery, ramp: SECOND }, now);
        assert_eq!(state.pause, None);
    }

    #[test]
    fn a_slow_probe_does_not_end_a_pause_that_was_renewed_meanwhile() {
        let (mut state, recovery, now) = with_a_slow_probe();
        state.apply(&throttle(), now);
        state.apply(&PauseUpdate::Answered { recovery, ramp: SECOND }, now + 2 * SECOND);
        assert!(state.pause.is_some());
    }
}
