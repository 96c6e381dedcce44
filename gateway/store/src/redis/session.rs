//! The connection's life: connect, write back, wait for the other nodes, serve, fail, and again.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use redis::{PushInfo, PushKind, Value};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::known::Notice;
use super::link::{Address, Link};
use super::pump::{Job, Then};
use super::roster::{Purpose, Roll};
use super::share::Share;
use super::wire::{self, PauseUpdate, Step};
use super::{Mode, Redis, Signal};
use crate::{News, StoreError};
use outpace_core::budget::{PauseState, Resource};
use outpace_core::model::{Name, Partition, Scope};

/// After a failure, the longest that calls wait for the other nodes to write back their spend.
pub const WAIT_FOR_PEERS: Duration = Duration::from_secs(3);
const REPORT_EVERY: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// Jobs are sent this many at a time, since each must be answered within the timeout.
const JOBS_AT_ONCE: usize = 256;

/// What the scripts publish.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Joined { node: Name },
    Room { node: Name, provider: Partition, limit: Name, scope: Scope },
    Gate { node: Name, provider: Partition, scope: Scope, gate: PauseState },
    Notice { provider: Partition, notice: Box<Notice> },
    Signal { topic: Name, text: String },
}

impl Redis {
    pub(super) async fn keep_connected(self: Arc<Self>, address: Address) {
        let (name, mut swept) = (address.describe(), Instant::now());
        loop {
            let (store, broken) = (self.me.clone(), CancellationToken::new());
            let breaks = broken.clone();
            let hear = move |push: PushInfo| match store.upgrade() {
                _ if push.kind == PushKind::Disconnection => breaks.cancel(),
                Some(store) if !breaks.is_cancelled() => store.hear(&push),
                _ => {}
            };
            let mut out = VecDeque::new();
            let error = match address.connect(hear).await {
                Err(error) => error,
                Ok(link) => tokio::select! {
                    error = self.pump(&link, &mut out) => error,
                    error = self.write_incidents(&link) => error,
                    Err(error) = self.serve(&link, &name) => error,
                    () = broken.cancelled() => StoreError("the store closed the connection".into()),
                },
            };
            broken.cancel();
            if !self.fail(&name, error, out) {
                sleep(RECONNECT_AFTER).await;
            }
            if swept.elapsed() > SWEEP_EVERY {
                swept = Instant::now();
                self.state.lock().share.iter_mut().for_each(|share| share.sweep(self.clock.now()));
            }
        }
    }

    /// Returns whether the store had been up.
    fn fail(&self, store: &str, error: StoreError, out: VecDeque<Vec<Job>>) -> bool {
        let (mut state, now) = (self.state.lock(), self.clock.now());
        let was = state.mode.send_replace(Mode::Down);
        if was == Mode::Up {
            state.known.sweep(now);
            state.share = Some(Share::new(now, state.roster.nodes.clone()));
        }
        if state.failure.replace(error.clone()).is_none_or(|last| last.0 != error.0) {
            let calls = if self.shares && state.share.is_some() { "share" } else { "refuse" };
            tracing::error!(store, %error, calls, "the store cannot be used");
        }
        (state.link, state.has_written_back) = (None, false);
        let unsent = std::mem::take(&mut state.outbox);
        drop(state);
        self.abandon(out.into_iter().flatten().chain(unsent), &error);
        if was != Mode::Down {
            self.tell(News::Anything);
        }
        was == Mode::Up
    }

    async fn serve(&self, link: &Link, store: &str) -> Result<Infallible, StoreError> {
        self.join(link).await?;
        tracing::info!(store, "the store is in use");
        let _ = self.signals.send(Signal::Connected);
        self.tell(News::Anything);
        let mut swept = Instant::now();
        loop {
            let _ = timeout(REPORT_EVERY, self.report_now.notified()).await;
            let roll = self.report(link, Purpose::Stay).await?;
            if roll.forgotten {
                return Err(StoreError("the store has lost this node's last report".into()));
            }
            // In a cluster this reaches every primary, so all nodes notice when one is lost.
            link.query::<Value>(&redis::cmd("PING")).await?;
            {
                let (mut state, now) = (self.state.lock(), self.clock.now());
                state.roster.set_others(roll.others);
                state.leases.renewals(false, now).into_iter().for_each(|job| state.send(job));
                if swept.elapsed() > SWEEP_EVERY {
                    swept = Instant::now();
                    state.known.sweep(now);
                    state.gates_changed.retain(|_, at| now - *at < SWEEP_EVERY);
                }
            }
            self.survey(false).await?;
        }
    }

    async fn join(&self, link: &Link) -> Result<(), StoreError> {
        let roll = self.report(link, Purpose::Look).await?;
        link.query::<Value>(&redis::cmd("PING")).await?;
        self.write_back(link, &roll).await?;

        // A node that has reported since this one came back has nothing left to write.
        let (back, give_up) = (roll.now, Instant::now() + WAIT_FOR_PEERS);
        let expected = self.state.lock().roster.nodes.clone();
        self.survey(true).await?;
        let mut roll = self.report(link, Purpose::Join).await?;
        loop {
            let is_back =
                |node| roll.others.iter().any(|other| other.node == node && other.seen >= back);
            if expected.iter().all(is_back) || Instant::now() >= give_up {
                break;
            }
            let _ = timeout(RECONNECT_AFTER / 4, self.report_now.notified()).await;
            roll = self.report(link, Purpose::Stay).await?;
        }
        let mut state = self.state.lock();
        state.roster.set_others(roll.others);
        (state.share, state.failure) = (None, None);
        state.mode.send_replace(Mode::Up);
        Ok(())
    }

    /// Ends spending on the share, and gives the store all that it may lack.
    async fn write_back(&self, link: &Link, roll: &Roll) -> Result<(), StoreError> {
        let providers = {
            let (state, now) = (&mut *self.state.lock(), self.clock.now());
            state.mode.send_replace(Mode::Joining);
            // What an earlier try left of these is made anew.
            state.kept.retain(|job| !job.is_safe_to_lose());
            if let Some(share) = &mut state.share {
                state.lost_at = Some(share.since);
                let spent = share.write_back(state.write_backs, now);
                state.kept.splice(..0, state.known.restore(share.since, now));
                state.kept.extend(spent);
            }
            state.write_backs += 1;
            // A store that has this node's last report has all that came before it, and a gate that
            // it has opened since must stay open. In a cluster, that report is on one primary only.
            let confirmed = state.roster.own.seen - self.timeout;
            let is_unconfirmed =
                |key| state.gates_changed.get(key).is_some_and(|at| *at >= confirmed);
            let doubted = state.known.gates.iter();
            let doubted = doubted
                .filter(|(key, _)| roll.forgotten || link.is_cluster() || is_unconfirmed(*key));
            state.kept.extend(doubted.map(|((provider, scope), gate)| {
                Job::new(
                    provider,
                    &Step::Order { scope, order: PauseUpdate::Merge { gate } },
                    Then::Nothing,
                )
            }));
            // These go first, since from here on a call may give its slot back.
            state.leases.renewals(true, now).into_iter().for_each(|job| state.send(job));
            state.link = Some(link.clone());
            state.roster.own.edition.providers.clone()
        };
        loop {
            {
                let state = &mut *self.state.lock();
                let jobs: Vec<_> = state.kept.drain(..state.kept.len().min(JOBS_AT_ONCE)).collect();
                if jobs.is_empty() {
                    state.has_written_back = true;
                    return Ok(());
                }
                jobs.into_iter().for_each(|job| state.send(job));
            }
            self.flush(&providers).await?;
        }
    }

    /// Waits until the steps sent so far have been run.
    pub(super) async fn flush(&self, providers: &[Partition]) -> Result<(), StoreError> {
        let nothing = Step::Meters { limit: "", only: Some(&[]), cursor: "0".into() };
        for provider in providers {
            self.request::<serde::de::IgnoredAny>(provider, &nothing).await?;
        }
        Ok(())
    }

    /// Reads what was published before this node listened: for all providers, or for new ones.
    async fn survey(&self, all: bool) -> Result<(), StoreError> {
        let providers = self.state.lock().roster.own.edition.providers.clone();
        for provider in &providers {
            if !all && self.state.lock().known.surveyed.contains(provider) {
                continue;
            }
            let note = |notice| self.state.lock().known.recall(provider.clone(), notice);
            self.each_page(provider, |cursor| Step::Notices { cursor }, note).await?;
            let note = |(scope, gate): (Scope, PauseState)| {
                self.state.lock().known.gates.insert((provider.clone(), scope), gate);
            };
            self.each_page(provider, |cursor| Step::Gates { cursor }, note).await?;
            self.state.lock().known.surveyed.insert(provider.clone());
        }
        Ok(())
    }

    fn hear(&self, push: &PushInfo) {
        let (PushKind::Message, [_, Value::BulkString(bytes)]) = (&push.kind, &push.data[..])
        else {
            return;
        };
        match wire::decode(bytes) {
            Ok(Message::Joined { node }) if node != self.node => {
                self.state.lock().roster.nodes.insert(node);
                self.report_now.notify_one();
            }
            Ok(Message::Room { node, provider, limit, scope }) if node != self.node => {
                let changed = (scope != Scope::OVERFLOW).then_some(Resource::Limit(limit, scope));
                self.tell(News::Room(provider, changed));
            }
            Ok(Message::Gate { node, provider, scope, gate }) => {
                let (mut state, key) = (self.state.lock(), (provider.clone(), scope.clone()));
                // The survey that follows the write-back reads every gate.
                if !state.has_written_back {
                    return;
                }
                state.gates_changed.insert(key.clone(), self.clock.now());
                state.known.gates.insert(key, gate);
                drop(state);
                if node != self.node {
                    self.tell(News::Pause(provider, scope));
                }
            }
            Ok(Message::Notice { provider, notice }) => {
                self.state.lock().known.note(provider, *notice)
            }
            Ok(Message::Signal { topic, text }) => {
                let _ = self.signals.send(Signal::Published { topic, text });
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "news from the store was ignored"),
        }
    }

    fn tell(&self, news: News) {
        if let Some(listener) = self.listener.get() {
            listener(news);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Store;
    use outpace_clock::Clock;
    use outpace_core::budget::{self, Throttle};
    use outpace_core::model::{Backoff, PolicySummary};
    use outpace_core::testing::{account, api, millis, shared_store};
    use outpace_testkit::RedisServer;

    #[tokio::test]
    async fn news_from_a_node_that_is_back_first_does_not_shorten_an_unwritten_pause() {
        let (mut server, provider, scope) = (RedisServer::start().await, api(), account("a"));
        let edition =
            PolicySummary { providers: vec![provider.clone()], ..PolicySummary::default() };
        let settings = shared_store(server.url());
        let store = Redis::open(&settings, edition, "secret".into(), Clock::system());
        let store = store.await.unwrap();
        let reaches = async |wanted| {
            let mut mode = store.state.lock().mode.subscribe();
            let reached = timeout(millis(60_000), mode.wait_for(|mode| *mode == wanted));
            assert!(reached.await.is_ok());
        };
        let throttle = |wait| {
            let backoff = Backoff { first: wait, max: wait };
            let throttle = Throttle { wait, backoff, exhausted: false, hold: false, jitter: 0.0 };
            budget::PauseUpdate::Throttle(throttle, None)
        };
        server.kill().await;
        reaches(Mode::Down).await;
        let own = store.order(&provider, &scope, throttle(millis(3_600_000))).await.unwrap();
        let mut theirs = PauseState::default();
        theirs.apply(&throttle(millis(1000)), store.now());

        // As it comes between subscribing and writing back.
        let news = json!({ "node": "other", "provider": provider, "scope": scope, "gate": theirs });
        let news = Value::BulkString(wire::encode(&json!({ "gate": news })));
        store.hear(&PushInfo { kind: PushKind::Message, data: vec![Value::Nil, news] });
        server.start_again().await;
        reaches(Mode::Up).await;

        assert_eq!(store.gates().await.unwrap(), [(provider, scope, own)]);
    }
}
