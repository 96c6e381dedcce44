//! The store of a single node: meters in memory, with SQLite behind them.

mod clock_changes;
mod disk;
mod hand_over;
mod late_change;
mod live_meter;
mod partition;
mod schema;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use outpace_clock::Clock;
use outpace_core::budget::{
    self, Availability, Correction, Meter, PauseState, PauseUpdate, RequestBudgets,
};
use outpace_core::learn::Learned;
use outpace_core::model::{
    BudgetKey, BudgetRequest, Claim, Incident, Kind, Limit, LocalArc, Name, Partition, PauseKey,
    PolicySummary, Scope, ThreadCachedMap, Time,
};
use parking_lot::{Mutex, MutexGuard, RwLock};
use smallvec::SmallVec;

use self::disk::{Disk, Flush};
use self::late_change::{LateCorrection, Successor};
use self::live_meter::LiveMeter;
use self::partition::{Pauses, StoredPartition};
use self::schema::Write;
use crate::{
    CurrentLimits, Grant, Learners, Listener, Reservation, Store, StoreError, StoreResult,
    TakeOutcome,
};

pub use self::late_change::LateChange;

const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub struct Embedded {
    clock: Clock,
    partitions: ThreadCachedMap<Partition, StoredPartition>,
    limits: RwLock<CurrentLimits>,
    learners: Arc<Learners>,
    disk: Option<Arc<Disk>>,
    /// Short windows were not written before a crash, so they count as full at this time.
    crashed_at: Option<Time>,
    successor: Successor,
    /// The concurrency slots that the calls of the process before this one still hold.
    inherited_slots: Mutex<HashMap<BudgetKey, (Arc<Limit>, Meter)>>,
    listener: OnceLock<Listener>,
}

/// What has become of the calls that were in flight when a stored state was written.
#[derive(Clone, Copy, PartialEq)]
pub enum Opening {
    /// They have ended with their process.
    Start,
    /// They go on in the process that has handed the state over.
    TakeOver,
}

struct EmbeddedReservation {
    /// The request's partition, which has its pauses.
    partition: LocalArc<StoredPartition>,
    /// For each claim, the scope that it was counted under and that scope's meter.
    meters: SmallVec<[(Scope, Arc<Mutex<LiveMeter>>); 2]>,
    unwritten: Vec<Flush>,
}

/// The locks that a take holds.
struct Locked<'a> {
    /// `None` if none of the request's scopes has a pause.
    pauses: Option<MutexGuard<'a, Pauses>>,
    meters: SmallVec<[MutexGuard<'a, LiveMeter>; 2]>,
}

impl Embedded {
    /// Keeps nothing across a restart, and no incidents.
    pub fn in_memory(clock: Clock) -> Arc<Embedded> {
        Embedded::new(clock, None, None).start()
    }

    /// `limit_for` gives the policy's limit for a stored budget.
    pub fn open(
        folder: &Path,
        opening: Opening,
        clock: Clock,
        limit_for: impl Fn(&BudgetKey) -> Option<Arc<Limit>>,
    ) -> StoreResult<Arc<Embedded>> {
        let (disk, saved) = Disk::open(folder, &clock)?;
        if let Clock::System(clock) = &clock {
            tokio::spawn(disk::record_clock_changes(clock.clone(), Arc::downgrade(&disk)));
        }
        let (now, store) = (clock.read(), Embedded::new(clock, Some(disk), saved.crashed_at));
        for (key, learned) in saved.learned {
            store.learner(&key, usize::MAX).lock().replace(learned);
        }
        let mut unknown = BTreeSet::new();
        for (key, saved) in saved.meters {
            match limit_for(&key).map(|declared| store.learners.limit(&key, &declared)) {
                Some(limit) => {
                    let mut meter = LiveMeter::restore(&key, saved, limit.clone(), now);
                    match (limit.kind == Kind::Concurrency, opening) {
                        (false, _) => {}
                        (true, Opening::Start) => (meter.meter, meter.idle_at) = Default::default(),
                        (true, Opening::TakeOver) => {
                            store
                                .inherited_slots
                                .lock()
                                .insert(key.clone(), (limit, meter.meter.clone()));
                        }
                    }
                    store.partition(&key.partition).table(&key.limit).insert(key.scope, meter);
                }
                None => drop(unknown.insert((key.partition, key.limit))),
            }
        }
        for (partition, limit) in unknown {
            tracing::warn!(provider = %partition, %limit, "spend is stored for a limit that the policy no longer has; under a new name it starts afresh");
        }
        for (key, mut state) in saved.pauses {
            if opening == Opening::Start {
                state.forget_probe();
            }
            store.partition(&key.partition).with_pauses(|pauses| pauses.insert(key.scope, state));
        }
        Ok(store.start())
    }

    fn new(clock: Clock, disk: Option<Arc<Disk>>, crashed_at: Option<Time>) -> Embedded {
        let (partitions, limits, learners, successor, inherited_slots, listener) =
            Default::default();
        Embedded {
            clock,
            partitions,
            limits,
            learners,
            disk,
            crashed_at,
            successor,
            inherited_slots,
            listener,
        }
    }

    fn start(self) -> Arc<Embedded> {
        let store = Arc::new(self);
        let (weak, clock) = (Arc::downgrade(&store), store.clock.clone());
        tokio::spawn(async move {
            loop {
                clock.sleep(SWEEP_EVERY).await;
                let Some(store) = weak.upgrade() else { return };
                match store.disk {
                    Some(_) => drop(tokio::task::spawn_blocking(move || store.sweep()).await),
                    // A simulation's virtual clock would stand still while another thread swept.
                    None => store.sweep(),
                }
            }
        });
        store
    }

    fn sweep(&self) {
        let now = self.clock.now();
        self.partitions.all().iter().for_each(|(_, partition)| partition.sweep(now));
    }

    fn partition(&self, key: &Partition) -> LocalArc<StoredPartition> {
        let new = || {
            StoredPartition::new(
                key.clone(),
                self.disk.clone(),
                self.successor.clone(),
                self.clock.clone(),
            )
        };
        self.partitions.get(key, new)
    }

    fn take_or_peek(&self, request: &BudgetRequest, spend: bool) -> StoreResult<TakeOutcome> {
        let partition = self.partition(&request.partition);
        let find = |claim: &Claim| match claim.key.partition == request.partition {
            true => partition.meter(claim, request.max_scopes),
            false => self.partition(&claim.key.partition).meter(claim, request.max_scopes),
        };
        let meters: SmallVec<[_; 2]> = request.claims.iter().map(find).collect();
        let mut locked = Locked {
            pauses: partition.pauses_among(&request.pause_scopes),
            meters: meters.iter().map(|(_, meter)| meter.lock()).collect(),
        };
        if self.successor.get().is_some() {
            return Err(StoreError("another process has taken over".into()));
        }
        let updated = self.under_current_limits(request, &mut locked.meters);
        let request = updated.as_deref().unwrap_or(request);
        // Read under the locks, so that each meter sees time only go forward.
        let clock = self.clock.read();
        for (claim, meter) in request.claims.iter().zip(&mut locked.meters) {
            meter.advance(&claim.limit, self.crashed_at.map(|at| at + request.margin), clock);
        }
        let gap = locked.pauses.as_ref().and_then(|_| request.steady_gap());
        let (availability, taken) = budget::take_all(request, &mut locked, gap, spend, clock);
        let Some(taken) = taken else { return Ok(TakeOutcome::Blocked(availability)) };

        let mut unwritten = Vec::new();
        let claims = request.claims.iter().zip(&meters);
        for ((claim, (scope, _)), meter) in claims.zip(&mut locked.meters) {
            unwritten.extend(partition.save(
                (claim, scope, &claim.limit),
                meter,
                claim.cost,
                clock.time,
            ));
        }

        drop(locked);
        let overflowed = meters.iter().any(|(scope, _)| *scope == Scope::OVERFLOW);
        let reservation = Box::new(EmbeddedReservation { partition, meters, unwritten });
        let grant = Grant::new(clock.time, availability, taken, overflowed, reservation);
        Ok(TakeOutcome::Granted(Grant { request: updated, ..grant }))
    }

    /// Gives each of the request's `meters` the limit that is in force. If the request is from before
    /// a reload, returns it with those limits, so that it cannot put a meter back under an old one.
    fn under_current_limits(
        &self,
        request: &BudgetRequest,
        meters: &mut [MutexGuard<'_, LiveMeter>],
    ) -> Option<Arc<BudgetRequest>> {
        let mut updated = None;
        for (index, (claim, live)) in request.claims.iter().zip(meters).enumerate() {
            if live.limit.as_ref().is_some_and(|limit| Arc::ptr_eq(limit, &claim.limit)) {
                continue;
            }
            let current = self.limits.read().for_claim(claim).or(live.limit.take());
            let current = live.limit.insert(current.unwrap_or_else(|| claim.limit.clone()));
            if !Arc::ptr_eq(current, &claim.limit) {
                updated.get_or_insert_with(|| request.clone()).claims[index] = claim.under(current);
            }
        }
        updated.map(Arc::new)
    }
}

impl RequestBudgets for Locked<'_> {
    fn meter(&mut self, index: usize) -> &mut Meter {
        &mut self.meters[index].meter
    }

    fn pause(&mut self, scope: &Scope) -> Option<&mut PauseState> {
        self.pauses.as_mut()?.get_mut(scope)
    }
}

#[async_trait]
impl Store for Embedded {
    async fn take(&self, request: &Arc<BudgetRequest>) -> StoreResult<TakeOutcome> {
        self.take_or_peek(request, true)
    }

    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        Ok(self.take_or_peek(request, false)?.into_availability())
    }

    async fn update_pause(&self, key: &PauseKey, update: PauseUpdate) -> StoreResult<PauseState> {
        let (state, flush) = self.partition(&key.partition).update_pause(&key.scope, &update);
        if let Some(flush) = flush {
            flush.wait().await?;
        }
        Ok(state)
    }

    async fn pauses(&self) -> StoreResult<Vec<(PauseKey, PauseState)>> {
        Ok(self.partitions.all().iter().flat_map(|(_, partition)| partition.pauses()).collect())
    }

    async fn meters(
        &self,
        partition: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()> {
        self.partition(partition).table(limit).visit(only, |scope, live| visit(scope, &live.meter));
        Ok(())
    }

    async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()> {
        let writes = self.partition(partition).clear_provider_counts(limit, scopes);
        for flush in writes {
            flush.wait().await?;
        }
        Ok(())
    }

    fn set_policy(&self, _: PolicySummary, limits: CurrentLimits) {
        let limits = limits.with_learned(&self.learners);
        *self.limits.write() = limits.clone();
        self.partitions.all().iter().for_each(|(_, partition)| partition.change_limits(&limits));
    }

    fn learners(&self) -> &Arc<Learners> {
        &self.learners
    }

    fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
    }

    fn save_learned(&self, key: &BudgetKey, learned: Learned, _: usize) {
        if let Some(successor) = self.successor.get() {
            return successor(LateChange::Learned(key.clone(), Box::new(learned)));
        }
        if let Some(disk) = &self.disk {
            disk.submit(Write::Learned(key.clone(), Some(Box::new(learned))));
        }
        let limits = self.limits.read().clone();
        let only = std::slice::from_ref(&key.scope);
        self.partition(&key.partition).change_limit(&key.limit, Some(only), &limits);
    }

    fn delete_learned(&self, partition: &Partition, limit: &Name, scopes: Vec<Scope>) {
        let Some(disk) = &self.disk else { return };
        for scope in scopes {
            disk.submit(Write::Learned(partition.budget(limit, scope), None));
        }
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn record(&self, incident: Incident) {
        if let Some(successor) = self.successor.get() {
            successor(LateChange::Incident(Box::new(incident)));
        } else if let Some(disk) = &self.disk {
            disk.submit(Write::Incident(Box::new(incident)));
        }
    }

    async fn incidents(&self, before: Option<&str>, limit: usize) -> StoreResult<Vec<Incident>> {
        let Some(disk) = &self.disk else { return Ok(Vec::new()) };
        disk.incidents(before, limit, self.clock.now()).await
    }

    fn trouble(&self) -> Option<String> {
        self.disk.as_ref()?.trouble()
    }

    async fn close(&self) -> StoreResult<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        self.sweep();
        let partitions = self.partitions.all();
        let writes = partitions.iter().flat_map(|(_, partition)| partition.snapshot()).collect();
        disk.close(writes).await
    }
}

#[async_trait]
impl Reservation for EmbeddedReservation {
    fn is_pending(&self) -> bool {
        !self.unwritten.is_empty()
    }

    async fn recorded(&mut self) -> StoreResult<()> {
        for flush in std::mem::take(&mut self.unwritten) {
            flush.wait().await?;
        }
        Ok(())
    }

    fn revise(
        &mut self,
        request: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        for (index, correction) in corrections {
            let (claim, (scope, live)) = (&request.claims[*index], &self.meters[*index]);
            let live = &mut *live.lock();
            let clock = self.partition.clock.read();
            // Cloning the usual limit would have all threads write to its count of references.
            let other = live.limit.as_ref().filter(|it| !Arc::ptr_eq(it, &claim.limit)).cloned();
            let limit = other.as_ref().unwrap_or(&claim.limit);
            if let Some(successor) = self.partition.successor.get() {
                let is_reshaped = live.meter.is_reshaped_since(claim, limit, &correction.from);
                successor(LateChange::Correction(Box::new(LateCorrection {
                    key: BudgetKey { scope: scope.clone(), ..claim.key.clone() },
                    shape: (!is_reshaped).then(|| limit.shape()),
                    cost: claim.cost,
                    reserve_id: claim.reserve_id,
                    correction: *correction,
                })));
                continue;
            }
            live.meter.revise(claim, limit, correction, clock);
            let debt = correction.debt.map(|(amount, _)| amount).unwrap_or_default();
            self.partition.save((claim, scope, limit), live, debt, clock.time);
        }
        for (index, update) in updates {
            self.partition.update_pause(&request.pause_scopes[*index], update);
        }
    }
}
