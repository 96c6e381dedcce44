//! One scope's queue, with the state of the task that serves it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Availability, Candidate, Queue, Resource, WaiterId};
use outpace_core::model::{BudgetRequest, Reason, Time};
use outpace_store::StoreError;
use tokio::sync::{Notify, oneshot};

/// How long past its deadline a call may stay queued while the task is busy trying other calls.
const DEADLINE_GRACE: Duration = Duration::from_millis(50);

/// `P` is always `Permit`. It is a parameter because a permit refers back to its partition's
/// queues, and so their modules need not import each other.
pub struct ScopeQueue<P> {
    pub waiters: Queue<OutcomeSender<P>>,
    /// Wakes the task.
    notify: Arc<Notify>,
    /// The task has tried every call that could go, so each waiter is blocked or behind a block.
    all_tried: bool,
    pending: Option<PendingBatch>,
}

/// The batch that the store is being asked about. A block in its reply may already be out of date,
/// so the changes that come meanwhile are applied again after the reply.
#[derive(Default)]
struct PendingBatch {
    requests: Vec<Arc<BudgetRequest>>,
    unblocked: HashSet<Resource>,
    changed_pauses: HashSet<Resource>,
}

pub type OutcomeSender<P> = oneshot::Sender<WaitOutcome<P>>;

/// How a call's wait ends.
pub enum WaitOutcome<P> {
    /// With how long the call must still wait for its turn under a rate.
    Admitted(Box<P>, Duration),
    Refused(Reason),
    Failed(StoreError),
    Replan,
}

/// What the queue's task is to do next.
pub enum NextAction {
    Try(Vec<Candidate>),
    SleepUntil(Time),
}

/// What the store said of one call.
pub enum StoreAnswer<P> {
    Blocked(Availability),
    /// It admitted the call, or failed.
    Final(WaitOutcome<P>),
}

impl<P> ScopeQueue<P> {
    pub fn new(notify: Arc<Notify>) -> ScopeQueue<P> {
        ScopeQueue { waiters: Queue::default(), notify, all_tried: false, pending: None }
    }

    /// Whether `request` may need what a waiter needs. Until every waiter has been tried, nobody
    /// knows what blocks them, so any request counts.
    pub fn competes_with(&self, request: &BudgetRequest) -> bool {
        !self.waiters.is_empty() && (!self.all_tried || self.waiters.competes_with(request))
    }

    pub fn wake(&mut self) {
        self.all_tried = false;
        self.notify.notify_one();
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<OutcomeSender<P>> {
        self.wake();
        self.waiters.remove(id)
    }

    pub fn drain(&mut self) -> Vec<OutcomeSender<P>> {
        self.wake();
        self.waiters.drain()
    }

    /// Has the calls that are blocked on `resource` tried again.
    pub fn unblock(&mut self, resource: &Resource) {
        if let Some(pending) = &mut self.pending {
            pending.unblocked.insert(resource.clone());
        }
        if self.waiters.unblock(resource) {
            self.wake();
        }
    }

    /// Has the calls that are blocked on any `changed` resource tried again.
    pub fn unblock_all(&mut self, changed: impl Fn(&Resource) -> bool) {
        if let Some(PendingBatch { requests, unblocked, .. }) = &mut self.pending {
            unblocked.extend(requests.iter().flat_map(|it| Resource::all_of(it)).filter(&changed));
        }
        if self.waiters.unblock_all(changed) {
            self.wake();
        }
    }

    /// See [`Queue::pause_changed`].
    pub fn pause_changed(&mut self, pause: &Resource) {
        if let Some(pending) = &mut self.pending {
            pending.changed_pauses.insert(pause.clone());
        }
        if self.waiters.pause_changed(pause) {
            self.wake();
        }
    }

    pub fn next_action(&mut self, max_batch: usize, now: Time) -> NextAction {
        let batch = self.waiters.next_batch(max_batch, now);
        if !batch.is_empty() {
            self.all_tried = false;
            let requests = batch.iter().map(|candidate| candidate.request.clone()).collect();
            self.pending = Some(PendingBatch { requests, ..PendingBatch::default() });
            return NextAction::Try(batch);
        }
        let expired = self.waiters.expire(now);
        // An expired call may have held up others. Those must be tried before the task sleeps.
        self.all_tried = expired.is_empty();
        refuse(expired, Reason::Deadline);
        NextAction::SleepUntil(if self.all_tried { self.waiters.wake_at() } else { now })
    }

    /// Takes the store's answers to the batch that it was given at `asked_at`. Returns the outcomes
    /// to send, each with its call's sender unless the call has left meanwhile.
    pub fn finish_batch<'a>(
        &mut self,
        answers: impl Iterator<Item = (&'a Candidate, StoreAnswer<P>)>,
        asked_at: Time,
        now: Time,
    ) -> Vec<(Option<OutcomeSender<P>>, WaitOutcome<P>)> {
        let mut outcomes = Vec::new();
        for (candidate, answer) in answers {
            match answer {
                StoreAnswer::Final(outcome) => {
                    outcomes.push((self.waiters.take_turn(candidate), outcome))
                }
                StoreAnswer::Blocked(availability) => {
                    let refused =
                        self.waiters.mark_blocked(candidate, &availability, asked_at, now);
                    refused.into_iter().for_each(|(sender, reason)| refuse([sender], reason));
                }
            }
        }
        // `next_action` checks deadlines only when there is no call to try. On a busy queue that
        // may never happen.
        refuse(self.waiters.expire(now - DEADLINE_GRACE), Reason::Deadline);
        let pending = self.pending.take().unwrap_or_default();
        pending.unblocked.iter().for_each(|resource| self.unblock(resource));
        pending.changed_pauses.iter().for_each(|pause| self.pause_changed(pause));
        outcomes
    }
}

pub fn refuse<P>(senders: impl IntoIterator<Item = OutcomeSender<P>>, reason: Reason) {
    for sender in senders {
        let _ = sender.send(WaitOutcome::Refused(reason));
    }
}
