//! A history: the limits, the nodes, and what happens to them when.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jiff::tz::TimeZone;
use outpace_core::model::{Amount, Auto, Calendar, Kind, Limit, Method, OnFailure, Parts, Period};
use outpace_core::testing::millis;
use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep, sleep_until};

use super::network::{Cut, Network};
use super::node::{Call, Node};
use super::provider::Provider;
use super::server::{Server, Snapshot};

const LONGEST_CALL: u64 = 2500;
/// Nodes put back what a failover loses only if they reach the new primary. So no other fault comes this
/// close to one that loses data.
const CALM: u64 = 5000;

pub struct History {
    seed: u64,
    /// Each node's `on_failure`, those that start later included.
    nodes: Vec<OnFailure>,
    first_nodes: usize,
    limits: Vec<(Kind, i64)>,
    /// The limits have `auto` for their amount.
    learns: bool,
    /// When it begins, in milliseconds after the start of a quota's period.
    offset: u64,
    /// In order of time, in milliseconds.
    events: Vec<(u64, Event)>,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The node gets these calls: all at once, or a few milliseconds apart.
    Calls(usize, Vec<Call>, bool),
    /// So many callers call the node without a break.
    Overload(usize, usize),
    Cut(usize, Cut),
    Delay(usize, u64),
    Pause(usize),
    /// Ends a cut, a delay or a pause.
    Mend(usize),
    Crash(usize),
    Stop(usize),
    Start,
    /// Gives a node, or all, these amounts: by a reload, or as a reply states them.
    Amounts(Option<usize>, Vec<i64>),
    Snapshot,
    RedisDown,
    /// With the data of the last snapshot, or with all.
    RedisUp {
        loses_data: bool,
    },
    End,
}

#[derive(Default)]
pub struct Outcome {
    pub violations: Vec<String>,
    pub calls: usize,
    pub from_share: usize,
    pub throttles: usize,
}

struct World {
    network: Network,
    provider: Arc<Mutex<Provider>>,
    nodes: Vec<Arc<Node>>,
    snapshot: Snapshot,
}

fn rate(window: u64) -> Kind {
    Kind::Rate { window: millis(window), spread: false }
}

fn bucket(refill: f64) -> Kind {
    Kind::Bucket { refill: Amount::from_f64(refill), per: millis(1000) }
}

fn quota() -> Kind {
    Kind::Quota(Calendar { period: Period::Minute, zone: TimeZone::UTC })
}

/// Each kind of limit, its amount, and how many calls it allows in [`History::overloaded`].
pub fn overloaded_limits() -> [(Kind, i64, f64); 6] {
    [
        (rate(1000), 30, 1350.0),
        (rate(15_000), 120, 360.0),
        (bucket(30.0), 15, 1365.0),
        (bucket(6.0), 120, 390.0),
        (quota(), 300, 300.0),
        (Kind::Concurrency, 6, 6.0 * 45.0 / 0.2),
    ]
}

impl History {
    /// Three nodes get more calls than the limit allows for 45 s, from just after `fault`.
    pub fn overloaded(kind: Kind, amount: i64, on_failure: OnFailure, fault: Event) -> History {
        let mut events = vec![(2000, fault)];
        events.extend((0..3).map(|node| (2000, Event::Overload(node, 6))));
        events.push((47_000, Event::End));
        let (nodes, limits) = (vec![on_failure; 3], vec![(kind, amount)]);
        History { seed: 0, nodes, first_nodes: 3, limits, learns: false, offset: 0, events }
    }

    pub fn random(seed: u64) -> History {
        let rng = &mut Rng::with_seed(seed);
        let first_nodes = match seed % 300 {
            299 => rng.usize(21..=100),
            n if n % 30 == 29 => rng.usize(6..=20),
            _ => 3 + rng.usize(..5) / 2,
        };
        let unit = if rng.u8(..4) == 0 { rng.i64(8..30) } else { 1 };
        let amount = |rng: &mut Rng| rng.i64(1..first_nodes as i64 * 7) * unit;
        let limit = |rng: &mut Rng| {
            let size = amount(rng);
            match rng.u8(..7) {
                0 => (rate(rng.u64(500..4000)), size),
                1 | 2 => (rate(rng.u64(10_001..16_000)), size),
                3 => (bucket(size as f64 / rng.u32(1..30) as f64), size),
                4 => (quota(), size),
                _ => (Kind::Concurrency, rng.i64(1..first_nodes as i64 * 4)),
            }
        };
        let limits: Vec<_> = (0..1 + rng.usize(..4) / 3).map(|_| limit(rng)).collect();
        let modes = [OnFailure::Share, OnFailure::ShareThenRefuse, OnFailure::Refuse];
        let (mode, is_mixed) = (modes[rng.usize(..3) / 2], rng.u8(..8) == 0);
        let nodes =
            (0..first_nodes + 8).map(|_| if is_mixed { modes[rng.usize(..3)] } else { mode });
        let nodes = nodes.collect();
        let (learns, offset) = (rng.u8(..4) == 0, rng.u64(..60_000));
        let mut history =
            History { seed, nodes, first_nodes, limits, learns, offset, events: Vec::new() };
        history.add_events(rng, unit);
        history
    }

    fn add_events(&mut self, rng: &mut Rng, unit: i64) {
        let (mut count, mut now, throttles) = (self.first_nodes, rng.u64(..1200), rng.u8(..3) == 0);
        let (mut faults, mut is_calm_from) = (Vec::new(), 0);
        for _ in 0..rng.usize(2..6) {
            let (node, length) =
                (rng.usize(..count), [300, 1500, 5000, 9000, 25_000][rng.usize(..5)]);
            let length = rng.u64(length / 3..length);
            let mut add = |after: u64, event| faults.push((now + after, event));
            let mendable = match rng.u8(..20) {
                0..8 => Some(Event::Cut(
                    node,
                    [Cut::Both, Cut::ToRedis, Cut::FromRedis, Cut::Refused][rng.usize(..4)],
                )),
                8 | 9 => Some(Event::Delay(node, rng.u64(50..900))),
                10 | 11 => Some(Event::Pause(node)),
                12 => Some(Event::Crash(node)),
                13 => Some(Event::Stop(node)),
                14 | 15 => {
                    count += 1;
                    add(0, Event::Start);
                    None
                }
                16 | 17 => {
                    let amounts = self
                        .limits
                        .iter()
                        .map(|(_, old)| (old * rng.i64(2..7) / 4).max(1))
                        .collect();
                    add(0, Event::Amounts(rng.bool().then_some(node), amounts));
                    None
                }
                _ => {
                    let loses_data = rng.bool();
                    let begins =
                        if loses_data { (is_calm_from + CALM).saturating_sub(now) } else { 0 };
                    add(begins.saturating_sub(rng.u64(..3000)), Event::Snapshot);
                    add(begins, Event::RedisDown);
                    add(begins + length.min(5000), Event::RedisUp { loses_data });
                    now += begins + length.min(5000) + if loses_data { CALM } else { 0 };
                    None
                }
            };
            if let Some(fault) = mendable {
                faults.extend([(now, fault), (now + length, Event::Mend(node))]);
                is_calm_from = is_calm_from.max(now + length);
            }
            is_calm_from = is_calm_from.max(now);
            let most = [100, 1500, 4000][rng.usize(..3)];
            now += rng.u64(..most);
        }
        let end = (is_calm_from.max(now) + 2000).min(60_000);

        // Most calls come around the faults, and when a node has just become silent.
        let mut events = faults.clone();
        for _ in 0..rng.usize(15..30) + count {
            let (near, fault) = &faults[rng.usize(..faults.len())];
            let after = [rng.u64(..300), rng.u64(..2000), rng.u64(2500..7000), rng.u64(..20_000)]
                [rng.usize(..4)];
            let node = match fault {
                Event::Cut(node, _) | Event::Mend(node) if rng.u8(..3) == 0 => *node,
                _ => rng.usize(..count),
            };
            let mut call = || Call {
                cost: rng.i64(1..=unit),
                length: millis(if rng.bool() { rng.u64(1..60) } else { rng.u64(1..LONGEST_CALL) }),
                throttle: (throttles && rng.u8(..25) == 0).then(|| millis(rng.u64(1000..12_000))),
            };
            let calls: Vec<_> = (0..8).map(|_| call()).collect();
            let calls = calls[..rng.usize(1..=8)].to_vec();
            events
                .push(((near + after).saturating_sub(100), Event::Calls(node, calls, rng.bool())));
        }
        events.retain(|(at, _)| *at < end);
        events.sort_by_key(|(at, _)| *at);
        events.push((end, Event::End));
        self.events = events;
    }

    pub fn run(&self, server: &Server) -> Outcome {
        fastrand::seed(self.seed);
        server.restore(&Snapshot::default());
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let (network, provider) =
                (Network::new(server.clone()), Provider::new(self.limits.clone()));
            sleep(millis(self.offset)).await;
            let provider = Arc::new(Mutex::new(provider));
            let mut world =
                World { network, provider, nodes: Vec::new(), snapshot: Snapshot::default() };
            (0..self.first_nodes).for_each(|_| self.apply(&Event::Start, &mut world, server));
            let began = Instant::now();
            for (at, event) in &self.events {
                sleep_until(began + millis(*at)).await;
                self.apply(event, &mut world, server);
            }
            let mut provider = world.provider.lock();
            let (calls, from_share, throttles) = provider.counts();
            Outcome {
                violations: [std::mem::take(&mut provider.violations), server.take_failures()]
                    .concat(),
                calls,
                from_share,
                throttles,
            }
        })
    }

    fn apply(&self, event: &Event, world: &mut World, server: &Server) {
        let (network, now) = (&world.network, world.network.now());
        let node =
            |index: &usize| world.nodes.get(*index).filter(|it| !it.is_stopping.is_cancelled());
        let disturb = |node: &Node| _ = node.disturbed_since.lock().get_or_insert(now);
        match event {
            Event::Calls(index, calls, at_once) => node(index).into_iter().for_each(|node| {
                let size = if *at_once { calls.len() } else { 1 };
                for (position, calls) in (0..).zip(calls.chunks(size)) {
                    let (caller, calls) = (node.clone(), calls.to_vec());
                    node.spawn(async move {
                        sleep(millis(position * 7)).await;
                        if !caller.is_stopping.is_cancelled() {
                            caller.offer(&calls).await;
                        }
                    });
                }
            }),
            Event::Overload(index, callers) => {
                for node in std::iter::repeat_n(world.nodes[*index].clone(), *callers) {
                    world.nodes[*index].spawn(async move {
                        loop {
                            if !node
                                .offer(&[Call { cost: 1, length: millis(200), throttle: None }])
                                .await
                            {
                                sleep(millis(fastrand::u64(20..200))).await;
                            }
                        }
                    });
                }
            }
            Event::Cut(index, _) | Event::Delay(index, _) | Event::Pause(index) => {
                let Some(node) = world.nodes.get(*index) else { return };
                world.provider.lock().cut_off += 1;
                disturb(node);
                node.route.send_modify(|route| match *event {
                    Event::Cut(_, cut) => route.cut = Some(cut),
                    Event::Delay(_, most) => route.delay = millis(most),
                    _ => route.is_paused = true,
                });
                network.close(|it| it == *index && matches!(event, Event::Cut(_, Cut::Refused)));
            }
            Event::Mend(index) => world.nodes.get(*index).into_iter().for_each(|node| {
                node.route.send_modify(|route| {
                    (route.cut, route.delay, route.is_paused) = (None, millis(2), false)
                });
            }),
            Event::Crash(index) => node(index).into_iter().for_each(|node| node.crash()),
            Event::Stop(index) => {
                node(index).into_iter().for_each(|node| node.stop(millis(LONGEST_CALL + 200)))
            }
            Event::Start => {
                let index = world.nodes.len();
                let node = Node::start(index, self.nodes[index], network, &world.provider);
                node.route.send_modify(|route| route.delay = millis(2));
                node.reload(self.limits_with(self.limits.iter().map(|(_, amount)| *amount)));
                world.nodes.push(node);
            }
            Event::Amounts(only, amounts) => {
                amounts
                    .iter()
                    .enumerate()
                    .for_each(|(at, amount)| world.provider.lock().allow(at, *amount));
                let meant =
                    (0..world.nodes.len()).filter(|index| only.is_none_or(|only| only == *index));
                for node in meant.filter_map(|index| node(&index)) {
                    match self.learns {
                        true => amounts
                            .iter()
                            .enumerate()
                            .for_each(|(at, amount)| node.learn(at, *amount)),
                        false => node.reload(self.limits_with(amounts.iter().copied())),
                    }
                }
            }
            Event::Snapshot => world.snapshot = server.snapshot(),
            Event::RedisDown => {
                world.nodes.iter().for_each(|node| disturb(node));
                network.set_down(true);
            }
            Event::RedisUp { loses_data } => {
                if *loses_data {
                    server.restore(&world.snapshot);
                    let mut provider = world.provider.lock();
                    provider.forgiven +=
                        self.limits.iter().map(|(_, amount)| amount * 3 / 200).max().unwrap_or(0);
                }
                network.set_down(false);
            }
            Event::End => {}
        }
    }

    fn limits_with(&self, amounts: impl Iterator<Item = i64>) -> Vec<Arc<Limit>> {
        let limit = |(index, ((kind, _), amount)): (usize, (&(Kind, i64), i64))| {
            let (start, method) = (Some(Amount::whole(amount)), Method::Sources(Box::default()));
            let auto =
                Auto { method, kind: kind.clone(), ceiling: None, start, parts: Parts::default() };
            let limit = Limit::new(&format!("limit-{index}"), kind.clone(), Amount::whole(amount));
            Arc::new(Limit { auto: self.learns.then(|| Arc::new(auto)), ..limit })
        };
        self.limits.iter().zip(amounts).enumerate().map(limit).collect()
    }
}

impl Outcome {
    pub fn add(&mut self, other: Outcome) {
        self.violations.extend(other.violations.into_iter().take(1));
        self.calls += other.calls;
        self.from_share += other.from_share;
        self.throttles += other.throttles;
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let History { nodes, first_nodes, limits, learns, offset, .. } = self;
        writeln!(f, "  {:?}, {limits:?}, learns: {learns}", &nodes[..*first_nodes])?;
        let mut faults = self.events.iter().filter(|(_, event)| !matches!(event, Event::Calls(..)));
        faults.try_for_each(|(at, event)| {
            writeln!(f, "  {:?} {event:?}", Duration::from_millis(offset + at))
        })
    }
}
