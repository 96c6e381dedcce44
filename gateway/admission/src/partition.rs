//! One partition's calls on this node: the queues of those that wait, and counts of the others.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::budget::{Resource, WaiterId};
use outpace_core::model::{BudgetRequest, Scope, Time};
use outpace_store::Store;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::blocked_time::BlockedTimes;
use crate::scope_queue::{OutcomeSender, ScopeQueue, WaitOutcome};
use crate::traffic::Traffic;

/// The longest that the queues wait for calls to return after a reload. Some never do, as when the
/// new policy denies them.
const REPLAN_TIMEOUT: Duration = Duration::from_millis(500);

/// For `P`, see [`ScopeQueue`].
pub struct PartitionState<P> {
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    queues: Mutex<Queues<P>>,
    /// While this is false, no call waits or is being replanned, and calls skip the lock on
    /// `queues`.
    pub has_queues: AtomicBool,
    /// For the id of the next waiter.
    pub next_serial: AtomicU64,
    /// Counts reloads.
    pub replans: AtomicU64,
    pub traffic: Traffic,
    /// Signals a change of a pause or of the policy to calls that are in no queue.
    pub pause_or_policy_changes: watch::Sender<()>,
    /// Is told when a top-level budget gets room, since calls wait for those in every partition.
    pub on_shared_freed: OnFreed,
}

pub type OnFreed = Box<dyn Fn(Option<Resource>) + Send + Sync>;

pub struct Queues<P> {
    pub by_scope: HashMap<Scope, ScopeQueue<P>>,
    /// How many live calls wait in all the queues.
    live: usize,
    /// The queues in which live calls wait, by their [`Length`].
    by_length: BTreeSet<(Length, Scope)>,
    /// For each resource, the queues in which calls need it, and how many do.
    needed_in: HashMap<Resource, HashMap<Scope, usize>>,
    pub blocked: BlockedTimes,
    /// The live calls that wait.
    arrivals: BTreeSet<WaiterId>,
    /// The calls that a reload took out of the queues to be matched against the new policy, counted
    /// by their time of arrival. They return in any order. So that they keep their old order, no
    /// call is served until all have returned or `replan_deadline` has passed.
    replanning: HashMap<Time, usize>,
    replan_deadline: Time,
}

/// How many live calls wait in a queue, and then [`outpace_core::budget::Queue::most_crowded`].
type Length = (usize, (usize, WaiterId));

/// How busy a partition is on this node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_flight: usize,
    pub calls_per_second: f64,
    pub waiting: usize,
    /// How long ago the oldest waiting call arrived.
    pub oldest: Duration,
}

/// One caller's waiting calls on one account.
#[derive(Clone, Debug)]
pub struct Waiting {
    /// The call that has waited longest.
    pub first: Arc<BudgetRequest>,
    pub count: usize,
    /// How long ago `first` arrived.
    pub oldest: Duration,
}

impl<P> PartitionState<P> {
    pub fn new(store: Arc<dyn Store>, clock: Clock, on_shared_freed: OnFreed) -> PartitionState<P> {
        let queues = Queues {
            by_scope: HashMap::new(),
            live: 0,
            by_length: BTreeSet::new(),
            needed_in: HashMap::new(),
            blocked: BlockedTimes::default(),
            arrivals: BTreeSet::new(),
            replanning: HashMap::new(),
            replan_deadline: Time::ZERO,
        };
        PartitionState {
            store,
            clock,
            queues: queues.into(),
            has_queues: AtomicBool::new(false),
            next_serial: AtomicU64::new(0),
            replans: AtomicU64::new(0),
            traffic: Traffic::default(),
            on_shared_freed,
            pause_or_policy_changes: watch::Sender::new(()),
        }
    }

    pub fn with_queues<R>(&self, change: impl FnOnce(&mut Queues<P>) -> R) -> R {
        let mut queues = self.queues.lock();
        let result = change(&mut queues);
        let is_idle = queues.by_scope.is_empty() && queues.replanning.is_empty();
        self.has_queues.store(!is_idle, Ordering::SeqCst);
        result
    }

    /// As [`PartitionState::with_queues`], but takes no lock and returns `None` if there are none.
    pub fn if_queues<R>(&self, change: impl FnOnce(&mut Queues<P>) -> R) -> Option<R> {
        self.has_queues.load(Ordering::SeqCst).then(|| self.with_queues(change))
    }

    /// Whether admitting `request` now could take budget that a waiting call should get first.
    pub fn must_queue(&self, request: &BudgetRequest) -> bool {
        let competes = |queues: &mut Queues<P>| {
            queues.suspended_until(self.clock.now()).is_some()
                || queues.by_scope.get(&request.queue).is_some_and(|it| it.competes_with(request))
        };
        self.if_queues(competes).unwrap_or(false)
    }

    pub fn live_waiters(&self) -> usize {
        self.queues.lock().live
    }

    /// Has the calls that are blocked on one of the `changed` resources tried again.
    pub fn unblock(&self, changed: impl IntoIterator<Item = Resource>) {
        self.if_queues(|queues| {
            changed.into_iter().for_each(|it| queues.each_needing(&it, ScopeQueue::unblock))
        });
    }

    /// As [`PartitionState::unblock`], where the resources cannot be listed. It looks at every queue.
    pub fn unblock_all(&self, changed: impl Fn(&Resource) -> bool) {
        self.if_queues(|all| all.by_scope.values_mut().for_each(|it| it.unblock_all(&changed)));
    }

    /// Has calls that need `scope` tried again, even if they are blocked on a limit. If the scope
    /// is now paused past a call's deadline, that call is then refused at once.
    pub fn pause_changed(&self, scope: &Scope) {
        self.pause_or_policy_changes.send_replace(());
        let pause = Resource::Pause(scope.clone());
        self.if_queues(|queues| queues.each_needing(&pause, ScopeQueue::pause_changed));
    }

    /// Empties the queues, and tells each call to match itself against the new policy.
    pub fn replan(&self) {
        self.replans.fetch_add(1, Ordering::SeqCst);
        self.pause_or_policy_changes.send_replace(());
        let senders: Vec<_> = self.with_queues(|queues| {
            queues.live = 0;
            queues.by_length.clear();
            for (id, _) in queues.by_scope.values().flat_map(|queue| queue.waiters.waiting()) {
                *queues.replanning.entry(id.arrived).or_default() += 1;
                queues.replan_deadline = self.clock.now() + REPLAN_TIMEOUT;
            }
            queues.by_scope.values_mut().flat_map(ScopeQueue::drain).collect()
        });
        for sender in senders {
            let _ = sender.send(WaitOutcome::Replan);
        }
    }

    pub fn load(&self) -> Load {
        let (now, in_flight) = (self.clock.now(), self.traffic.in_flight());
        let (calls_per_second, queues) = (self.traffic.rate(now), self.queues.lock());
        let oldest = queues.arrivals.first().map(|id| now - id.arrived).unwrap_or_default();
        Load { in_flight, calls_per_second, waiting: queues.live, oldest }
    }

    /// The live calls in the queues in which some call needs one of the request's limits.
    pub fn live_requests(&self, request: &BudgetRequest) -> Vec<Arc<BudgetRequest>> {
        let queues = self.queues.lock();
        let needing =
            request.claims.iter().filter_map(|it| queues.needed_in.get(&Resource::limit(it)));
        let scopes: BTreeSet<_> = needing.flat_map(HashMap::keys).collect();
        let all = scopes
            .into_iter()
            .filter_map(|it| queues.by_scope.get(it))
            .flat_map(|it| it.waiters.waiting());
        all.map(|(_, request)| request).filter(|it| !it.is_deferred()).cloned().collect()
    }

    pub fn waiting(&self) -> Vec<Waiting> {
        let now = self.clock.now();
        let queues = self.queues.lock();
        let mut found = HashMap::new();
        let all = queues.by_scope.values().flat_map(|queue| queue.waiters.waiting());
        for (id, request) in all.filter(|(_, request)| !request.is_deferred()) {
            let new = || Waiting { first: request.clone(), count: 0, oldest: Duration::ZERO };
            let own = found.entry((request.account_scope(), &request.caller)).or_insert_with(new);
            own.count += 1;
            if now - id.arrived > own.oldest {
                (own.oldest, own.first) = (now - id.arrived, request.clone());
            }
        }
        found.into_values().collect()
    }
}

impl<P> Queues<P> {
    /// Changes the queue of `scope`, if there is one. Whatever adds or removes a waiter must go
    /// through here, to keep `live` and `by_length` right.
    pub fn edit<R>(&mut self, scope: &Scope, f: impl FnOnce(&mut ScopeQueue<P>) -> R) -> Option<R> {
        let queue = self.by_scope.get_mut(scope)?;
        let length = |it: &ScopeQueue<P>| Some((it.waiters.live(), it.waiters.most_crowded()?));
        let before = length(queue);
        let result = f(queue);
        let after = length(queue);
        if before != after {
            if let Some(before) = before {
                self.live -= before.0;
                self.by_length.remove(&(before, scope.clone()));
            }
            if let Some(after) = after {
                self.live += after.0;
                self.by_length.insert((after, scope.clone()));
            }
        }
        Some(result)
    }

    /// Notes a call that has joined its queue, until [`Queues::unregister`].
    pub fn register(&mut self, id: WaiterId, request: &BudgetRequest) {
        self.arrivals.extend((!request.is_deferred()).then_some(id));
        for resource in Resource::all_of(request) {
            let queues = self.needed_in.entry(resource).or_default();
            *queues.entry(request.queue.clone()).or_default() += 1;
        }
    }

    pub fn unregister(&mut self, id: WaiterId, request: &BudgetRequest) {
        self.arrivals.remove(&id);
        for resource in Resource::all_of(request) {
            let Some(queues) = self.needed_in.get_mut(&resource) else { continue };
            match queues.get_mut(&request.queue) {
                Some(calls) if *calls > 1 => *calls -= 1,
                _ => drop(queues.remove(&request.queue)),
            }
            if queues.is_empty() {
                self.needed_in.remove(&resource);
                self.blocked.forget(&resource);
            }
        }
    }

    /// The store has answered for `request`, which may have left meanwhile.
    pub fn note_answer(
        &mut self,
        request: &BudgetRequest,
        blocked_by: Option<Resource>,
        now: Time,
    ) {
        let blocked_by = blocked_by.filter(|it| self.needed_in.contains_key(it));
        self.blocked.note_answer(request, blocked_by, now);
    }

    /// `tell` must add or remove no waiter.
    fn each_needing(&mut self, resource: &Resource, tell: fn(&mut ScopeQueue<P>, &Resource)) {
        for scope in self.needed_in.get(resource).into_iter().flat_map(HashMap::keys) {
            if let Some(queue) = self.by_scope.get_mut(scope) {
                tell(queue, resource);
            }
        }
    }

    /// `Some` while no call may be served because others are being replanned. It holds the latest
    /// time at which that ends.
    pub fn suspended_until(&mut self, now: Time) -> Option<Time> {
        if now >= self.replan_deadline {
            self.replanning.clear();
        }
        (!self.replanning.is_empty()).then_some(self.replan_deadline)
    }

    /// The call that arrived at `arrived` has joined a queue or been refused. If it was the last of
    /// those being replanned, the queues are served again.
    pub fn mark_replanned(&mut self, arrived: Time) {
        let Some(count) = self.replanning.get_mut(&arrived) else { return };
        *count -= 1;
        if *count == 0 {
            self.replanning.remove(&arrived);
        }
        if self.replanning.is_empty() {
            self.by_scope.values_mut().for_each(ScopeQueue::wake);
        }
    }

    /// If more than `max_queue` live calls wait, removes one from the longest queue, so that the
    /// account that fills the queues is the one that is refused.
    pub fn shed(&mut self, max_queue: usize) -> Option<OutcomeSender<P>> {
        if self.live <= max_queue {
            return None;
        }
        let ((_, (_, id)), scope) = self.by_length.last()?.clone();
        self.edit(&scope, |queue| queue.remove(id))?
    }
}
