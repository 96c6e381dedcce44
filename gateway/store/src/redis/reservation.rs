//! An admitted call's part in the store: its revisions, and the leases on its concurrency slots.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use smallvec::SmallVec;

use super::known::MeterKey;
use super::pump::{Job, Then};
use super::share::Taken;
use super::wire::{self, Step};
use super::{Redis, State};
use crate::{Grant, Reservation, StoreError};
use outpace_core::budget::{Availability, Charge, Correction, PauseUpdate};
use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Name, Scope, Time};

const RENEW_AFTER: Duration = Duration::from_secs(3);

/// The slots that this node's calls hold, by meter and by the call's lease.
#[derive(Default)]
pub struct Leases(HashMap<MeterKey, HashMap<Name, Lease>>);

struct Lease {
    claim: Claim,
    hold: Charge,
    renewed: Time,
}

/// A grant on its way to the call. If that has gone, all that was taken is given back.
pub struct Unclaimed(Option<Grant>, Arc<BudgetRequest>);

struct Stub {
    store: Arc<Redis>,
    request: Arc<BudgetRequest>,
    lease: Name,
    scopes: SmallVec<[Scope; 2]>,
    /// [`State::write_backs`] when a share admitted the call.
    on_share: Option<u64>,
}

impl Leases {
    pub fn held(&self, key: &MeterKey) -> Amount {
        self.0.get(key).into_iter().flat_map(HashMap::values).map(|lease| lease.hold.amount()).sum()
    }

    /// With `all`, also those that are not due.
    pub fn renewals(&mut self, all: bool, now: Time) -> Vec<Job> {
        let mut jobs = Vec::new();
        for ((provider, _, scope), leases) in &mut self.0 {
            for (name, lease) in leases {
                if all || now - lease.renewed >= RENEW_AFTER {
                    lease.renewed = now;
                    let claim = wire::Claim::new(&lease.claim, scope);
                    let step = Step::Renew { claim, hold: lease.hold, lease: name };
                    jobs.push(Job::new(provider, &step, Then::Nothing));
                }
            }
        }
        jobs
    }

    fn end(&mut self, key: &MeterKey, name: &Name) -> Option<Lease> {
        let leases = self.0.get_mut(key)?;
        let lease = leases.remove(name);
        if leases.is_empty() {
            self.0.remove(key);
        }
        lease
    }
}

impl Redis {
    pub(super) fn grant(
        self: &Arc<Self>,
        state: &mut State,
        (request, lease): (&Arc<BudgetRequest>, Name),
        (availability, taken): (Availability, Taken),
        (at, on_share): (Time, bool),
    ) -> Grant {
        let Taken { holds, scopes, passes } = taken;
        let overflowed = scopes.contains(&Scope::OVERFLOW);
        let on_share = on_share.then_some(state.write_backs);
        let stub = Stub { store: self.clone(), request: request.clone(), lease, scopes, on_share };
        for (place, key) in stub.slots() {
            let held =
                Lease { claim: request.claims[place].clone(), hold: holds[place], renewed: at };
            state.leases.0.entry(key).or_default().insert(stub.lease.clone(), held);
        }
        Grant {
            at,
            holds,
            passes,
            availability,
            overflowed,
            request: None,
            reservation: Box::new(stub),
        }
    }
}

impl Unclaimed {
    pub fn new(grant: Grant, request: Arc<BudgetRequest>) -> Unclaimed {
        Unclaimed(Some(grant), request)
    }

    pub fn claim(mut self) -> Option<Grant> {
        self.0.take()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some(mut grant) = self.0.take() else { return };
        let undo = |from: &Charge| {
            let to = Charge { flight: None, ..from.reduced_to(Amount::ZERO) };
            Correction { from: *from, to, debt: None, observation: None }
        };
        let changes: Vec<_> = grant.holds.iter().map(undo).enumerate().collect();
        let lost = grant.passes.iter().map(|(at, pass)| (*at, PauseUpdate::Lost(*pass)));
        grant.reservation.revise(&self.1, &changes, &lost.collect::<Vec<_>>());
    }
}

impl Stub {
    fn key(&self, at: usize) -> MeterKey {
        (
            self.request.partition.clone(),
            self.request.claims[at].limit.name.clone(),
            self.scopes[at].clone(),
        )
    }

    fn slots(&self) -> impl Iterator<Item = (usize, MeterKey)> {
        let places = 0..self.request.claims.len();
        let slots = places.filter(|at| self.request.claims[*at].limit.kind == Kind::Concurrency);
        slots.map(|at| (at, self.key(at)))
    }

    /// A revision is never sent twice. If it may be lost, its debt goes on the share.
    fn if_lost(&self, at: usize, change: Correction) -> Then {
        if change.debt.is_none() {
            return Then::Nothing;
        }
        let (store, request, scope) =
            (self.store.clone(), self.request.clone(), self.scopes[at].clone());
        Then::Call(Box::new(move |result| {
            if result.is_err()
                && let State { share: Some(share), known, .. } = &mut *store.state.lock()
            {
                share.revise(known, (&request, at, &scope), &change, false, store.clock.now());
            }
        }))
    }
}

#[async_trait]
impl Reservation for Stub {
    fn is_pending(&self) -> bool {
        false
    }

    async fn recorded(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    fn revise(
        &mut self,
        request: &BudgetRequest,
        changes: &[(usize, Correction)],
        orders: &[(usize, PauseUpdate)],
    ) {
        let (provider, now) = (&request.partition, self.store.clock.now());
        let job = |&(at, change): &(usize, Correction)| {
            let claim = wire::Claim::new(&request.claims[at], &self.scopes[at]);
            let step = Step::Revise { claim, change: (&change).into(), lease: &self.lease };
            let slot = request.claims[at].limit.kind == Kind::Concurrency;
            Job::new(provider, &step, if slot { Then::Keep } else { self.if_lost(at, change) })
        };
        let jobs: SmallVec<[Job; 2]> = changes.iter().map(job).collect();

        let state = &mut *self.store.state.lock();
        let unwritten = self.on_share == Some(state.write_backs);
        for ((at, change), job) in changes.iter().zip(jobs) {
            if request.claims[*at].limit.kind == Kind::Concurrency {
                let key = self.key(*at);
                let lease = state.leases.end(&key, &self.lease);
                if let Some(lease) = lease.filter(|_| change.to.amount() > Amount::ZERO) {
                    let lease = Lease { hold: change.to, ..lease };
                    state.leases.0.entry(key).or_default().insert(self.lease.clone(), lease);
                }
                if !unwritten {
                    state.send_or_keep(job);
                }
            } else if state.link.is_some() {
                state.send(job);
            } else if let Some(share) = &mut state.share {
                share.revise(
                    &state.known,
                    (request, *at, &self.scopes[*at]),
                    change,
                    unwritten,
                    now,
                );
            }
        }
        for (at, order) in orders {
            let scope = &request.pause_scopes[*at];
            if state.link.is_some() {
                let step = Step::Order { scope, order: order.into() };
                state.send(Job::new(provider, &step, Then::Nothing));
            } else if let Some(gate) = state.known.gates.get_mut(&(provider.clone(), scope.clone()))
            {
                gate.apply(order, now);
            }
        }
    }
}

impl Drop for Stub {
    fn drop(&mut self) {
        for (_, key) in self.slots() {
            self.store.state.lock().leases.end(&key, &self.lease);
        }
    }
}
