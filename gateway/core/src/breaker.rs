//! The circuit breaker of one host: when its failures make an outage, and which calls may then go
//! as probes.
//!
//! A probe holds nothing. Starting one only moves the time of the next, so a probe that hangs, or
//! whose caller leaves, cannot keep an outage from ending.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::{Reason, Time};

/// The time before an outage's first probe. It doubles with each probe, up to [`LONGEST_GAP`].
const FIRST_GAP: Duration = Duration::from_secs(2);
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// The bounds on the time before a [`Probe::Costly`]. Between them, it is the outage's age at the
/// last probe. The shortest is above [`LONGEST_GAP`], so that any other call goes first.
const COSTLY_GAPS: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(300));
/// An outage is no longer shown when no probe has gone for this long, since nobody calls the host.
const SHOWN_FOR: Duration = Duration::from_secs(900);

/// A provider's `breaker`.
#[derive(Clone, Debug, PartialEq)]
pub struct BreakerRule {
    /// How many failures in a row begin an outage.
    pub after: u32,
    pub on: Vec<Trigger>,
}

/// One entry of `breaker.on`.
#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    Connect,
    Timeout,
    Statuses(RangeInclusive<u16>),
}

/// How an attempt ended. Whether that is a failure depends on the rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    NoReply(Reason),
    /// A reply with this status that is no throttle.
    Reply(u16),
    Throttle,
}

/// What is lost if a call goes as a probe and the host is still down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    /// Nothing. The call would have been refused anyway, or it can be sent again.
    Free,
    /// The call, which could have waited for the outage to end and cannot be sent twice.
    Costly,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Breaker {
    /// In a row.
    failures: u32,
    outage: Option<Outage>,
    /// When the last outage ended. Calls that hung during it may time out long after that.
    recovered: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outage {
    pub since: Time,
    pub last_failure: Ending,
    /// When the latest probe began or failed. Before the first, when the outage began.
    probed: Time,
    gap: Duration,
}

impl BreakerRule {
    pub fn is_failure(&self, ending: Ending) -> bool {
        self.on.iter().any(|trigger| match (trigger, ending) {
            (Trigger::Connect, Ending::NoReply(reason)) => {
                ending.is_before_sending() || reason == Reason::UpstreamFailed
            }
            (Trigger::Timeout, Ending::NoReply(reason)) => {
                matches!(reason, Reason::ConnectTimeout | Reason::UpstreamTimeout)
            }
            (Trigger::Statuses(statuses), Ending::Reply(status)) => statuses.contains(&status),
            _ => false,
        })
    }
}

impl Ending {
    /// A refusal's reason, or a status.
    pub fn name(self) -> String {
        match self {
            Ending::NoReply(reason) => reason.name().into(),
            Ending::Reply(status) => status.to_string(),
            Ending::Throttle => "throttle".into(),
        }
    }

    fn is_before_sending(self) -> bool {
        use Reason::{ConnectFailed, ConnectTimeout, Dns, UpstreamProxy, UpstreamTls};
        matches!(
            self,
            Ending::NoReply(Dns | ConnectFailed | ConnectTimeout | UpstreamTls | UpstreamProxy)
        )
    }
}

impl Breaker {
    pub fn outage(&self) -> Option<&Outage> {
        self.outage.as_ref()
    }

    /// A call is about to be sent. During an outage it becomes a probe, or the error is the outage
    /// that stops it.
    pub fn begin(&mut self, probe: Probe, now: Time) -> Result<(), Outage> {
        match &mut self.outage {
            Some(outage) if now < outage.next_probe(probe) => return Err(*outage),
            Some(outage) => (outage.probed, outage.gap) = (now, LONGEST_GAP.min(2 * outage.gap)),
            None => {}
        }
        Ok(())
    }

    /// The attempt that began at `began` has ended. Any reply that is no failure shows that the
    /// host is up. An attempt that got no reply and is no failure shows nothing.
    pub fn end(&mut self, rule: &BreakerRule, ending: Ending, began: Time, now: Time) {
        // An attempt from before the host went down, or came back, says nothing of how it is now.
        if began < self.outage.map_or(self.recovered, |outage| outage.since) {
            return;
        }
        if rule.is_failure(ending) {
            self.fail(rule, ending, began, now);
        } else if !matches!(ending, Ending::NoReply(_)) {
            self.failures = 0;
            if self.outage.take().is_some() {
                self.recovered = now;
            }
        }
    }

    fn fail(&mut self, rule: &BreakerRule, last_failure: Ending, began: Time, now: Time) {
        self.failures = self.failures.saturating_add(1);
        match &mut self.outage {
            // Only the latest probe counts. If every probe that had hung put off the next one as it
            // timed out, the outage would outlast the host's by a whole timeout.
            Some(outage) if began >= outage.probed => {
                (outage.probed, outage.last_failure) = (now, last_failure);
            }
            None if self.failures >= rule.after => {
                self.outage =
                    Some(Outage { since: now, last_failure, probed: now, gap: FIRST_GAP });
            }
            _ => {}
        }
    }
}

impl Outage {
    /// From when such a call may go.
    pub fn next_probe(&self, probe: Probe) -> Time {
        // While no connection can be made, a probe is never sent, so it costs nothing.
        if probe == Probe::Free || self.last_failure.is_before_sending() {
            return self.probed + self.gap;
        }
        self.probed + (self.probed - self.since).clamp(COSTLY_GAPS.0, COSTLY_GAPS.1)
    }

    /// Whether the attempt that began at `began` is the latest probe, and has not failed.
    pub fn is_probed_by(&self, began: Time) -> bool {
        began == self.probed && began > self.since
    }

    pub fn is_shown(&self, now: Time) -> bool {
        now < self.probed + SHOWN_FOR
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{START, millis, seeded};

    const REFUSED: Ending = Ending::NoReply(Reason::ConnectFailed);
    const SILENT: Ending = Ending::NoReply(Reason::UpstreamTimeout);
    const ERROR: Ending = Ending::Reply(500);
    const OK: Ending = Ending::Reply(200);

    fn rule() -> BreakerRule {
        let on = vec![Trigger::Connect, Trigger::Timeout, Trigger::Statuses(500..=599)];
        BreakerRule { after: 3, on }
    }

    fn at(second: u64) -> Time {
        START + Duration::from_secs(second)
    }

    fn after(endings: &[Ending]) -> Breaker {
        let mut breaker = Breaker::default();
        endings.iter().for_each(|ending| breaker.end(&rule(), *ending, START, START));
        breaker
    }

    /// The seconds at which probes go, if a call comes each second and each probe fails at once.
    fn probes(probe: Probe, ending: Ending, seconds: u64) -> Vec<u64> {
        let mut breaker = after(&[ending; 3]);
        let goes = |second: &u64| {
            let began = breaker.begin(probe, at(*second));
            began.map(|()| breaker.end(&rule(), ending, at(*second), at(*second))).is_ok()
        };
        (0..seconds).filter(goes).collect()
    }

    #[test]
    fn only_failures_in_a_row_begin_an_outage() {
        let is_down = |endings: &[Ending]| after(endings).outage().is_some();
        assert!(is_down(&[REFUSED, SILENT, ERROR]));
        assert!(!is_down(&[ERROR, ERROR]));
        for reply in [OK, Ending::Reply(404), Ending::Throttle] {
            assert!(!is_down(&[ERROR, ERROR, reply, ERROR, ERROR]), "{reply:?}");
        }
        for ours in [Reason::Overloaded, Reason::CallerTimeout, Reason::DeniedAddress] {
            assert!(!is_down(&[ERROR, ERROR, Ending::NoReply(ours)]), "{ours:?}");
            assert!(is_down(&[ERROR, ERROR, Ending::NoReply(ours), ERROR]), "{ours:?}");
        }
    }

    #[test]
    fn each_trigger_counts_its_own_failures() {
        let [slow, broken] = [Reason::ConnectTimeout, Reason::UpstreamFailed].map(Ending::NoReply);
        for (trigger, expected) in [
            (Trigger::Connect, &[REFUSED, broken, slow][..]),
            (Trigger::Timeout, &[slow, SILENT]),
            (Trigger::Statuses(502..=504), &[Ending::Reply(503)]),
        ] {
            let rule = BreakerRule { after: 1, on: vec![trigger] };
            let mut all = vec![REFUSED, broken, slow, SILENT, ERROR, Ending::Reply(503), OK];
            all.retain(|ending| rule.is_failure(*ending));
            assert_eq!(all, expected);
        }
    }

    #[test]
    fn probes_slow_down_and_a_costly_one_goes_more_seldom_still() {
        assert_eq!(probes(Probe::Free, ERROR, 40), [2, 6, 14, 24, 34]);
        assert_eq!(probes(Probe::Costly, REFUSED, 40), [2, 6, 14, 24, 34]);
        assert_eq!(probes(Probe::Costly, ERROR, 1100), [15, 30, 60, 120, 240, 480, 780, 1080]);
    }

    #[test]
    fn attempts_from_before_a_change_do_not_undo_it() {
        let mut breaker = Breaker::default();
        (0..3).for_each(|_| breaker.end(&rule(), ERROR, at(1), at(1)));
        breaker.end(&rule(), OK, at(0), at(2));
        assert!(breaker.begin(Probe::Free, at(2)).is_err());

        breaker.begin(Probe::Free, at(3)).unwrap();
        assert!(
            breaker.outage().is_some_and(|it| it.is_probed_by(at(3)) && !it.is_probed_by(at(1)))
        );
        breaker.end(&rule(), OK, at(3), at(4));
        (0..10).for_each(|_| breaker.end(&rule(), SILENT, at(0), at(5)));
        assert_eq!(breaker.outage(), None);
    }

    #[test]
    fn an_outage_that_no_call_asks_about_is_not_shown_for_ever() {
        let outage = *after(&[ERROR; 3]).outage().unwrap();
        assert!(outage.is_shown(at(899)) && !outage.is_shown(at(900)));
    }

    proptest! {
        #![proptest_config(seeded(64))]

        /// A call comes every 100 ms. While the host is down each attempt fails after a delay of its
        /// own, or its caller leaves and it never ends.
        #[test]
        fn few_calls_reach_a_host_that_is_down_and_all_go_soon_after_it_is_back(
            delays in prop::collection::vec(prop::option::of(0..200_000_u64), 1..20),
            down_for in 1..200_u64,
        ) {
            let (mut breaker, back) = (after(&[ERROR; 3]), at(down_for));
            let (mut delays, mut in_flight) = (delays.iter().cycle(), Vec::new());
            let mut last_sent = START;
            for now in (0..4500).map(|step| START + millis(step * 100)) {
                for (began, _) in in_flight.extract_if(.., |(_, ends): &mut (Time, Time)| *ends <= now) {
                    breaker.end(&rule(), SILENT, began, now);
                }
                if breaker.begin(Probe::Free, now).is_err() {
                    prop_assert!(now <= back + 2 * LONGEST_GAP);
                } else if now >= back {
                    breaker.end(&rule(), OK, now, now);
                } else {
                    prop_assert!(now - last_sent >= FIRST_GAP);
                    last_sent = now;
                    in_flight.extend(delays.next().unwrap().map(|delay| (now, now + millis(delay))));
                }
            }
        }
    }
}
