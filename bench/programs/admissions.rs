//! `admissions THREADS ACCOUNTS`: prints how many calls a second the gateway's admission code
//! admits and settles, with no sockets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use outpace_admission::{Admission, WaitOptions};
use outpace_clock::Clock;
use outpace_core::model::{
    Amount, BudgetRequest, Claim, Kind, Limit, Partition, Priority, ReserveId, Scope, Timing,
};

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
    let admission =
        Admission::new(outpace_store::Embedded::in_memory(clock.clone()), clock.clone());
    let kind = Kind::Rate { window: Duration::from_secs(1), spread: false };
    let limit = Arc::new(Limit::new("second", kind, Amount::MAX));
    let workers = (0..threads).map(|_| {
        // As in the gateway, where each call has a request of its own.
        let requests = (0..accounts).map(|account| Arc::new(request(&limit, account))).collect();
        runtime.spawn(admit_for_a_while(admission.clone(), clock.clone(), requests))
    });
    let calls =
        runtime.block_on(futures_util::future::try_join_all(workers.collect::<Vec<_>>()))?;
    println!("{}", calls.into_iter().sum::<anyhow::Result<u64>>()? as f64 / LENGTH.as_secs_f64());
    Ok(())
}

async fn admit_for_a_while(
    admission: Arc<Admission>,
    clock: Clock,
    requests: Vec<Arc<BudgetRequest>>,
) -> anyhow::Result<u64> {
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < LENGTH {
        let options = WaitOptions {
            arrived: clock.now(),
            max_wait: Duration::ZERO,
            max_queue: 1,
            generation: 0,
        };
        let request = &requests[fastrand::usize(..requests.len())];
        let mut permit =
            admission.admit(request, options).await.ok().context("a call was refused")?;
        permit.mark_sent();
        permit.mark_replied(true);
        permit.commit();
        calls += 1;
    }
    Ok(calls)
}

fn request(limit: &Arc<Limit>, account: usize) -> BudgetRequest {
    let scope = Scope::new([("account", account.to_string().as_str())]);
    let partition = Partition::new("api");
    let claim = Claim {
        limit: limit.clone(),
        key: partition.budget(&limit.name, scope.clone()),
        listed: false,
        cost: Amount::ONE,
        reserve_id: ReserveId::SHARED,
        headroom: Amount::ZERO,
    };
    BudgetRequest {
        provider: "api".into(),
        partition,
        caller: "app".into(),
        timing: Timing::Live,
        priority: Priority::Normal,
        claims: [claim].into_iter().collect(),
        pause_scopes: [Scope::PROVIDER, scope.clone()].into_iter().collect(),
        operator_scopes: 0,
        queue: scope,
        counted_within: Duration::from_millis(10_100),
        margin: Duration::from_millis(100),
        endpoint: Default::default(),
        max_scopes: usize::MAX,
    }
}
