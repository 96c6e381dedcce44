use std::time::Duration;

const REPLIES_TO_TRUST: u32 = 20;
const REPLIES_PER_ROUND: u32 = 250;
/// A reply may be this much faster than any before it without harm.
const ALLOWANCE: Duration = Duration::from_millis(5);

/// The latency that every call to a provider pays, which therefore need not be waited out.
#[derive(Debug, Default)]
pub struct LatencyFloor {
    this_round: Option<Duration>,
    last_round: Option<Duration>,
    timed: u32,
}

impl LatencyFloor {
    /// Notes one reply's latency, and returns how much of it comes off the reply's time.
    pub fn credit(&mut self, latency: Duration) -> Duration {
        let mut floor = self.this_round.into_iter().chain(self.last_round).min().unwrap_or(latency);
        if latency + ALLOWANCE < floor {
            // There was no such floor after all; it has to be shown anew.
            *self = LatencyFloor::default();
        }
        floor = floor.min(latency);
        self.this_round = Some(self.this_round.unwrap_or(latency).min(latency));
        self.timed = self.timed.wrapping_add(1);
        if self.timed.is_multiple_of(REPLIES_PER_ROUND) {
            self.last_round = self.this_round.take();
        }
        if self.timed < REPLIES_TO_TRUST { Duration::ZERO } else { floor.saturating_sub(ALLOWANCE) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(floor: &mut LatencyFloor, replies: u32, millis: u64) -> u128 {
        let credits = (0..replies).map(|_| floor.credit(Duration::from_millis(millis)));
        credits.fold(Duration::ZERO, |_, last| last).as_millis()
    }

    #[test]
    fn credit_starts_at_the_twentieth_reply() {
        let floor = &mut LatencyFloor::default();
        assert_eq!(after(floor, 19, 300), 0);
        assert_eq!(after(floor, 1, 320), 295);
    }

    #[test]
    fn a_sudden_drop_ends_the_credit_until_the_new_floor_is_shown() {
        let floor = &mut LatencyFloor::default();
        after(floor, 100, 300);
        assert_eq!(after(floor, 19, 50), 0);
        assert_eq!(after(floor, 1, 50), 45);
    }

    #[test]
    fn one_fast_reply_is_forgotten_after_two_rounds() {
        let floor = &mut LatencyFloor::default();
        after(floor, 1, 10);
        assert_eq!(after(floor, REPLIES_PER_ROUND, 300), 5);
        assert_eq!(after(floor, REPLIES_PER_ROUND, 300), 295);
    }
}
