//! The soak's providers, and what they received.

use std::sync::Arc;
use std::time::Instant;

use outpace_testkit::{
    Arrival, Body, Contract, Faulty, Mock, MockReply, Policy, Strict, Then, Wire, millis, secs,
};
use parking_lot::Mutex;
use tokio::time::sleep;

/// What each provider allows an account in any second.
const RATE: usize = 100;
const IN_30_SECONDS: usize = 2400;
const AT_ONCE: usize = 6;
const THROTTLE_EVERY: usize = 300;
const FAULTS: [(&str, Then); 6] = [
    ("", Then::Reset),
    ("", Then::Close),
    ("", Then::Stall),
    ("not HTTP\r\n\r\n", Then::Close),
    ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", Then::Close),
    ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n", Then::Stall),
];

pub struct Providers {
    /// Has a cap on calls in flight. A provider works on after a hang-up, so it gets none.
    pub capped: Strict,
    pub windowed: Strict,
    /// Throttles, streams events, and lets its pages be cached.
    pub moody: Mock,
    pub faulty: Faulty,
    /// Of no provider.
    pub unlisted: Mock,
    came_to_faulty: Arc<Mutex<Vec<Instant>>>,
}

impl Providers {
    pub async fn start() -> Providers {
        let contract = Contract {
            windows: vec![(RATE, secs(1))],
            jitter: millis(10),
            latency: |call| millis(if call.index % 10 == 0 { 200 } else { 10 }),
            concurrency: None,
        };
        let capped = Contract { concurrency: Some(AT_ONCE), ..contract.clone() };
        let windows = vec![(RATE, secs(1)), (IN_30_SECONDS, secs(30))];
        let came_to_faulty = Arc::new(Mutex::new(Vec::new()));
        let times = came_to_faulty.clone();
        let fail = move |target: &str| {
            times.lock().push(Instant::now());
            let (bytes, then) = fault(target).unwrap_or((Faulty::OK, Then::NextCall));
            (bytes.into(), then)
        };
        Providers {
            capped: Strict::start(Wire::TlsH1, capped).await,
            windowed: Strict::start(Wire::Tls, Contract { windows, ..contract }).await,
            moody: Mock::answering(Wire::Tls, moody).await,
            faulty: Faulty::start(Wire::TlsH1, fail).await,
            unlisted: Mock::ok(Wire::Tls).await,
            came_to_faulty,
        }
    }

    /// Every other `version` allows less than the providers do.
    pub fn policy(&self, version: u64) -> Policy {
        let rate = if version.is_multiple_of(2) { RATE } else { RATE * 3 / 4 };
        let [capped, windowed, moody] = [&*self.capped, &*self.windowed, &self.moody];
        let [capped, windowed, moody] = [capped, windowed, moody].map(|mock| mock.url(""));
        let faulty = self.faulty.url();
        Policy::new(&format!(
            "
server: {{ cache_size: 4MiB, allow_private: [127.0.0.0/8] }}
providers:
  capped:
    base_url: {capped}
    limits: {{ second: {{ rate: {rate}, per: 1s }}, parallel: {{ concurrency: {AT_ONCE} }} }}
  windowed:
    base_url: {windowed}
    account: {{ header: Authorization }}
    limits: {{ second: {{ rate: {rate}, per: 1s }}, long: {{ rate: {IN_30_SECONDS}, per: 30s }} }}
  moody:
    base_url: {moody}
    account: {{ header: Authorization }}
    retry: {{ attempts: 3 }}
    cost: {{ tokens: {{ estimate: {{ json: most }}, settle: {{ json: used }} }} }}
    limits:
      second: {{ rate: {rate}, per: 1s, by: [] }}
      tokens: {{ bucket: 1000, refill: 500, per: 1s, unit: tokens }}
  faulty:
    base_url: {faulty}
    timeout: {{ idle: 1s }}
    retry: {{ attempts: 3 }}
    limits: {{ second: {{ rate: {rate}, per: 1s }}, parallel: {{ concurrency: 8 }} }}"
        ))
    }

    /// Calls that a strict mock rejected, or that came to another as one too many in a second.
    pub fn overspend(&self) -> usize {
        let moody = self.moody.arrivals().iter().map(|call| call.at).collect();
        let excess = [moody, self.came_to_faulty.lock().clone()].map(|times: Vec<Instant>| {
            times.windows(RATE + 1).filter(|run| run[RATE] - run[0] < secs(1)).count()
        });
        self.capped.rejected() + self.windowed.rejected() + excess.iter().sum::<usize>()
    }

    /// The target of each write that came. No caller uses one twice.
    pub fn writes(&self) -> Vec<String> {
        let mocks = [&*self.capped, &*self.windowed, &self.moody, &self.unlisted];
        let all = mocks.into_iter().flat_map(Mock::targets).chain(self.faulty.targets());
        all.filter(|target| target.starts_with("/write/")).collect()
    }

    pub fn throttles(&self) -> usize {
        self.moody.count() / THROTTLE_EVERY
    }

    pub fn faults(&self) -> usize {
        self.faulty.targets().iter().filter_map(|target| fault(target)).count()
    }
}

/// A target that ends in `?fault=N` meets the Nth fault, if there is one.
pub fn fault(target: &str) -> Option<(&'static str, Then)> {
    FAULTS.get(target.split_once("?fault=")?.1.parse::<usize>().ok()?).copied()
}

fn moody(call: &Arrival) -> MockReply {
    if (call.index + 1).is_multiple_of(THROTTLE_EVERY) {
        return MockReply::status(429).header("retry-after", 1).body("ok");
    }
    if call.method == "GET" {
        let page = " ".repeat(8000) + "ok";
        return MockReply::ok(page).header("cache-control", "max-age=5");
    }
    let (feed, events) = Body::fed();
    tokio::spawn(async move {
        for used in 1..=5 {
            feed.send(format!("data: {{\"used\":{used}}}\n\n"));
            sleep(millis(10)).await;
        }
        feed.send("data: ok");
    });
    MockReply::status(200).header("content-type", "text/event-stream").stream(events)
}
