//! How long an urgent call takes while a flood of unimportant ones waits for the same limit.

use std::time::{Duration, Instant};

use outpace_testkit::{Contract, Gateway, Policy, Strict, Way, Wire, millis, secs};
use tokio::time::sleep;

use crate::load::overload;
use crate::report::{Report, Target};

const LENGTH: Duration = secs(20);
const WARM_UP: Duration = secs(2);
const LOW_CALLERS: usize = 100;
const RATE: usize = 20;

pub async fn run(report: &mut Report) {
    report.case("100 low callers, a spread limit of 20 a second");
    let contract =
        Contract { windows: vec![(RATE, secs(1))], latency: |_| millis(20), ..Contract::default() };
    let provider = Strict::start(Wire::TlsH1, contract).await;
    let limits = format!("limits: {{ second: {{ rate: {RATE}, per: 1s, spread: true }} }}");
    let callers = (0..LOW_CALLERS).map(|n| (format!("export-{n}"), "low"));
    let callers = callers.chain([("orders".to_owned(), "high")]);
    let policy = callers.fold(Policy::api(&provider, &limits), |policy, (name, priority)| {
        policy.with(&format!("callers: {{ {name}: {{ password: secret, priority: {priority} }} }}"))
    });
    let gateway = Gateway::start(&policy).await;
    let client = |name: &str| gateway.client(Way::Tunnel, &provider).caller(name, "secret");

    let exports: Vec<_> = (0..LOW_CALLERS).map(|n| client(&format!("export-{n}"))).collect();
    let flood = overload(LOW_CALLERS, LENGTH, move |n| exports[n].post("/export", ""));
    let urgent = async {
        let (orders, start) = (client("orders"), Instant::now());
        let (mut random, mut times) = (fastrand::Rng::with_seed(1), Vec::new());
        sleep(WARM_UP).await;
        while start.elapsed() < LENGTH {
            let sent = Instant::now();
            orders.post("/order", "").await.assert_ok();
            times.push(sent.elapsed().as_secs_f64());
            sleep(millis(random.u64(200..500))).await;
        }
        times
    };
    let (load, mut times) = tokio::join!(flood, urgent);
    times.sort_by(f64::total_cmp);

    report.check("slowest high call", times[times.len() - 1], "s", Target::Under(0.3));
    report.note("median high call", times[times.len() / 2], "s");
    report.note("high calls", times.len() as f64, "");
    report.check("429s from the provider", provider.rejected() as f64, "", Target::Exactly(0.0));
    report.check("errors to low callers", load.errors as f64, "", Target::Exactly(0.0));
    let used = load.allowance_used(&provider.counts("").accepted, (RATE, secs(1)));
    report.note("allowance used", used, "%");
}
