//! Opens the shared store, and offers it as a [`Store`].

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use outpace_clock::Clock;
use outpace_core::budget::{Availability, Meter, PauseState, PauseUpdate};
use outpace_core::learn::Learned;
use outpace_core::model::{
    BudgetKey, BudgetRequest, Incident, Limit, Name, Partition, PauseKey, PolicySummary, Scope,
    SharedStore, Time,
};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::{Notify, broadcast, mpsc, watch};

use super::clock::StoreClock;
use super::link::Address;
use super::node::Redis;
use super::sender::Outbox;
use super::state::{Members, State};
use super::wire::{Intent, Operation};
use crate::{
    CurrentLimits, Decision, Learners, Listener, Peers, Store, StoreResult, TakeOutcome,
    WaitingCall,
};

/// A subscriber that is more signals behind than this is told that it has lagged.
const MAX_UNREAD_SIGNALS: usize = 1024;
const MAX_UNWRITTEN_INCIDENTS: usize = 1000;
/// One operation clears this many counts, since Redis runs nothing else meanwhile.
const COUNTS_AT_ONCE: usize = 100;
/// Redis does nothing else while it decides a batch, and none of its calls goes until it has. With a
/// round trip of 20 ms, this many still let one queue admit about 5,000 calls a second.
const MAX_BATCH: usize = 128;

impl Redis {
    /// Returns after the first try to connect, whether or not that succeeded. `secret` is
    /// [`outpace_core::model::SecretKeys::id`].
    pub async fn open(
        settings: &SharedStore,
        policy: PolicySummary,
        secret: Name,
        clock: Clock,
    ) -> anyhow::Result<Arc<Redis>> {
        let address = Address::new(settings)?;
        let node = compact_str::format_compact!("{:016x}", fastrand::u64(..));
        let state = State::new(settings, Members::new(node.clone(), secret, policy));
        let (jobs, receiver) = mpsc::unbounded_channel();
        let store = Arc::new_cyclic(|me| Redis {
            me: me.clone(),
            node,
            channel: address.channel(),
            timeout: settings.timeout,
            clock: StoreClock::new(clock),
            serial: 0.into(),
            state: Mutex::new(state),
            jobs,
            joining: watch::Sender::new(true),
            heartbeat_now: Notify::new(),
            unwritten_incidents: Mutex::default(),
            has_incidents: Notify::new(),
            learners: Arc::default(),
            eviction_policy: Mutex::default(),
            listener: OnceLock::new(),
            signals: broadcast::Sender::new(MAX_UNREAD_SIGNALS),
            session: OnceLock::new(),
        });
        let session = tokio::spawn(store.clone().keep_connected(address, Outbox::new(receiver)));
        store.session.get_or_init(|| session.abort_handle());
        store.joining.subscribe().wait_for(|joining| !joining).await?;
        Ok(store)
    }
}

#[async_trait]
impl Store for Redis {
    async fn take(&self, request: &Arc<BudgetRequest>) -> StoreResult<TakeOutcome> {
        self.take_or_peek(request, Intent::Take { max_wait: None }).await
    }

    async fn take_waiting(
        &self,
        request: &Arc<BudgetRequest>,
        max_wait: Duration,
    ) -> StoreResult<TakeOutcome> {
        self.take_or_peek(request, Intent::Take { max_wait: Some(max_wait) }).await
    }

    fn max_batch(&self) -> usize {
        if self.state.lock().is_up() { MAX_BATCH } else { 1 }
    }

    async fn take_in_order(
        &self,
        calls: &[WaitingCall],
        round_trip: Duration,
    ) -> StoreResult<Vec<Decision>> {
        if let Some(decisions) = self.take_in_one_run(calls, round_trip).await {
            return Ok(decisions);
        }
        let Some(first) = calls.first() else { return Ok(Vec::new()) };
        let outcome = self.take_waiting(&first.request, first.max_wait).await?;
        Ok(vec![Decision { index: 0, outcome, delay: Duration::ZERO }])
    }

    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        Ok(self.take_or_peek(&Arc::new(request.clone()), Intent::Peek).await?.into_availability())
    }

    async fn estimate(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        let estimate = self.state.lock().estimate(request, self.clock.now());
        match estimate {
            Some(availability) => Ok(availability),
            None => self.peek(request).await,
        }
    }

    async fn update_pause(&self, key: &PauseKey, update: PauseUpdate) -> StoreResult<PauseState> {
        let operation = Operation::UpdatePause { scope: &key.scope, update: &update };
        let shared = self.run(&key.partition, &operation).await;
        // A resume is not applied to this node alone, as Redis would undo it on coming back.
        if shared.is_ok() || matches!(update, PauseUpdate::Resume { .. }) {
            return shared;
        }
        Ok(self.update(|state, now| state.handle_failed_pause_update(key, &update, now)))
    }

    async fn pauses(&self) -> StoreResult<Vec<(PauseKey, PauseState)>> {
        let mut pauses = BTreeMap::new();
        if self.link().is_err() {
            pauses.extend(self.state.lock().replica.pauses.clone());
        } else {
            for partition in &self.partitions() {
                let add = |(scope, state)| drop(pauses.insert(partition.pause(scope), state));
                self.each_item(partition, |cursor| Operation::Pauses { cursor }, add).await?;
            }
        }
        Ok(pauses.into_iter().collect())
    }

    async fn meters(
        &self,
        partition: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()> {
        let visit = |(scope, meter): (Scope, Meter)| visit(&scope, &meter);
        self.each_item(partition, |cursor| Operation::Meters { limit, only, cursor }, visit).await
    }

    /// Redis gives only the scopes. The figures are from this node's replica, so they are right to
    /// about 1% of the limit, and a short window or a concurrency limit looks unused.
    async fn estimate_meters(
        &self,
        partition: &Partition,
        (name, limit): (&Name, &Limit),
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<bool> {
        let now = self.clock.now();
        let visit = |scope: Scope| {
            let key = partition.budget(name, scope);
            let meter = self.state.lock().replica.estimate(&key, limit, now);
            visit(&key.scope, &meter.unwrap_or_default());
        };
        self.each_item(partition, |cursor| Operation::Scopes { limit: name, cursor }, visit)
            .await?;
        Ok(true)
    }

    async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()> {
        for scopes in scopes.chunks(COUNTS_AT_ONCE) {
            self.run::<IgnoredAny>(partition, &Operation::ClearProviderCounts { limit, scopes })
                .await?;
        }
        Ok(())
    }

    fn learners(&self) -> &Arc<Learners> {
        &self.learners
    }

    fn save_learned(&self, key: &BudgetKey, learned: Learned, max_scopes: usize) {
        self.write_learned(key, learned, max_scopes);
        self.update(|state, now| state.handle_changed_limit(key, now));
    }

    fn delete_learned(&self, partition: &Partition, limit: &Name, scopes: Vec<Scope>) {
        self.remove_learned(partition, limit, &scopes);
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn record(&self, incident: Incident) {
        let mut incidents = self.unwritten_incidents.lock();
        if incidents.len() >= MAX_UNWRITTEN_INCIDENTS {
            incidents.pop_front();
        }
        incidents.push_back(incident);
        self.has_incidents.notify_one();
    }

    async fn incidents(&self, before: Option<&str>, limit: usize) -> StoreResult<Vec<Incident>> {
        self.write_waiting_incidents(&self.link()?).await?;
        self.read_incidents(before, limit).await
    }

    fn trouble(&self) -> Option<String> {
        self.state.lock().trouble()
    }

    fn warning(&self) -> Option<String> {
        let policy = self.eviction_policy.lock().clone()?;
        Some(format!(
            "Redis has maxmemory-policy {policy}, so it forgets spend when it is full. Set that to noeviction."
        ))
    }

    fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
    }

    fn set_policy(&self, policy: PolicySummary, limits: CurrentLimits) {
        let limits = limits.with_learned(&self.learners);
        self.update(|state, now| state.handle_policy(policy, limits, now));
        self.heartbeat_now.notify_one();
    }

    fn nodes(&self) -> usize {
        self.state.lock().members.nodes.len() + 1
    }

    fn peers(&self) -> Option<Peers> {
        Some(self.state.lock().members.peers())
    }

    async fn close(&self) -> StoreResult<()> {
        let written = async {
            let link = self.link()?;
            self.flush(&self.partitions()).await?;
            self.write_waiting_incidents(&link).await.map(|()| link)
        };
        let written = written.await;
        if let Some(session) = self.session.get() {
            session.abort();
        }
        if let Err(error) = async { self.leave(&written?).await }.await {
            tracing::warn!(%error, "what this node spent without the store is not written back");
        }
        Ok(())
    }
}
