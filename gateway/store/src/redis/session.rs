//! The connection's life: connect, write back, wait for the other nodes, serve, fail, and again.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use outpace_core::budget::Resource;
use outpace_core::model::{BudgetKey, Scope, Time};
use redis::{PushInfo, PushKind, Value};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::learned;
use super::link::{Address, Link, Script};
use super::node::{Redis, Signal};
use super::sender::Outbox;
use super::state::NODE_TIMEOUT;
use super::wire::{self, Heartbeat, HeartbeatKind, HeartbeatReply, Message, Operation};
use crate::{StoreError, StoreEvent, StoreResult};

/// After a failure, the longest that calls wait for the other nodes to write back their spend.
pub const WAIT_FOR_PEERS: Duration = Duration::from_secs(3);
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);

const RECONNECT_AFTER: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(10);

static HEARTBEAT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/heartbeat.lua")));

impl Redis {
    pub(super) async fn keep_connected(self: Arc<Self>, address: Address, mut outbox: Outbox) {
        let (name, mut swept) = (address.describe(), Instant::now());
        loop {
            let (store, broken) = (self.me.clone(), CancellationToken::new());
            let breaks = broken.clone();
            let on_push = move |push: PushInfo| match store.upgrade() {
                _ if push.kind == PushKind::Disconnection => breaks.cancel(),
                Some(store) if !breaks.is_cancelled() => store.receive_push(&push),
                _ => {}
            };
            let Err(error) = match address.connect(on_push).await {
                Err(error) => Err(error),
                Ok(link) => tokio::select! {
                    failed = self.send_jobs(&link, &mut outbox) => failed,
                    failed = self.write_incidents(&link) => failed,
                    failed = self.serve(&link, &name) => failed,
                    () = broken.cancelled() => Err(StoreError("the store closed the connection".into())),
                },
            };
            broken.cancel();
            if !self.fail(&name, &error, &mut outbox) {
                sleep(RECONNECT_AFTER).await;
            }
            self.sweep_if_due(&mut swept);
        }
    }

    /// Returns whether the store had been up.
    fn fail(&self, store: &str, error: &StoreError, outbox: &mut Outbox) -> bool {
        let failure = self.update(|state, now| state.handle_failure(error, outbox.drain(), now));
        self.joining.send_replace(false);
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

    fn sweep_if_due(&self, swept: &mut Instant) {
        if swept.elapsed() > SWEEP_EVERY {
            *swept = Instant::now();
            self.update(|state, now| state.handle_sweep(now));
        }
    }

    async fn serve(&self, link: &Link, store: &str) -> StoreResult<Infallible> {
        self.join(link).await?;
        tracing::info!(store, "the store is in use");
        let _ = self.signals.send(Signal::Connected);
        self.notify(StoreEvent::ConnectionChanged);
        let (mut swept, mut silent) = (Instant::now(), 0);
        loop {
            let _ = timeout(HEARTBEAT_EVERY, self.heartbeat_now.notified()).await;
            let reply = self.heartbeat(link, HeartbeatKind::Stay).await?;
            if reply.forgotten {
                return Err(StoreError("the store has lost this node's last report".into()));
            }
            // In a cluster this reaches every primary, so all nodes notice when one is lost.
            link.query::<Value>(&redis::cmd("PING")).await?;
            link.for_bodies().query::<Value>(&redis::cmd("PING")).await?;
            let silent_now = self.update(|state, now| {
                state.members.set_others(reply.others, false, now);
                state.members.sharers.count_silent(now)
            });
            if std::mem::replace(&mut silent, silent_now) > silent_now {
                self.notify(StoreEvent::ConnectionChanged);
            }
            if swept.elapsed() > SWEEP_EVERY {
                self.check_eviction(link).await;
            }
            self.start_changing_limits();
            // On a test's time leases do not expire, and a renewal would come at a random point.
            if self.clock.pinned().is_none() {
                self.update(|state, now| state.handle_renewal_timer(now));
            }
            self.sweep_if_due(&mut swept);
            self.load_replica(false).await?;
        }
    }

    /// Writes back what Redis may lack, reads what it has, and waits for the other nodes to do so.
    async fn join(&self, link: &Link) -> StoreResult<()> {
        let first = self.heartbeat(link, HeartbeatKind::Check).await?;
        link.query::<Value>(&redis::cmd("PING")).await?;
        self.joining.send_replace(true);
        // In a cluster the heartbeat is on one primary only, and proves nothing of the others.
        let may_have_lost_data = first.forgotten || link.is_cluster();
        self.update(|state, now| state.handle_connected(link.clone(), may_have_lost_data, now));
        let partitions = self.partitions();
        while self.update(|state, _| state.handle_flushed()) {
            self.flush(&partitions).await?;
        }

        // A node whose heartbeat is later than this one's return has nothing left to write.
        let (back, give_up) = (first.now, Instant::now() + WAIT_FOR_PEERS);
        let expected = self.state.lock().members.nodes.clone();
        self.load_replica(true).await?;
        let mut others = self.heartbeat(link, HeartbeatKind::Join).await?.others;
        loop {
            let is_back =
                |node| others.iter().any(|other| other.node == node && other.seen >= back);
            if expected.iter().all(is_back) || Instant::now() >= give_up {
                break;
            }
            let _ = timeout(RECONNECT_AFTER / 4, self.heartbeat_now.notified()).await;
            others = self.heartbeat(link, HeartbeatKind::Stay).await?.others;
        }
        self.check_eviction(link).await;
        self.update(|state, now| state.handle_peers_back(others, now));
        self.joining.send_replace(false);
        Ok(())
    }

    async fn check_eviction(&self, link: &Link) {
        let policy = link.eviction_policy().await;
        let is_new = std::mem::replace(&mut *self.eviction_policy.lock(), policy.clone()) != policy;
        if let Some(policy) = policy.filter(|_| is_new) {
            tracing::warn!(
                policy,
                "Redis forgets spend when it is full; set its maxmemory-policy to noeviction"
            );
        }
    }

    async fn heartbeat(&self, link: &Link, kind: HeartbeatKind) -> StoreResult<HeartbeatReply> {
        let (writes, on_real_time) = (kind != HeartbeatKind::Check, self.clock.pinned().is_none());
        let expires = (writes && on_real_time).then(|| self.clock.now() + self.timeout);
        let own = self.update(|state, now| state.members.announce(expires, now));
        let heartbeat = Heartbeat {
            node: &self.node,
            channel: &self.channel,
            node_timeout: NODE_TIMEOUT.into(),
            expires,
            last_seen: (kind != HeartbeatKind::Join && own.seen != Time::ZERO).then_some(own.seen),
            member: writes.then_some(&own),
        };
        let (key, sent) = (link.global_key("nodes"), self.clock.own.now());
        let reply: Vec<u8> = link.run(&HEARTBEAT, &key, &[wire::encode(&heartbeat)]).await?;
        let reply: HeartbeatReply = wire::decode(&reply)?;
        self.clock.correct(reply.now, sent);
        self.state.lock().members.record_heartbeat(reply.now, writes && !reply.forgotten);
        Ok(reply)
    }

    pub(super) async fn leave(&self, link: &Link) -> StoreResult<()> {
        link.query(redis::cmd("HDEL").arg(link.global_key("nodes")).arg(self.node())).await
    }

    /// Reads what was published before this node subscribed: for all partitions, or for new ones.
    async fn load_replica(&self, all: bool) -> StoreResult<()> {
        for partition in &self.partitions() {
            if !all && self.state.lock().replica.complete.contains(partition) {
                continue;
            }
            let add = |notice| self.state.lock().replica.add_stored_notice(partition, notice);
            self.each_item(partition, |cursor| Operation::Notices { cursor }, add).await?;
            let add = |(scope, pause)| {
                self.state.lock().replica.pauses.insert(partition.pause(scope), pause);
            };
            self.each_item(partition, |cursor| Operation::Pauses { cursor }, add).await?;
            self.exchange_learned(partition).await?;
            self.state.lock().replica.complete.insert(partition.clone());
        }
        Ok(())
    }

    fn receive_push(&self, push: &PushInfo) {
        let (PushKind::Message, [_, Value::BulkString(bytes)]) = (&push.kind, &push.data[..])
        else {
            return;
        };
        match wire::decode(bytes) {
            Ok(Message::Joined { node }) if node != self.node => {
                self.state.lock().members.nodes.insert(node);
                self.heartbeat_now.notify_one();
            }
            Ok(Message::Freed { node, provider, limit, scope }) if node != self.node => {
                let resource = (scope != Scope::OVERFLOW).then_some(Resource::Limit(limit, scope));
                self.notify(StoreEvent::Freed(provider, resource));
            }
            Ok(Message::Pause { node, provider, scope, pause }) => {
                let key = provider.pause(scope);
                let applied =
                    self.update(|state, now| state.handle_pause_changed(&key, pause, now));
                if applied && node != self.node {
                    self.notify(StoreEvent::PauseChanged(key));
                }
            }
            Ok(Message::Notice { provider, notice }) => {
                self.state.lock().replica.add_notice(&provider, *notice)
            }
            Ok(Message::Signal { topic, text }) if topic == learned::TOPIC => {
                if let Some(BudgetKey { partition, limit, scope }) = self.receive_learned(&text) {
                    self.notify(StoreEvent::Freed(partition, Some(Resource::Limit(limit, scope))));
                }
            }
            Ok(Message::Signal { topic, text }) => {
                let _ = self.signals.send(Signal::Published { topic, text });
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "news from the store was ignored"),
        }
    }

    fn notify(&self, event: StoreEvent) {
        if let Some(listener) = self.listener.get() {
            listener(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Store;
    use outpace_clock::Clock;
    use outpace_core::budget::{self, PauseState, Throttle};
    use outpace_core::model::{Backoff, PolicySummary};
    use outpace_core::testing::{account, api, millis, shared_store};
    use outpace_testkit::RedisServer;

    #[tokio::test]
    async fn a_message_from_a_node_that_is_back_first_does_not_shorten_an_unwritten_pause() {
        let (mut server, key) = (RedisServer::start().await, api().pause(account("a")));
        let policy = PolicySummary { providers: vec![api()], ..PolicySummary::default() };
        let settings = shared_store(server.url());
        let store = Redis::open(&settings, policy, "secret".into(), Clock::system());
        let store = store.await.unwrap();
        let becomes_up = async |up| {
            let reached = async {
                while store.trouble().is_none() != up {
                    sleep(millis(5)).await;
                }
            };
            assert!(timeout(millis(60_000), reached).await.is_ok());
        };
        let throttle = |wait| {
            let backoff = Backoff { first: wait, max: wait };
            let throttle = Throttle { wait, backoff, exhausted: false, hold: false, jitter: 0.0 };
            budget::PauseUpdate::Throttle(throttle, None)
        };
        server.kill().await;
        becomes_up(false).await;
        let own = store.update_pause(&key, throttle(millis(3_600_000))).await.unwrap();
        let mut theirs = PauseState::default();
        theirs.apply(&throttle(millis(1000)), store.now());

        // Such a message comes between subscribing and writing back.
        let message =
            json!({ "node": "other", "provider": api(), "scope": key.scope, "gate": theirs });
        let message = Value::BulkString(wire::encode(&json!({ "gate": message })));
        store.receive_push(&PushInfo { kind: PushKind::Message, data: vec![Value::Nil, message] });
        server.start_again().await;
        becomes_up(true).await;

        assert_eq!(store.pauses().await.unwrap(), [(key, own)]);
    }
}
