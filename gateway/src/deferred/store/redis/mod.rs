//! The deferred calls that several nodes share. Each step is one run of the scripts in `lua/`.
//!
//! A node that sends calls holds a lease, which each round of maintenance renews. When the lease
//! lapses, another node takes over the backlogs and the calls that were being sent.

mod upgrade;
mod wire;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use outpace_core::model::{Name, Time, hex};
use outpace_store::redis::{Link, Redis, Script, Signal, cmd, decode, encode};
use outpace_store::{Store, StoreError, StoreResult};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, OnceCell, broadcast};
use tokio::time::timeout;

use self::wire::{Record, Request, Step, Unsent};
use super::interface::*;
use crate::cipher;
use crate::deferred::call::{Backlog, SMALL_BYTES, StoredCall};

/// The hash tag of all the keys. No provider can have this name, so none shares it.
const TAG: &str = "*calls";
/// The keys that any step may use.
const KEYS: &[&str] = &[
    "backlog-sizes",
    "bytes",
    "calls",
    "discarded",
    "due",
    "fences",
    "keys",
    "nodes",
    "owners",
    "rejections",
    "rejections-due",
    "sets",
];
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
        "local Sets = (function()\n",
        include_str!("lua/sets.lua"),
        "end)()\nlocal Calls = (function()\n",
        include_str!("lua/calls.lua"),
        "end)()\nlocal Nodes = (function()\n",
        include_str!("lua/nodes.lua"),
        "end)()\nlocal Rejections = (function()\n",
        include_str!("lua/rejections.lua"),
        "end)()\nlocal Upgrade = (function()\n",
        include_str!("lua/upgrade.lua"),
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
    /// Other steps use the same connection, and would time out behind many large bodies. So only one
    /// large body is submitted at a time, and only one other is read or written.
    submitting: AsyncMutex<()>,
    serving: AsyncMutex<()>,
    maintenance: Mutex<MaintenanceState>,
    signals: AsyncMutex<broadcast::Receiver<Signal>>,
    /// Redis has no calls of an earlier format.
    upgraded: OnceCell<()>,
}

#[derive(Clone, Default)]
struct MaintenanceState {
    unsent: Vec<Unsent>,
    /// The calls whose content the next round is to delete.
    discard: Vec<Name>,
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
            upgraded: OnceCell::new(),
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
        self.upgraded.get_or_try_init(|| Box::pin(self.upgrade(link, now))).await?;
        self.send_now(link, &step, sealed, now).await
    }

    async fn send_now(
        &self,
        link: &Link,
        step: &Step<'_>,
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
        let mut reply: Vec<Vec<u8>> = link.run(&SCRIPT, &keys(link, step), &arguments).await?;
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
        let step = Step::Window { provider, backlog: key, calls, bytes, held: &held };
        let mut window: Vec<_> = self.run_step(step, self.store.now()).await?;
        let small = window.iter_mut().filter_map(|entry| match entry {
            WindowEntry::New(call, request) if call.is_small() => Some((&call.reference, request)),
            _ => None,
        });
        let (link, small) = (self.store.link()?, small.collect::<Vec<_>>());
        // A call that has changed since may have another content now, but then it cannot be sent.
        if !small.is_empty() {
            let keys: Vec<_> =
                small.iter().map(|(reference, _)| content_key(&link, reference)).collect();
            let contents: Vec<Option<Vec<u8>>> = link.query(cmd("MGET").arg(keys)).await?;
            for ((_, request), content) in small.into_iter().zip(contents) {
                *request = Some(content.unwrap_or_default());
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
        let MaintenanceState {
            unsent,
            discard,
            may_have_missed_notices,
            connected: (since, until),
        } = {
            let state = &mut *self.maintenance.lock();
            let before = state.clone();
            // It stays set unless this round succeeds.
            state.may_have_missed_notices = true;
            before
        };
        let since = if now - until < LEASE / 2 { since } else { now };
        let may_expire_leases = now - since >= GRACE;
        let step = Step::Maintain {
            unsent: &unsent,
            may_have_missed_notices,
            may_expire_leases,
            discard: &discard,
        };
        let (round, _): (wire::Maintenance, _) = read(self.send(&link, step, None, now).await?)?;
        let mut state = self.maintenance.lock();
        state.unsent.drain(..unsent.len());
        state.discard = round.discarded;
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

/// Every key that `step` may use. The last is the content of the call that it names, if it names one.
fn keys(link: &Link, step: &Step<'_>) -> Vec<String> {
    let (start, old) = (link.key(TAG), link.prefix_of_format(1).key(TAG));
    let mut keys = vec![start.clone()];
    if let Step::Import { .. } | Step::FinishImport {} = step {
        keys.extend([old.clone(), format!("{old}:keys"), format!("{old}:nodes")]);
        let of_call = |it: &&str| [format!("{old}:call:{it}"), format!("{old}:content:{it}")];
        keys.extend(step.references().iter().flat_map(of_call));
    }
    keys.extend(KEYS.iter().map(|name| format!("{start}:{name}")));
    keys.extend(step.references().iter().map(|reference| content_key(link, reference)));
    keys
}

fn content_key(link: &Link, reference: &str) -> String {
    format!("{}:content:{reference}", link.key(TAG))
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
