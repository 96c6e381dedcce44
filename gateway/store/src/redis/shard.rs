//! One node's handle on one shard: the state machine, and the channels around it.
//!
//! Shards are independent of each other. Each has its own connection, heartbeats and outages.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use outpace_core::budget::{PauseState, PauseUpdate};
use outpace_core::model::{Name, Partition, PauseKey, PolicySummary, SharedStore, Time};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::clock::StoreClock;
use super::keys::ShardKeys;
use super::link::too_slow;

use super::state::{Haste, Job, Members, State, Then};
use super::wire::{self, Operation, Page};
use crate::{CurrentLimits, Learners, Listener, StoreEvent, StoreResult};

/// What a node's shards have in common.
#[derive(Default)]
pub struct Node {
    /// Sixteen hex digits, new on each start.
    pub name: Name,
    pub learners: Arc<Learners>,
    pub listener: OnceLock<Listener>,
}

pub struct Shard {
    pub(super) me: Weak<Shard>,
    pub(super) node: Arc<Node>,
    pub(super) keys: ShardKeys,
    pub(super) timeout: Duration,
    pub(super) clock: StoreClock,
    /// Numbers this node's takes.
    pub(super) serial: AtomicU64,
    /// Any input that may emit a job must go through [`Shard::update`].
    pub(super) state: Mutex<State>,
    /// To the sender, each with the time from which its timeout runs.
    jobs: mpsc::UnboundedSender<(Instant, Job)>,
    /// True from connecting until the store is up or has failed. Takes wait meanwhile.
    pub(super) joining: watch::Sender<bool>,
    /// The stamp up to which every node that is not silent has heard.
    pub(super) confirmed: watch::Sender<Time>,
    /// Held for the length of a heartbeat, and for good once the node has left.
    pub(super) heartbeat_turn: tokio::sync::Mutex<()>,
    /// The next heartbeat may be due sooner than it was.
    pub(super) hastened: Notify,
    pub(super) has_postponed: Notify,
    pub(super) needs_upkeep: Notify,
}

impl Shard {
    /// The shard does nothing until [`Shard::keep_connected`] runs with the receiver of its jobs.
    pub(super) fn new(
        settings: &SharedStore,
        (node, keys): (Arc<Node>, ShardKeys),
        (members, max_unserved): (Members, usize),
        clock: StoreClock,
    ) -> (Arc<Shard>, mpsc::UnboundedReceiver<(Instant, Job)>) {
        let (jobs, receiver) = mpsc::unbounded_channel();
        let shard = Arc::new_cyclic(|me| Shard {
            me: me.clone(),
            node,
            keys,
            timeout: settings.timeout,
            clock,
            serial: 0.into(),
            state: Mutex::new(State::new(settings, members, max_unserved)),
            jobs,
            joining: watch::Sender::new(true),
            confirmed: watch::Sender::default(),
            heartbeat_turn: tokio::sync::Mutex::default(),
            hastened: Notify::new(),
            has_postponed: Notify::new(),
            needs_upkeep: Notify::new(),
        });
        (shard, receiver)
    }

    /// Gives the state machine an input and the store's time, and hands the jobs that it emits to
    /// the sender. That happens under the lock, so jobs reach Redis in the order of the inputs.
    pub(super) fn update<R>(&self, input: impl FnOnce(&mut State, Time) -> R) -> R {
        let mut state = self.state.lock();
        let result = input(&mut state, self.clock.now());
        state.poll_jobs().for_each(|job| drop(self.jobs.send((Instant::now(), job))));
        result
    }

    pub(super) fn partitions(&self) -> Vec<Partition> {
        self.state.lock().members.own().policy.providers.clone()
    }

    pub(super) fn notify(&self, event: StoreEvent) {
        if let Some(listener) = self.node.listener.get() {
            listener(event);
        }
    }

    pub(super) fn set_policy(&self, policy: PolicySummary, limits: CurrentLimits) {
        self.update(|state, now| state.handle_policy(policy, limits, now));
        self.hasten();
        self.needs_upkeep.notify_one();
    }

    /// Has the next heartbeat sent at once.
    pub(super) fn hasten(&self) {
        self.state.lock().hasten(Haste::Urgent);
        self.hastened.notify_one();
    }

    pub(super) async fn update_pause(
        &self,
        key: &PauseKey,
        update: PauseUpdate,
    ) -> StoreResult<PauseState> {
        let operation = Operation::UpdatePause { scope: &key.scope, update: &update };
        let shared = self.run(&key.partition, &operation).await;
        // A resume is not applied to this node alone, as Redis would undo it on coming back.
        if shared.is_ok() || matches!(update, PauseUpdate::Resume { .. }) {
            return shared;
        }
        Ok(self.update(|state, now| state.handle_failed_pause_update(key, &update, now)))
    }

    /// Waits until the other nodes have heard all that has been published, but no longer than the timeout.
    pub(super) async fn wait_until_heard(&self, partition: &Partition) {
        let mut confirmed = self.confirmed.subscribe();
        if let Ok(stamp) = self.run::<Time>(partition, &Operation::AskToConfirm {}).await {
            let _ = timeout(self.timeout, confirmed.wait_for(|heard| *heard >= stamp)).await;
        }
    }

    /// Runs one operation in Redis, after all that were sent before it.
    pub(super) async fn run<T: DeserializeOwned + Send + 'static>(
        &self,
        partition: &Partition,
        operation: &Operation<'_>,
    ) -> StoreResult<T> {
        let (sender, reply) = oneshot::channel();
        let on_reply =
            |result: StoreResult<&[u8]>| drop(sender.send(result.and_then(wire::decode)));
        let job = Job::new(partition, operation, Then::Reply(Box::new(on_reply)));
        self.update(|state, _| state.handle_job(job))?;
        reply.await.map_err(|_| too_slow(self.timeout))?
    }

    /// Runs `operation` with one cursor after another, and calls `visit` with every item.
    pub(super) async fn each_item<'a, T: DeserializeOwned + Send + 'static>(
        &self,
        partition: &Partition,
        operation: impl Fn(String) -> Operation<'a>,
        mut visit: impl FnMut(T),
    ) -> StoreResult<()> {
        let mut cursor = "0".to_owned();
        loop {
            let page: Page<T> = self.run(partition, &operation(cursor)).await?;
            page.items.into_iter().for_each(&mut visit);
            if page.next == "0" {
                return Ok(());
            }
            cursor = page.next;
        }
    }

    /// Waits until the operations sent so far have been run.
    pub(super) async fn flush(&self) -> StoreResult<()> {
        self.run::<IgnoredAny>(&Partition::new("*"), &Operation::Nothing {}).await.map(drop)
    }
}
