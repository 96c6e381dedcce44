use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use dashmap::DashMap;
use parking_lot::{Mutex, MutexGuard};

use super::disk::{Disk, Flush, Write};
use super::slot::Slot;
use outpace_clock::Clock;
use outpace_core::budget::{PauseState, PauseUpdate, Recovery};
use outpace_core::model::{
    Amount, BudgetKey, Claim, Directory, Handle, Kind, Limit, Name, Partition, Scope, Time,
};

type Gates = HashMap<Scope, PauseState>;

/// One provider's meters and gates.
pub struct Book {
    provider: Partition,
    pub clock: Clock,
    disk: Option<Arc<Disk>>,
    tables: Directory<Name, Table>,
    gates: Mutex<Gates>,
    /// Lets calls skip the lock on `gates` while there are none.
    has_gates: AtomicBool,
}

/// One limit's meters, by scope.
#[derive(Default)]
pub struct Table {
    slots: DashMap<Scope, Arc<Mutex<Slot>>>,
    /// `DashMap::len` would lock every shard.
    len: AtomicUsize,
}

impl Book {
    pub fn new(provider: Partition, disk: Option<Arc<Disk>>, clock: Clock) -> Book {
        let (tables, gates, has_gates) = Default::default();
        Book { provider, clock, disk, tables, gates, has_gates }
    }

    pub fn table(&self, limit: &Name) -> Handle<Table> {
        self.tables.get(limit, Table::default)
    }

    /// The claim's slot, and the scope that it is kept under.
    pub fn slot(&self, claim: &Claim, max_scopes: usize) -> (Scope, Arc<Mutex<Slot>>) {
        let limit = &claim.limit;
        let table = self.table(&limit.name);
        if let Some(slot) = table.get(&claim.key.scope) {
            return (claim.key.scope.clone(), slot);
        }
        let overflow = table.get(&Scope::OVERFLOW).filter(|_| !claim.listed);
        let inherited = overflow.as_ref().map(|overflow| Slot::inheriting(&overflow.lock()));
        let inherited = inherited.filter(|slot| slot.idle_at > self.clock.now());
        // Nothing would give back slots that were copied, so the scope stays where they are.
        let stays = inherited.is_some() && limit.kind == Kind::Concurrency;
        let full = table.len.load(Ordering::Relaxed) >= max_scopes;
        if claim.listed || !(full || stays) {
            let slot = table.insert(claim.key.scope.clone(), inherited.unwrap_or_default());
            return (claim.key.scope.clone(), slot);
        }
        if overflow.is_none() {
            let provider = self.provider.as_str();
            tracing::warn!(provider, limit = %limit.name, max_scopes, "more scopes than max_scopes: the rest share one budget");
        }
        (Scope::OVERFLOW, table.insert(Scope::OVERFLOW, Slot::default()))
    }

    /// Follows any change to a slot's meter. Returns the write that `amount` depends on.
    pub fn spent(
        &self,
        scope: &Scope,
        slot: &mut Slot,
        limit: &Limit,
        amount: Amount,
        now: Time,
    ) -> Option<Flush> {
        slot.idle_at = slot.meter.idle_at(limit, now);
        let disk = self.disk.as_ref()?;
        slot.pay(limit, amount, |saved| {
            disk.submit(Write::Meter(self.key(&limit.name, scope), saved))
        })
    }

    /// Locks the gates only if one of `scopes` has one.
    pub fn gates_among(&self, scopes: &[Scope]) -> Option<MutexGuard<'_, Gates>> {
        let gates = self.has_gates.load(Ordering::Acquire).then(|| self.gates.lock())?;
        scopes.iter().any(|scope| gates.contains_key(scope)).then_some(gates)
    }

    pub fn with_gates<R>(&self, change: impl FnOnce(&mut Gates) -> R) -> R {
        let mut gates = self.gates.lock();
        let result = change(&mut gates);
        self.has_gates.store(!gates.is_empty(), Ordering::Release);
        result
    }

    pub fn order(
        &self,
        scope: &Scope,
        order: &PauseUpdate,
        now: Time,
    ) -> (PauseState, Option<Flush>) {
        let passing = matches!(
            order,
            PauseUpdate::Lost(_) | PauseUpdate::Answered { pass: Recovery::Ramp(_), .. }
        );
        self.with_gates(|gates| {
            let gate = gates.entry(scope.clone()).or_default();
            gate.apply(order, now);
            // Submitted under the lock, so that writes reach the disk in order.
            let write = || Write::Pause(self.provider.clone(), scope.clone(), gate.clone());
            let flush = self.disk.as_ref().filter(|_| !passing).map(|disk| disk.submit(write()));
            (gate.clone(), flush)
        })
    }

    pub fn all_gates(&self) -> Vec<(Partition, Scope, PauseState)> {
        let gates = self.gates.lock();
        gates
            .iter()
            .map(|(scope, gate)| (self.provider.clone(), scope.clone(), gate.clone()))
            .collect()
    }

    pub fn each_slot(&self, mut visit: impl FnMut(BudgetKey, &Slot)) {
        for (limit, table) in self.tables.all() {
            table.visit(None, |scope, slot| visit(self.key(&limit, scope), slot));
        }
    }

    /// Drops what no longer binds.
    pub fn sweep(&self, now: Time) {
        self.with_gates(|gates| gates.retain(|_, gate| gate.idle_at() > now));
        for (limit, table) in self.tables.all() {
            table.slots.retain(|scope, shared| {
                let Some(slot) = Arc::get_mut(shared).map(Mutex::get_mut) else { return true };
                if slot.idle_at > now {
                    return true;
                }
                if let Some(disk) = self.disk.as_ref().filter(|_| slot.on_disk) {
                    disk.submit(Write::Forget(self.key(&limit, scope)));
                }
                table.len.fetch_sub(1, Ordering::Relaxed);
                false
            });
            if table.slots.capacity() > 4 * table.len.load(Ordering::Relaxed) + 1024 {
                table.slots.shrink_to_fit();
            }
        }
    }

    fn key(&self, limit: &Name, scope: &Scope) -> BudgetKey {
        BudgetKey { partition: self.provider.clone(), limit: limit.clone(), scope: scope.clone() }
    }
}

impl Table {
    fn get(&self, scope: &Scope) -> Option<Arc<Mutex<Slot>>> {
        self.slots.get(scope).map(|slot| slot.clone())
    }

    /// Keeps the slot that is there, if one is.
    pub fn insert(&self, scope: Scope, slot: Slot) -> Arc<Mutex<Slot>> {
        let entry = self.slots.entry(scope).or_insert_with(|| {
            self.len.fetch_add(1, Ordering::Relaxed);
            Arc::new(Mutex::new(slot))
        });
        entry.clone()
    }

    pub fn visit(&self, only: Option<&[Scope]>, mut visit: impl FnMut(&Scope, &Slot)) {
        match only {
            None => self.slots.iter().for_each(|slot| visit(slot.key(), &slot.lock())),
            Some(scopes) => {
                for (scope, slot) in
                    scopes.iter().filter_map(|scope| Some((scope, self.get(scope)?)))
                {
                    visit(scope, &slot.lock());
                }
            }
        }
    }
}
