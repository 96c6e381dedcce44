use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use smallvec::SmallVec;

use super::Denial;
use super::room::Room;
use outpace_core::budget::{
    Availability, Charge, Correction, Observation, PauseUpdate, Recovery, Resource,
};
use outpace_core::model::{Amount, BudgetRequest, ClockReading, Handle, Kind, Scope, Time, Unit};
use outpace_store::Grant;

/// An admitted call's hold on its limits. It is told how the call goes, and dropping it settles
/// the account: a call that was never handed over costs nothing.
pub struct Permit {
    room: Handle<Room>,
    request: Arc<BudgetRequest>,
    grant: Grant,
    /// When the store was asked, on our clock. Times are carried over to the store's clock from
    /// here, which can only make them late.
    asked: Time,
    replans: u64,
    handed: Option<Time>,
    /// What each claim has been charged in place of its estimate.
    settled: SmallVec<[Option<Amount>; 2]>,
    /// Not yet sent to the store.
    changes: SmallVec<[(usize, Correction); 2]>,
    orders: Vec<(usize, PauseUpdate)>,
}

impl Permit {
    pub(super) fn new(
        room: Handle<Room>,
        request: Arc<BudgetRequest>,
        mut grant: Grant,
        asked: Time,
    ) -> Permit {
        let request = grant.request.take().unwrap_or(request);
        room.pulse.add_in_flight(1);
        Permit {
            replans: room.replans.load(Ordering::SeqCst),
            settled: request.claims.iter().map(|_| None).collect(),
            room,
            request,
            grant,
            asked,
            handed: None,
            changes: SmallVec::new(),
            orders: Vec::new(),
        }
    }

    pub(super) async fn recorded(mut self) -> Result<Permit, Denial> {
        if self.grant.reservation.is_pending() {
            self.grant.reservation.recorded().await?;
        }
        Ok(self)
    }

    /// Where the call stood with its limits once admitted.
    pub fn availability(&self) -> &Availability {
        &self.grant.availability
    }

    /// How long to wait before sending, because the provider has suddenly got faster and the
    /// units that made room for this call may have been let go too soon.
    pub fn delay(&self) -> Duration {
        let claims = self.request.claims.iter().zip(&self.grant.availability.limits);
        let near_limit = claims.filter(|(claim, standing)| {
            standing.remaining + standing.remaining <= claim.limit.capacity
        });
        // A quota's units do not end a window after they were counted.
        let timed = near_limit.filter(|(claim, _)| !matches!(claim.limit.kind, Kind::Quota(_)));
        let Some(window) = timed.filter_map(|(claim, _)| claim.limit.window()).max() else {
            return Duration::ZERO;
        };
        self.room.pulse.floor().overcredit(window, self.asked).min(self.request.margin)
    }

    /// The request is about to be written to a connected upstream.
    pub fn mark_sent(&mut self) {
        let now = self.room.clock.now();
        self.handed = Some(now);
        self.counted_by(now + self.request.margin, |_, end| end);
        // No end has come sooner than those who wait were told.
        self.send();
    }

    /// The reply's head has come. Returns how long that took.
    pub fn mark_replied(&mut self, credit_steady_latency: bool) -> Duration {
        let now = self.room.clock.now();
        let latency = now - self.handed.unwrap_or(now);
        self.room.pulse.note_reply(now);
        let credit = credit_steady_latency.then(|| self.room.pulse.credit(latency, now));
        self.counted_by(now - credit.unwrap_or_default(), Time::min);
        latency
    }

    /// The reply has shown the provider's count of the claim at `at`, or will not.
    pub fn observe(&mut self, at: usize, observation: Option<Observation>) {
        let admitted = self.grant.at;
        let change = self.change(at);
        change.to.flight = None;
        change.observation = observation.map(|observation| Observation { admitted, ..observation });
    }

    /// The claim at `at` turned out to cost this much.
    pub fn settle(&mut self, at: usize, cost: Amount) {
        let charged = self.settled[at].replace(cost).unwrap_or(self.request.claims[at].cost);
        if cost > charged {
            let end = self.request.claims[at].limit.end_of(self.store_time(self.room.clock.now()));
            let change = self.change(at);
            let earlier = change.debt.map_or(Amount::ZERO, |(amount, _)| amount);
            change.debt = Some((earlier + cost - charged, end));
        } else if cost < charged {
            let change = self.change(at);
            let mut back = charged - cost;
            if let Some((debt, _)) = &mut change.debt {
                let forgiven = back.min(*debt);
                *debt -= forgiven;
                back -= forgiven;
            }
            change.debt.take_if(|(debt, _)| *debt == Amount::ZERO);
            change.to = change.to.reduced_to((change.to.amount() - back).at_least_zero());
        }
    }

    /// What each claim has cost, with the time spent upstream so far.
    pub fn costs(&self) -> impl Iterator<Item = Amount> {
        let spent = self.handed.map(|handed| self.room.clock.now() - handed);
        self.request.claims.iter().zip(&self.settled).map(move |(claim, settled)| match spent {
            None => Amount::ZERO,
            Some(spent) if claim.limit.unit == Unit::Seconds && settled.is_none() => {
                Amount::from_f64(spent.as_secs_f64())
            }
            Some(_) => settled.unwrap_or(claim.cost),
        })
    }

    /// The reply was no throttle, which ends any pause that this call was probing.
    pub fn mark_not_throttled(&mut self, ramp: Duration) {
        let passes = self.grant.passes.drain(..);
        self.orders.extend(passes.map(|(at, pass)| (at, PauseUpdate::Answered { pass, ramp })));
    }

    /// The call's part in the recovery of `scope`, for the throttle that its reply turned out to be.
    pub fn take_recovery(&mut self, scope: &Scope) -> Option<Recovery> {
        let at = self
            .grant
            .passes
            .iter()
            .position(|(at, _)| self.request.pause_scopes[*at] == *scope)?;
        Some(self.grant.passes.remove(at).1)
    }

    /// Tells the store what has been learned, and wakes the calls that may go because of it.
    pub fn commit(&mut self) {
        let limits: SmallVec<[usize; 2]> = self.changes.iter().map(|(at, _)| *at).collect();
        let gates: Vec<usize> = self.orders.iter().map(|(at, _)| *at).collect();
        self.send();
        let (request, overflowed) = (&self.request, self.grant.overflowed);
        let changed = |resource: &Resource| match resource {
            Resource::Limit(name, scope) => {
                limits.iter().map(|at| &request.claims[*at]).any(|claim| {
                    claim.limit.name == *name && (overflowed || claim.key.scope == *scope)
                })
            }
            Resource::Pause(scope) => gates.iter().any(|at| request.pause_scopes[*at] == *scope),
        };
        let replanned = self.replans != self.room.replans.load(Ordering::SeqCst);
        // Each of these can hold up lines other than the call's own.
        if !gates.is_empty() || overflowed || replanned {
            self.room.unblock_all(changed);
        } else if !limits.is_empty() {
            self.room.unblock(&request.queue, changed);
        }
    }

    fn send(&mut self) {
        if self.changes.is_empty() && self.orders.is_empty() {
            return;
        }
        self.grant.reservation.revise(&self.request, &self.changes, &self.orders);
        self.orders.clear();
        for (at, change) in self.changes.drain(..) {
            self.grant.holds[at] = change.to;
        }
    }

    /// `pick` chooses between a hold's present end and the one that `counted` gives.
    fn counted_by(&mut self, counted: Time, pick: fn(Time, Time) -> Time) {
        let counted = self.store_time(counted);
        for at in 0..self.request.claims.len() {
            let (limit, present) = (&self.request.claims[at].limit, self.grant.holds[at].end);
            if limit.kind == Kind::Concurrency {
                continue;
            }
            let end = pick(present, limit.end_of(counted));
            if end != present {
                self.change(at).to.end = end;
            }
        }
    }

    fn change(&mut self, at: usize) -> &mut Correction {
        let position =
            self.changes.iter().position(|(claim, _)| *claim == at).unwrap_or_else(|| {
                let hold: Charge = self.grant.holds[at];
                self.changes
                    .push((at, Correction { from: hold, to: hold, debt: None, observation: None }));
                self.changes.len() - 1
            });
        &mut self.changes[position].1
    }

    fn store_time(&self, time: Time) -> ClockReading {
        self.room.clock.reading_at(self.grant.at + (time - self.asked))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let costs: SmallVec<[Amount; 2]> = self.costs().collect();
        for (at, cost) in costs.into_iter().enumerate() {
            let limit = &self.request.claims[at].limit;
            let (slot, timed) = (limit.kind == Kind::Concurrency, limit.unit == Unit::Seconds);
            if slot || timed {
                // Time is counted when it has been spent, not from when it was estimated.
                self.settle(at, Amount::ZERO);
            }
            if !slot {
                self.settle(at, cost);
            }
            if self.grant.holds[at].flight.is_some() {
                self.change(at).to.flight = None;
            }
        }
        let passes = self.grant.passes.drain(..);
        self.orders.extend(passes.map(|(at, pass)| (at, PauseUpdate::Lost(pass))));
        self.room.pulse.add_in_flight(-1);
        self.commit();
    }
}
