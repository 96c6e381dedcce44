//! What the history of usage costs each call, how large it grows, and how long a report takes.

use std::time::Instant;

use outpace_core::model::Time;
use outpace_core::policy::load_text;
use outpace_testkit::{Gateway, Mock, Policy, RedisServer, Setup, Way, Wire};
use outpace_usage::{Day, Location, Measure, RowKey, SegmentBuilder, new_segment, tidy_all};

use crate::hammer::{Hammer, Origin, Until, move_to_second_core, on_first_core};
use crate::report::{Report, Target, median};

const ACCOUNTS: u64 = 3000;
const CONNECTIONS: usize = 16;
const CUSTOMERS: &str = "{ account: { header: Egress-Account, show: true }, cost: { usd: 0.005 },
    limits: { daily: { rate: 1000000, per: 1d } } }";
/// The two gateways take turns this often, since the machine's speed drifts.
const ROUNDS: usize = 15;
/// A turn is long enough to include a write of the history.
const CALLS_IN_TURN: u64 = 100_000;

pub async fn run(report: &mut Report) {
    on_first_core(async || cpu(report).await);
    for accounts in [ACCOUNTS, 10 * ACCOUNTS] {
        size_and_speed(report, accounts).await.expect("a history");
    }
}

async fn cpu(report: &mut Report) {
    let origin = Origin::start(false).await;
    let mut all = Vec::new();
    for is_on in [false, true] {
        let policy = Policy::new(&format!("providers: {{ api: {CUSTOMERS} }}")).with(&format!(
            "{{ server: {{ threads: 1, history: {is_on} }}, providers: {{ api: {{ base_url: '{}' }} }} }}",
            origin.url
        ));
        let gateway = Gateway::start(&policy).await;
        move_to_second_core(gateway.pid()).await;
        let request = |call: u64| {
            format!(
                "GET /api/items HTTP/1.1\r\nHost: localhost\r\nUser-Agent: bench/1.0\r\nAccept: application/json\r\n\
                 Egress-Account: customer-{}\r\n\r\n",
                call % ACCOUNTS
            )
        };
        let client = gateway.proxy(Way::BaseUrl, "http://localhost");
        all.push((gateway, Hammer::new(&client, CONNECTIONS, request).await, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (gateway, hammer, cpu) in &mut all {
            cpu.push(hammer.cpu_per_call(gateway.pid(), Until::Calls(CALLS_IN_TURN)).await);
        }
    }
    for ((.., cpu), name) in all.iter().zip(["Without a history", "With a history"]) {
        report.case(name);
        report.rounds("CPU per call", cpu, "µs", None);
    }
    let pairs = all[0].2.iter().zip(&all[1].2);
    let added: Vec<_> = pairs.map(|(off, on)| 100.0 * (on / off - 1.0)).collect();
    report.check("CPU added", median(&added), "%", Target::Under(3.0));
}

async fn size_and_speed(report: &mut Report, accounts: u64) -> anyhow::Result<()> {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, CUSTOMERS);
    let (alone, shared) = (Setup::new(&policy), Setup::new(&policy.sharing(&redis)));
    let file = alone.path(".outpace/usage.db");
    std::fs::create_dir(alone.path(".outpace"))?;
    let store = format!(
        "server: {{ secret: any-long-secret-will-do, store: {{ url: '{}' }} }}",
        redis.url()
    );
    let (server, now) = (&load_text(&store)?.server, Time::from(jiff::Timestamp::now()));
    let (settings, today) = (server.history.expect("the default"), Day::of(now).0.0);

    let backends =
        [Location::File(file.clone()).open().await?, Location::of(server)?.open().await?];
    for (number, age) in (1..).zip(1..=400) {
        let segment = new_segment(Day(today - age), one_day(accounts, age), settings)?;
        for backend in &backends {
            backend.append(&segment, ("bench", number)).await?;
        }
    }
    for backend in backends {
        tidy_all(&backend, settings, now).await?;
    }

    let memory: String = redis.query(&["INFO", "memory"]).await;
    let in_redis = memory.lines().find_map(|line| line.strip_prefix("used_memory:")?.parse().ok());
    let sizes = [std::fs::metadata(file)?.len(), in_redis.expect("a figure")];
    for ((name, setup), size) in [("SQLite", alone), ("Redis", shared)].into_iter().zip(sizes) {
        let (gateway, mut seconds) = (setup.start().await, Vec::new());
        for _ in 0..5 {
            let began = Instant::now();
            let reply = gateway.admin().get("/v1/usage?since=31d&by=account").await.assert_ok();
            seconds.push(began.elapsed().as_secs_f64());
            assert_eq!(reply.json()["usage"].as_array().map(Vec::len), Some(accounts as usize));
        }
        report.case(&format!("{accounts} accounts in {name}"));
        report.note("Size", size as f64 / f64::from(1 << 20), "MiB");
        let target = (accounts == ACCOUNTS).then_some(Target::Under(1.0));
        report.rounds("A month's report", &seconds, "s", target);
    }
    Ok(())
}

/// Every account calls in every hour. A day that is old enough to be folded is made as its sums.
fn one_day(accounts: u64, age: i64) -> SegmentBuilder {
    let (mut builder, mut random) =
        (SegmentBuilder::default(), fastrand::Rng::with_seed(age as u64));
    let hours = if age > 70 { 1 } else { 24 };
    for account in 0..accounts {
        let account = format!("customer-{account}").into();
        let key =
            RowKey { provider: "api".into(), account, caller: "sync".into(), ..RowKey::default() };
        for hour in 0..hours {
            let calls = f64::from(random.u32(1..=500 * u32::from(24 / hours)));
            let amounts = [
                (Measure::Outcome("forwarded".into()), calls),
                (Measure::Unit("usd".into()), calls * random.f64() / 100.0),
                (Measure::WaitSeconds, calls * random.f64() / 100.0),
                (Measure::Spent("daily".into()), calls),
            ];
            builder.add(key.clone(), hour * 60, &amounts);
        }
    }
    builder
}
