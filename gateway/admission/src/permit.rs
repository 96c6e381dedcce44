//! An admitted call, and how what it really cost is reported to the store.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outpace_core::budget::{
    Availability, Correction, Observation, PauseUpdate, Recovery, Resource,
};
use outpace_core::learn::Statement;
use outpace_core::model::{
    Amount, AmountOrigin, BudgetRequest, Claim, ClockReading, Kind, Limit, LocalArc, Scope, Time,
    Unit,
};
use outpace_store::{Grant, TakeOutcome};
use smallvec::SmallVec;

use crate::learning::Learning;
use crate::partition::PartitionState;
use crate::refusal::AdmitError;

/// An admitted call's reservation of its limits.
///
/// Admission charged an estimate, to be counted for the longest time possible. The proxy reports
/// each step of the call here, and the permit corrects the charge. Dropping it makes the last
/// corrections and frees any concurrency slot. A call that was never sent costs nothing.
pub struct Permit {
    state: LocalArc<PartitionState<Permit>>,
    request: Arc<BudgetRequest>,
    grant: Grant,
    /// When the store was asked, on this node's clock. See [`Permit::store_time`].
    requested_at: Time,
    /// The partition's count of reloads at admission.
    replans: u64,
    sent_at: Option<Time>,
    /// What each claim has been charged in place of its estimate.
    settled: SmallVec<[Option<Amount>; 2]>,
    /// Corrections by the index of their claim, not yet sent to the store.
    corrections: SmallVec<[(usize, Correction); 2]>,
    /// Updates by the index of their pause scope, not yet sent to the store.
    pause_updates: Vec<(usize, PauseUpdate)>,
    /// The reply says that a known limit has nothing left.
    is_spent: bool,
    /// `None` if all the call's amounts are fixed.
    learning: Option<Box<Learning<Permit>>>,
}

impl Permit {
    pub(crate) fn new(
        state: LocalArc<PartitionState<Permit>>,
        request: Arc<BudgetRequest>,
        mut grant: Grant,
        requested_at: Time,
    ) -> Box<Permit> {
        let request = grant.request.take().unwrap_or(request);
        state.traffic.note_admission();
        // Boxed at once, since every future that it passes through would otherwise need room for it.
        Box::new(Permit {
            replans: state.replans.load(Ordering::SeqCst),
            settled: request.claims.iter().map(|_| None).collect(),
            state,
            request,
            grant,
            requested_at,
            sent_at: None,
            corrections: SmallVec::new(),
            pause_updates: Vec::new(),
            is_spent: false,
            learning: None,
        })
    }

    /// `has_waited` says that the call was in a queue.
    pub(crate) fn learning(
        mut self: Box<Self>,
        learning: Option<Box<Learning<Permit>>>,
        has_waited: bool,
    ) -> Box<Permit> {
        let Some(mut learning) = learning else { return self };
        learning.admit(&self.request, &self.grant.availability, has_waited);
        self.learning = Some(learning);
        // The provider's bucket was empty when it throttled, so the call that ends the pause empties
        // the inferred one.
        if self.grant.recoveries.iter().any(|(_, it)| matches!(it, Recovery::Probe(_))) {
            for (index, claim) in self.request.clone().claims.iter().enumerate() {
                if claim.limit.origin == AmountOrigin::Inferred
                    && matches!(claim.limit.kind, Kind::Bucket { .. })
                {
                    self.settle(
                        index,
                        claim.cost + self.grant.availability.limits[index].remaining,
                    );
                }
            }
        }
        self
    }

    /// The call's claims, with the pools and the amounts that it was admitted under.
    pub fn request(&self) -> &Arc<BudgetRequest> {
        &self.request
    }

    /// Waits until the spend would outlast a crash.
    pub(crate) async fn recorded(mut self: Box<Self>) -> Result<Box<Permit>, AdmitError> {
        if self.grant.reservation.is_pending() {
            self.grant.reservation.recorded().await?;
        }
        Ok(self)
    }

    /// The state of the call's limits just after it was admitted.
    pub fn availability(&self) -> &Availability {
        &self.grant.availability
    }

    /// How long to wait before sending, which is nearly always zero.
    ///
    /// Earlier calls' units were released early, by the provider's steady latency. If that latency
    /// has suddenly dropped, this call could reach the provider while those are still in its
    /// window. That matters only for a limit that is at least half spent.
    pub fn delay(&self) -> Duration {
        let claims = self.request.claims.iter().zip(&self.grant.availability.limits);
        let claims = claims.filter(|(claim, _)| claim.limit.enforce);
        let near_limit =
            claims.filter(|(claim, it)| it.remaining + it.remaining <= claim.limit.capacity);
        // A quota's units end with its period, so latency makes no difference to them.
        let timed = near_limit.filter(|(claim, _)| !matches!(claim.limit.kind, Kind::Quota(_)));
        let Some(window) = timed.filter_map(|(claim, _)| claim.limit.window()).max() else {
            return Duration::ZERO;
        };
        self.state.traffic.floor().overcredit(window, self.requested_at).min(self.request.margin)
    }

    /// The request is about to be written to a connected upstream.
    pub fn mark_sent(&mut self) {
        let now = self.state.clock.now();
        self.sent_at = Some(now);
        self.set_counted_by(now + self.request.margin, |_, end| end);
        if self.was_reloaded() {
            let counted_by = self.store_time(now + self.request.margin).time;
            for index in 0..self.request.claims.len() {
                if self.request.claims[index].limit.kind != Kind::Concurrency {
                    self.correction(index).counted_by = Some(counted_by);
                }
            }
        }
        // No waiter needs waking: no unit now ends sooner than the waiters were told.
        self.send_to_store();
    }

    /// The provider has said that it did not process the request, which therefore costs nothing.
    pub fn mark_unprocessed(&mut self) {
        self.sent_at = None;
    }

    /// The reply's head has come, so the provider has counted the call. Returns the time since
    /// [`Permit::mark_sent`].
    pub fn mark_replied(&mut self, credit_steady_latency: bool) -> Duration {
        let now = self.state.clock.now();
        let latency = now - self.sent_at.unwrap_or(now);
        self.state.traffic.note_reply(now);
        let credit = credit_steady_latency.then(|| self.state.traffic.record_latency(latency, now));
        self.set_counted_by(now - credit.unwrap_or_default(), Time::min);
        latency
    }

    /// Reports what the reply states of the claim at `index`: its amount, its pool and its count.
    pub fn note_statement(&mut self, index: usize, statement: &Statement) {
        let (admitted, now) = (self.grant.at, self.state.clock.read());
        let current =
            self.learning.as_mut().and_then(|it| it.note_statement(index, statement, admitted));
        let claim = current.as_ref().unwrap_or(&self.request.claims[index]);
        self.is_spent |= statement.count.is_some_and(|count| count.remaining < claim.cost);
        let observation = statement.count.map(|count| Observation::of(count, &claim.limit, now));
        if claim.key != self.request.claims[index].key {
            return self.move_to_pool(index, claim.clone(), observation);
        }
        if claim.limit.observe.is_some() {
            self.observe(index, observation);
        }
        if self.learning.as_ref().is_some_and(|learning| learning.is_starting(index)) {
            self.send_to_store();
            self.learning.iter_mut().for_each(|it| it.leave_slow_start(index, Some(statement)));
        }
    }

    /// The call fell in another pool than it was charged to. The charge is given back, and made there.
    fn move_to_pool(&mut self, index: usize, mut claim: Claim, observation: Option<Observation>) {
        self.settle(index, Amount::ZERO);
        self.observe(index, None);
        let slow_start = self.learning.as_mut().map(|it| it.take_slow_start(index));
        // The call has been made, so the charge must not be refused.
        claim.limit = Arc::new(Limit { enforce: false, ..Limit::clone(&claim.limit) });
        let (claims, pause_scopes) = ([claim].into_iter().collect(), SmallVec::new());
        let request =
            Arc::new(BudgetRequest { claims, pause_scopes, ..BudgetRequest::clone(&self.request) });
        let state = self.state.clone();
        tokio::spawn(async move {
            let requested_at = state.clock.now();
            if let Ok(TakeOutcome::Granted(grant)) = state.store.take(&request).await {
                let mut permit = Permit::new(state, request, grant, requested_at);
                permit.sent_at = Some(requested_at);
                permit.set_counted_by(requested_at, Time::min);
                permit.observe(0, observation);
            }
            drop(slow_start);
        });
    }

    /// The reply was a throttle, and `scope` is paused for `wait`. Unless the reply says that a known
    /// limit is spent, there may be one to infer.
    pub fn mark_throttled(&mut self, scope: &Scope, wait: Duration) {
        self.learning.iter().filter(|_| !self.is_spent).for_each(|it| it.throttle(scope, wait));
    }

    /// Reports the provider's own count for the claim at `index`. `None` if the reply has none.
    pub fn observe(&mut self, index: usize, observation: Option<Observation>) {
        let admitted = self.grant.at;
        let correction = self.correction(index);
        correction.to.in_flight_until = None;
        correction.observation =
            observation.map(|observation| Observation { admitted, ..observation });
    }

    /// Reports the real cost of the claim at `index`. What exceeds the charge becomes debt. A lower
    /// cost first cancels debt that the store has not yet been told of, and the rest is refunded.
    pub fn settle(&mut self, index: usize, cost: Amount) {
        let charged = self.settled[index].replace(cost).unwrap_or(self.request.claims[index].cost);
        if cost > charged {
            let now = self.store_time(self.state.clock.now());
            let end = self.request.claims[index].limit.end_of(now);
            let correction = self.correction(index);
            let earlier = correction.debt.map_or(Amount::ZERO, |(amount, _)| amount);
            correction.debt = Some((earlier + cost - charged, end));
        } else if cost < charged {
            let correction = self.correction(index);
            let mut refund = charged - cost;
            if let Some((debt, _)) = &mut correction.debt {
                let forgiven = refund.min(*debt);
                *debt -= forgiven;
                refund -= forgiven;
            }
            correction.debt.take_if(|(debt, _)| *debt == Amount::ZERO);
            let left = (correction.to.amount() - refund).at_least_zero();
            correction.to = correction.to.reduced_to(left);
        }
    }

    /// What each claim has cost, with the time spent upstream so far.
    pub fn costs(&self) -> impl Iterator<Item = Amount> {
        let spent = self.sent_at.map(|sent_at| self.state.clock.now() - sent_at);
        self.request.claims.iter().zip(&self.settled).map(move |(claim, settled)| match spent {
            None => Amount::ZERO,
            Some(spent) if claim.limit.unit == Unit::Seconds && settled.is_none() => {
                Amount::from_f64(spent.as_secs_f64())
            }
            Some(_) => settled.unwrap_or(claim.cost),
        })
    }

    /// The reply was no throttle, which ends any pause that this call was probing.
    pub fn mark_not_throttled(&mut self, mut ramp: Duration) {
        if let Some(learning) = &self.learning {
            learning.accept();
            if !self.grant.recoveries.is_empty() && learning.is_inferring() {
                ramp = Duration::ZERO;
            }
        }
        let answered = |(index, recovery)| (index, PauseUpdate::Answered { recovery, ramp });
        self.pause_updates.extend(self.grant.recoveries.drain(..).map(answered));
    }

    /// Takes the call's part in the recovery of `scope` from a pause, such as being its probe. Use
    /// it when the reply is a throttle, whose update must say which part the call had.
    pub fn take_recovery(&mut self, scope: &Scope) -> Option<Recovery> {
        let (recoveries, scopes) = (&mut self.grant.recoveries, &self.request.pause_scopes);
        let position = recoveries.iter().position(|(index, _)| scopes[*index] == *scope)?;
        Some(recoveries.remove(position).1)
    }

    /// Tells the store what has been learned, and wakes the calls that may go because of it.
    pub fn commit(&mut self) {
        let limits: SmallVec<[usize; 2]> =
            self.corrections.iter().map(|(index, _)| *index).collect();
        let pauses: Vec<usize> = self.pause_updates.iter().map(|(index, _)| *index).collect();
        self.send_to_store();
        let claims = limits.iter().map(|index| &self.request.claims[*index]);
        for claim in claims.clone().filter(|claim| claim.key.partition != self.request.partition) {
            (self.state.on_shared_freed)((!self.grant.overflowed).then(|| Resource::limit(claim)));
        }
        // The calls that wait for an overflow budget each know it under their own scope.
        if self.grant.overflowed && !limits.is_empty() {
            self.state.unblock_all(|resource| match resource {
                Resource::Limit(limit, _) => claims.clone().any(|claim| claim.key.limit == *limit),
                Resource::Pause(_) => false,
            });
        }
        if !limits.is_empty() || !pauses.is_empty() {
            let pauses = pauses.iter().map(|index| self.request.pause_scopes[*index].clone());
            self.state.unblock(claims.map(Resource::limit).chain(pauses.map(Resource::Pause)));
        }
    }

    /// Whether the policy has changed since the call was admitted.
    fn was_reloaded(&self) -> bool {
        self.replans != self.state.replans.load(Ordering::SeqCst)
    }

    fn send_to_store(&mut self) {
        if self.corrections.is_empty() && self.pause_updates.is_empty() {
            return;
        }
        self.grant.reservation.revise(&self.request, &self.corrections, &self.pause_updates);
        self.pause_updates.clear();
        for (index, correction) in self.corrections.drain(..) {
            self.grant.charges[index] = correction.to;
        }
    }

    /// The provider has counted the call by `counted`, which gives each charge a new end. `pick`
    /// chooses between the charge's present end and that new one.
    fn set_counted_by(&mut self, counted: Time, pick: fn(Time, Time) -> Time) {
        let counted = self.store_time(counted);
        for index in 0..self.request.claims.len() {
            let (limit, present) =
                (&self.request.claims[index].limit, self.grant.charges[index].end);
            if limit.kind == Kind::Concurrency {
                continue;
            }
            let end = pick(present, limit.end_of(counted));
            if end != present {
                self.correction(index).to.end = end;
            }
        }
    }

    /// The unsent correction for the claim at `index`, which is added if there is none.
    fn correction(&mut self, index: usize) -> &mut Correction {
        let known = self.corrections.iter().position(|(claim, _)| *claim == index);
        let position = known.unwrap_or(self.corrections.len());
        if known.is_none() {
            self.corrections.push((index, Correction::of(self.grant.charges[index])));
        }
        &mut self.corrections[position].1
    }

    /// Converts a time on this node's clock to the store's. The store made its grant some time
    /// after `requested_at`, so the result may be late but never early, and a unit never ends too
    /// soon.
    fn store_time(&self, time: Time) -> ClockReading {
        self.state.clock.reading_at(self.grant.at + (time - self.requested_at))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let costs: SmallVec<[Amount; 2]> = self.costs().collect();
        for (index, cost) in costs.into_iter().enumerate() {
            let limit = &self.request.claims[index].limit;
            let (is_concurrency, timed) =
                (limit.kind == Kind::Concurrency, limit.unit == Unit::Seconds);
            if is_concurrency || timed {
                // A concurrency slot is given back. So is an estimate of seconds: the real time is
                // then charged in full, to count from now and not from admission.
                self.settle(index, Amount::ZERO);
            }
            if !is_concurrency {
                self.settle(index, cost);
            }
            if self.grant.charges[index].in_flight_until.is_some() {
                self.correction(index).to.in_flight_until = None;
            }
        }
        let lost = |(index, recovery)| (index, PauseUpdate::Lost(recovery));
        self.pause_updates.extend(self.grant.recoveries.drain(..).map(lost));
        let capped = self.request.claims.iter().filter(|it| it.limit.kind == Kind::Concurrency);
        let took = self.sent_at.map(|sent_at| self.state.clock.now() - sent_at);
        self.state.traffic.note_end(took, capped.map(|it| &it.key.limit));
        self.learning.iter_mut().for_each(|it| it.end(self.sent_at.is_some()));
        self.commit();
    }
}
