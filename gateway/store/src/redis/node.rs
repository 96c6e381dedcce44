//! One node's handle on the shared store: the state machine, and the channels around it.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use outpace_core::model::{Incident, Name, Partition, Time};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::clock::StoreClock;
use super::link::{Link, too_slow};
use super::state::{Job, State, Then};
use super::wire::{self, Operation, Page};
use crate::{Learners, Listener, Store, StoreResult};

pub struct Redis {
    pub(super) me: Weak<Redis>,
    /// Sixteen hex digits, new on each start.
    pub(super) node: Name,
    pub(super) channel: String,
    pub(super) timeout: Duration,
    pub(super) clock: StoreClock,
    /// Numbers this node's takes, which makes the names of their leases unique.
    pub(super) serial: AtomicU64,
    /// Any input that may emit a job must go through [`Redis::update`].
    pub(super) state: Mutex<State<Link>>,
    /// To the sender, each with the time from which its timeout runs.
    pub(super) jobs: mpsc::UnboundedSender<(Instant, Job)>,
    /// True from connecting until the store is up or has failed. Takes wait meanwhile.
    pub(super) joining: watch::Sender<bool>,
    pub(super) heartbeat_now: Notify,
    pub(super) unwritten_incidents: Mutex<VecDeque<Incident>>,
    pub(super) has_incidents: Notify,
    pub(super) learners: Arc<Learners>,
    /// A `maxmemory-policy` under which Redis drops keys.
    pub(super) eviction_policy: Mutex<Option<String>>,
    pub(super) listener: OnceLock<Listener>,
    pub(super) signals: broadcast::Sender<Signal>,
    pub(super) session: OnceLock<AbortHandle>,
}

/// Lets other modules tell every node that something in the store has changed.
#[derive(Clone, Debug, PartialEq)]
pub enum Signal {
    /// By any node, this one included.
    Published { topic: Name, text: String },
    /// The store is in use again. What was published meanwhile has been missed.
    Connected,
}

impl Redis {
    /// For whatever else nodes keep together. `None` if `store` is not shared.
    pub fn downcast(store: Arc<dyn Store>) -> Option<Arc<Redis>> {
        (store as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// A connection for whatever else is kept in the store. An error while that is down.
    pub fn link(&self) -> StoreResult<Link> {
        self.state.lock().link().map(Link::for_bodies)
    }

    /// Names this node among the others, until it stops.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// Puts this node, and the scripts that it runs, on a time that the test sets.
    #[cfg(any(test, feature = "testing"))]
    pub fn pin(&self, time: Time) {
        self.clock.pin(time);
        self.state.lock().members.may_be_heard_until = Time::ZERO;
    }

    /// This node's [`outpace_core::model::SecretKeys::id`].
    pub fn secret(&self) -> Name {
        self.state.lock().members.own.secret.clone()
    }

    /// For a node that learned its hash keys only after it had started.
    pub fn set_secret(&self, secret: Name) {
        self.state.lock().members.own.secret = secret;
        self.heartbeat_now.notify_one();
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Signal> {
        self.signals.subscribe()
    }

    pub async fn publish(&self, topic: &str, text: &str) -> StoreResult<()> {
        let message = serde_json::json!({ "signal": { "topic": topic, "text": text } });
        let message = wire::encode(&message);
        self.link()?.query(redis::cmd("PUBLISH").arg(&self.channel).arg(message)).await
    }

    /// Gives the state machine an input and the store's time, and hands the jobs that it emits to
    /// the sender. That happens under the lock, so jobs reach Redis in the order of the inputs.
    pub(super) fn update<R>(&self, input: impl FnOnce(&mut State<Link>, Time) -> R) -> R {
        let mut state = self.state.lock();
        let result = input(&mut state, self.clock.now());
        state.poll_jobs().for_each(|job| drop(self.jobs.send((Instant::now(), job))));
        result
    }

    pub(super) fn partitions(&self) -> Vec<Partition> {
        self.state.lock().members.own.policy.providers.clone()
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
    pub(super) async fn flush(&self, partitions: &[Partition]) -> StoreResult<()> {
        let nothing = Operation::Meters { limit: "", only: Some(&[]), cursor: "0".into() };
        for partition in partitions {
            self.run::<IgnoredAny>(partition, &nothing).await?;
        }
        Ok(())
    }
}
