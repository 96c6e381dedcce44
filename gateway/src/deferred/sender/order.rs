//! Keeps a backlog's calls in order.
//!
//! Calls that are admitted together also connect, and are marked as running, at the same time. So
//! each one waits at those points for the calls ahead of it.

use std::sync::Arc;
use std::time::Duration;

use outpace_admission::Admission;
use outpace_core::model::{Amount, BudgetRequest, Kind};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

/// Calls that leave together on several connections can arrive in any order. So where there is time
/// to spare, a call waits up to this long for the reply to the one before it.
const WAIT_FOR_PREVIOUS_REPLY: Duration = Duration::from_millis(20);
/// There is time to spare if the limits space calls at least this far apart.
const SLOW_GAP: Duration = Duration::from_millis(50);
/// A call that is admitted out of turn may hold budget that an earlier call needs. So it gives up
/// its admission if those ahead have not been admitted within this long.
const WAIT_FOR_EARLIER_ADMISSIONS: Duration = Duration::from_millis(250);

/// How far a call has come. Each token is cancelled when the call passes that point, and the first
/// three also when it gives up.
#[derive(Default)]
pub struct Progress {
    pub admitted: CancellationToken,
    /// From here on the store may have the call as running, so it can no longer be withdrawn.
    pub committed: CancellationToken,
    pub sent: CancellationToken,
    pub answered: CancellationToken,
    /// The window cancels this to take the call out of the queue.
    pub withdraw: CancellationToken,
}

/// What a backlog's calls share. It outlives a window, since calls in flight do.
#[derive(Default)]
pub struct BacklogOrder {
    /// Under `concurrency: 1`, a call holds this until its result is stored.
    one_at_a_time: Arc<Mutex<()>>,
    /// Signals that a call which was sent has gone back to waiting, ahead of those in the window.
    pub requeues: watch::Sender<()>,
}

/// One call's position in its backlog.
pub struct Position {
    pub progress: Arc<Progress>,
    pub backlog: Arc<BacklogOrder>,
    /// [`BacklogOrder::requeues`], subscribed to before the call was read from the store.
    pub requeues: watch::Receiver<()>,
    /// The calls that go before it, the nearest last.
    pub ahead: Vec<Arc<Progress>>,
    pub is_backlog_short: bool,
    /// The lock on [`BacklogOrder::one_at_a_time`], once the call has it.
    pub exclusive: Option<OwnedMutexGuard<()>>,
}

/// The conditions under which an admitted call may still be sent.
pub struct SendConditions {
    /// The call's limits were charged on the assumption that it is sent by then.
    deadline: Instant,
    pause_or_policy_changes: watch::Receiver<()>,
    is_one_at_a_time: bool,
    waits_for_previous_reply: bool,
}

impl Position {
    pub fn admitted(&self, request: &BudgetRequest, admission: &Admission) -> SendConditions {
        self.progress.admitted.cancel();
        SendConditions {
            deadline: Instant::now() + request.counted_within.saturating_sub(request.margin),
            pause_or_policy_changes: admission.pause_or_policy_changes(&request.partition),
            is_one_at_a_time: request.claims.iter().map(|claim| &claim.limit).any(|limit| {
                limit.enforce && limit.kind == Kind::Concurrency && limit.capacity == Amount::ONE
            }),
            waits_for_previous_reply: self.is_backlog_short
                || request.steady_gap() >= Some(SLOW_GAP),
        }
    }

    /// Waits for the calls ahead, and returns whether this one may then be marked as running.
    pub async fn commit(&mut self, conditions: &SendConditions) -> bool {
        let has_changed = |signal: &watch::Receiver<()>| signal.has_changed().unwrap_or(true);
        let waited = timeout_at(conditions.deadline, self.wait_for_turn(conditions)).await;
        let may_go = waited == Ok(Some(()))
            && !has_changed(&self.requeues)
            // While it waited for the calls ahead, one of them may have drawn a throttle.
            && (self.ahead.is_empty() || !has_changed(&conditions.pause_or_policy_changes))
            && !self.progress.withdraw.is_cancelled();
        if may_go {
            self.progress.committed.cancel();
        }
        may_go
    }

    /// Returns once all the calls ahead have been sent. The request must be written next.
    pub async fn ready_to_send(&self) {
        self.all_ahead_are(|call| &call.sent).await;
        self.progress.sent.cancel();
    }

    async fn wait_for_turn(&mut self, conditions: &SendConditions) -> Option<()> {
        let all_admitted = self.all_ahead_are(|call| &call.admitted);
        timeout(WAIT_FOR_EARLIER_ADMISSIONS, all_admitted).await.ok()?;
        self.all_ahead_are(|call| &call.committed).await;
        if conditions.is_one_at_a_time {
            self.exclusive = Some(self.backlog.one_at_a_time.clone().lock_owned().await);
        } else if let Some(previous) = self.ahead.last()
            && conditions.waits_for_previous_reply
        {
            previous.sent.cancelled().await;
            let _ = timeout(WAIT_FOR_PREVIOUS_REPLY, previous.answered.cancelled()).await;
        }
        Some(())
    }

    async fn all_ahead_are(&self, point: fn(&Progress) -> &CancellationToken) {
        for ahead in &self.ahead {
            point(ahead).cancelled().await;
        }
    }
}

impl Progress {
    /// Returns if the window withdraws the call while that is still possible.
    pub async fn withdrawn(&self) {
        self.withdraw.cancelled().await;
        if self.committed.is_cancelled() {
            std::future::pending().await
        }
    }
}
