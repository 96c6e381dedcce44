//! Waiting in a queue: a call's side of it, and the task that serves the queue.
//!
//! Each queue has one task and one timer, however many calls wait. The task starts with the first
//! waiter and ends when the queue is empty.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outpace_core::budget::{Candidate, WaiterId};
use outpace_core::model::{BudgetRequest, LocalArc, Reason, Scope, Time};
use outpace_store::{StoreError, TakeOutcome};
use tokio::sync::{Notify, oneshot};

use crate::partition::PartitionState;
use crate::permit::Permit;
use crate::scope_queue::{NextAction, ScopeQueue, WaitOutcome, refuse};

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
    scope: &'a Scope,
    id: WaiterId,
    receiver: oneshot::Receiver<WaitOutcome<Permit>>,
}

impl<'a> QueuedCall<'a> {
    pub fn join(
        state: &'a LocalArc<PartitionState<Permit>>,
        request: &'a Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> QueuedCall<'a> {
        let serial = state.next_serial.fetch_add(1, Ordering::Relaxed);
        let (id, scope) = (WaiterId { arrived: options.arrived, serial }, &request.queue);
        let (sender, receiver) = oneshot::channel();
        let shed = state.with_queues(|queues| {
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
            queues.mark_replanned(id.arrived);
            queues.shed(options.max_queue)
        });
        refuse(shed, Reason::QueueFull);
        QueuedCall { state, scope, id, receiver }
    }

    pub async fn outcome(mut self) -> WaitOutcome<Permit> {
        // The sender is dropped unused only when the runtime shuts down.
        (&mut self.receiver).await.unwrap_or(WaitOutcome::Replan)
    }
}

impl Drop for QueuedCall<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() {
            self.state.with_queues(|queues| queues.edit(self.scope, |queue| queue.remove(self.id)));
        }
    }
}

/// The task of the queue of `scope`.
async fn serve(state: LocalArc<PartitionState<Permit>>, scope: Scope, notify: Arc<Notify>) {
    loop {
        let now = state.clock.now();
        let action = state.with_queues(|queues| {
            if let Some(until) = queues.suspended_until(now) {
                return Some(NextAction::SleepUntil(until));
            }
            if queues.by_scope.get(&scope)?.waiters.is_empty() {
                queues.by_scope.remove(&scope);
            }
            queues.edit(&scope, |queue| queue.next_action(now))
        });
        match action {
            None => return,
            Some(NextAction::Try(candidate)) => try_call(&state, &scope, candidate).await,
            Some(NextAction::SleepUntil(until)) if until <= now => {}
            Some(NextAction::SleepUntil(until)) => tokio::select! {
                () = notify.notified() => {}
                () = state.clock.sleep_until(until) => {}
            },
        }
        tokio::task::consume_budget().await;
    }
}

/// Puts `candidate` to the store, and tells the queue and the call what came of it.
async fn try_call(state: &LocalArc<PartitionState<Permit>>, scope: &Scope, candidate: Candidate) {
    let requested_at = state.clock.now();
    let max_wait = candidate.deadline - requested_at;
    let taken = state.store.take_waiting(&candidate.store_request(), max_wait).await;
    let now = state.clock.now();
    let outcome = match taken {
        Ok(TakeOutcome::Granted(grant)) => {
            let permit = Permit::new(state.clone(), candidate.request.clone(), grant, requested_at);
            WaitOutcome::Admitted(Box::new(permit))
        }
        Ok(TakeOutcome::Blocked(availability)) => {
            if let Some(block) = availability.block(&candidate.request) {
                let mark = |queue: &mut ScopeQueue<_>| queue.mark_blocked(&candidate, &block, now);
                state.with_queues(|queues| queues.edit(scope, mark));
                return;
            }
            WaitOutcome::Failed(StoreError("the store refused the call without a cause".into()))
        }
        Err(error) => WaitOutcome::Failed(error),
    };
    let sender = state.with_queues(|all| all.edit(scope, |it| it.take_turn(&candidate, now))?);
    // This must be outside the lock. If the call has left, its permit is dropped here, which gives
    // its units back and takes the lock to wake this queue.
    if let Some(sender) = sender {
        let _ = sender.send(outcome);
    }
}
