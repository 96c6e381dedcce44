//! The deferred calls that several nodes share. Each step is one run of the scripts in `lua/`.
//!
//! A node that sends calls holds a lease, which each round of maintenance renews. When the lease
//! lapses, another node takes over the backlogs and the calls that were being sent.

mod wire;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use outpace_core::model::{Name, Time, hex};
use outpace_store::redis::{Link, Redis, Script, Signal, decode, encode};
use outpace_store::{Store, StoreError, StoreResult};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, broadcast};
use tokio::time::timeout;

use self::wire::{Record, Request, Step, Unsent};
use super::interface::*;
use crate::deferred::call::{Backlog, SMALL_BYTES, StoredCall};
use crate::deferred::cipher;

/// The hash tag of all the keys. No provider can have this name, so none shares it.
const TAG: &str = "*calls";
const TOPIC: &str = "calls";
const LEASE: Duration = Duration::from_secs(5);
const MAINTAIN_EVERY: Duration = Duration::from_secs(1);
/// After the store has been away, the other nodes get this long to renew their leases.
const GRACE: Duration = Duration::from_secs(3);
/// How long a step with a large body waits for its lock. It must be well under `LEASE`, because the
/// step renews the lease from the time before it waited.
const LARGE_BODY_TIMEOUT: Duration = Duration::from_secs(2);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        "local Calls = (function()\n",
        include_str!("lua/calls.lua"),
        "end)()\nlocal Nodes = (function()\n",
        include_str!("lua/nodes.lua"),
        "end)()\nlocal Rejections = (function()\n",
        include_str!("lua/rejections.lua"),
        "end)()\n",
        include_str!("lua/steps.lua"),
    ))
});

pub struct RedisCallStore {
    store: Arc<Redis>,
    /// New on each start.
    node: Name,
    /// Numbers each `mark_running`, so that one whose answer was lost can be undone.
    next_ticket: AtomicU64,
    /// Admissions use the same connection, and would time out behind many large bodies. So only one
    /// large body is submitted at a time, and only one other is read or written.
    submitting: AsyncMutex<()>,
    serving: AsyncMutex<()>,
    maintenance: Mutex<MaintenanceState>,
    signals: AsyncMutex<broadcast::Receiver<Signal>>,
}

#[derive(Clone, Default)]
struct MaintenanceState {
    unsent: Vec<Unsent>,
    /// The last round failed, so it may have removed notices that never reached this node.
    may_have_missed_notices: bool,
    /// Since when, and until when, rounds have succeeded without a long gap.
    connected: (Time, Time),
}

/// A step's result, and the sealed contents that came with it.
type StepResult<T> = StoreResult<(T, Vec<Vec<u8>>)>;

impl RedisCallStore {
    pub fn new(store: Arc<Redis>) -> StoreResult<RedisCallStore> {
        let node = hex(&cipher::random::<8>()?);
        let (next_ticket, signals) = (AtomicU64::new(1), AsyncMutex::new(store.subscribe()));
        Ok(RedisCallStore {
            store,
            node,
            next_ticket,
            submitting: AsyncMutex::default(),
            serving: AsyncMutex::default(),
            maintenance: Mutex::default(),
            signals,
        })
    }

    async fn run_step<T: DeserializeOwned>(&self, step: Step<'_>, now: Time) -> StoreResult<T> {
        Ok(self.run_with_contents(step, None, now).await?.0)
    }

    async fn run_with_contents<T: DeserializeOwned>(
        &self,
        step: Step<'_>,
        sealed: Option<Vec<u8>>,
        now: Time,
    ) -> StepResult<T> {
        read(self.send(&self.store.link()?, step, sealed, now).await?)
    }

    /// After an error, the step may or may not have been taken.
    async fn send(
        &self,
        link: &Link,
        step: Step<'_>,
        sealed: Option<Vec<u8>>,
        now: Time,
    ) -> StoreResult<Vec<Vec<u8>>> {
        let (node, secret, lease) = (&self.node, &self.store.secret(), LEASE.as_micros() as u64);
        let request = Request {
            node,
            secret,
            now,
            lease,
            overhead: OVERHEAD,
            batch: BATCH,
            rejections_to_hold: REJECTIONS_TO_HOLD,
            probe_every: PROBE_EVERY.as_micros() as u64,
            remember_rejections: REMEMBER_REJECTIONS.as_micros() as u64,
            step,
        };
        let arguments: Vec<_> = [encode(&request)].into_iter().chain(sealed).collect();
        let mut reply: Vec<Vec<u8>> = link.run(&SCRIPT, &link.key(TAG), &arguments).await?;
        let notified_nodes = String::from_utf8(reply.pop().unwrap_or_default()).unwrap_or_default();
        if !notified_nodes.is_empty() {
            // If this message is lost, those nodes find their notices in their next round.
            let store = self.store.clone();
            tokio::spawn(async move { store.publish(TOPIC, &notified_nodes).await });
        }
        Ok(reply)
    }
}

#[async_trait]
impl CallStore for RedisCallStore {
    async fn submit(&self, new: NewCall, now: Time) -> StoreResult<Submitted> {
        let (call, NewCall { max_calls, max_size, request, .. }) = (&Record::new(&new, now), new);
        let step = Step::Submit { call, max_calls, max_size };
        let _lock = lock_if_large(&self.submitting, request.len()).await?;
        match self.send(&self.store.link()?, step, Some(request), now).await {
            Ok(reply) => Ok(read(reply)?.0),
            Err(error) => Ok(Submitted::Unsure(error.0)),
        }
    }

    async fn find(&self, reference: &str) -> StoreResult<Option<StoredCall>> {
        self.run_step(Step::Find { reference }, self.store.now()).await
    }

    async fn content(&self, call: &StoredCall) -> StoreResult<Option<Vec<u8>>> {
        let _lock = lock_if_large(&self.serving, call.size as usize).await?;
        let reference = &call.reference;
        let reply = self.run_with_contents(Step::Content { reference }, None, self.store.now());
        let (IgnoredAny, mut contents) = reply.await?;
        Ok(contents.pop().filter(|sealed| !sealed.is_empty()))
    }

    async fn window(&self, backlog: &Backlog, query: WindowQuery) -> StoreResult<Vec<WindowEntry>> {
        let (Backlog { provider, key }, WindowQuery { calls, bytes, held }) = (backlog, query);
        let step =
            Step::Window { provider, backlog: key, calls, bytes, small: SMALL_BYTES, held: &held };
        let (mut window, contents): (Vec<_>, _) =
            self.run_with_contents(step, None, self.store.now()).await?;
        let mut contents = contents.into_iter();
        for entry in &mut window {
            if let WindowEntry::New(call, request) = entry {
                *request = call.is_small().then(|| contents.next().unwrap_or_default());
            }
        }
        Ok(window)
    }

    async fn mark_running(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> StoreResult<bool> {
        let (link, ticket) = (self.store.link()?, self.next_ticket.fetch_add(1, Ordering::Relaxed));
        let (reference, attempts, requeues) = (&call.reference, call.attempts, call.requeues);
        let step = Step::MarkRunning { reference, attempts, requeues, repeatable, ticket };
        let reply = self.send(&link, step, None, now).await;
        if reply.is_err() {
            self.maintenance.lock().unsent.push(Unsent { reference: reference.clone(), ticket });
        }
        Ok(read(reply?)?.0)
    }

    async fn change(&self, mut change: StateChange, now: Time) -> StoreResult<Option<StoredCall>> {
        let reply = change.reply.take();
        let _lock = lock_if_large(&self.serving, reply.as_ref().map_or(0, Vec::len)).await?;
        Ok(self.run_with_contents(Step::Change(&change), reply, now).await?.0)
    }

    async fn make_eligible(&self, provider: &Name, now: Time) -> StoreResult<()> {
        while self.run_step::<usize>(Step::MakeEligible { provider }, now).await? == BATCH {}
        Ok(())
    }

    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> StoreResult<usize> {
        self.run_step(Step::Dismiss { provider, only }, self.store.now()).await
    }

    async fn maintain(&self, now: Time) -> StoreResult<Maintenance> {
        let next = now + MAINTAIN_EVERY;
        // The budgets' store logs an outage, so it is no error here.
        let Ok(link) = self.store.link() else {
            return Ok(Maintenance { backlogs: Vec::new(), next });
        };
        let MaintenanceState { unsent, may_have_missed_notices, connected: (since, until) } = {
            let state = &mut *self.maintenance.lock();
            let before = state.clone();
            // It stays set unless this round succeeds.
            state.may_have_missed_notices = true;
            before
        };
        let since = if now - until < LEASE / 2 { since } else { now };
        let may_expire_leases = now - since >= GRACE;
        let step = Step::Maintain { unsent: &unsent, may_have_missed_notices, may_expire_leases };
        let (round, _): (wire::Maintenance, _) = read(self.send(&link, step, None, now).await?)?;
        let mut state = self.maintenance.lock();
        state.unsent.drain(..unsent.len());
        (state.may_have_missed_notices, state.connected) = (false, (since, now));
        let names = round.notices.iter().filter_map(|name| name.split_once(' '));
        let backlogs =
            names.map(|(provider, key)| Backlog { provider: provider.into(), key: key.into() });
        Ok(Maintenance {
            backlogs: backlogs.collect(),
            next: round.next.map_or(next, |due| due.min(next)),
        })
    }

    async fn wait_for_notice(&self) {
        let mut signals = self.signals.lock().await;
        while let Ok(Signal::Published { topic, text }) = signals.recv().await
            && !(topic == TOPIC && text.contains(self.node.as_str()))
        {}
    }

    async fn totals(&self, backlogs: usize) -> StoreResult<Vec<ProviderTotals>> {
        self.run_step(Step::Totals { backlogs }, self.store.now()).await
    }

    async fn list(
        &self,
        provider: &Name,
        filter: ListFilter,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>> {
        let state = match filter {
            ListFilter::State(state) => Some(state),
            ListFilter::Review => None,
        };
        self.run_step(Step::List { provider, state, after, limit }, self.store.now()).await
    }

    async fn ended(&self, owner: &str, after: i64, limit: usize) -> StoreResult<Vec<StoredCall>> {
        self.run_step(Step::Ended { owner, after, limit }, self.store.now()).await
    }

    async fn waiting_with(
        &self,
        credential: &str,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>> {
        self.run_step(Step::WaitingWith { credential, after, limit }, self.store.now()).await
    }

    async fn rewrite(&self, mut rewrite: Rewrite) -> StoreResult<bool> {
        let request = std::mem::take(&mut rewrite.request);
        let _lock = lock_if_large(&self.submitting, request.len()).await?;
        Ok(self
            .run_with_contents(Step::Rewrite(&rewrite), Some(request), self.store.now())
            .await?
            .0)
    }

    async fn backlog_size(&self, backlog: &Backlog) -> StoreResult<u64> {
        self.run_step(Step::BacklogSize { backlog: &backlog.key }, self.store.now()).await
    }

    async fn close(&self) -> StoreResult<()> {
        let unsent = self.maintenance.lock().unsent.clone();
        // Without the store, the lease lapses in its own time.
        let _ =
            self.run_step::<IgnoredAny>(Step::Leave { unsent: &unsent }, self.store.now()).await;
        Ok(())
    }
}

/// The guard is to be held through a step that carries `bytes`. A small body needs none.
async fn lock_if_large(
    lock: &AsyncMutex<()>,
    bytes: usize,
) -> StoreResult<Option<MutexGuard<'_, ()>>> {
    if bytes <= SMALL_BYTES {
        return Ok(None);
    }
    let guard = timeout(LARGE_BODY_TIMEOUT, lock.lock()).await;
    guard.map(Some).map_err(|_| StoreError("the store is busy with large bodies".into()))
}

fn read<T: DeserializeOwned>(reply: Vec<Vec<u8>>) -> StepResult<T> {
    let mut parts = reply.into_iter();
    let locked = parts.next().and_then(|digits| String::from_utf8(digits).ok()?.parse().ok());
    match locked {
        Some(calls @ 1..) => Err(StoreError(other_secret(calls))),
        _ => Ok((decode(&parts.next().unwrap_or_default())?, parts.collect())),
    }
}
