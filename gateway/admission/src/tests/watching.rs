//! What is inferred under `mode: watch`, where no call is held back.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method};
use outpace_clock::Clock;
use outpace_core::model::{Kind, Limit, Origin, Priority, SecretKeys};
use outpace_core::policy::{self, BodySummary, Request};
use outpace_core::testing::{START, millis};
use outpace_store::Embedded;
use outpace_testkit::HiddenRule::{self, Bucket, Cap, Fixed, Sliding};
use outpace_testkit::{Hidden, secs};
use parking_lot::Mutex;

use crate::{Admission, WaitOptions};

/// The `inferred` limit after `callers` have called for `length`, each resting about `rest` between calls.
fn infer(hidden: Hidden, (callers, rest): (u64, u64), length: Duration) -> Arc<Limit> {
    let policy =
        policy::load_text("{ mode: watch, providers: { api: { hosts: a.example } } }").unwrap();
    let (caller, origin) =
        (&policy.caller(None).unwrap(), &Origin::parse("a.example", true).unwrap());
    let (method, headers, priority) = (&Method::GET, &HeaderMap::new(), Priority::Normal);
    let request = Request { method, origin, path: "/", query: None, headers, caller, priority };
    let call =
        policy.providers[0].route(request).call(&BodySummary::default(), &SecretKeys::new(b""));
    let (request, hidden) = (call.unwrap().budget_request, Arc::new(Mutex::new(hidden)));
    let (clock, runtime) = Clock::simulated(START).unwrap();
    runtime.block_on(async {
        let admission = Admission::new(Embedded::in_memory(clock.clone()), clock.clone());
        for seed in 0..callers {
            let (admission, clock, request, hidden) =
                (admission.clone(), clock.clone(), request.clone(), hidden.clone());
            tokio::spawn(async move {
                let mut random = fastrand::Rng::with_seed(seed);
                loop {
                    clock.sleep(millis(random.u64(0..=2 * rest))).await;
                    let arrived = clock.now();
                    let options =
                        WaitOptions { arrived, max_wait: secs(10), max_queue: 1, generation: 0 };
                    let (mut permit, _) = admission.watch(&request, options).await;
                    assert_eq!((clock.now(), permit.delay()), (arrived, Duration::ZERO));
                    permit.mark_sent();
                    clock.sleep(millis(random.u64(5..=15))).await;
                    let latency = millis(random.u64(150..=250));
                    let answer = hidden.lock().call(clock.now() - START, latency);
                    clock
                        .sleep(
                            answer.map_or(Duration::ZERO, |()| latency)
                                + millis(random.u64(5..=15)),
                        )
                        .await;
                    permit.mark_replied(true);
                    match answer {
                        Ok(()) => permit.mark_not_throttled(Duration::ZERO),
                        Err(wait) => {
                            permit.mark_throttled(&request.claims[0].key.scope, wait.max(secs(1)))
                        }
                    }
                }
            });
        }
        clock.sleep(length).await;
        admission.as_known(&request).claims[0].limit.clone()
    })
}

/// Returns what is wrong, if the pace is not a little under `rate` calls a second.
fn misses_rate(rule: HiddenRule, rate: f64, demand: (u64, u64), seconds: u64) -> Option<String> {
    let limit = infer(Hidden::new(&[rule], 1), demand, secs(seconds));
    let pace = limit.window().map(|window| limit.amount().as_f64() / window.as_secs_f64());
    let is_near = pace.is_some_and(|pace| (0.85 * rate..=1.02 * rate).contains(&pace));
    (!is_near)
        .then(|| format!("{rule:?} {demand:?} {seconds} s: {:?} {}", limit.kind, limit.amount()))
}

#[test]
fn a_hidden_rate_is_found() {
    let rules = [Sliding(40.0, secs(1)), Fixed(80.0, secs(2)), Bucket(30.0, 40.0)];
    let cases =
        rules.into_iter().flat_map(|rule| [(40, 50), (60, 700)].map(|demand| (rule, demand)));
    let missed: Vec<_> =
        cases.filter_map(|(rule, demand)| misses_rate(rule, 40.0, demand, 45)).collect();
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn a_long_window_is_found_wherever_in_it_the_watch_ends() {
    let mut missed = Vec::new();
    for rule in [Fixed(120.0, secs(60)), Sliding(120.0, secs(60))] {
        for (demand, seconds) in
            [((10, 300), 130), ((10, 300), 175), ((4, 800), 190), ((4, 800), 230)]
        {
            missed.extend(misses_rate(rule, 2.0, demand, seconds));
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn a_cap_is_found() {
    let cases = [(8.0, (30, 50)), (8.0, (16, 150)), (3.0, (10, 200)), (25.0, (60, 100))];
    let found = cases.map(|(cap, demand)| {
        let limit = infer(Hidden::new(&[Cap(cap)], 1), demand, secs(45));
        (cap, limit.kind.clone(), limit.amount().as_f64())
    });
    let is_near = |(cap, kind, amount): &(f64, Kind, f64)| {
        *kind == Kind::Concurrency && (0.8 * cap..=*cap).contains(amount)
    };
    assert!(found.iter().all(is_near), "{found:?}");
}

#[test]
fn stray_throttles_show_no_limit() {
    let mut hidden = Hidden::new(&[Sliding(1e6, secs(1))], 1);
    hidden.strays = 0.003;
    assert!(infer(hidden, (10, 100), secs(120)).is_open());
}
