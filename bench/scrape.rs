//! The size, time and memory of a scrape and of the list of budgets, with many accounts and limits.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use outpace_testkit::{Gateway, Policy, RedisServer};

use crate::hammer::Origin;
use crate::report::{Report, Target};

const MIB: f64 = (1 << 20) as f64;

struct Case {
    name: &'static str,
    /// How many accounts the policy names.
    named: usize,
    limits: usize,
    /// How many accounts make a call first.
    called: usize,
    on_redis: bool,
}

const CASES: [Case; 6] = [
    Case {
        name: "30,000 named accounts, 3 limits",
        named: 30_000,
        limits: 3,
        called: 0,
        on_redis: false,
    },
    Case { name: "The same, 500 limits", named: 30_000, limits: 500, called: 0, on_redis: false },
    Case { name: "The same on Redis", named: 30_000, limits: 500, called: 0, on_redis: true },
    Case {
        name: "99,000 accounts that have spent",
        named: 0,
        limits: 1,
        called: 99_000,
        on_redis: false,
    },
    Case {
        name: "The same on Redis, unnamed",
        named: 0,
        limits: 1,
        called: 99_000,
        on_redis: true,
    },
    Case {
        name: "The same on Redis, named",
        named: 99_000,
        limits: 1,
        called: 99_000,
        on_redis: true,
    },
];

pub async fn run(report: &mut Report) {
    let origin = Origin::start(false).await;
    for case in CASES {
        report.case(case.name);
        let (policy, redis) = (case.policy(&origin), RedisServer::start().await);
        let gateway =
            Gateway::start(&if case.on_redis { policy.sharing(&redis) } else { policy }).await;
        let api = gateway.api();
        let calls =
            stream::iter(0..case.called).map(|n| api.get("/").key(&n.to_string()).into_future());
        calls.buffer_unordered(64).for_each(async |reply| drop(reply.assert_ok())).await;

        // Loading the policy set the peak. This starts it again from the present size.
        std::fs::write(format!("/proc/{}/clear_refs", gateway.pid()), "5").expect("Linux");
        let before = gateway.memory("VmRSS");
        let (text, first) = timed(&gateway, "/metrics").await;
        report.check("Lines", text.lines().count() as f64, "", Target::Under(50_000.0));
        report.check("First scrape", first, "s", Target::Under(2.0));
        report.check("Next scrape", timed(&gateway, "/metrics").await.1, "s", Target::Under(2.0));
        let (_, page) = timed(&gateway, "/v1/budgets?order=fullest").await;
        report.check("A page of budgets", page, "s", Target::Under(1.0));
        let grown = gateway.memory("VmHWM").saturating_sub(before) as f64 / MIB;
        report.check("Growth in memory", grown, "MiB", Target::Under(100.0));
    }
}

async fn timed(gateway: &Gateway, target: &str) -> (String, f64) {
    let began = Instant::now();
    let reply = gateway.admin().get(target).await.assert_ok();
    (reply.text(), began.elapsed().as_secs_f64())
}

impl Case {
    fn policy(&self, origin: &Origin) -> Policy {
        let accounts: Vec<_> = (0..self.named).map(|n| format!("a{n}: {{ keys: {n} }}")).collect();
        let limits: Vec<_> =
            (0..self.limits).map(|n| format!("l{n}: {{ rate: 1000, per: 1h }}")).collect();
        let (accounts, limits) = (accounts.join(", "), limits.join(", "));
        Policy::new(&format!(
            "providers: {{ api: {{ base_url: '{}', account: {{ header: Authorization }},
               accounts: {{ {accounts} }}, limits: {{ {limits} }} }} }}",
            origin.url
        ))
    }
}
