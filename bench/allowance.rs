//! How much of a strict provider's allowance becomes served calls, with the contract at 100%.

use std::time::Duration;

use outpace_testkit::{Contract, Gateway, Strict, Way, Wire, millis, secs};

use crate::load::overload;
use crate::report::{Report, Target};

const LENGTH: Duration = secs(30);
const JITTER: Duration = millis(20);
const CALLERS_PER_ACCOUNT: usize = 75;

pub async fn run(report: &mut Report) {
    report.case("one limit, two accounts");
    let contract = Contract {
        windows: vec![(50, secs(1))],
        concurrency: None,
        jitter: JITTER,
        latency: |_| millis(20),
    };
    measure(report, contract, &["a", "b"], "second: { rate: 50, per: 1s }").await;

    report.case("two windows, a concurrency cap and slow replies");
    let contract = Contract {
        windows: vec![(30, secs(1)), (125, secs(5))],
        concurrency: Some(6),
        jitter: JITTER,
        latency: |call| if call.index % 10 == 0 { secs(1) } else { millis(20) },
    };
    let limits = "second: { rate: 30, per: 1s }, longer: { rate: 125, per: 5s }, \
                  parallel: { concurrency: 6 }";
    measure(report, contract, &["a"], limits).await;
}

async fn measure(report: &mut Report, contract: Contract, keys: &'static [&str], limits: &str) {
    let rate = |&(calls, window): &(usize, Duration)| calls as f64 / window.as_secs_f64();
    let windows = contract.windows.iter().copied();
    let tightest = windows.min_by(|a, b| rate(a).total_cmp(&rate(b))).expect("a window");

    let provider = Strict::start(Wire::TlsH1, contract).await;
    let policy = format!("{{ account: {{ header: Authorization }}, limits: {{ {limits} }} }}");
    let gateway = Gateway::before(&provider, &policy).await;
    let client = gateway.client(Way::Tunnel, &provider);
    let call = move |caller: usize| client.get("/items").key(keys[caller % keys.len()]);
    let load = overload(CALLERS_PER_ACCOUNT * keys.len(), LENGTH, call).await;

    report.check("429s from the provider", provider.rejected() as f64, "", Target::Exactly(0.0));
    report.check("errors to callers", load.errors as f64, "", Target::Exactly(0.0));
    for key in keys {
        let counts = provider.counts(&format!("Bearer {key}"));
        let used = load.allowance_used(&counts.accepted, tightest);
        report.check(&format!("allowance used, account {key}"), used, "%", Target::AtLeast(95.0));
        report.note(&format!("most in flight, account {key}"), counts.most_in_flight as f64, "");
    }
}
