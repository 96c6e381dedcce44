//! One simulated node: a real shard, and the calls that go through it.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use outpace_core::budget::{Charge, Correction, PauseUpdate, Throttle};
use outpace_core::learn::Learned;
use outpace_core::model::{
    Amount, Backoff, BudgetKey, BudgetRequest, Kind, Limit, OnFailure, PolicySummary, SharedStore,
    Time,
};
use outpace_core::testing::{MARGIN, account, api, claim, millis, request, shared_store};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::network::{Network, NodeConnector, Route, TIMEOUT};
use super::provider::{Arrival, Provider, Throttled};
use crate::redis::clock::StoreClock;
use crate::redis::keys::ShardKeys;
use crate::redis::shard::{self, Shard};
use crate::redis::state::Members;
use crate::redis::wire::Intent;
use crate::{CurrentLimits, Grant, TakeOutcome, WaitingCall};

pub struct Node {
    index: usize,
    shard: Arc<Shard>,
    network: Network,
    provider: Arc<Mutex<Provider>>,
    pub route: watch::Sender<Route>,
    limits: Mutex<Vec<Arc<Limit>>>,
    /// The first fault that may have kept messages from it, since it was last known to have them all.
    pub disturbed_since: Mutex<Option<Time>>,
    /// It takes no new calls.
    pub is_stopping: CancellationToken,
    has_ended: CancellationToken,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub cost: i64,
    /// How long the provider works on it.
    pub length: Duration,
    /// The provider answers it with a throttle of this length.
    pub throttle: Option<Duration>,
}

impl Node {
    pub fn start(
        index: usize,
        on_failure: OnFailure,
        network: &Network,
        provider: &Arc<Mutex<Provider>>,
    ) -> Arc<Node> {
        // With `share`, the promise ends with `share_for`, so that outlasts the history.
        let share_for = millis(if on_failure == OnFailure::Share { 120_000 } else { 12_000 });
        let settings =
            SharedStore { on_failure, share_for, timeout: TIMEOUT, ..shared_store(String::new()) };
        let name = compact_str::format_compact!("{:016x}", fastrand::u64(..));
        let members = Members::new(name.clone(), "secret".into(), PolicySummary::default(), false);
        let (time, skew) = (network.clone(), millis(fastrand::u64(..60_000)));
        let clock = StoreClock::reading(move || time.now() + skew - millis(30_000));
        let place = (
            Arc::new(shard::Node { name, ..shard::Node::default() }),
            ShardKeys::all(&settings, 0).remove(0),
        );
        let (shard, jobs) = Shard::new(&settings, place, (members, fastrand::usize(..2)), clock);
        let node = Arc::new(Node {
            index,
            shard: shard.clone(),
            network: network.clone(),
            provider: provider.clone(),
            route: watch::Sender::default(),
            limits: Mutex::default(),
            disturbed_since: Mutex::default(),
            is_stopping: CancellationToken::new(),
            has_ended: CancellationToken::new(),
        });
        let connector =
            NodeConnector { network: network.clone(), node: index, route: node.route.subscribe() };
        node.spawn(shard.keep_connected(String::new(), connector, jobs));
        node
    }

    /// The task stands still while the node is paused, and ends with it.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let (mut route, has_ended) = (self.route.subscribe(), self.has_ended.clone());
        tokio::spawn(async move {
            let mut task = pin!(task);
            while route.wait_for(|it| !it.is_paused).await.is_ok() {
                let until_paused = std::future::poll_fn(|context| match route.borrow().is_paused {
                    true => Poll::Ready(false),
                    false => task.as_mut().poll(context).map(|()| true),
                });
                if has_ended.is_cancelled()
                    || has_ended.run_until_cancelled(until_paused).await != Some(false)
                {
                    return;
                }
            }
        })
    }

    pub fn is_up(&self) -> bool {
        !self.has_ended.is_cancelled() && self.shard.state.lock().is_up()
    }

    pub fn reload(&self, limits: Vec<Arc<Limit>>) {
        self.limits.lock().clone_from(&limits);
        let shapes = limits.iter().map(|it| (api(), it.name.clone(), it.shape())).collect();
        let revision = compact_str::format_compact!("{}", fastrand::u32(..));
        let policy =
            PolicySummary { revision, providers: vec![api()], shapes, ..PolicySummary::default() };
        let lookup = move |key: &BudgetKey| limits.iter().find(|it| it.name == key.limit).cloned();
        self.shard
            .set_policy(policy, CurrentLimits::new(lookup).with_learned(&self.shard.node.learners));
    }

    /// A reply states the amount of the limit at `index`.
    pub fn learn(&self, index: usize, amount: i64) {
        let key = api().budget(&self.limits.lock()[index].name, account("a"));
        let mut learned = Learned { at: self.shard.clock.now(), ..Learned::default() };
        learned.stated.amount = Some(Amount::whole(amount));
        self.shard.node.learners.open(&key, 10).0.lock().replace(learned.clone());
        self.shard.write_learned(&key, learned, 10);
        self.shard.update(|state, now| state.handle_changed_limit(&key, now));
    }

    pub fn crash(&self) {
        self.is_stopping.cancel();
        self.has_ended.cancel();
        self.provider.lock().note_crash(self.index, self.network.now());
    }

    /// Lets the calls in flight end, and leaves.
    pub fn stop(self: &Arc<Node>, drain: Duration) {
        let node = self.clone();
        self.is_stopping.cancel();
        self.spawn(async move {
            sleep(drain).await;
            let _ = node.shard.leave().await;
            node.crash();
        });
    }

    /// Offers each call once. Returns whether any was admitted, when all have ended.
    pub async fn offer(self: &Arc<Node>, calls: &[Call]) -> bool {
        let (asked, max_wait) = (self.network.now(), millis(300));
        if self.is_up() {
            self.provider.lock().note_up(self.index, asked);
        }
        let waiting: Vec<_> = calls
            .iter()
            .map(|call| WaitingCall { request: self.request(call), max_wait })
            .collect();
        let mut outcomes = Vec::new();
        if calls.len() > 1 {
            let decided = self.shard.take_in_one_run(&waiting, millis(20)).await;
            outcomes.extend(decided.into_iter().map(|it| (it.index, it.outcome, it.delay)));
        }
        if outcomes.is_empty() {
            let taken = self
                .shard
                .take(&waiting[0].request, Intent::Take { max_wait: Some(max_wait) })
                .await;
            outcomes.extend(taken.ok().map(|outcome| (0, outcome, Duration::ZERO)));
        }
        let cut_off_since =
            (!self.is_up()).then(|| self.disturbed_since.lock().unwrap_or(Time::ZERO));
        let sends = outcomes.into_iter().filter_map(|(index, outcome, delay)| {
            let TakeOutcome::Granted(grant) = outcome else { return None };
            let (request, call, at) =
                (waiting[index].request.clone(), calls[index], self.network.now() + delay);
            let arrival = Arrival {
                node: self.index,
                at,
                ends: at + call.length,
                cost: call.cost,
                asked,
                cut_off_since,
            };
            Some(self.send(request, grant, call, arrival))
        });
        !futures_util::future::join_all(sends.collect::<Vec<_>>()).await.is_empty()
    }

    fn request(&self, call: &Call) -> Arc<BudgetRequest> {
        let claim = |declared: &Arc<Limit>| {
            let limit = self
                .shard
                .node
                .learners
                .limit(&api().budget(&declared.name, account("a")), declared);
            claim(&limit, if limit.kind == Kind::Concurrency { 1 } else { call.cost })
        };
        Arc::new(request(self.limits.lock().iter().map(claim)))
    }

    /// Reports the call's steps as a permit does.
    async fn send(
        &self,
        request: Arc<BudgetRequest>,
        mut grant: Grant,
        call: Call,
        arrival: Arrival,
    ) {
        let (request, asked) = (grant.request.take().unwrap_or(request), arrival.asked);
        let mut revise = |change: &dyn Fn(&Limit, Charge) -> Charge,
                          updates: &[(usize, PauseUpdate)]| {
            let all = request.claims.iter().zip(&mut grant.charges).enumerate();
            let corrections = all.filter_map(|(index, (claim, charge))| {
                let from = std::mem::replace(charge, change(&claim.limit, *charge));
                (from != *charge)
                    .then_some((index, Correction { to: *charge, ..Correction::of(from) }))
            });
            grant.reservation.revise(&request, &corrections.collect::<Vec<_>>(), updates);
        };
        let store_time = || grant.at + (self.network.now() - asked);
        if arrival.at > self.network.now() {
            sleep(arrival.at - self.network.now()).await;
        }
        // A process that is paused just here sends late, which no store can prevent.
        if self.network.now() > arrival.at + millis(2) {
            return;
        }
        let ends = arrival.ends;
        self.provider.lock().receive(Arrival { at: self.network.now(), ..arrival });
        let sent = store_time() + MARGIN;
        revise(&|limit, charge| Charge { end: limit.end_of(sent.into()), ..charge }, &[]);
        sleep(ends - self.network.now()).await;

        let recoveries = std::mem::take(&mut grant.recoveries);
        let mut answered = Vec::new();
        if let Some(wait) = call.throttle {
            let backoff = Backoff { first: wait, max: wait };
            let throttle = Throttle { wait, backoff, exhausted: false, hold: false, jitter: 0.0 };
            let update = PauseUpdate::Throttle(throttle, recoveries.first().map(|it| it.1));
            let _ = self.shard.update_pause(&api().pause(account("a")), update).await;
            let (node, relayed) = (self.index, self.network.now());
            // A node without Redis has only its estimate of the time.
            let until = ends + wait - millis(if self.is_up() { 0 } else { 500 });
            self.provider.lock().note_throttle(Throttled { node, relayed, stored: None, until });
        } else {
            let ramp = Duration::ZERO;
            answered.extend(
                recoveries
                    .into_iter()
                    .map(|(at, recovery)| (at, PauseUpdate::Answered { recovery, ramp })),
            );
        }
        let replied = store_time();
        let end = |limit: &Limit, charge: Charge| match limit.kind {
            Kind::Concurrency => charge.reduced_to(Amount::ZERO),
            _ => Charge { end: charge.end.min(limit.end_of(replied.into())), ..charge },
        };
        revise(&end, &answered);
    }
}
