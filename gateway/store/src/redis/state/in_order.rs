//! Prepares the takes of a batch for Redis.

use std::time::Duration;

use outpace_core::model::Time;

use super::job::OnReply;
use super::{Job, Phase, RedisCall, State, Then};
use crate::redis::wire::{Intent, Operation};

impl State {
    pub fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Up)
    }

    /// Emits one job for `calls`, each of which comes with its longest wait. The job ends before
    /// the first call that [`State::handle_take`] would not simply send to Redis. If that leaves no
    /// call, `on_reply` is dropped.
    pub fn handle_takes<'a>(
        &mut self,
        calls: impl Iterator<Item = (&'a RedisCall, Duration)>,
        round_trip: Duration,
        on_reply: OnReply,
        now: Time,
    ) {
        let calls = calls.take_while(|(call, _)| {
            self.is_up()
                && !self.lacks_secret_for(&call.request)
                && self.full_windows(&call.request, now).is_empty()
        });
        let calls: Vec<_> = calls.collect();
        let Some((first, _)) = calls.first() else { return };
        let takes = calls.iter().map(|(call, max_wait)| {
            let intent = Intent::Take { max_wait: Some(*max_wait) };
            self.prepare_take(call, intent, now)
        });
        let operation =
            Operation::TakeInOrder { takes: takes.collect(), round_trip: round_trip.into() };
        let job = Job::new(&first.request.partition, &operation, Then::Reply(on_reply));
        self.jobs.push(Job { steps: calls.len(), ..job });
    }
}
