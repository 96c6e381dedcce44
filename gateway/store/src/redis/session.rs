//! The life of a shard's connection: connect, write back, wait for the other nodes, serve, fail, and again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Name, Time};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::connection::{Connector, Push};
use super::link::too_slow;
use super::sender::Outbox;
use super::shard::Shard;
use super::state::{CHECK_POSTPONED_EVERY, Job};
use super::wire::{self, HeartbeatKind, HeartbeatReply, Operation};
use crate::{StoreError, StoreEvent, StoreResult};

/// After a failure, the longest that calls wait for the other nodes to write back their spend.
pub const WAIT_FOR_PEERS: Duration = Duration::from_secs(3);
pub const RECONNECT_AFTER: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(10);

impl Shard {
    /// `name` names the shard in the log.
    pub(super) async fn keep_connected(
        self: Arc<Self>,
        name: String,
        connector: impl Connector,
        jobs: UnboundedReceiver<(Instant, Job)>,
    ) {
        let mut outbox = Outbox::new(jobs);
        let mut swept = Instant::now();
        loop {
            let (shard, broken) = (self.me.clone(), CancellationToken::new());
            let breaks = broken.clone();
            let on_push = move |push: Push<'_>| match (push, shard.upgrade()) {
                (Push::Closed, _) => breaks.cancel(),
                (Push::Message(bytes), Some(shard)) if !breaks.is_cancelled() => {
                    shard.receive_message(bytes)
                }
                _ => {}
            };
            let Err(error) = match connector.connect(Arc::new(on_push)).await {
                Err(error) => Err(error),
                Ok(connection) => tokio::select! {
                    biased;
                    failed = self.send_jobs(&*connection, &mut outbox) => failed,
                    () = broken.cancelled() => Err(StoreError("the store closed the connection".into())),
                    failed = self.serve(&name) => failed,
                },
            };
            broken.cancel();
            if !self.fail(&name, &error, &mut outbox) {
                sleep(RECONNECT_AFTER).await;
            }
            if swept.elapsed() > SWEEP_EVERY {
                swept = Instant::now();
                self.update(|state, now| state.handle_sweep(now));
            }
        }
    }

    /// Returns whether the store had been up.
    fn fail(&self, store: &str, error: &StoreError, outbox: &mut Outbox) -> bool {
        let failure = self.update(|state, now| state.handle_failure(error, outbox.drain(), now));
        self.joining.send_replace(false);
        self.confirmed.send_replace(Time::ZERO);
        if failure.is_new {
            let calls = if failure.uses_share { "share" } else { "refuse" };
            tracing::error!(store, %error, calls, "the store cannot be used");
        }
        failure.unanswered.into_iter().for_each(|on_reply| on_reply(Err(error.clone())));
        if failure.was_connected {
            self.notify(StoreEvent::ConnectionChanged);
        }
        failure.was_up
    }

    async fn serve(&self, store: &str) -> StoreResult<Infallible> {
        self.join().await?;
        tracing::info!(store, "the store is in use");
        self.notify(StoreEvent::ConnectionChanged);
        tokio::select! {
            biased;
            failed = self.send_heartbeats() => failed,
            failed = self.keep_up() => failed,
            never = self.send_postponed() => match never {},
        }
    }

    /// Writes back what Redis may lack, reads what it has, and waits for the other nodes to do so.
    async fn join(&self) -> StoreResult<()> {
        let expected: Vec<Name> = self.update(|state, _| {
            state.handle_connecting();
            state.nodes.recent(state.nodes.own.seen).cloned().collect()
        });
        let first = self.heartbeat(HeartbeatKind::Check).await?;
        self.joining.send_replace(true);
        self.update(|state, now| state.handle_connected(first.forgotten, now));
        while self.update(|state, _| state.handle_flushed()) {
            self.flush().await?;
        }
        let give_up = Instant::now() + WAIT_FOR_PEERS;
        self.load_replica(true).await?;
        self.state.lock().handle_replica_loaded(first.stamp);
        let mut reply = self.heartbeat(HeartbeatKind::Join).await?;
        loop {
            // A node whose heartbeat is later than this one's return has nothing left to write.
            let is_back = |node: &Name| {
                let mut others = reply.others.iter();
                others.any(|(name, it)| name == node && it.epoch > 0 && it.seen >= first.stamp)
            };
            let (has_room, must_wait) = self.update(|state, _| {
                (state.nodes.has_room(reply.now), state.nodes.has_unaware_node(reply.now))
            });
            if !must_wait && (has_room && expected.iter().all(is_back) || Instant::now() >= give_up)
            {
                break;
            }
            let _ = timeout(RECONNECT_AFTER / 4, self.hastened.notified()).await;
            reply = self.heartbeat(HeartbeatKind::Stay).await?;
        }
        self.state.lock().handle_peers_back();
        self.joining.send_replace(false);
        Ok(())
    }

    async fn send_heartbeats(&self) -> StoreResult<Infallible> {
        let mut last = Instant::now();
        loop {
            let due = last + self.state.lock().heartbeat_gap();
            if Instant::now() >= due || timeout_at(due, self.hastened.notified()).await.is_err() {
                last = Instant::now();
                self.heartbeat(HeartbeatKind::Stay).await?;
                self.start_changing_limits();
            }
        }
    }

    /// Does what may take long, so that no heartbeat waits for it.
    async fn keep_up(&self) -> StoreResult<Infallible> {
        loop {
            self.load_replica(false).await?;
            let _ = timeout(SWEEP_EVERY, self.needs_upkeep.notified()).await;
            self.update(|state, now| state.handle_sweep(now));
        }
    }

    async fn send_postponed(&self) -> Infallible {
        loop {
            while self.update(|state, now| state.handle_postponed(now, now)) {
                sleep(CHECK_POSTPONED_EVERY).await;
            }
            self.has_postponed.notified().await;
        }
    }

    pub(super) async fn heartbeat(&self, kind: HeartbeatKind) -> StoreResult<HeartbeatReply> {
        let turn = self.heartbeat_turn.lock().await;
        let (sender, reply) = oneshot::channel();
        let on_reply =
            |result: StoreResult<&[u8]>| drop(sender.send(result.and_then(wire::decode)));
        let sent = self.clock.own();
        self.update(|state, now| state.handle_heartbeat(kind, Box::new(on_reply), now));
        if kind == HeartbeatKind::Leave {
            std::mem::forget(turn);
        }
        let mut reply: HeartbeatReply = reply.await.map_err(|_| too_slow(self.timeout))??;
        self.clock.correct(reply.now, sent);
        if self.state.lock().handle_heartbeat_reply(kind, &mut reply) {
            self.notify(StoreEvent::ConnectionChanged);
        }
        if reply.forgotten && kind == HeartbeatKind::Stay {
            return Err(StoreError("the store has lost this node's last report".into()));
        }
        Ok(reply)
    }

    /// Gives Redis what it does not yet have, and then this node's share. No heartbeat follows.
    pub(super) async fn leave(&self) -> StoreResult<()> {
        self.update(|state, now| state.handle_postponed(Time::NEVER, now));
        self.flush().await?;
        // Only a node that is up has nothing left to write back.
        self.state.lock().ensure_up()?;
        let left = timeout(2 * self.timeout, self.heartbeat(HeartbeatKind::Leave)).await;
        left.map_err(|_| too_slow(self.timeout))?.map(drop)
    }

    /// Reads what was published before this node subscribed: for all partitions, or for new ones.
    async fn load_replica(&self, all: bool) -> StoreResult<()> {
        for partition in &self.partitions() {
            if !all && self.state.lock().replica.complete.contains(partition) {
                continue;
            }
            let add = |notice| self.state.lock().replica.add_stored_notice(partition, notice);
            self.each_item(partition, |cursor| Operation::Notices { cursor, limit: None }, add)
                .await?;
            let add = |(scope, pause)| {
                self.state.lock().replica.pauses.insert(partition.pause(scope), pause);
            };
            self.each_item(partition, |cursor| Operation::Pauses { cursor }, add).await?;
            self.exchange_learned(partition).await?;
            self.state.lock().replica.complete.insert(partition.clone());
        }
        Ok(())
    }
}
