//! Three nodes on one budget: in health, with Redis killed, with a node killed, and in a partition.

use std::time::Duration;

use outpace_testkit::{Contract, Gateway, Policy, RedisServer, Relay, Strict, Wire, millis, secs};
use tokio::time::sleep;

use crate::load::{Load, overload};
use crate::report::{Report, Target};

pub const CALLERS: usize = 75;
pub const TIGHTEST: (usize, Duration) = (125, secs(5));
const LENGTH: Duration = secs(40);
/// By then the slots and the share of a node that was killed must be back.
const TAKEN_UP: Duration = secs(15);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    RedisKilled,
    RedisRestarted,
    NodeKilled,
    Partition,
}

pub async fn run(report: &mut Report) {
    for (case, fault, least) in [
        ("Two windows and a cap", Some(Fault::None), 90.0),
        ("One window, replies after 300 ms", None, 97.0),
        ("Redis killed", Some(Fault::RedisKilled), 70.0),
        ("Redis killed, and restarted empty", Some(Fault::RedisRestarted), 70.0),
        ("A node killed", Some(Fault::NodeKilled), 90.0),
        ("A partition", Some(Fault::Partition), 60.0),
    ] {
        report.case(case);
        let [used, rejected, errors] = match fault {
            Some(fault) => play(fault).await,
            None => steady_latency().await,
        };
        let may_err = fault.is_some_and(|fault| fault != Fault::None);
        report.check("Allowance used", used, "%", Target::AtLeast(least));
        report.check("429s from the provider", rejected, "", Target::Exactly(0.0));
        report.rounds(
            "Errors to callers",
            &[errors],
            "",
            (!may_err).then_some(Target::Exactly(0.0)),
        );
    }
}

/// [`single_node`], for nodes that share `redis`.
pub async fn strict_provider(redis: &RedisServer) -> (Strict, Policy) {
    sharing(single_node(Wire::Plain).await, redis)
}

fn sharing((provider, policy): (Strict, Policy), redis: &RedisServer) -> (Strict, Policy) {
    (provider, policy.sharing(redis).with("server: { store: { timeout: null } }"))
}

/// A provider with two windows, a cap and some slow replies, and the policy that states them.
pub async fn single_node(wire: Wire) -> (Strict, Policy) {
    let contract = Contract {
        windows: vec![(30, secs(1)), TIGHTEST],
        concurrency: Some(6),
        jitter: millis(20),
        latency: |call| if call.index % 10 == 0 { secs(1) } else { millis(20) },
    };
    let limits = "second: { rate: 30, per: 1s }, longer: { rate: 125, per: 5s }, \
                  parallel: { concurrency: 6 }";
    stated(wire, contract, limits).await
}

async fn stated(wire: Wire, contract: Contract, limits: &str) -> (Strict, Policy) {
    let provider = Strict::start(wire, contract).await;
    let yaml = format!(
        "{{ account: {{ header: Authorization }}, queue: {{ max_wait: 1m }}, limits: {{ {limits} }} }}"
    );
    let policy = Policy::api(&provider, &yaml);
    (provider, policy)
}

fn overload_each(nodes: &[Gateway; 3]) -> impl Future<Output = Load> + use<> {
    let clients = nodes.each_ref().map(Gateway::api);
    overload(CALLERS, LENGTH, move |caller| clients[caller % 3].post("/items", "").key("a"))
}

/// The allowance used, the provider's 429s and the errors that callers saw.
fn score(provider: &Strict, load: &Load, window: (usize, Duration)) -> [f64; 3] {
    let mut accepted = provider.counts("Bearer a").accepted;
    accepted.retain(|at| *at >= load.start);
    [load.allowance_used(&accepted, window), provider.rejected() as f64, load.errors as f64]
}

async fn play(fault: Fault) -> [f64; 3] {
    let mut redis = RedisServer::start().await;
    let (provider, policy) = strict_provider(&redis).await;
    let relay = Relay::start(([127, 0, 0, 1], redis.port).into(), Duration::ZERO).await;
    let mut nodes = match fault {
        Fault::NodeKilled => {
            Gateway::nodes(&policy.with("server: { store: { share_for: 10s } }")).await
        }
        Fault::Partition => {
            let far = policy
                .clone()
                .with(&format!("server: {{ store: {{ url: 'redis://{}' }} }}", relay.address));
            [
                Gateway::start(&policy).await,
                Gateway::start(&policy).await,
                Gateway::start(&far).await,
            ]
        }
        _ => Gateway::nodes(&policy).await,
    };
    let load = overload_each(&nodes);
    // Inside a window, so that calls are in flight.
    let (early, halfway) = (millis(5500), LENGTH / 2 + millis(500));
    let strike = async {
        sleep(if fault == Fault::NodeKilled { early } else { halfway }).await;
        match fault {
            Fault::None => {}
            Fault::Partition => {
                relay.swallow();
                drop(relay);
            }
            Fault::NodeKilled => nodes[0].kill().await,
            Fault::RedisKilled | Fault::RedisRestarted => redis.kill().await,
        }
        if fault == Fault::RedisRestarted {
            sleep(secs(10)).await;
            redis.start_again().await;
        }
    };
    let (mut load, ()) = tokio::join!(load, strike);
    if fault == Fault::NodeKilled {
        (load.start, load.length) = (load.start + early + TAKEN_UP, 3 * TIGHTEST.1);
    }
    if fault == Fault::Partition {
        (load.start, load.length) = (load.start + halfway, 3 * TIGHTEST.1);
    }
    score(&provider, &load, TIGHTEST)
}

async fn steady_latency() -> [f64; 3] {
    let (redis, window) = (RedisServer::start().await, (50, secs(1)));
    let contract = Contract {
        windows: vec![window],
        concurrency: None,
        jitter: millis(20),
        latency: |_| millis(300),
    };
    let (provider, policy) =
        sharing(stated(Wire::Plain, contract, "second: { rate: 50, per: 1s }").await, &redis);
    let nodes = Gateway::nodes(&policy).await;
    score(&provider, &overload_each(&nodes).await, window)
}
