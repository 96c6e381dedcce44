//! One scope's queue, and the task with the one timer that serves it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::Permit;
use super::room::Room;
use outpace_core::budget::{Block, Candidate, Queue, Resource, Ticket};
use outpace_core::model::{BudgetRequest, Handle, Reason, Scope, Time};
use outpace_store::{StoreError, TakeOutcome};

/// How long past its deadline a call may stay while the task is busy trying others.
const OVERDUE: Duration = Duration::from_millis(50);

pub struct Line {
    pub queue: Queue<oneshot::Sender<Turn>>,
    notify: Arc<Notify>,
    /// The task has tried every call that could go.
    settled: bool,
    /// What the store is being asked about, and whether that has changed since.
    asking: Option<(Arc<BudgetRequest>, bool)>,
}

pub enum Turn {
    Admitted(Box<Permit>),
    Refused(Reason),
    Failed(StoreError),
    Replan,
}

enum Step {
    Try(Candidate),
    Sleep(Time),
}

pub fn start(room: Arc<Room>, scope: Scope) -> Line {
    let notify = Arc::new(Notify::new());
    tokio::spawn(serve(room.into(), scope, notify.clone()));
    Line { queue: Queue::default(), notify, settled: false, asking: None }
}

impl Line {
    pub fn contests(&self, request: &BudgetRequest) -> bool {
        !self.queue.is_empty() && (!self.settled || self.queue.contests(request))
    }

    pub fn wake(&mut self) {
        self.settled = false;
        self.notify.notify_one();
    }

    pub fn leave(&mut self, ticket: Ticket) -> Option<oneshot::Sender<Turn>> {
        self.wake();
        self.queue.remove(ticket)
    }

    pub fn drain(&mut self) -> Vec<oneshot::Sender<Turn>> {
        self.wake();
        self.queue.drain()
    }

    pub fn unblock(&mut self, changed: impl Fn(&Resource) -> bool) {
        if let Some((request, stale)) = &mut self.asking {
            *stale |= Resource::all_of(request).any(|resource| changed(&resource));
        }
        if self.queue.unblock(|blocked_on, _| changed(blocked_on)) {
            self.wake();
        }
    }

    pub fn reconsider(&mut self, gate: &Resource) {
        self.unblock(|resource| resource == gate);
        if self.queue.unblock(|_, needs| needs.access_to(gate).is_some()) {
            self.wake();
        }
    }

    fn step(&mut self, now: Time) -> Step {
        if let Some(candidate) = self.queue.next(now) {
            self.settled = false;
            self.asking = Some((candidate.request.clone(), false));
            return Step::Try(candidate);
        }
        let expired = self.queue.expire(now);
        // Calls that an expired one held up get their turn before anything sleeps.
        self.settled = expired.is_empty();
        refuse(expired, Reason::Deadline);
        Step::Sleep(if self.settled { self.queue.wake_at() } else { now })
    }

    fn blocked(&mut self, candidate: &Candidate, block: &Block, now: Time) {
        let doomed = self.queue.blocked(candidate, block, now);
        refuse(doomed, block.reason);
        // While the store is asked without a break, time must still run out for those who wait.
        refuse(self.queue.expire(now - OVERDUE), Reason::Deadline);
        if self.asking.take().is_some_and(|(_, stale)| stale) {
            self.queue.unblock(|blocked_on, _| *blocked_on == block.resource);
        }
    }
}

async fn serve(room: Handle<Room>, scope: Scope, notify: Arc<Notify>) {
    loop {
        let now = room.clock.now();
        let step = room.with_lines(|lines| {
            if let Some(until) = lines.regrouping(now) {
                return Some(Step::Sleep(until));
            }
            let step =
                lines.edit(&scope, |line| (!line.queue.is_empty()).then(|| line.step(now)))?;
            if step.is_none() {
                lines.by_scope.remove(&scope);
            }
            step
        });
        match step {
            None => return,
            Some(Step::Try(candidate)) => try_call(&room, &scope, candidate).await,
            Some(Step::Sleep(until)) if until <= now => {}
            Some(Step::Sleep(until)) => tokio::select! {
                () = notify.notified() => {}
                () = room.clock.sleep_until(until) => {}
            },
        }
        tokio::task::consume_budget().await;
    }
}

async fn try_call(room: &Handle<Room>, scope: &Scope, candidate: Candidate) {
    let asked = room.clock.now();
    let verdict =
        room.store.take_waiting(&candidate.restricted_ask(), candidate.deadline - asked).await;
    let now = room.clock.now();
    let turn = match verdict {
        Ok(TakeOutcome::Granted(grant)) => {
            let permit = Permit::new(room.clone(), candidate.request.clone(), grant, asked);
            Turn::Admitted(Box::new(permit))
        }
        Ok(TakeOutcome::Blocked(availability)) => match availability.block(&candidate.request) {
            Some(block) => {
                let note = |line: &mut Line| line.blocked(&candidate, &block, now);
                room.with_lines(|lines| lines.edit(scope, note));
                return;
            }
            None => Turn::Failed(StoreError("the store refused the call without a cause".into())),
        },
        Err(error) => Turn::Failed(error),
    };
    let waiter = room.with_lines(|lines| {
        lines.edit(scope, |line| {
            line.asking = None;
            let waiter = line.queue.admitted(&candidate);
            refuse(line.queue.expire(now - OVERDUE), Reason::Deadline);
            waiter
        })
    });
    // Outside the lock: a permit that nobody takes gives its units back, which wakes this line.
    if let Some(waiter) = waiter.flatten() {
        let _ = waiter.send(turn);
    }
}

fn refuse(waiters: Vec<oneshot::Sender<Turn>>, reason: Reason) {
    for waiter in waiters {
        let _ = waiter.send(Turn::Refused(reason));
    }
}
