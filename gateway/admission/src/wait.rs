//! Waiting in a queue: a call's side of it, and the task that serves the queue.
//!
//! Each queue has one task and one timer, however many calls wait. The task starts with the first
//! waiter and ends when the queue is empty.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outpace_core::budget::{Candidate, Resource, WaiterId};
use outpace_core::model::{BudgetRequest, LocalArc, Reason, Scope, Time};
use outpace_store::{Decision, StoreError, TakeOutcome, WaitingCall};
use tokio::sync::{Notify, oneshot};

use crate::learning::{self, Prepared};
use crate::partition::PartitionState;
use crate::permit::Permit;
use crate::scope_queue::{NextAction, ScopeQueue, StoreAnswer, WaitOutcome, refuse};

/// Under a rate, calls are admitted up to a round trip before they go, but never earlier
/// than this, however slow the store has been.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(100);

/// How a call may wait.
#[derive(Clone, Copy, Debug)]
pub struct WaitOptions {
    /// When the call reached the gateway. A caller's calls go in this order, so a call that is
    /// retried or replanned does not go to the back.
    pub arrived: Time,
    /// How much longer it may wait.
    pub max_wait: Duration,
    /// The most live calls that may wait in its partition.
    pub max_queue: usize,
    /// [`crate::Admission::generation`] from before the call's policy was read.
    pub generation: u64,
}

/// A call that is in a queue. Dropping it takes the call out.
pub struct QueuedCall<'a> {
    state: &'a PartitionState<Permit>,
    request: &'a BudgetRequest,
    id: WaiterId,
    receiver: oneshot::Receiver<WaitOutcome<Permit>>,
    /// How long each of its resources had blocked calls when it joined.
    blocked_before: Box<[Duration]>,
    held_by: &'a mut Option<Resource>,
}

impl<'a> QueuedCall<'a> {
    pub fn join(
        state: &'a LocalArc<PartitionState<Permit>>,
        request: &'a Arc<BudgetRequest>,
        options: WaitOptions,
        held_by: &'a mut Option<Resource>,
    ) -> QueuedCall<'a> {
        let serial = state.next_serial.fetch_add(1, Ordering::Relaxed);
        let (id, scope) = (WaiterId { arrived: options.arrived, serial }, &request.queue);
        let (sender, receiver) = oneshot::channel();
        let (shed, blocked_before) = state.with_queues(|queues| {
            if !queues.by_scope.contains_key(scope) {
                let notify = Arc::new(Notify::new());
                tokio::spawn(serve(state.clone(), scope.clone(), notify.clone()));
                queues.by_scope.insert(scope.clone(), ScopeQueue::new(notify));
            }
            // This must be set before the task can ask the store. A permit that ends after that
            // would otherwise skip the queues, and the task would miss the budget that it frees.
            state.has_queues.store(true, Ordering::SeqCst);
            let deadline = state.clock.now() + options.max_wait;
            queues.edit(scope, |queue| {
                queue.waiters.push(id, request.clone(), deadline, sender);
                queue.wake();
            });
            queues.register(id, request);
            queues.mark_replanned(id.arrived);
            (queues.shed(options.max_queue), queues.blocked.totals(request, state.clock.now()))
        });
        refuse(shed, Reason::QueueFull);
        QueuedCall { state, request, id, receiver, blocked_before, held_by }
    }

    pub async fn outcome(mut self) -> WaitOutcome<Permit> {
        // The sender is dropped unused only when the runtime shuts down.
        (&mut self.receiver).await.unwrap_or(WaitOutcome::Replan)
    }
}

impl Drop for QueuedCall<'_> {
    fn drop(&mut self) {
        self.state.with_queues(|queues| {
            let longest =
                queues.blocked.longest(self.request, &self.blocked_before, self.state.clock.now());
            *self.held_by = longest.or(self.held_by.take());
            queues.unregister(self.id, self.request);
            if !self.receiver.is_terminated() {
                queues.edit(&self.request.queue, |queue| queue.remove(self.id));
            }
        });
    }
}

/// The task of the queue of `scope`.
async fn serve(state: LocalArc<PartitionState<Permit>>, scope: Scope, notify: Arc<Notify>) {
    let mut round_trip = Duration::ZERO;
    loop {
        let (now, max_batch) = (state.clock.now(), state.store.max_batch());
        let action = state.with_queues(|queues| {
            if let Some(until) = queues.suspended_until(now) {
                return Some(NextAction::SleepUntil(until));
            }
            if queues.by_scope.get(&scope)?.waiters.is_empty() {
                queues.by_scope.remove(&scope);
            }
            queues.edit(&scope, |queue| queue.next_action(max_batch, now))
        });
        match action {
            None => return,
            Some(NextAction::Try(batch)) => {
                try_batch(&state, &scope, &batch, round_trip).await;
                round_trip = (state.clock.now() - now).min(MAX_ROUND_TRIP);
            }
            Some(NextAction::SleepUntil(until)) if until <= now => {}
            Some(NextAction::SleepUntil(until)) => tokio::select! {
                () = notify.notified() => {}
                () = state.clock.sleep_until(until) => {}
            },
        }
        tokio::task::consume_budget().await;
    }
}

/// Puts `batch` to the store, and tells the queue and the calls what came of it. `round_trip` is
/// how long the last batch took.
async fn try_batch(
    state: &LocalArc<PartitionState<Permit>>,
    scope: &Scope,
    batch: &[Candidate],
    round_trip: Duration,
) {
    let asked_at = state.clock.now();
    let (mut calls, mut learnings, mut answers) = (Vec::new(), Vec::new(), Vec::new());
    for candidate in batch {
        // A call that cannot be put to the store ends the batch, and is answered once it comes first.
        let answer = match learning::prepare(state, &candidate.store_request()) {
            Prepared::Ready(request, learning) => {
                calls.push(WaitingCall { request, max_wait: candidate.deadline - asked_at });
                learnings.push(learning);
                continue;
            }
            Prepared::Held(availability) => StoreAnswer::Blocked(availability),
            Prepared::Moved => StoreAnswer::Final(WaitOutcome::Replan),
        };
        answers.extend(calls.is_empty().then_some((candidate, answer)));
        break;
    }
    let decisions = match calls.is_empty() {
        true => Ok(Vec::new()),
        false => state.store.take_in_order(&calls, round_trip).await,
    };
    let now = state.clock.now();
    let answer = |Decision { index, outcome, delay }| {
        let request: &Arc<BudgetRequest> = &batch[index].request;
        let answer = match outcome {
            TakeOutcome::Granted(grant) => {
                let learning = Option::take(&mut learnings[index]);
                let admitted = if learning.is_some() { &calls[index].request } else { request };
                let permit = Permit::new(state.clone(), admitted.clone(), grant, asked_at);
                let permit = permit.learning(learning, true);
                StoreAnswer::Final(WaitOutcome::Admitted(permit, delay))
            }
            TakeOutcome::Blocked(availability) if availability.is_clear(request) => {
                let error = StoreError("the store refused the call without a cause".into());
                StoreAnswer::Final(WaitOutcome::Failed(error))
            }
            TakeOutcome::Blocked(availability) => StoreAnswer::Blocked(availability),
        };
        (&batch[index], answer)
    };
    match decisions {
        Ok(decisions) => answers.extend(decisions.into_iter().map(answer)),
        Err(error) => answers.push((&batch[0], StoreAnswer::Final(WaitOutcome::Failed(error)))),
    }
    let outcomes = state.with_queues(|queues| {
        for (Candidate { request, .. }, answer) in &answers {
            let block = match answer {
                StoreAnswer::Blocked(availability) => availability.block(request),
                StoreAnswer::Final(_) => None,
            };
            queues.note_answer(request, block.map(|it| it.resource), now);
        }
        queues.edit(scope, |queue| queue.finish_batch(answers.drain(..), asked_at, now))
    });
    drop(learnings);
    // This must be outside the lock. If a call has left, its permit is dropped here, which gives its
    // units back and takes the lock to wake this queue.
    for (sender, outcome) in outcomes.into_iter().flatten() {
        if let Some(sender) = sender {
            let _ = sender.send(outcome);
        }
    }
}
