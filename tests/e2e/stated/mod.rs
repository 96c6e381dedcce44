//! Amounts that replies state, against providers that enforce them exactly.

mod following;
mod pools;
mod presets;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;

/// What a provider allows: a bucket that starts full.
#[derive(Clone)]
struct Allowance(Arc<Mutex<Bucket>>);

struct Bucket {
    size: f64,
    refill_a_second: f64,
    used: f64,
    at: Instant,
    accepted: usize,
    rejected: usize,
}

impl Allowance {
    /// For a window that outlasts the test.
    fn of(size: u32) -> Allowance {
        Allowance::refilling(size, 0.0)
    }

    fn refilling(size: u32, refill_a_second: f64) -> Allowance {
        let (size, at) = (size.into(), Instant::now());
        let bucket = Bucket { size, refill_a_second, used: 0.0, at, accepted: 0, rejected: 0 };
        Allowance(Arc::new(Mutex::new(bucket)))
    }

    fn get(&self) -> MutexGuard<'_, Bucket> {
        self.0.lock().unwrap()
    }

    /// Calls accepted and rejected.
    fn counts(&self) -> (usize, usize) {
        let bucket = self.get();
        (bucket.accepted, bucket.rejected)
    }

    /// Gives a 200 or a 429, with the size and what is left of it.
    fn take(&self, cost: f64) -> (MockReply, f64, f64) {
        let (mut it, now) = (self.get(), Instant::now());
        it.used = (it.used - (now - it.at).as_secs_f64() * it.refill_a_second).max(0.0);
        it.at = now;
        let fits = it.used + cost <= it.size;
        if fits {
            it.used += cost;
            it.accepted += 1;
        } else {
            it.rejected += 1;
        }
        let left = (it.size - it.used).floor().max(0.0);
        (MockReply::status(if fits { 200 } else { 429 }), it.size, left)
    }

    /// A provider that charges 1 for a call, and has `state` add the size and what is left.
    async fn stating(&self, state: fn(MockReply, f64, f64) -> MockReply) -> Mock {
        let allowance = self.clone();
        Mock::answering(Wire::Plain, move |_| {
            let (reply, size, left) = allowance.take(1.0);
            state(reply, size, left)
        })
        .await
    }

    /// 200 eager callers go on until `calls` have been accepted, and none may be rejected.
    async fn serves_a_crowd(&self, calls: usize, call: impl Fn() -> Call) {
        let is_done = AtomicBool::new(false);
        let caller = async || {
            while !is_done.load(Ordering::SeqCst) {
                if call().await.status != 200 {
                    tokio::time::sleep(millis(200)).await;
                }
            }
        };
        let watch = async {
            let has_ended = async || self.counts().0 >= calls || self.counts().1 > 0;
            eventually(&format!("{calls} accepted calls"), has_ended).await;
            is_done.store(true, Ordering::SeqCst);
        };
        tokio::join!(join_all((0..200).map(|_| caller())), watch);
        assert_eq!(self.counts().1, 0, "rejected, after {} were accepted", self.counts().0);
    }
}

/// Starts gateways on one store, each with budgets of its own.
struct Store(Option<RedisServer>);

impl Store {
    fn policy(&self, mock: &Mock, provider_yaml: &str) -> Policy {
        let policy = Policy::api(mock, "queue: { max_wait: 1s }");
        let policy = policy.provider("api", mock, provider_yaml);
        let prefix = format!("server: {{ store: {{ prefix: p{} }} }}", mock.address.port());
        self.0.iter().fold(policy, |policy, redis| policy.sharing(redis).with(&prefix))
    }

    async fn gateway(&self, mock: &Mock, provider_yaml: &str) -> Gateway {
        let gateway = Gateway::start(&self.policy(mock, provider_yaml)).await;
        if self.0.is_some() {
            gateway.has_peers(1).await;
        }
        gateway
    }
}

async fn on_each_store(test: impl AsyncFn(Store)) {
    test(Store(None)).await;
    eprintln!("The embedded store passed; now with Redis.");
    test(Store(Some(RedisServer::start().await))).await;
}

/// Calls one at a time until a limit refuses, and returns how many were served.
async fn spend_all(call: impl Fn() -> Call) -> usize {
    for served in 0..1000 {
        let reply = call().await;
        if reply.status != 200 {
            reply.assert_refused(429, "limit");
            return served;
        }
    }
    panic!("nothing limits this call");
}

fn epoch_in(seconds: i64) -> i64 {
    jiff::Timestamp::now().as_second() + seconds
}
