//! Following the provider's count while someone else spends from the same account.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outpace_testkit::{Gateway, Mock, MockReply, Way, Wire, millis, secs};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::load::overload;
use crate::report::{Report, Target};

const LIMIT: u32 = 100;
const HIDDEN: u32 = 40;
const WINDOW_SECONDS: i64 = 3;
const WINDOWS: i64 = 10;
const LATENCY: Duration = millis(20);

/// The calls that came in each window, by its number since the epoch.
type Counts = Arc<Mutex<HashMap<i64, u32>>>;

pub async fn run(report: &mut Report) {
    for callers in [10, 150] {
        report.case(&format!("{callers} callers"));
        measure(report, callers).await;
    }
}

async fn measure(report: &mut Report, callers: usize) {
    let counts = Counts::default();
    let shared = counts.clone();
    let provider = Mock::start(Wire::TlsH1, move |_| answer(shared.clone())).await;
    let policy = format!(
        "queue: {{ max_wait: 1m }}
limits:
  window:
    rate: {LIMIT}
    per: {WINDOW_SECONDS}s
    observe: {{ remaining: X-RateLimit-Remaining, reset: X-RateLimit-Reset, format: epoch }}"
    );
    let gateway = Gateway::before(&provider, &policy).await;
    let client = gateway.client(Way::Tunnel, &provider);

    let first = window_now() + 1;
    let opens = Timestamp::from_second(first * WINDOW_SECONDS).expect("a time");
    sleep(Timestamp::now().duration_until(opens).unsigned_abs() + millis(5)).await;
    client.post("/items", "").await.assert_ok();
    let length = secs((WINDOWS * WINDOW_SECONDS).unsigned_abs());
    let load = overload(callers, length, move |_| client.post("/items", "")).await;

    let (counts, rest) = (counts.lock(), LIMIT - HIDDEN);
    let rejected: u32 = counts.values().map(|calls| calls.saturating_sub(rest)).sum();
    let measured = (first..first + WINDOWS).filter_map(|window| counts.get(&window));
    let accepted: u32 = measured.map(|calls| rest.min(*calls)).sum();
    let used = 100.0 * f64::from(accepted) / (f64::from(rest) * WINDOWS as f64);
    report.check("429s from the provider", rejected.into(), "", Target::Exactly(0.0));
    report.check("errors to callers", load.errors as f64, "", Target::Exactly(0.0));
    report.check("the rest of the allowance used", used, "%", Target::AtLeast(90.0));
}

fn window_now() -> i64 {
    Timestamp::now().as_second() / WINDOW_SECONDS
}

async fn answer(counts: Counts) -> MockReply {
    let window = window_now();
    let spent = HIDDEN + *counts.lock().entry(window).and_modify(|calls| *calls += 1).or_insert(1);
    sleep(LATENCY).await;
    MockReply::status(if spent > LIMIT { 429 } else { 200 })
        .header("x-ratelimit-remaining", LIMIT.saturating_sub(spent))
        .header("x-ratelimit-reset", (window + 1) * WINDOW_SECONDS)
}
