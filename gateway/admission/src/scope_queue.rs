//! One scope's queue, with the state of the task that serves it.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Block, Candidate, Queue, Resource, WaiterId};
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
    /// The request that the store is being asked about, and whether one of its resources has
    /// changed since. If so, a block in the store's reply may already be out of date.
    pending: Option<(Arc<BudgetRequest>, bool)>,
}

pub type OutcomeSender<P> = oneshot::Sender<WaitOutcome<P>>;

/// How a call's wait ends.
pub enum WaitOutcome<P> {
    Admitted(Box<P>),
    Refused(Reason),
    Failed(StoreError),
    Replan,
}

/// What the queue's task is to do next.
pub enum NextAction {
    Try(Candidate),
    SleepUntil(Time),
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

    /// Has the calls that are blocked on a `changed` resource tried again.
    pub fn unblock(&mut self, changed: impl Fn(&Resource) -> bool) {
        if let Some((request, stale)) = &mut self.pending {
            *stale |= Resource::all_of(request).any(|resource| changed(&resource));
        }
        if self.waiters.unblock(|blocked_on, _| changed(blocked_on)) {
            self.wake();
        }
    }

    /// Has every call that needs `pause` tried again, whatever it is blocked on.
    pub fn pause_changed(&mut self, pause: &Resource) {
        self.unblock(|resource| resource == pause);
        if self.waiters.unblock(|_, needs| needs.access_to(pause).is_some()) {
            self.wake();
        }
    }

    pub fn next_action(&mut self, now: Time) -> NextAction {
        if let Some(candidate) = self.waiters.next(now) {
            self.all_tried = false;
            self.pending = Some((candidate.request.clone(), false));
            return NextAction::Try(candidate);
        }
        let expired = self.waiters.expire(now);
        // An expired call may have held up others. Those must be tried before the task sleeps.
        self.all_tried = expired.is_empty();
        refuse(expired, Reason::Deadline);
        NextAction::SleepUntil(if self.all_tried { self.waiters.wake_at() } else { now })
    }

    /// The store has blocked `candidate`.
    pub fn mark_blocked(&mut self, candidate: &Candidate, block: &Block, now: Time) {
        refuse(self.waiters.mark_blocked(candidate, block, now), block.reason);
        self.refuse_overdue(now);
        if self.pending.take().is_some_and(|(_, stale)| stale) {
            self.waiters.unblock(|blocked_on, _| *blocked_on == block.resource);
        }
    }

    /// The store has admitted `candidate`, or has failed. `None` if the call has left meanwhile.
    pub fn take_turn(&mut self, candidate: &Candidate, now: Time) -> Option<OutcomeSender<P>> {
        self.pending = None;
        let sender = self.waiters.take_turn(candidate);
        self.refuse_overdue(now);
        sender
    }

    /// [`ScopeQueue::next_action`] checks deadlines only when there is no call to try. On a busy
    /// queue that may never happen, so they are also checked after each reply from the store.
    fn refuse_overdue(&mut self, now: Time) {
        refuse(self.waiters.expire(now - DEADLINE_GRACE), Reason::Deadline);
    }
}

pub fn refuse<P>(senders: impl IntoIterator<Item = OutcomeSender<P>>, reason: Reason) {
    for sender in senders {
        let _ = sender.send(WaitOutcome::Refused(reason));
    }
}
