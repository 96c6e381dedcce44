use std::collections::BTreeMap;
use std::time::Duration;

use outpace_core::model::Time;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A sleep ends on a whole millisecond, as it does on the system's clock.
const TICK_MICROS: i64 = 1000;

/// A clock that moves only when it is told to.
pub struct VirtualClock(Mutex<State>);

struct State {
    now: Time,
    /// By their end, and then in the order in which they began.
    sleeps: BTreeMap<(Time, u64), oneshot::Sender<()>>,
    next_serial: u64,
}

/// Takes a sleep off the list when it is dropped, so that the clock does not stop for it.
struct Sleep<'a>(&'a VirtualClock, (Time, u64));

impl VirtualClock {
    pub(crate) fn new(start: Time) -> VirtualClock {
        VirtualClock(Mutex::new(State { now: start, sleeps: BTreeMap::new(), next_serial: 0 }))
    }

    pub(crate) fn now(&self) -> Time {
        self.0.lock().now
    }

    /// Moves the clock on, and ends the sleeps that are then over.
    pub fn advance(&self, span: Duration) {
        let state = &mut *self.0.lock();
        state.now = state.now + span;
        while let Some(sleep) = state.sleeps.first_entry().filter(|it| it.key().0 <= state.now) {
            let _ = sleep.remove().send(());
        }
    }

    pub(crate) fn skip_to_next_timer(&self) {
        let next = self.0.lock().sleeps.first_key_value().map(|((end, _), _)| *end);
        if let Some(end) = next {
            self.advance(end - self.now());
        }
    }

    pub(crate) async fn sleep_until(&self, time: Time) {
        let (sender, ended) = oneshot::channel();
        let _sleep = {
            let state = &mut *self.0.lock();
            if time <= state.now {
                return;
            }
            let to_tick = (state.now.micros() - time.micros()).rem_euclid(TICK_MICROS);
            let key = (Time::from_micros(time.micros() + to_tick), state.next_serial);
            state.next_serial += 1;
            state.sleeps.insert(key, sender);
            Sleep(self, key)
        };
        let _ = ended.await;
    }
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        self.0.0.lock().sleeps.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use outpace_core::testing::{START, millis};

    use super::*;
    use crate::Clock;

    #[test]
    fn the_clock_jumps_only_when_every_task_waits() {
        let (clock, runtime) = Clock::simulated(START).unwrap();
        let sleeper = |span| {
            let clock = clock.clone();
            runtime.spawn(async move {
                clock.sleep(span).await;
                for _ in 0..1000 {
                    tokio::task::yield_now().await;
                }
                clock.now() - START
            })
        };
        let month = Duration::from_secs(30 * 86_400);
        let tasks = [month, Duration::from_micros(1500), millis(1)].map(sleeper);
        let ended = tasks.map(|task| runtime.block_on(task).unwrap());
        assert_eq!(ended, [month, millis(2), millis(1)]);
    }
}
