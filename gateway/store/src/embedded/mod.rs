//! The store of a single node: meters in memory, with SQLite behind them.

mod book;
mod disk;
mod schema;
mod slot;
mod steps;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use smallvec::SmallVec;



use self::book::Book;
use self::disk::{Disk, Flush, Write};
use self::slot::Slot;
use super::{Grant, Reservation, Store, StoreError, TakeOutcome};
use outpace_clock::Clock;
use outpace_core::budget::{Availability, Correction, Meter, PauseState, PauseUpdate};
use outpace_core::model::{
    BudgetKey, BudgetRequest, Directory, Handle, Incident, Limit, Name, Partition, Scope, Time,
};

const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub struct Embedded {
    clock: Clock,
    books: Directory<Partition, Book>,
    disk: Option<Arc<Disk>>,
    /// Short windows were not written before a crash, so they count as full at this time.
    crashed_at: Option<Time>,
}

struct Held {
    book: Handle<Book>,
    slots: SmallVec<[(Scope, Arc<Mutex<Slot>>); 2]>,
    unwritten: Vec<Flush>,
}

impl Embedded {
    /// Keeps nothing across a restart, and no incidents.
    pub fn in_memory(clock: Clock) -> Arc<Embedded> {
        Embedded { clock, books: Directory::default(), disk: None, crashed_at: None }.start()
    }

    /// `limit_for` gives the policy's limit for a stored budget.
    pub fn open(
        folder: &Path,
        clock: Clock,
        limit_for: impl Fn(&BudgetKey) -> Option<Arc<Limit>>,
    ) -> Result<Arc<Embedded>, StoreError> {
        let (disk, saved) = Disk::open(folder, &clock)?;
        if let Clock::System(clock) = &clock {
            tokio::spawn(steps::watch(clock.clone(), Arc::downgrade(&disk)));
        }
        let (now, crashed_at) = (clock.read(), saved.crashed_at);
        let store = Embedded { clock, books: Directory::default(), disk: Some(disk), crashed_at };
        let mut unknown = std::collections::BTreeSet::new();
        for (key, saved) in saved.meters {
            match limit_for(&key) {
                Some(limit) => {
                    let slot = Slot::restore(&key, saved, limit, now);
                    store.book(&key.partition).table(&key.limit).insert(key.scope, slot);
                }
                None => drop(unknown.insert((key.partition, key.limit))),
            }
        }
        for (provider, limit) in unknown {
            tracing::warn!(%provider, %limit, "spend is stored for a limit that the policy no longer has; under a new name it starts afresh");
        }
        for (provider, scope, mut gate) in saved.gates {
            gate.forget_probe();
            store.book(&provider).with_gates(|gates| gates.insert(scope, gate));
        }
        Ok(store.start())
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
                    // A virtual clock would stand still for each trip to another thread.
                    None => store.sweep(),
                }
            }
        });
        store
    }

    fn sweep(&self) {
        let now = self.clock.now();
        self.all_books().iter().for_each(|book| book.sweep(now));
    }

    fn book(&self, provider: &Partition) -> Handle<Book> {
        self.books
            .get(provider, || Book::new(provider.clone(), self.disk.clone(), self.clock.clone()))
    }

    fn all_books(&self) -> Vec<Arc<Book>> {
        self.books.all().into_iter().map(|(_, book)| book).collect()
    }

    fn judge(&self, request: &BudgetRequest, spend: bool) -> TakeOutcome {
        let book = self.book(&request.partition);
        let slots: SmallVec<[_; 2]> =
            request.claims.iter().map(|claim| book.slot(claim, request.max_scopes)).collect();
        let mut gates = book.gates_among(&request.pause_scopes);
        let mut locked: SmallVec<[_; 2]> = slots.iter().map(|(_, slot)| slot.lock()).collect();
        // Read under the locks, so that each meter sees time only go forward.
        let clock = self.clock.read();
        let now = clock.time;
        let mut availability = Availability::default();
        let gap = gates.as_ref().and_then(|_| request.steady_gap());
        if let Some(gates) = &gates {
            let stops = request.pause_scopes.iter().enumerate();
            availability.pauses = stops
                .filter_map(|(at, scope)| Some((at, gates.get(scope)?.stop(gap, now)?)))
                .collect();
        }
        for (claim, slot) in request.claims.iter().zip(&mut locked) {
            slot.prepare(&claim.limit, self.crashed_at.map(|at| at + request.margin), clock);
            availability.limits.push(slot.meter.standing(claim, clock));
        }
        if !spend || !availability.is_clear(request) {
            return TakeOutcome::Blocked(availability);
        }

        let mut passes = Vec::new();
        if let Some(gates) = &mut gates {
            let admit = |(at, scope)| Some((at, gates.get_mut(scope)?.admit(gap, now)?));
            passes = request.pause_scopes.iter().enumerate().filter_map(admit).collect();
        }
        let mut holds = SmallVec::new();
        let mut unwritten = Vec::new();
        for (at, (claim, slot)) in request.claims.iter().zip(&mut locked).enumerate() {
            holds.push(slot.meter.take(claim, claim.limit.end_of(clock + request.reach), now));
            let standing = &mut availability.limits[at];
            (standing.remaining, standing.reset) = slot.meter.remaining(claim, clock);
            unwritten.extend(book.spent(&slots[at].0, slot, &claim.limit, claim.cost, now));
        }
        drop((locked, gates));
        let overflowed = slots.iter().any(|(scope, _)| *scope == Scope::OVERFLOW);
        let reservation = Box::new(Held { book, slots, unwritten });
        TakeOutcome::Granted(Grant {
            at: now,
            holds,
            passes,
            availability,
            overflowed,
            request: None,
            reservation,
        })
    }
}

#[async_trait]
impl Store for Embedded {
    async fn take(&self, request: &Arc<BudgetRequest>) -> Result<TakeOutcome, StoreError> {
        Ok(self.judge(request, true))
    }

    async fn peek(&self, request: &BudgetRequest) -> Result<Availability, StoreError> {
        Ok(self.judge(request, false).into_outlook())
    }

    async fn order(
        &self,
        provider: &Partition,
        scope: &Scope,
        order: PauseUpdate,
    ) -> Result<PauseState, StoreError> {
        let (gate, flush) = self.book(provider).order(scope, &order, self.clock.now());
        if let Some(flush) = flush {
            flush.wait().await?;
        }
        Ok(gate)
    }

    async fn gates(&self) -> Result<Vec<(Partition, Scope, PauseState)>, StoreError> {
        Ok(self.all_books().iter().flat_map(|book| book.all_gates()).collect())
    }

    async fn meters(
        &self,
        provider: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> Result<(), StoreError> {
        self.book(provider).table(limit).visit(only, |scope, slot| visit(scope, &slot.meter));
        Ok(())
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn record(&self, incident: Incident) {
        if let Some(disk) = &self.disk {
            disk.submit(Write::Incident(Box::new(incident)));
        }
    }

    async fn incidents(
        &self,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Incident>, StoreError> {
        match &self.disk {
            Some(disk) => disk.incidents(before, limit, self.clock.now()).await,
            None => Ok(Vec::new()),
        }
    }

    fn trouble(&self) -> Option<String> {
        self.disk.as_ref()?.trouble()
    }

    async fn close(&self) -> Result<(), StoreError> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let now = self.clock.now();
        let mut writes = Vec::new();
        for book in self.all_books() {
            book.sweep(now);
            book.each_slot(|key: BudgetKey, slot| {
                writes.push(Write::Meter(key, slot.final_state()))
            });
            let gates = book.all_gates().into_iter();
            writes.extend(gates.map(|(provider, scope, gate)| Write::Pause(provider, scope, gate)));
        }
        disk.close(writes).await
    }
}

#[async_trait]
impl Reservation for Held {
    fn is_pending(&self) -> bool {
        !self.unwritten.is_empty()
    }

    async fn recorded(&mut self) -> Result<(), StoreError> {
        for flush in std::mem::take(&mut self.unwritten) {
            flush.wait().await?;
        }
        Ok(())
    }

    fn revise(
        &mut self,
        request: &BudgetRequest,
        changes: &[(usize, Correction)],
        orders: &[(usize, PauseUpdate)],
    ) {
        for (at, change) in changes {
            let (claim, (scope, slot)) = (&request.claims[*at], &self.slots[*at]);
            let mut slot = slot.lock();
            let now = self.book.clock.now();
            let debt = change.debt.map(|(amount, _)| amount).unwrap_or_default();
            if slot.meter.revise(claim, change, now) {
                self.book.spent(scope, &mut slot, &claim.limit, debt, now);
            }
        }
        for (at, order) in orders {
            self.book.order(&request.pause_scopes[*at], order, self.book.clock.now());
        }
    }
}
