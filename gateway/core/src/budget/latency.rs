//! Learns the least latency of a provider, so that units of a rate limit can end that much sooner.

use std::time::Duration;

use crate::model::Time;

/// A floor is used only after this many replies.
const REPLIES_TO_TRUST: u32 = 20;
/// Those replies must also span this long, since one stall can delay all the calls of a burst.
const SPREAD_TO_TRUST: Duration = Duration::from_millis(500);
/// The floor is the fastest reply of this round and the last. A round also lasts until it has had
/// [`REPLIES_TO_TRUST`].
const ROUND: Duration = Duration::from_secs(30);
/// A reply may be this much faster than any before it without harm.
const ALLOWANCE: Duration = Duration::from_millis(5);

/// The latency that every call to a provider has. The provider counted a call at least that long
/// before its reply came, or will count the next one that long after it is sent. Most replies do
/// not change the floor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LatencyFloor {
    this_round: Option<Duration>,
    last_round: Option<Duration>,
    round_began: Time,
    /// Replies timed in this round, up to [`REPLIES_TO_TRUST`].
    timed: u32,
    trusted: bool,
    /// When a floor that had been trusted last proved too high, and by how much.
    fell: Option<(Time, Duration)>,
}

impl LatencyFloor {
    pub fn after_reply(mut self, latency: Duration, now: Time) -> LatencyFloor {
        if let Some(floor) = self.floor().filter(|floor| latency + ALLOWANCE < *floor) {
            // The floor was wrong, so learning starts again.
            let fell = if self.trusted { Some((now, floor - latency)) } else { self.fell };
            self = LatencyFloor { fell, ..LatencyFloor::default() };
        }
        if self.timed == REPLIES_TO_TRUST && now - self.round_began >= ROUND {
            self.trusted = true;
            (self.last_round, self.timed) = (self.this_round.take(), 0);
        }
        if self.timed == 0 {
            self.round_began = now;
        }
        self.this_round = Some(self.this_round.unwrap_or(latency).min(latency));
        self.timed = (self.timed + 1).min(REPLIES_TO_TRUST);
        self.trusted |= self.timed == REPLIES_TO_TRUST && now - self.round_began >= SPREAD_TO_TRUST;
        self
    }

    /// How much to subtract from the time of the latest reply when working out its units' end.
    pub fn credit(&self) -> Duration {
        self.floor().filter(|_| self.trusted).unwrap_or_default().saturating_sub(ALLOWANCE)
    }

    /// How much too early a unit of a `window` may still end because the floor fell.
    ///
    /// If the way to the provider got faster, new calls arrive sooner after being sent than the
    /// calls whose units they reuse. Sending them that much later makes up for it.
    pub fn overcredit(&self, window: Duration, now: Time) -> Duration {
        self.fell.filter(|(at, _)| now < *at + window).map_or(Duration::ZERO, |(_, by)| by)
    }

    fn floor(&self) -> Option<Duration> {
        self.this_round.into_iter().chain(self.last_round).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{START, millis};

    fn after(floor: &mut LatencyFloor, replies: u32, latency: u64, now: Time) -> u128 {
        (0..replies).for_each(|_| *floor = floor.after_reply(millis(latency), now));
        floor.credit().as_millis()
    }

    #[test]
    fn credit_starts_at_the_twentieth_reply() {
        let floor = &mut LatencyFloor::default();
        assert_eq!(after(floor, 19, 300, START), 0);
        assert_eq!(after(floor, 1, 320, START + SPREAD_TO_TRUST), 295);
    }

    #[test]
    fn one_burst_earns_no_credit() {
        let floor = &mut LatencyFloor::default();
        assert_eq!(after(floor, 100, 300, START), 0);
        assert_eq!(after(floor, 1, 300, START + SPREAD_TO_TRUST), 295);
    }

    #[test]
    fn a_sudden_drop_ends_the_credit_until_the_new_floor_is_shown() {
        let floor = &mut LatencyFloor::default();
        let drop = START + SPREAD_TO_TRUST;
        after(floor, 100, 300, START);
        after(floor, 1, 300, drop);
        assert_eq!(after(floor, 19, 50, drop), 0);
        assert_eq!(after(floor, 1, 50, drop + SPREAD_TO_TRUST), 45);
        assert_eq!(floor.overcredit(millis(1000), drop + millis(999)), millis(250));
        assert_eq!(floor.overcredit(millis(1000), drop + millis(1000)), millis(0));
    }

    #[test]
    fn one_fast_reply_is_forgotten_after_two_rounds() {
        let floor = &mut LatencyFloor::default();
        after(floor, 1, 10, START);
        assert_eq!(after(floor, 1000, 300, START + SPREAD_TO_TRUST), 5);
        assert_eq!(after(floor, 1000, 300, START + ROUND), 5);
        assert_eq!(after(floor, 1, 300, START + 2 * ROUND), 295);
    }
}
