//! Decides when to ping an h2 connection, and whether it may carry new calls. Time passes in ticks
//! of one second.

/// A connection with calls on it is pinged after this much silence. The second ping waits twice as
/// long.
const PING_AFTER: u32 = 3;
/// How many pings may follow one another with no reply's bytes between them. gRPC servers close a
/// connection at the third, which would end a call that was only slow.
const MAX_PINGS: u32 = 2;
/// A connection is dead if it is still silent this long after a ping has left.
const PING_TIMEOUT: u32 = 8;

#[derive(Default)]
pub struct Health {
    silent: u32,
    /// Since a reply last came.
    pings: u32,
    /// How old the last ping is, if nothing has come since.
    ping_age: Option<u32>,
}

/// What happened on the connection in one tick.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// Any bytes came.
    pub received: bool,
    /// A reply's head or some of its body came.
    pub replied: bool,
    pub had_calls: bool,
    /// Bytes are still on their way out, so a ping may be waiting behind an upload.
    pub is_sending: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Wait,
    Ping,
    Close,
}

impl Health {
    pub fn tick(&mut self, activity: Activity) -> Action {
        if activity.replied {
            self.pings = 0;
        }
        if activity.received {
            (self.silent, self.ping_age) = (0, None);
            return Action::Wait;
        }
        self.silent += 1;
        if let Some(age) = &mut self.ping_age {
            *age = if activity.is_sending { 1 } else { *age + 1 };
            return if *age >= PING_TIMEOUT { Action::Close } else { Action::Wait };
        }
        let is_due = self.pings < MAX_PINGS && self.silent >= PING_AFTER * (self.pings + 1);
        if !(is_due && activity.had_calls) {
            return Action::Wait;
        }
        (self.pings, self.ping_age) = (self.pings + 1, Some(0));
        Action::Ping
    }

    /// False while a ping is overdue. Also false when no ping is left, since nothing would then
    /// show that a new call had been lost.
    pub fn is_usable(&self) -> bool {
        self.pings < MAX_PINGS && self.ping_age.is_none_or(|age| age == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITING: Activity =
        Activity { received: false, replied: false, had_calls: true, is_sending: false };

    /// The ticks at which `health` pings in a minute, if each ping is answered.
    fn pings(health: &mut Health, activity: Activity) -> Vec<u32> {
        let mut received = false;
        let mut pings = |_: &u32| {
            let action = health.tick(Activity { received, ..activity });
            assert_ne!(action, Action::Close);
            received = action == Action::Ping;
            received
        };
        (1..60).filter(&mut pings).collect()
    }

    #[test]
    fn a_dead_connection_gets_no_calls_after_4_s_and_is_closed_after_11() {
        let mut health = Health::default();
        let ticks: Vec<_> = (0..11).map(|_| (health.tick(WAITING), health.is_usable())).collect();

        assert_eq!(ticks.iter().position(|(_, is_usable)| !is_usable), Some(3));
        assert_eq!(ticks.iter().position(|(action, _)| *action == Action::Close), Some(10));
    }

    #[test]
    fn a_slow_call_draws_two_pings_and_a_reply_allows_two_more() {
        let mut health = Health::default();
        for _ in 0..2 {
            assert_eq!(pings(&mut health, WAITING), [3, 10]);
            assert!(!health.is_usable());
            health.tick(Activity { received: true, replied: true, ..WAITING });
            assert!(health.is_usable());
        }
    }

    #[test]
    fn a_connection_with_no_calls_is_not_pinged() {
        assert!(pings(&mut Health::default(), Activity::default()).is_empty());
    }

    #[test]
    fn a_ping_behind_a_slow_upload_does_not_time_out() {
        let mut health = Health::default();
        let uploading = Activity { is_sending: true, ..WAITING };

        assert!((0..600).all(|_| health.tick(uploading) != Action::Close));
        assert_eq!((1..20).find(|_| health.tick(WAITING) == Action::Close), Some(7));
    }
}
