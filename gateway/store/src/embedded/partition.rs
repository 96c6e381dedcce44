//! One partition's meters and pauses in memory, and which scopes get a meter of their own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use dashmap::DashMap;
use outpace_clock::Clock;
use outpace_core::budget::{PauseState, PauseUpdate, Recovery};
use outpace_core::model::{
    Amount, BudgetKey, Claim, Kind, Limit, LocalArc, Name, Partition, PauseKey, Scope,
    ThreadCachedMap, Time,
};
use parking_lot::{Mutex, MutexGuard};

use super::disk::{Disk, Flush};
use super::late_change::{LateChange, Successor};
use super::live_meter::LiveMeter;
use super::schema::Write;
use crate::CurrentLimits;

pub type Pauses = HashMap<Scope, PauseState>;

pub struct StoredPartition {
    key: Partition,
    pub clock: Clock,
    disk: Option<Arc<Disk>>,
    pub successor: Successor,
    /// By [`BudgetKey::limit`].
    tables: ThreadCachedMap<Name, MeterTable>,
    pauses: Mutex<Pauses>,
    /// Lets calls skip the lock on `pauses` while there are none.
    has_pauses: AtomicBool,
}

/// One limit's meters, by scope.
#[derive(Default)]
pub struct MeterTable {
    meters: DashMap<Scope, Arc<Mutex<LiveMeter>>>,
    /// `DashMap::len` would lock every shard.
    len: AtomicUsize,
    /// The scopes that have got a meter since the last sweep or [`MeterTable::is_full`].
    new_scopes: Mutex<Vec<Scope>>,
}

impl StoredPartition {
    pub fn new(
        key: Partition,
        disk: Option<Arc<Disk>>,
        successor: Successor,
        clock: Clock,
    ) -> StoredPartition {
        let (tables, pauses) = (ThreadCachedMap::default(), Mutex::default());
        StoredPartition {
            key,
            clock,
            disk,
            successor,
            tables,
            pauses,
            has_pauses: AtomicBool::new(false),
        }
    }

    pub fn table(&self, limit: &Name) -> LocalArc<MeterTable> {
        self.tables.get(limit, MeterTable::default)
    }

    /// The claim's meter, and the scope that it is kept under: the claim's own, or the overflow if
    /// the limit already has `max_scopes` meters.
    pub fn meter(&self, claim: &Claim, max_scopes: usize) -> (Scope, Arc<Mutex<LiveMeter>>) {
        let BudgetKey { limit, scope, .. } = &claim.key;
        let table = self.table(limit);
        if let Some(meter) = table.get(scope) {
            return (scope.clone(), meter);
        }
        let overflow = table.get(&Scope::OVERFLOW).filter(|_| !claim.listed);
        let inherited = overflow.as_ref().map(|overflow| LiveMeter::inheriting(&overflow.lock()));
        let inherited = inherited.filter(|meter| meter.idle_at > self.clock.now());
        // No call would give back copied concurrency slots, so the scope stays in the overflow.
        let stays = inherited.as_ref().is_some_and(|meter| {
            meter.limit.as_ref().unwrap_or(&claim.limit).kind == Kind::Concurrency
        });
        let full = table.is_full(max_scopes);
        if claim.listed || !(full || stays) {
            table.new_scopes.lock().push(scope.clone());
            return (scope.clone(), table.insert(scope.clone(), inherited.unwrap_or_default()));
        }
        if overflow.is_none() {
            let (provider, limit) = (self.key.as_str(), &claim.limit.name);
            tracing::warn!(provider, %limit, max_scopes, "more scopes than max_scopes: the rest share one budget");
        }
        (Scope::OVERFLOW, table.insert(Scope::OVERFLOW, LiveMeter::default()))
    }

    /// Must follow any change to the meter that counts `claim` under `scope` and `limit`. Returns the
    /// write, if any, that must finish before the newly spent `amount` would survive a crash.
    pub fn save(
        &self,
        (claim, scope, limit): (&Claim, &Scope, &Limit),
        live: &mut LiveMeter,
        amount: Amount,
        now: Time,
    ) -> Option<Flush> {
        live.update_idle_at(limit, now);
        let disk = self.disk.as_ref()?;
        let key = || claim.key.partition.budget(&claim.key.limit, scope.clone());
        live.pay(limit, amount, |saved| disk.submit(Write::Meter(key(), saved)))
    }

    /// Puts every meter under its new limit. If that waited for the meter's next call, spend could
    /// end under the old limit meanwhile.
    pub fn change_limits(&self, limits: &CurrentLimits) {
        self.tables.all().iter().for_each(|(name, _)| self.change_limit(name, None, limits));
    }

    /// The same for the meters of one limit, or for those of the `only` scopes.
    pub fn change_limit(&self, name: &Name, only: Option<&[Scope]>, limits: &CurrentLimits) {
        self.table(name).visit(only, |scope, live| {
            let key = self.key.budget(name, scope.clone());
            if limits.of(&key).is_some_and(|new| live.change_limit(new, self.clock.read())) {
                self.write(key, live);
            }
        });
    }

    /// Returns the writes that make it last.
    pub fn clear_provider_counts(&self, limit: &Name, scopes: &[Scope]) -> Vec<Flush> {
        let mut writes = Vec::new();
        self.table(limit).visit(Some(scopes), |scope, live| {
            if let Some(limit) = &live.limit {
                live.meter.advance(limit, self.clock.read());
            }
            live.meter.clear_provider_count();
            writes.extend(self.write(self.key.budget(limit, scope.clone()), live));
        });
        writes
    }

    fn write(&self, key: BudgetKey, live: &mut LiveMeter) -> Option<Flush> {
        let disk = self.disk.as_ref()?;
        Some(live.write(|saved| disk.submit(Write::Meter(key, saved))))
    }

    /// Locks the pauses, but only if one of `scopes` has one.
    pub fn pauses_among(&self, scopes: &[Scope]) -> Option<MutexGuard<'_, Pauses>> {
        let pauses = self.has_pauses.load(Ordering::Acquire).then(|| self.pauses.lock())?;
        scopes.iter().any(|scope| pauses.contains_key(scope)).then_some(pauses)
    }

    pub fn with_pauses<R>(&self, change: impl FnOnce(&mut Pauses) -> R) -> R {
        let mut pauses = self.pauses.lock();
        let result = change(&mut pauses);
        self.has_pauses.store(!pauses.is_empty(), Ordering::Release);
        result
    }

    /// Returns the new state, and its write. Updates that only count calls are not written.
    pub fn update_pause(&self, scope: &Scope, update: &PauseUpdate) -> (PauseState, Option<Flush>) {
        use PauseUpdate::{Answered, Lost};
        let only_counts = matches!(update, Lost(_) | Answered { recovery: Recovery::Ramp(_), .. });
        let (disk, now) = (self.disk.as_ref().filter(|_| !only_counts), self.clock.now());
        self.with_pauses(|pauses| {
            let state = pauses.entry(scope.clone()).or_default();
            if let Some(successor) = self.successor.get() {
                successor(LateChange::Pause(self.key.pause(scope.clone()), update.clone()));
                let mut updated = state.clone();
                updated.apply(update, now);
                return (updated, None);
            }
            state.apply(update, now);
            // Submitted under the lock, so that writes reach the disk in order.
            let write = || Write::Pause(self.key.pause(scope.clone()), state.clone());
            (state.clone(), disk.map(|disk| disk.submit(write())))
        })
    }

    pub fn pauses(&self) -> Vec<(PauseKey, PauseState)> {
        let pauses = self.pauses.lock();
        pauses.iter().map(|(scope, state)| (self.key.pause(scope.clone()), state.clone())).collect()
    }

    /// The writes that save every meter and pause exactly.
    pub fn snapshot(&self) -> Vec<Write> {
        let mut writes = Vec::new();
        for (limit, table) in self.tables.all() {
            table.visit(None, |scope, live| {
                writes.push(Write::Meter(self.key.budget(&limit, scope.clone()), live.snapshot()));
            });
        }
        writes.extend(self.pauses().into_iter().map(|(key, state)| Write::Pause(key, state)));
        writes
    }

    /// Drops the pauses that have ended, and the empty meters that no call is using.
    pub fn sweep(&self, now: Time) {
        self.with_pauses(|pauses| pauses.retain(|_, state| state.idle_at() > now));
        for (limit, table) in self.tables.all() {
            *table.new_scopes.lock() = Vec::new();
            table.meters.retain(|scope, shared| {
                let Some(live) = Arc::get_mut(shared).map(Mutex::get_mut) else { return true };
                if live.idle_at > now {
                    return true;
                }
                if let Some(disk) = self.disk.as_ref().filter(|_| live.on_disk) {
                    disk.submit(Write::Forget(self.key.budget(&limit, scope.clone())));
                }
                table.len.fetch_sub(1, Ordering::Relaxed);
                false
            });
            if table.meters.capacity() > 4 * table.len.load(Ordering::Relaxed) + 1024 {
                table.meters.shrink_to_fit();
            }
        }
    }
}

impl MeterTable {
    fn get(&self, scope: &Scope) -> Option<Arc<Mutex<LiveMeter>>> {
        self.meters.get(scope).map(|meter| meter.clone())
    }

    /// A peek or a blocked call also makes a meter. As on Redis, that must not push a scope that
    /// spends into the overflow, so unused meters are dropped before the table counts as full.
    fn is_full(&self, max_scopes: usize) -> bool {
        if self.len.load(Ordering::Relaxed) < max_scopes {
            return false;
        }
        let is_unused = |_: &Scope, meter: &mut Arc<Mutex<LiveMeter>>| {
            Arc::get_mut(meter).is_some_and(|meter| !meter.get_mut().was_used)
        };
        let scopes = std::mem::take(&mut *self.new_scopes.lock());
        let dropped =
            scopes.iter().filter_map(|scope| self.meters.remove_if_mut(scope, is_unused)).count();
        self.len.fetch_sub(dropped, Ordering::Relaxed) - dropped >= max_scopes
    }

    /// If the scope already has a meter, keeps and returns that one.
    pub fn insert(&self, scope: Scope, meter: LiveMeter) -> Arc<Mutex<LiveMeter>> {
        let entry = self.meters.entry(scope).or_insert_with(|| {
            self.len.fetch_add(1, Ordering::Relaxed);
            Arc::new(Mutex::new(meter))
        });
        entry.clone()
    }

    pub fn visit(&self, only: Option<&[Scope]>, mut visit: impl FnMut(&Scope, &mut LiveMeter)) {
        let Some(scopes) = only else {
            return self.meters.iter().for_each(|meter| visit(meter.key(), &mut meter.lock()));
        };
        let found = scopes.iter().filter_map(|scope| Some((scope, self.get(scope)?)));
        found.for_each(|(scope, meter)| visit(scope, &mut meter.lock()));
    }
}
