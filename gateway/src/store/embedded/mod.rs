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

pub use self::schema::create_database;

use self::book::Book;
use self::disk::{Disk, Flush, Write};
use self::slot::{MeterKey, Slot};
use super::{Grant, Receipt, Store, StoreError, Verdict};
use crate::budget::{Change, Gate, Meter, Order, Outlook};
use crate::model::{Ask, Clock, Directory, Handle, Incident, Limit, Name, Scope, Time};

const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub struct Embedded {
    clock: Clock,
    books: Directory<Book>,
    disk: Option<Arc<Disk>>,
    /// Short windows were not written before a crash, so they count as full at this time.
    crashed_at: Option<Time>,
}

struct Held {
    clock: Clock,
    book: Handle<Book>,
    slots: SmallVec<[(Scope, Arc<Mutex<Slot>>); 2]>,
    unwritten: Vec<Flush>,
}

impl Embedded {
    /// Keeps nothing across a restart, and no incidents.
    pub fn in_memory(clock: Clock) -> Arc<Embedded> {
        Embedded { clock, books: Directory::default(), disk: None, crashed_at: None }.start()
    }

    /// `limit_for` gives the policy's limit for a provider, a limit's name and a scope.
    pub fn open(
        folder: &Path,
        clock: Clock,
        limit_for: impl Fn(&str, &str, &Scope) -> Option<Arc<Limit>>,
    ) -> Result<Arc<Embedded>, StoreError> {
        let (disk, saved) = Disk::open(folder, &clock)?;
        if clock.booted_at().is_some() {
            tokio::spawn(steps::watch(clock, Arc::downgrade(&disk)));
        }
        let (now, crashed_at) = (clock.now(), saved.crashed_at);
        let store = Embedded { clock, books: Directory::default(), disk: Some(disk), crashed_at };
        let mut unknown = std::collections::BTreeSet::new();
        for (key, saved) in saved.meters {
            match limit_for(&key.provider, &key.limit, &key.scope) {
                Some(limit) => {
                    let slot = Slot::restore(saved, limit, now);
                    store.book(&key.provider).table(&key.limit).insert(key.scope, slot);
                }
                None => drop(unknown.insert((key.provider, key.limit))),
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
        let weak = Arc::downgrade(&store);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_EVERY).await;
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

    fn book(&self, provider: &Name) -> Handle<Book> {
        self.books.get(provider, || Book::new(provider.clone(), self.disk.clone()))
    }

    fn all_books(&self) -> Vec<Arc<Book>> {
        self.books.all().into_iter().map(|(_, book)| book).collect()
    }

    fn judge(&self, ask: &Ask, spend: bool) -> Verdict {
        let book = self.book(&ask.provider);
        let slots: SmallVec<[_; 2]> =
            ask.claims.iter().map(|claim| book.slot(claim, ask.max_scopes, &self.clock)).collect();
        let mut gates = book.gates_among(&ask.gates);
        let mut locked: SmallVec<[_; 2]> = slots.iter().map(|(_, slot)| slot.lock()).collect();
        // Read under the locks, so that each meter sees time only go forward.
        let now = self.clock.now();

        let mut outlook = Outlook::default();
        let gap = gates.as_ref().and_then(|_| ask.steady_gap());
        if let Some(gates) = &gates {
            let stops = ask.gates.iter().enumerate();
            outlook.stops = stops
                .filter_map(|(at, scope)| Some((at, gates.get(scope)?.stop(gap, now)?)))
                .collect();
        }
        for (claim, slot) in ask.claims.iter().zip(&mut locked) {
            slot.prepare(&claim.limit, self.crashed_at.map(|at| at + ask.margin), now);
            outlook.standings.push(slot.meter.standing(claim, now));
        }
        if !spend || !outlook.is_clear(ask) {
            return Verdict::Blocked(outlook);
        }

        let mut passes = Vec::new();
        if let Some(gates) = &mut gates {
            let admit = |(at, scope)| Some((at, gates.get_mut(scope)?.admit(gap, now)?));
            passes = ask.gates.iter().enumerate().filter_map(admit).collect();
        }
        let mut holds = SmallVec::new();
        let mut unwritten = Vec::new();
        for (at, (claim, slot)) in ask.claims.iter().zip(&mut locked).enumerate() {
            holds.push(slot.meter.take(claim, claim.limit.end_of(now + ask.reach), now));
            let standing = &mut outlook.standings[at];
            (standing.remaining, standing.reset) = slot.meter.remaining(claim, now);
            unwritten.extend(book.spent(&slots[at].0, slot, &claim.limit, claim.cost, now));
        }
        drop((locked, gates));
        let overflowed = slots.iter().any(|(scope, _)| *scope == Scope::OVERFLOW);
        let receipt = Box::new(Held { clock: self.clock, book, slots, unwritten });
        Verdict::Granted(Grant { at: now, holds, passes, outlook, overflowed, ask: None, receipt })
    }
}

#[async_trait]
impl Store for Embedded {
    async fn take(&self, ask: &Arc<Ask>) -> Result<Verdict, StoreError> {
        Ok(self.judge(ask, true))
    }

    async fn peek(&self, ask: &Ask) -> Result<Outlook, StoreError> {
        Ok(self.judge(ask, false).into_outlook())
    }

    async fn order(
        &self,
        provider: &Name,
        scope: &Scope,
        order: Order,
    ) -> Result<Gate, StoreError> {
        let (gate, flush) = self.book(provider).order(scope, &order, self.clock.now());
        if let Some(flush) = flush {
            flush.wait().await?;
        }
        Ok(gate)
    }

    async fn gates(&self) -> Result<Vec<(Name, Scope, Gate)>, StoreError> {
        Ok(self.all_books().iter().flat_map(|book| book.all_gates()).collect())
    }

    async fn meters(
        &self,
        provider: &Name,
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
            book.each_slot(|key: MeterKey, slot| {
                writes.push(Write::Meter(key, slot.final_state()))
            });
            let gates = book.all_gates().into_iter();
            writes.extend(gates.map(|(provider, scope, gate)| Write::Gate(provider, scope, gate)));
        }
        disk.close(writes).await
    }
}

#[async_trait]
impl Receipt for Held {
    fn is_pending(&self) -> bool {
        !self.unwritten.is_empty()
    }

    async fn recorded(&mut self) -> Result<(), StoreError> {
        for flush in std::mem::take(&mut self.unwritten) {
            flush.wait().await?;
        }
        Ok(())
    }

    fn revise(&mut self, ask: &Ask, changes: &[(usize, Change)], orders: &[(usize, Order)]) {
        for (at, change) in changes {
            let (claim, (scope, slot)) = (&ask.claims[*at], &self.slots[*at]);
            let mut slot = slot.lock();
            let now = self.clock.now();
            let debt = change.debt.map(|(amount, _)| amount).unwrap_or_default();
            if slot.meter.revise(claim, change, now) {
                self.book.spent(scope, &mut slot, &claim.limit, debt, now);
            }
        }
        for (at, order) in orders {
            self.book.order(&ask.gates[*at], order, self.clock.now());
        }
    }
}
