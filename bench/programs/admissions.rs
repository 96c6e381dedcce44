//! `admissions THREADS ACCOUNTS`: prints how many calls a second the gateway's admission code
//! admits and settles, with no sockets.

#![allow(
    dead_code,
    unused_imports,
    reason = "only a part of each of the gateway's modules is used"
)]

#[path = "../../gateway/src/admission/mod.rs"]
mod admission;
#[path = "../../gateway/src/budget/mod.rs"]
mod budget;
#[path = "../../gateway/src/model/mod.rs"]
mod model;
#[path = "../../gateway/src/store/mod.rs"]
mod store;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;

use admission::{Admission, Terms};
use model::{Amount, Ask, Claim, Clock, Kind, Lane, Limit, Priority, Scope};

const LENGTH: Duration = Duration::from_secs(1);

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<()> {
    let mut numbers = std::env::args().skip(1).map(|text| text.parse::<usize>());
    let (threads, accounts) = numbers.next().zip(numbers.next()).context("THREADS ACCOUNTS")?;
    let (threads, accounts) = (threads?, accounts?);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_time()
        .build()?;
    let _inside = runtime.enter();
    let clock = Clock::system();
    let admission = Admission::new(store::Embedded::in_memory(clock), clock);
    let kind = Kind::Rate { window: Duration::from_secs(1), spread: false };
    let limit = Arc::new(Limit::new("second", kind, Amount::MAX));
    let workers = (0..threads).map(|_| {
        // As in the gateway, where each call has an ask of its own.
        let asks = (0..accounts).map(|account| Arc::new(ask(&limit, account))).collect();
        runtime.spawn(admit_for_a_while(admission.clone(), clock, asks))
    });
    let calls =
        runtime.block_on(futures_util::future::try_join_all(workers.collect::<Vec<_>>()))?;
    println!("{}", calls.into_iter().sum::<anyhow::Result<u64>>()? as f64 / LENGTH.as_secs_f64());
    Ok(())
}

async fn admit_for_a_while(
    admission: Arc<Admission>,
    clock: Clock,
    asks: Vec<Arc<Ask>>,
) -> anyhow::Result<u64> {
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < LENGTH {
        let terms =
            Terms { arrived: clock.now(), patience: Duration::ZERO, max_queue: 1, generation: 0 };
        let ask = &asks[fastrand::usize(..asks.len())];
        let mut permit = admission.admit(ask, terms).await.ok().context("a call was refused")?;
        permit.handed();
        permit.replied(true);
        permit.commit();
        calls += 1;
    }
    Ok(calls)
}

fn ask(limit: &Arc<Limit>, account: usize) -> Ask {
    let scope = Scope::new([("account", account.to_string().as_str())]);
    let claim = Claim {
        limit: limit.clone(),
        scope: scope.clone(),
        listed: false,
        cost: Amount::ONE,
        lane: Lane::SHARED,
        headroom: Amount::ZERO,
    };
    Ask {
        provider: "api".into(),
        caller: "app".into(),
        priority: Priority::Normal,
        claims: [claim].into_iter().collect(),
        gates: [Scope::PROVIDER, scope.clone()].into_iter().collect(),
        queue: scope,
        reach: Duration::from_millis(10_100),
        margin: Duration::from_millis(100),
        max_scopes: usize::MAX,
    }
}
