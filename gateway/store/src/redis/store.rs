//! Opens the shared store, and offers it as a [`Store`].

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use outpace_clock::Clock;
use outpace_core::budget::{Availability, Meter, PauseState, PauseUpdate};
use outpace_core::learn::Learned;
use outpace_core::model::{
    BudgetKey, BudgetRequest, Incident, Limit, Name, Partition, PauseKey, PolicySummary, Scope,
    SharedStore, Time, random_id,
};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::AbortHandle;

use super::address::Address;
use super::clock::StoreClock;
use super::connection::{Connection, Connector, OnPush};
use super::keys::{ShardKeys, shard_of};
use super::link::Link;
use super::shard::{Node, Shard};
use super::signal::Signal;
use super::state::{Members, Replica};
use super::wire::{Intent, Operation};
use crate::{
    CurrentLimits, Decision, Learners, Listener, Peers, Store, StoreError, StoreResult,
    TakeOutcome, WaitingCall,
};

/// A node copies this many meters of scopes that it has not served. See `state/replica.rs`.
const MAX_UNSERVED: usize = 2400;
/// A subscriber that is more signals behind than this is told that it has lagged.
const MAX_UNREAD_SIGNALS: usize = 1024;
const MAX_UNWRITTEN_INCIDENTS: usize = 1000;
/// One operation clears this many counts, since Redis runs nothing else meanwhile.
const COUNTS_AT_ONCE: usize = 100;
/// Redis does nothing else while it decides a batch, and none of its calls goes until it has. With a
/// round trip of 20 ms, this many still let one queue admit about 5,000 calls a second.
const MAX_BATCH: usize = 128;

pub struct Redis {
    pub(super) shards: Vec<Arc<Shard>>,
    node: Arc<Node>,
    pub(super) address: Address,
    pub(super) link: watch::Sender<StoreResult<Link>>,
    /// Redis has no data of an earlier format that has not been copied, so shards may connect.
    pub(super) is_upgraded: AtomicBool,
    pub(super) awaits_upgrade: AtomicBool,
    pub(super) unwritten_incidents: Mutex<VecDeque<Incident>>,
    pub(super) has_incidents: Notify,
    /// A `maxmemory-policy` under which Redis drops keys.
    pub(super) eviction_policy: Mutex<Option<String>>,
    pub(super) signals: broadcast::Sender<Signal>,
    tasks: Mutex<Vec<AbortHandle>>,
}

struct ShardConnector(Arc<Redis>, ShardKeys);

#[async_trait]
impl Connector for ShardConnector {
    async fn connect(&self, on_push: OnPush) -> StoreResult<Box<dyn Connection>> {
        let ShardConnector(store, keys) = self;
        if !store.is_upgraded.load(Ordering::Relaxed) {
            store.link()?;
        }
        Ok(Box::new(store.address.subscribe_to_shard(keys, on_push).await?))
    }
}

impl Redis {
    /// Returns after the first try to connect, whether or not that succeeded. `secret` is
    /// [`outpace_core::model::SecretKeys::id`]. With a virtual `clock`, the scripts run on its time too.
    pub async fn open(
        settings: &SharedStore,
        policy: PolicySummary,
        secret: Name,
        clock: Clock,
    ) -> anyhow::Result<Arc<Redis>> {
        let address = Address::new(settings)?;
        let name = compact_str::format_compact!("{:016x}", random_id());
        let node = Arc::new(Node { name, ..Node::default() });
        let keys = ShardKeys::all(settings, address.database());
        let max_unserved = MAX_UNSERVED / keys.len();
        let shard = |(index, keys)| {
            let members =
                Members::new(node.name.clone(), secret.clone(), policy.clone(), index == 0);
            Shard::new(
                settings,
                (node.clone(), keys),
                (members, max_unserved),
                StoreClock::new(clock.clone()),
            )
        };
        let (shards, all_jobs): (Vec<_>, Vec<_>) = keys.into_iter().enumerate().map(shard).unzip();
        let store = Arc::new(Redis {
            shards,
            node,
            address,
            link: watch::Sender::new(Err(StoreError::default())),
            is_upgraded: AtomicBool::new(false),
            awaits_upgrade: AtomicBool::new(false),
            unwritten_incidents: Mutex::default(),
            has_incidents: Notify::new(),
            eviction_policy: Mutex::default(),
            signals: broadcast::Sender::new(MAX_UNREAD_SIGNALS),
            tasks: Mutex::default(),
        });
        let mut link = store.link.subscribe();
        store.spawn(store.clone().keep_link());
        link.changed().await?;
        for (shard, jobs) in store.shards.iter().zip(all_jobs) {
            let mut name = store.address.describe();
            if store.address.is_cluster() {
                name += &format!(", slot {}", shard.keys.slot);
            }
            let connector = ShardConnector(store.clone(), shard.keys.clone());
            store.spawn(shard.clone().keep_connected(name, connector, jobs));
        }
        for shard in &store.shards {
            shard.joining.subscribe().wait_for(|joining| !joining).await?;
        }
        Ok(store)
    }

    /// Has each shard send a heartbeat now. A test calls it when it has moved a virtual clock.
    #[cfg(test)]
    pub(crate) async fn send_heartbeats(&self) {
        for shard in self.shards.iter().filter(|shard| shard.state.lock().is_up()) {
            let _ = shard.heartbeat(super::wire::HeartbeatKind::Stay).await;
        }
    }

    #[cfg(test)]
    pub(crate) async fn change_limit(
        &self,
        partition: &Partition,
        limit: &Name,
    ) -> StoreResult<()> {
        self.shards[0].change_limit(partition, limit).await
    }

    /// Waits until Redis has run all that this node has for it.
    #[cfg(test)]
    pub(crate) async fn flush(&self) {
        self.shards[0].update(|state, now| state.handle_postponed(Time::NEVER, now));
        let _ = self.shards[0].flush().await;
    }

    /// For whatever else nodes keep together. `None` if `store` is not shared.
    pub fn downcast(store: Arc<dyn Store>) -> Option<Arc<Redis>> {
        (store as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Names this node among the others, until it stops.
    pub fn node(&self) -> &str {
        &self.node.name
    }

    /// This node's [`outpace_core::model::SecretKeys::id`].
    pub fn secret(&self) -> Name {
        self.shards[0].state.lock().members.own().secret.clone()
    }

    /// For a node that learned its hash keys only after it had started.
    pub fn set_secret(&self, secret: Name) {
        for shard in &self.shards {
            shard.state.lock().members.set_secret(secret.clone());
            shard.hasten();
        }
    }

    pub(super) fn shard(&self, partition: &Partition, scope: &Scope) -> &Arc<Shard> {
        &self.shards[shard_of(self.shards.len(), partition, scope)]
    }

    /// The shards that may have a meter of `scope`. Each has an overflow of its own.
    pub(super) fn shards_with(&self, partition: &Partition, scope: &Scope) -> &[Arc<Shard>] {
        if *scope == Scope::OVERFLOW {
            &self.shards
        } else {
            std::slice::from_ref(self.shard(partition, scope))
        }
    }

    /// Each shard that has any of `scopes`, with those.
    fn by_shard(&self, partition: &Partition, scopes: &[Scope]) -> Vec<(&Arc<Shard>, Vec<Scope>)> {
        let groups = self.shards.iter().map(|shard| {
            let is_here =
                |scope: &&Scope| **scope == Scope::OVERFLOW || shard.keys.has(partition, scope);
            (shard, Vec::from_iter(scopes.iter().filter(is_here).cloned()))
        });
        groups.filter(|(_, scopes)| !scopes.is_empty()).collect()
    }

    /// A shard that is up, if there is one, for what all of them know alike.
    fn any_shard(&self) -> &Shard {
        let others = self.shards.iter().filter(|_| self.shards.len() > 1);
        others.into_iter().find(|shard| shard.state.lock().is_up()).unwrap_or(&self.shards[0])
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().push(tokio::spawn(task).abort_handle());
    }
}

/// Passes on the overflow of only one shard, since a scope must not be listed twice.
fn once_for_overflow<'a>(
    visit: &'a mut (dyn for<'b> FnMut(&'b Scope, &'b Meter) + Send),
) -> impl FnMut(&Scope, &Meter) + Send + 'a {
    let mut has_overflow = false;
    move |scope, meter| {
        if *scope != Scope::OVERFLOW || !std::mem::replace(&mut has_overflow, true) {
            visit(scope, meter);
        }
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
        if self.any_shard().state.lock().is_up() { MAX_BATCH } else { 1 }
    }

    async fn take_in_order(
        &self,
        calls: &[WaitingCall],
        round_trip: Duration,
    ) -> StoreResult<Vec<Decision>> {
        let mut decisions = self.take_batch(calls, round_trip).await;
        let Some(first) = calls.first().filter(|_| decisions.first().is_none_or(|it| it.index > 0))
        else {
            return Ok(decisions);
        };
        match self.take_waiting(&first.request, first.max_wait).await {
            Ok(outcome) => {
                decisions.insert(0, Decision { index: 0, outcome, delay: Duration::ZERO })
            }
            // The first call then gets its error from the next batch.
            Err(_) if !decisions.is_empty() => {}
            Err(error) => return Err(error),
        }
        Ok(decisions)
    }

    async fn peek(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        Ok(self.take_or_peek(&Arc::new(request.clone()), Intent::Peek).await?.into_availability())
    }

    async fn estimate(&self, request: &BudgetRequest) -> StoreResult<Availability> {
        match self.estimate_in_steps(request) {
            Some(availability) => Ok(availability),
            None => self.peek(request).await,
        }
    }

    async fn update_pause(&self, key: &PauseKey, update: PauseUpdate) -> StoreResult<PauseState> {
        let shard = self.shard(&key.partition, &key.scope);
        let state = shard.update_pause(key, update).await?;
        // A node looks such a pause up only once it has heard of it.
        if self.shards.len() > 1 && key.scope.account().is_none() {
            shard.wait_until_heard(&key.partition).await;
        }
        Ok(state)
    }

    async fn pauses(&self) -> StoreResult<Vec<(PauseKey, PauseState)>> {
        let of_shard = async |shard: &Shard| {
            if shard.state.lock().ensure_connected().is_err() {
                return Ok(shard.state.lock().replica.pauses.clone());
            }
            let mut pauses = BTreeMap::new();
            for partition in &shard.partitions() {
                let add = |(scope, state)| drop(pauses.insert(partition.pause(scope), state));
                shard.each_item(partition, |cursor| Operation::Pauses { cursor }, add).await?;
            }
            StoreResult::Ok(pauses)
        };
        let all =
            join_all(self.shards.iter().map(|shard| of_shard(shard)).collect::<Vec<_>>()).await;
        let all = all.into_iter().collect::<StoreResult<Vec<_>>>()?;
        Ok(all.into_iter().flatten().collect::<BTreeMap<_, _>>().into_iter().collect())
    }

    async fn meters(
        &self,
        partition: &Partition,
        limit: &Name,
        only: Option<&[Scope]>,
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<()> {
        let wanted: Vec<_> = match only {
            Some(only) => self
                .by_shard(partition, only)
                .into_iter()
                .map(|(shard, it)| (shard, Some(it)))
                .collect(),
            None => self.shards.iter().map(|shard| (shard, None)).collect(),
        };
        let mut visit = once_for_overflow(visit);
        for (shard, only) in &wanted {
            let operation = |cursor| Operation::Meters { limit, only: only.as_deref(), cursor };
            shard
                .each_item(partition, operation, |(scope, meter): (Scope, Meter)| {
                    visit(&scope, &meter)
                })
                .await?;
        }
        Ok(())
    }

    /// Redis gives only the scopes. The figures are from notices, so they are right to about 1% of the
    /// limit, and a short window or a concurrency limit looks unused.
    async fn estimate_meters(
        &self,
        partition: &Partition,
        (name, limit): (&Name, &Limit),
        visit: &mut (dyn for<'a> FnMut(&'a Scope, &'a Meter) + Send),
    ) -> StoreResult<bool> {
        let mut visit = once_for_overflow(visit);
        for shard in &self.shards {
            let has_all = shard.state.lock().replica.has_all_of(partition, name);
            let (mut read, now) = (Replica::new(usize::MAX / 2), shard.clock.now());
            if !has_all {
                let operation = |cursor| Operation::Notices { cursor, limit: Some(name) };
                shard
                    .each_item(partition, operation, |it| read.add_stored_notice(partition, it))
                    .await?;
            }
            let visit = |scope: Scope| {
                let key = partition.budget(name, scope);
                let own = || shard.state.lock().replica.estimate(&key, limit, now);
                visit(
                    &key.scope,
                    &read.estimate(&key, limit, now).or_else(own).unwrap_or_default(),
                );
            };
            shard
                .each_item(partition, |cursor| Operation::Scopes { limit: name, cursor }, visit)
                .await?;
        }
        Ok(true)
    }

    async fn clear_provider_counts(
        &self,
        partition: &Partition,
        limit: &Name,
        scopes: &[Scope],
    ) -> StoreResult<()> {
        for (shard, scopes) in self.by_shard(partition, scopes) {
            for scopes in scopes.chunks(COUNTS_AT_ONCE) {
                shard
                    .run::<IgnoredAny>(partition, &Operation::ClearProviderCounts { limit, scopes })
                    .await?;
            }
        }
        Ok(())
    }

    fn learners(&self) -> &Arc<Learners> {
        &self.node.learners
    }

    fn save_learned(&self, key: &BudgetKey, learned: Learned, max_scopes: usize) {
        let shard = self.shard(&key.partition, &key.scope);
        shard.write_learned(key, learned, max_scopes);
        shard.update(|state, now| state.handle_changed_limit(key, now));
    }

    fn delete_learned(&self, partition: &Partition, limit: &Name, scopes: Vec<Scope>) {
        for (shard, scopes) in self.by_shard(partition, &scopes) {
            shard.remove_learned(partition, limit, &scopes);
        }
    }

    fn now(&self) -> Time {
        self.any_shard().clock.now()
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
        self.shards
            .iter()
            .find_map(|shard| shard.state.lock().trouble())
            .or_else(|| Some(self.link().err()?.0))
    }

    fn warning(&self) -> Option<String> {
        let policy = self.eviction_policy.lock().clone()?;
        Some(format!(
            "Redis has maxmemory-policy {policy}, so it forgets spend when it is full. Set that to noeviction."
        ))
    }

    fn listen(&self, listener: Listener) {
        self.node.listener.get_or_init(|| listener);
    }

    fn set_policy(&self, policy: PolicySummary, limits: CurrentLimits) {
        let limits = limits.with_learned(&self.node.learners);
        self.shards.iter().for_each(|shard| shard.set_policy(policy.clone(), limits.clone()));
    }

    fn nodes(&self) -> usize {
        self.any_shard().state.lock().members.count()
    }

    fn peers(&self) -> Option<Peers> {
        let awaits_upgrade = self.awaits_upgrade.load(Ordering::Relaxed);
        Some(Peers { awaits_upgrade, ..self.any_shard().state.lock().members.peers() })
    }

    async fn close(&self) -> StoreResult<()> {
        let incidents = async { self.write_waiting_incidents(&self.link()?).await };
        let (left, _) =
            tokio::join!(join_all(self.shards.iter().map(|shard| shard.leave())), incidents);
        self.tasks.lock().iter().for_each(AbortHandle::abort);
        if let Some(error) = left.into_iter().find_map(Result::err) {
            tracing::warn!(%error, "what this node spent without the store is not written back");
        }
        Ok(())
    }
}
