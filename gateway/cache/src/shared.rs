//! Shared misses. When equal calls miss the cache together, one of them, the leader, fetches the
//! reply and the others wait for it. Of 200 equal calls, the provider then receives one. The docs
//! and the metrics call the waiters followers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use outpace_core::model::{BudgetRequest, Priority, Time};
use tokio::sync::SetOnce;

use self::SharedResult::{Abandoned, Reply, Unshared};
use crate::directives::Directives;
use crate::entry::{CacheEntry, Reuse};
use crate::{CacheRequest, CacheStatus, CachedReply, ForwardReason};

/// Whether a call may wait for an equal one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Share,
    Alone,
}

/// A call that waits for the leader's reply.
pub struct FetchWaiter {
    pub(crate) fetch: Arc<SharedFetch>,
    pub(crate) reason: ForwardReason,
}

pub enum SharedOutcome {
    /// Serve the leader's reply.
    Reply(CachedReply),
    /// The leader's fetch does not serve this call. Repeat the lookup.
    LookUpAgain(Sharing),
}

/// Says whether the leader has been admitted. While it is still queued, an equal call of higher
/// priority takes over as the leader. Once it is admitted, taking over would gain nothing.
#[derive(Clone)]
pub struct AdmittedFlag(pub(crate) Arc<SharedFetch>);

/// The state that a leader shares with its waiters.
pub(crate) struct SharedFetch {
    priority: Priority,
    /// The shard's count of writes at the leader's lookup.
    pub writes: u64,
    admitted: AtomicBool,
    needs: OnceLock<Arc<BudgetRequest>>,
    result: SetOnce<SharedResult>,
}

pub(crate) enum SharedResult {
    Reply(Arc<CacheEntry>),
    /// The leader hung up, or was refused, throttled or outranked. One waiter becomes the leader.
    Abandoned,
    /// The reply cannot be shared, or the provider failed. Each waiter goes to the provider itself.
    Unshared,
}

impl FetchWaiter {
    pub async fn finished(&self) {
        self.fetch.result.wait().await;
    }

    /// Whether the leader is past the queue, so that the provider is working on its reply.
    pub fn is_leader_admitted(&self) -> bool {
        self.fetch.admitted.load(Ordering::Relaxed)
    }

    /// What the leader asks of its limits, unless it is past the queue.
    pub fn leader_waiting_for(&self) -> Option<&BudgetRequest> {
        self.fetch.needs.get().filter(|_| !self.is_leader_admitted()).map(Arc::as_ref)
    }

    /// What the call is to do, once the leader has finished or the time for waiting is over.
    pub fn outcome(self, request: &CacheRequest<'_>, now: Time) -> SharedOutcome {
        let (rule, arrived) = (request.rule, request.arrived);
        let is_fresh = |entry: &CacheEntry| {
            let requested = Directives::of_request(request.headers);
            entry.reuse(rule, &requested, arrived.max(entry.sent)) == Reuse::Yes
        };
        SharedOutcome::LookUpAgain(match self.fetch.result.get() {
            Some(Abandoned) => Sharing::Share,
            Some(Unshared) | None => Sharing::Alone,
            Some(Reply(entry)) if !entry.vary.matches(request.headers) => Sharing::Share,
            // `revalidate` promises that a call sees every write that ended before it arrived.
            // Only a request that was sent after its arrival can keep that promise.
            Some(Reply(entry)) if rule.revalidate && entry.sent <= arrived => Sharing::Share,
            Some(Reply(entry)) if !rule.revalidate && !is_fresh(entry) => Sharing::Alone,
            Some(Reply(entry)) => {
                let status = CacheStatus::Collapsed(self.reason);
                return SharedOutcome::Reply(entry.reply(request, status, now));
            }
        })
    }
}

impl AdmittedFlag {
    pub fn set_needs(&self, needs: &Arc<BudgetRequest>) {
        self.0.needs.get_or_init(|| needs.clone());
    }

    /// Set this to `false` again when the leader goes back into the queue for another attempt.
    pub fn set(&self, admitted: bool) {
        self.0.admitted.store(admitted, Ordering::Relaxed);
    }
}

impl SharedFetch {
    pub fn new(priority: Priority, writes: u64) -> SharedFetch {
        let (admitted, needs, result) = Default::default();
        SharedFetch { priority, writes, admitted, needs, result }
    }

    /// Whether an equal call of `priority` should take over as the leader, and not wait.
    pub fn is_outranked_by(&self, priority: Priority) -> bool {
        priority > self.priority && !self.admitted.load(Ordering::Relaxed)
    }

    /// Wakes the waiters. Only the first result counts.
    pub fn finish(&self, result: SharedResult) {
        self.result.set(result).ok();
    }
}
