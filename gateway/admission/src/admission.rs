//! The way in: lets a call go, puts it in a queue, or refuses it.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use outpace_clock::Clock;
use outpace_core::budget::{Availability, PauseState, PauseUpdate, Resource};
use outpace_core::model::{
    BudgetRequest, LocalArc, Name, Partition, PauseKey, Reason, Scope, ThreadCachedMap,
};
use outpace_store::{Store, StoreEvent, StoreResult, TakeOutcome};
use tokio::sync::watch;

use crate::learning::{self, Prepared};
use crate::partition::{Load, PartitionState, Waiting};
use crate::permit::Permit;
use crate::refusal::{AdmitError, DetailedRefusal};
use crate::scope_queue::WaitOutcome;
use crate::wait::{QueuedCall, WaitOptions};
use crate::watching::{self, WouldHave};

pub struct Admission {
    me: Weak<Admission>,
    store: Arc<dyn Store>,
    clock: Clock,
    partitions: ThreadCachedMap<Partition, PartitionState<Permit>>,
    /// Counts changes of policy.
    generation: AtomicU64,
}

impl Admission {
    pub fn new(store: Arc<dyn Store>, clock: Clock) -> Arc<Admission> {
        let (partitions, generation) = (ThreadCachedMap::default(), AtomicU64::new(0));
        let admission = Arc::new_cyclic(|me| Admission {
            me: me.clone(),
            store,
            clock,
            partitions,
            generation,
        });
        let weak = Arc::downgrade(&admission);
        admission.store.listen(Box::new(move |event| {
            if let Some(admission) = weak.upgrade() {
                admission.store_changed(event);
            }
        }));
        admission
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Waits until the call may go. Dropping the future takes the call out of its queue, and spends
    /// nothing.
    pub async fn admit(
        &self,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> Result<Box<Permit>, AdmitError> {
        self.admit_noting(request, options, &mut None).await
    }

    /// As [`Admission::admit`]. However a wait ends, `held_by` is set to what blocked it for longest.
    pub async fn admit_noting(
        &self,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
        held_by: &mut Option<Resource>,
    ) -> Result<Box<Permit>, AdmitError> {
        let mut in_pools = learning::in_pools(&*self.store, request).map(Arc::new);
        let mut options = options;
        loop {
            let began = self.clock.now();
            match self.admit_in_pools(in_pools.as_ref().unwrap_or(request), options, held_by).await
            {
                Err(AdmitError::Replan) if options.generation == self.generation() => {}
                outcome => return outcome,
            }
            options.max_wait = options.max_wait.saturating_sub(self.clock.now() - began);
            in_pools = learning::in_pools(&*self.store, request).map(Arc::new);
        }
    }

    /// Admits a call of a watched provider at once, whatever its limits and pauses say.
    pub async fn watch(
        &self,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> (Box<Permit>, Option<WouldHave>) {
        let state = self.state(&request.partition);
        state.if_queues(|queues| queues.mark_replanned(options.arrived));
        watching::admit(state, request, options.max_wait).await
    }

    /// Gives [`AdmitError::Replan`] also if one of the call's claims has moved to another pool.
    async fn admit_in_pools(
        &self,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
        held_by: &mut Option<Resource>,
    ) -> Result<Box<Permit>, AdmitError> {
        if options.generation != self.generation() {
            return Err(AdmitError::Replan);
        }
        let state = self.state(&request.partition);
        // Deferred calls always queue, to keep their order. A backlog's calls arrive together, and
        // if each asked the store itself, a later one could be admitted while the store was still
        // answering an earlier one.
        if request.is_deferred() {
            return Box::pin(self.wait(state, request, options, held_by)).await;
        }
        if state.must_queue(request) {
            return Box::pin(self.check_and_wait(state, request, options, held_by)).await;
        }
        match self.take_now(&state, request, options).await? {
            Some(permit) => permit.recorded().await,
            None => Box::pin(self.wait(state, request, options, held_by)).await,
        }
    }

    /// `None` if the call is blocked and may wait. This is a function of its own, so that a waiting call's
    /// future holds none of its values.
    async fn take_now(
        &self,
        state: &LocalArc<PartitionState<Permit>>,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
    ) -> Result<Option<Box<Permit>>, AdmitError> {
        let requested_at = self.clock.now();
        let (known, learning) = match learning::prepare(state, request) {
            Prepared::Ready(known, learning) => (known, learning),
            Prepared::Held(availability) => {
                return may_wait(state, request, availability, options).map(|()| None);
            }
            Prepared::Moved => return Err(AdmitError::Replan),
        };
        let outcome = self.store.take(&known).await;
        match outcome? {
            TakeOutcome::Granted(grant) => Ok(Some(
                Permit::new(state.clone(), known, grant, requested_at).learning(learning, false),
            )),
            TakeOutcome::Blocked(availability) => {
                may_wait(state, request, availability, options).map(|()| None)
            }
        }
    }

    /// Waits behind other calls, unless the store shows that this one cannot go in time.
    async fn check_and_wait(
        &self,
        state: LocalArc<PartitionState<Permit>>,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
        held_by: &mut Option<Resource>,
    ) -> Result<Box<Permit>, AdmitError> {
        let check = async { may_wait(&state, request, self.peek(request).await?, options) };
        let wait = pin!(self.wait(state.clone(), request, options, held_by));
        // The call joins the queue while the store answers, which saves it a round trip. But a call
        // that is about to be refused must not push another out of a full queue.
        if options.max_wait.is_zero() || state.live_waiters() >= options.max_queue / 2 {
            check.await?;
            return wait.await;
        }
        tokio::select! {
            biased;
            Err(error) = check => Err(error),
            waited = wait => waited,
        }
    }

    async fn wait(
        &self,
        state: LocalArc<PartitionState<Permit>>,
        request: &Arc<BudgetRequest>,
        options: WaitOptions,
        held_by: &mut Option<Resource>,
    ) -> Result<Box<Permit>, AdmitError> {
        let queued = QueuedCall::join(&state, request, options, held_by);
        // If a reload came after the call read its policy but before it joined the queue, that
        // reload has not told the call to replan.
        if options.generation != self.generation() {
            return Err(AdmitError::Replan);
        }
        match queued.outcome().await {
            WaitOutcome::Admitted(permit, delay) => {
                if !delay.is_zero() {
                    self.clock.sleep(delay).await;
                }
                permit.recorded().await
            }
            WaitOutcome::Replan => Err(AdmitError::Replan),
            WaitOutcome::Failed(error) => Err(error.into()),
            WaitOutcome::Refused(reason) => {
                let availability = self.peek(request).await.unwrap_or_default();
                let blocked_by = availability.block(request).map(|block| block.reason);
                // Name the cause that helps the caller most. A call that was not willing to wait
                // has missed no deadline, and a pause explains more than a full queue or a limit
                // does.
                let reason = match (reason, blocked_by) {
                    (Reason::Deadline, _) if !options.max_wait.is_zero() => reason,
                    (Reason::Deadline, _) => blocked_by.unwrap_or(Reason::Limit),
                    (_, Some(pause @ (Reason::Exhausted | Reason::Paused))) => pause,
                    _ => reason,
                };
                Err(DetailedRefusal::new(request, reason, availability, self.clock.now()).into())
            }
        }
    }

    pub async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        // Boxed, since the future of every waiting call has room for this one.
        let known = learning::as_known(&*self.store, request).map(Box::new);
        self.store.peek(known.as_deref().unwrap_or(request)).await
    }

    /// `request` with the pools and the amounts that have been learned.
    pub fn as_known(&self, request: &Arc<BudgetRequest>) -> Arc<BudgetRequest> {
        learning::as_known(&*self.store, request).map_or_else(|| request.clone(), Arc::new)
    }

    /// Forgets what has been learned of one limit, in `within` and in every scope inside it. Returns
    /// in how many scopes there was anything.
    pub fn forget(
        &self,
        partition: &Partition,
        limit: &Name,
        within: &Scope,
        max_scopes: usize,
    ) -> usize {
        let (state, mut scopes) =
            (self.state(partition), self.store.learners().scopes(partition, limit));
        scopes.retain(|(scope, learner)| {
            scope.is_within(within) && learner.lock().forget(self.store.now())
        });
        for (scope, learner) in &scopes {
            learning::save(&state, &partition.budget(limit, scope.clone()), learner, max_scopes);
        }
        scopes.len()
    }

    /// Pauses or resumes a scope, and has the waiting calls that need it tried again.
    pub async fn update_pause(
        &self,
        key: &PauseKey,
        update: PauseUpdate,
    ) -> StoreResult<PauseState> {
        let pause = self.store.update_pause(key, update).await;
        self.state(&key.partition).pause_changed(&key.scope);
        pause
    }

    /// Forgets the provider's counts of one limit in `scopes`, and has the waiting calls tried again.
    pub async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()> {
        let cleared = self.store.clear_provider_counts(partition, limit, scopes).await;
        // Every call has this scope, and deferred calls that are in no queue hear of it too.
        self.state(partition).pause_changed(&Scope::PROVIDER);
        cleared
    }

    fn store_changed(&self, event: StoreEvent) {
        match event {
            StoreEvent::Freed(partition, freed) if partition == Partition::SHARED => {
                for (_, state) in self.partitions.all() {
                    match &freed {
                        Some(freed) => state.unblock([freed.clone()]),
                        None => state.unblock_all(|_| true),
                    }
                }
            }
            StoreEvent::Freed(partition, None) => self.state(&partition).unblock_all(|_| true),
            StoreEvent::Freed(partition, Some(freed)) => self.state(&partition).unblock([freed]),
            StoreEvent::PauseChanged(key) => self.state(&key.partition).pause_changed(&key.scope),
            StoreEvent::ConnectionChanged => {
                for (_, state) in self.partitions.all() {
                    state.unblock_all(|_| true);
                    // Deferred calls that are in no queue hear of it this way.
                    state.pause_changed(&Scope::PROVIDER);
                }
            }
        }
    }

    /// A receiver that is signalled whenever, from now on, one of the partition's pauses or the
    /// policy changes.
    pub fn pause_or_policy_changes(&self, partition: &Partition) -> watch::Receiver<()> {
        self.state(partition).pause_or_policy_changes.subscribe()
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Ends the wait of every queued call with [`AdmitError::Replan`]. Call this once a new policy
    /// is in force.
    pub fn replan(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.partitions.all().iter().for_each(|(_, state)| state.replan());
    }

    pub fn load(&self, partition: &Partition) -> Load {
        self.state(partition).load()
    }

    /// This node's waiting live calls, by account and caller.
    pub fn waiting(&self, partition: &Partition) -> Vec<Waiting> {
        self.state(partition).waiting()
    }

    /// The live calls in the queues in which some call needs one of the request's limits.
    pub(crate) fn live_requests(&self, request: &BudgetRequest) -> Vec<Arc<BudgetRequest>> {
        let partitions = self.partitions.all().into_iter();
        let sharing = partitions
            .filter(|(name, _)| *name == request.partition || request.shared_claims() > 0);
        sharing.flat_map(|(_, state)| state.live_requests(request)).collect()
    }

    pub(crate) fn usual_duration(
        &self,
        partition: &Partition,
        limit: Option<&Name>,
    ) -> Option<std::time::Duration> {
        self.state(partition).traffic.usual_duration(limit)
    }

    fn state(&self, partition: &Partition) -> LocalArc<PartitionState<Permit>> {
        self.partitions.get(partition, || {
            let me = self.me.clone();
            let tell_all = move |freed| {
                me.upgrade().into_iter().for_each(|me| {
                    me.store_changed(StoreEvent::Freed(Partition::SHARED, Option::clone(&freed)))
                })
            };
            PartitionState::new(self.store.clone(), self.clock.clone(), Box::new(tell_all))
        })
    }
}

/// Refuses a call that is blocked for longer than it may wait.
fn may_wait(
    state: &PartitionState<Permit>,
    request: &BudgetRequest,
    availability: Availability,
    options: WaitOptions,
) -> Result<(), AdmitError> {
    if let Some(block) = availability.block(request)
        && (block.outlasts(options.max_wait) || options.max_wait.is_zero())
    {
        state.if_queues(|queues| queues.mark_replanned(options.arrived));
        return Err(
            DetailedRefusal::new(request, block.reason, availability, state.clock.now()).into()
        );
    }
    Ok(())
}
