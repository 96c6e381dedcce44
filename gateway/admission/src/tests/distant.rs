//! A store that is some way off: the embedded one, with a delay on the way there and back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use outpace_clock::Clock;
use outpace_core::budget::{Availability, Correction, Meter, PauseState, PauseUpdate};
use outpace_core::learn::Learned;
use outpace_core::model::{
    Amount, BudgetKey, BudgetRequest, Incident, Name, Partition, PauseKey, PolicySummary, Scope,
    Time,
};
use outpace_store::{
    CurrentLimits, Decision, Embedded, Grant, Learners, Reservation, Store, StoreError,
    StoreResult, TakeOutcome, WaitingCall,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Fixture;
use crate::Admission;

type Message = Box<dyn FnOnce() + Send>;

/// One node's connection. Messages arrive in the order in which they were sent.
#[derive(Clone)]
pub struct Distant {
    store: Arc<dyn Store>,
    clock: Clock,
    round_trip: Duration,
    on_the_way: Arc<Mutex<VecDeque<Message>>>,
    batches: Arc<AtomicUsize>,
}

struct DistantReservation(Distant, Arc<Mutex<Box<dyn Reservation>>>);

/// As with Redis, a take is undone if its caller has left by the time of the reply.
struct Undelivered(Option<TakeOutcome>, Arc<BudgetRequest>);

impl Drop for Undelivered {
    fn drop(&mut self) {
        let Some(TakeOutcome::Granted(mut grant)) = self.0.take() else { return };
        let undo = grant
            .charges
            .iter()
            .map(|&from| Correction { to: from.reduced_to(Amount::ZERO), ..Correction::of(from) });
        grant.reservation.revise(&self.1, &undo.enumerate().collect::<Vec<_>>(), &[]);
    }
}

impl Fixture {
    /// `N` nodes that share a new store, and the first one's connection.
    pub(super) fn nodes_at<const N: usize>(&self, round_trip: Duration) -> ([Fixture; N], Distant) {
        let store: Arc<dyn Store> = Embedded::in_memory(self.clock.clone());
        let links: [_; N] = std::array::from_fn(|_| Distant {
            store: store.clone(),
            clock: self.clock.clone(),
            round_trip,
            on_the_way: Arc::default(),
            batches: Arc::default(),
        });
        let node = |link: &Distant| {
            let admission = Admission::new(Arc::new(link.clone()), self.clock.clone());
            Fixture { admission, ..self.clone() }
        };
        (links.each_ref().map(node), links[0].clone())
    }
}

impl Distant {
    /// How many round trips the node's queues have made.
    pub fn batches(&self) -> usize {
        self.batches.load(Ordering::Relaxed)
    }

    /// The clock has whole milliseconds.
    fn way_there(&self) -> Duration {
        Duration::from_millis(self.round_trip.as_millis() as u64 / 2)
    }

    fn send(&self, message: Message) {
        self.on_the_way.lock().push_back(message);
        let (link, arrives) = (self.clone(), self.clock.now() + self.way_there());
        tokio::spawn(async move {
            link.clock.sleep_until(arrives).await;
            let message = link.on_the_way.lock().pop_front();
            message.unwrap()();
        });
    }

    /// `question` runs when it arrives, and must not wait for anything.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let ((sender, answer), returns) = (oneshot::channel(), self.clock.now() + self.round_trip);
        let run = || drop(sender.send(futures_util::FutureExt::now_or_never(question).unwrap()));
        self.send(Box::new(run));
        let answer = answer.await.unwrap();
        self.clock.sleep_until(returns).await;
        answer
    }

    fn delay_revisions(&self, outcome: TakeOutcome) -> TakeOutcome {
        let TakeOutcome::Granted(grant) = outcome else { return outcome };
        let reservation = DistantReservation(self.clone(), Arc::new(grant.reservation.into()));
        TakeOutcome::Granted(Grant { reservation: Box::new(reservation), ..grant })
    }
}

#[async_trait]
impl Store for Distant {
    async fn take(&self, request: &Arc<BudgetRequest>) -> StoreResult<TakeOutcome> {
        let (store, request, link) = (self.store.clone(), request.clone(), self.clone());
        let taken = self.ask(async move {
            let outcome = link.delay_revisions(store.take(&request).await?);
            Ok::<_, StoreError>(Undelivered(Some(outcome), request))
        });
        Ok(taken.await?.0.take().unwrap())
    }

    fn max_batch(&self) -> usize {
        128
    }

    async fn take_in_order(
        &self,
        calls: &[WaitingCall],
        round_trip: Duration,
    ) -> StoreResult<Vec<Decision>> {
        self.batches.fetch_add(1, Ordering::Relaxed);
        let (store, calls) = (self.store.clone(), calls.to_vec());
        let decisions = self.ask(async move { store.take_in_order(&calls, round_trip).await });
        let delayed = |it: Decision| Decision { outcome: self.delay_revisions(it.outcome), ..it };
        Ok(decisions.await?.into_iter().map(delayed).collect())
    }

    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        let (store, request) = (self.store.clone(), request.clone());
        self.ask(async move { store.peek(&request).await }).await
    }

    async fn update_pause(&self, key: &PauseKey, update: PauseUpdate) -> StoreResult<PauseState> {
        let (store, key) = (self.store.clone(), key.clone());
        self.ask(async move { store.update_pause(&key, update).await }).await
    }

    async fn pauses(&self) -> StoreResult<Vec<(PauseKey, PauseState)>> {
        self.store.pauses().await
    }

    async fn meters(
        &self,
        partition: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()> {
        self.store.meters(partition, limit, only, visit).await
    }

    async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()> {
        self.store.clear_provider_counts(partition, limit, scopes).await
    }

    fn set_policy(&self, policy: PolicySummary, limits: CurrentLimits) {
        self.store.set_policy(policy, limits);
    }

    fn learners(&self) -> &Arc<Learners> {
        self.store.learners()
    }

    fn save_learned(&self, key: &BudgetKey, learned: Learned, max_scopes: usize) {
        self.store.save_learned(key, learned, max_scopes);
    }

    fn delete_learned(&self, partition: &Partition, limit: &Name, scopes: Vec<Scope>) {
        self.store.delete_learned(partition, limit, scopes);
    }

    fn now(&self) -> Time {
        self.store.now()
    }

    fn record(&self, incident: Incident) {
        self.store.record(incident);
    }

    async fn incidents(&self, before: Option<&str>, limit: usize) -> StoreResult<Vec<Incident>> {
        self.store.incidents(before, limit).await
    }

    fn trouble(&self) -> Option<String> {
        self.store.trouble()
    }

    async fn close(&self) -> StoreResult<()> {
        self.store.close().await
    }
}

impl Reservation for DistantReservation {
    fn revise(
        &mut self,
        request: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        let (reservation, request) = (self.1.clone(), request.clone());
        let (corrections, updates) = (corrections.to_vec(), updates.to_vec());
        self.0.send(Box::new(move || reservation.lock().revise(&request, &corrections, &updates)));
    }
}
