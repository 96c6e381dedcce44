//! Both stores, on a time that the test sets. Redis is a real server with two nodes, which take
//! turns to be asked.

mod alike;
mod batches;
mod contract;
mod counts;
mod format;
mod nodes;
mod outages;
mod reloads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_clock::Clock;
use outpace_core::budget::{
    Availability, Charge, Correction, Meter, MeterReading, PauseState, PauseUpdate, Throttle, Wait,
};
use outpace_core::model::{
    Amount, Backoff, BudgetKey, BudgetRequest, Claim, Kind, Limit, PolicySummary, Scope,
    SharedStore, Time,
};
use outpace_core::testing::{START, account, api, millis, shared_store};
use outpace_testkit::RedisServer;
use tokio::runtime::{Builder, Runtime};

pub use self::format::assert_knows_the_sample;
use super::{CurrentLimits, Embedded, Grant, Redis, Store, TakeOutcome};

struct Server {
    redis: RedisServer,
    runtime: Runtime,
}

struct Rig {
    nodes: Vec<Arc<dyn Store>>,
    shared: Vec<Arc<Redis>>,
    clock: Clock,
    now: Time,
    turn: usize,
    runtime: Runtime,
}

/// An admitted call.
struct Call {
    request: Arc<BudgetRequest>,
    grant: Grant,
    node: usize,
}

fn on_both_stores(test: impl Fn(&mut Rig)) {
    println!("on the embedded store");
    test(&mut Rig::embedded());
    println!("on Redis");
    test(&mut Server::start().rig("outpace"));
}

fn throttle(wait_millis: u64) -> Throttle {
    let backoff = Backoff { first: millis(1000), max: millis(60_000) };
    Throttle { wait: millis(wait_millis), backoff, exhausted: false, hold: false, jitter: 0.0 }
}

impl Server {
    fn start() -> Server {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        Server { redis: runtime.block_on(RedisServer::start()), runtime }
    }

    fn rig(&self, prefix: &str) -> Rig {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        // The clock jumps by days, and no node must count as gone for that.
        let share_for = Duration::from_secs(3650 * 86_400);
        let settings =
            SharedStore { prefix: prefix.into(), share_for, ..shared_store(self.redis.url()) };
        let clock = Clock::stopped_at(START);
        let open = |_| {
            let policy = PolicySummary { providers: vec![api()], ..PolicySummary::default() };
            let node = Redis::open(&settings, policy, "secret".into(), clock.clone());
            let node = runtime.block_on(node).unwrap();
            assert_eq!(node.trouble(), None);
            node
        };
        let shared: Vec<_> = (0..2).map(open).collect();
        let nodes = shared.iter().map(|node| node.clone() as _).collect();
        let rig = Rig { nodes, shared, clock, now: START, turn: 0, runtime };
        rig.send_heartbeats();
        rig
    }

    fn query<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        self.runtime.block_on(self.redis.query(words))
    }
}

impl Rig {
    fn await_store(&self, is_up: bool) {
        let all_agree = async {
            while self.nodes.iter().any(|node| node.trouble().is_none() != is_up) {
                tokio::time::sleep(millis(5)).await;
            }
        };
        let waited = async { tokio::time::timeout(millis(60_000), all_agree).await };
        self.runtime.block_on(waited).unwrap();
    }

    fn embedded() -> Rig {
        let runtime = Builder::new_current_thread().build().unwrap();
        let clock = Clock::stopped_at(START);
        let store = runtime.block_on(async { Embedded::in_memory(clock.clone()) });
        Rig { nodes: vec![store], shared: Vec::new(), clock, now: START, turn: 0, runtime }
    }

    fn advance(&mut self, span: Duration) {
        self.now = self.now + span;
        if let Clock::Virtual(clock) = &self.clock {
            clock.advance(span);
        }
        self.send_heartbeats();
    }

    /// Afterwards each node knows that the others are there, and that they have heard all it has.
    fn send_heartbeats(&self) {
        for node in self.shared.iter().cycle().take(self.shared.len() * 3) {
            self.runtime.block_on(node.send_heartbeats());
        }
    }

    /// Gives every node a policy with these limits, and waits until the meters count under them.
    fn reload(&self, limits: &[Arc<Limit>]) {
        (0..self.nodes.len()).for_each(|node| self.reload_at(node, limits));
        for (node, limit) in
            self.shared.iter().take(1).flat_map(|node| limits.iter().map(move |it| (node, it)))
        {
            self.runtime.block_on(node.change_limit(&api(), &limit.name)).unwrap();
        }
    }

    fn reload_at(&self, node: usize, limits: &[Arc<Limit>]) {
        let limits = limits.to_vec();
        let lookup = move |key: &BudgetKey| limits.iter().find(|it| it.name == key.limit).cloned();
        let policy = PolicySummary { providers: vec![api()], ..PolicySummary::default() };
        self.nodes[node].set_policy(policy, CurrentLimits::new(lookup));
    }

    fn clear_provider_count(&mut self, limit: &Limit, scope: Scope) {
        let (node, partition, scopes) = (self.next_node(), api(), [scope]);
        let cleared = self.nodes[node].clear_provider_counts(&partition, &limit.name, &scopes);
        self.runtime.block_on(cleared).unwrap();
    }

    /// The call ends, at this cost in each of its limits.
    fn settle(&self, call: &mut Call, cost: i64) {
        self.revise(call, |claim, correction| {
            let cost = Amount::whole(if claim.limit.kind == Kind::Concurrency { 0 } else { cost });
            let (debt, end) =
                (cost - correction.from.amount(), claim.limit.end_of(self.now.into()));
            correction.debt = (debt > Amount::ZERO).then_some((debt, end));
            correction.to = Charge { in_flight_until: None, ..correction.to.reduced_to(cost) };
        });
    }

    fn next_node(&mut self) -> usize {
        self.turn += 1;
        self.turn % self.nodes.len()
    }

    fn take(&mut self, request: &BudgetRequest) -> Option<Call> {
        let node = self.next_node();
        self.take_at(node, request, None)
    }

    /// With `max_wait`, the call waits if it is blocked.
    fn take_at(
        &self,
        node: usize,
        request: &BudgetRequest,
        max_wait: Option<Duration>,
    ) -> Option<Call> {
        let (store, request) = (&self.nodes[node], Arc::new(request.clone()));
        let outcome = match max_wait {
            Some(max_wait) => store.take_waiting(&request, max_wait),
            None => store.take(&request),
        };
        match self.runtime.block_on(outcome).unwrap() {
            TakeOutcome::Granted(grant) => Some(Call { request, grant, node }),
            TakeOutcome::Blocked(_) => None,
        }
    }

    /// How many such calls can go now. The provider counts each at once.
    fn spend_all(&mut self, request: &BudgetRequest) -> usize {
        for calls in 0..1000 {
            let Some(mut call) = self.take(request) else { return calls };
            self.counted(&mut call, self.now);
        }
        panic!("nothing limits this call");
    }

    fn peek(&mut self, request: &BudgetRequest) -> Availability {
        let node = self.next_node();
        self.runtime.block_on(self.nodes[node].peek(request)).unwrap()
    }

    fn wait(&mut self, request: &BudgetRequest) -> Option<Wait> {
        self.peek(request).block(request).map(|block| block.wait)
    }

    /// `edit` is given each claim, with a correction that changes nothing.
    fn revise(&self, call: &mut Call, edit: impl Fn(&Claim, &mut Correction)) {
        let charges = call.request.claims.iter().zip(&mut call.grant.charges);
        let corrections = charges.map(|(claim, charge)| {
            let mut correction = Correction::of(*charge);
            edit(claim, &mut correction);
            *charge = correction.to;
            correction
        });
        let corrections: Vec<_> = corrections.enumerate().collect();
        self.runtime.block_on(async {
            call.grant.reservation.revise(&call.request, &corrections, &[]);
            if let Some(node) = self.shared.get(call.node) {
                node.flush().await;
            }
        });
    }

    fn counted(&self, call: &mut Call, at: Time) {
        self.revise(call, |claim, correction| correction.to.end = claim.limit.end_of(at.into()));
    }

    fn refund(&self, call: &mut Call) {
        self.revise(call, |_, correction| correction.to = correction.to.reduced_to(Amount::ZERO));
    }

    /// Updates the pause of account `a`.
    fn update_pause(&mut self, update: PauseUpdate) -> PauseState {
        let (node, key) = (self.next_node(), api().pause(account("a")));
        self.runtime.block_on(self.nodes[node].update_pause(&key, update)).unwrap()
    }

    fn reading(&mut self, claim: &Claim) -> Option<MeterReading> {
        self.readings(&claim.limit).remove(&claim.key.scope)
    }

    /// What operators are shown of each of the limit's meters in which anything is used or observed.
    fn readings(&mut self, limit: &Limit) -> BTreeMap<Scope, MeterReading> {
        let (node, now, partition, mut found) =
            (self.next_node(), self.now, api(), BTreeMap::new());
        let mut visit = |scope: &Scope, meter: &Meter| {
            let mut meter = meter.clone();
            meter.advance(limit, now.into());
            found.insert(scope.clone(), meter.reading(limit, now.into()));
        };
        self.runtime
            .block_on(self.nodes[node].meters(&partition, &limit.name, None, &mut visit))
            .unwrap();
        found.retain(|_, reading| reading.used > Amount::ZERO || reading.observed.is_some());
        found
    }
}
