//! What 100,000 deferred calls cost while they wait, and how well they use a limit once they may go.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use outpace_testkit::{Contract, Gateway, Policy, RedisServer, Strict, Wire, millis, secs};
use serde_json::json;
use tokio::time::sleep;

use crate::hammer::cpu_time;
use crate::report::{Report, Target};

const CALLS: usize = 100_000;
const SUBMITTERS: usize = 64;
const BODY: [u8; 512] = [b'x'; 512];
const RATE: usize = 200;
const IDLE: Duration = secs(10);
const DRAIN: Duration = secs(20);
const MIB: f64 = (1 << 20) as f64;

pub async fn run(report: &mut Report) {
    report.case("Embedded");
    measure(report, |policy| policy).await;
    report.case("Redis");
    let redis = RedisServer::start().await;
    measure(report, |policy| policy.sharing(&redis)).await;
}

async fn measure(report: &mut Report, stored: impl Fn(Policy) -> Policy) {
    let windows = vec![(RATE, secs(1))];
    let contract = Contract { windows, latency: |_| millis(20), ..Contract::default() };
    let provider = Strict::start(Wire::TlsH1, contract).await;
    let yaml = format!("{{ defer: true, limits: {{ second: {{ rate: {RATE}, per: 1s }} }} }}");
    let mut gateway = Gateway::start(&stored(Policy::api(&provider, &yaml))).await;
    order(&gateway, "/v1/pauses").await;

    let (client, began) = (gateway.api(), Instant::now());
    let calls = stream::iter(0..CALLS).map(|call| {
        let write = client.post(&format!("/items/{call}"), &BODY[..]);
        write.header("egress-defer", 86_400).header("idempotency-key", call).into_future()
    });
    calls.buffer_unordered(SUBMITTERS).for_each(async |reply| drop(reply.assert_status(202))).await;
    report.note("Accepted", CALLS as f64 / began.elapsed().as_secs_f64(), "a second");

    sleep(secs(1)).await;
    let before = cpu_time(gateway.pid());
    sleep(IDLE).await;
    let busy = 100.0 * (cpu_time(gateway.pid()) - before).div_duration_f64(IDLE);
    report.check("CPU while they wait", busy, "%", Target::Under(0.5));
    report.check("Memory", gateway.memory("VmRSS") as f64 / MIB, "MiB", Target::Under(50.0));

    gateway.kill().await;
    let began = Instant::now();
    gateway.start_again().await;
    let shown = gateway.admin().get("/v1/calls").await.assert_ok().json();
    report.check("Restart", began.elapsed().as_secs_f64(), "s", Target::Under(2.0));
    assert_eq!(shown["backlogs"][0]["waiting"], CALLS);

    order(&gateway, "/v1/pauses/resume").await;
    // The first second's calls find the whole limit free, which would flatter.
    provider.received(RATE + 1).await;
    sleep(DRAIN + secs(1)).await;
    let accepted = provider.counts("").accepted.split_off(RATE);
    let sent = accepted.iter().filter(|at| **at < accepted[0] + DRAIN).count();
    let used = 100.0 * sent as f64 / (RATE as f64 * DRAIN.as_secs_f64());
    report.check("Limit used", used, "%", Target::AtLeast(95.0));
    report.check("429s from the provider", provider.rejected() as f64, "", Target::Exactly(0.0));
}

async fn order(gateway: &Gateway, path: &str) {
    let order = json!({ "provider": "api", "reason": "a benchmark" });
    gateway.admin().call("POST", path).json(order).await.assert_ok();
}
