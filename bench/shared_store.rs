//! What a shared limit adds to a call, and how many admissions a second one Redis holds.

use std::ops::Range;
use std::time::{Duration, Instant};

use outpace_testkit::{Gateway, RedisServer, Way, millis, secs};

use crate::cpu::policy;
use crate::hammer::{Hammer, Origin, Until, cpu_time, get, move_to_second_core, on_first_core};
use crate::report::{ROUNDS, Report, Target};

const ROUND: Duration = secs(2);
const GAP: Duration = millis(2);
/// They are counted, but never reached.
const ONE_LIMIT: &str = "second: { rate: 1000000, per: 1s }";
const THREE_LIMITS: &str = "second: { rate: 1000000, per: 1s }, \
    daily: { quota: 1000000000, per: day }, parallel: { concurrency: 1000 }";

pub async fn run(report: &mut Report) {
    on_first_core(async || {
        let origin = Origin::start(false).await;
        for (case, limits, accounts) in [
            ("One limit, one account", ONE_LIMIT, 1),
            ("Three limits, 1,000 accounts", THREE_LIMITS, 1000),
        ] {
            report.case(case);
            let redis = RedisServer::start().await;
            move_to_second_core(redis.pid()).await;
            let alone = policy(&origin, limits);
            let [node] = Gateway::nodes(&alone.clone().sharing(&redis)).await;
            let alone = Gateway::start(&alone).await;
            let hammer = async |gateway: &Gateway, connections| {
                let (url, host) = (format!("{}/items", origin.url), origin.host());
                let request = move |call| get(&url, &host, call % accounts);
                Hammer::new(&gateway.proxy(Way::Proxy, &origin.url), connections, request).await
            };
            let full = hammer(&node, 128).await;
            admissions(report, full, &redis).await;
            // The load keeps the first core busy while it waits for a call to be due.
            move_to_second_core(node.pid()).await;
            move_to_second_core(alone.pid()).await;
            latency(report, hammer(&node, 4).await, hammer(&alone, 4).await).await;
        }
        cluster(report, &origin).await;
    });
}

async fn admissions(report: &mut Report, mut hammer: Hammer, redis: &RedisServer) {
    hammer.strike(Until::After(millis(500)), None).await;
    let (mut rates, mut busy) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (start, cpu) = (Instant::now(), cpu_time(redis.pid()));
        let blows = hammer.strike(Until::After(ROUND), None).await;
        assert_eq!(blows.refused, 0, "calls were refused");
        rates.push(blows.served as f64 / start.elapsed().as_secs_f64());
        busy.push(100.0 * (cpu_time(redis.pid()) - cpu).div_duration_f64(start.elapsed()));
    }
    report.rounds("Admissions a second", &rates, "", None);
    report.rounds("Redis's core in use", &busy, "%", None);
    let per_cpu: Vec<_> = rates.iter().zip(&busy).map(|(rate, busy)| 100.0 * rate / busy).collect();
    report.rounds("For a second of Redis's CPU", &per_cpu, "", None);
}

/// Loads one of two nodes. The other hears of all the accounts, and serves none.
async fn cluster(report: &mut Report, origin: &Origin) {
    report.case("Three primaries");
    let servers = RedisServer::cluster().await;
    let policy = policy(origin, "hourly: { rate: 90, per: 1h }").sharing(&servers[0]);
    let policy = policy.with(
        "{ server: { store: { cluster: true } }, providers: { api: { max_scopes: 100000 } } }",
    );
    let [busy, idle] = Gateway::nodes(&policy).await;
    let call_each = async |accounts: Range<u64>, calls| {
        let (url, host) = (format!("{}/items", origin.url), origin.host());
        let request =
            move |call| get(&url, &host, accounts.start + call % (accounts.end - accounts.start));
        let mut hammer = Hammer::new(&busy.proxy(Way::Proxy, &origin.url), 128, request).await;
        assert_eq!(hammer.strike(Until::Calls(calls), None).await.refused, 0, "calls were refused");
    };
    let cpu = || servers.iter().map(|server| cpu_time(server.pid()).as_secs_f64());
    let before: Vec<_> = cpu().collect();
    call_each(0..1000, 30_000).await;
    let spent: Vec<_> = cpu().zip(before).map(|(after, before)| after - before).collect();
    let busiest = 100.0 * spent.iter().copied().fold(0.0, f64::max) / spent.iter().sum::<f64>();
    report.check("The busiest primary's part of the CPU", busiest, "%", Target::Under(40.0));

    call_each(1000..11_000, 10_000).await;
    let before = idle.memory("VmRSS");
    call_each(11_000..61_000, 50_000).await;
    let grown = idle.memory("VmRSS").saturating_sub(before) as f64 / f64::from(1 << 20);
    report.check("An idle node's growth for 50,000 accounts", grown, "MiB", Target::Under(2.0));
}

async fn latency(report: &mut Report, mut shared: Hammer, mut alone: Hammer) {
    let mut added = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let (with, without) = (percentiles(&mut shared).await, percentiles(&mut alone).await);
        (0..2).for_each(|at| added[at].push(with[at] - without[at]));
    }
    report.rounds("Added to the median", &added[0], "ms", Some(Target::Under(1.0)));
    report.rounds("Added to p99", &added[1], "ms", None);
}

/// The median and the 99th percentile, in milliseconds.
async fn percentiles(hammer: &mut Hammer) -> [f64; 2] {
    let blows = hammer.strike(Until::After(ROUND / 2), Some(GAP)).await;
    assert_eq!(blows.refused, 0, "calls were refused");
    [50, 99]
        .map(|percent| blows.latencies[blows.latencies.len() * percent / 100].as_secs_f64() * 1e3)
}
