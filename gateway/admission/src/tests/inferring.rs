//! `learn: true` against limits that replies do not state.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{AmountOrigin, Kind, Limit};
use outpace_core::testing::millis;
use outpace_testkit::HiddenRule::{Bucket, Cap, Fixed, Sliding};
use outpace_testkit::{Hidden, secs};
use parking_lot::Mutex;

use crate::simulation::{Answer, Simulation};

const LATENCY: Duration = Duration::from_millis(400);

/// What the provider saw, and the limit that was inferred by the end.
fn run(hidden: Hidden, simulation: Simulation) -> (Hidden, Arc<Limit>) {
    let hidden = Arc::new(Mutex::new(hidden));
    let (shared, mut random) = (hidden.clone(), fastrand::Rng::with_seed(simulation.seed));
    let request = simulation.run(move |now, _: &str| {
        let latency = millis(random.u64(300..=500));
        match shared.lock().call(now, latency) {
            Ok(()) => Answer { status: 200, headers: Vec::new(), latency },
            Err(_) => Answer { status: 429, headers: Vec::new(), latency: Duration::ZERO },
        }
    });
    let hidden = hidden.lock().clone();
    (hidden, request.claims[0].limit.clone())
}

fn eager(seconds: u64, seed: u64) -> Simulation {
    Simulation { length: secs(seconds), callers: 60, ..Simulation::new("learn: true", seed) }
}

#[track_caller]
fn assert_well_used(hidden: &Hidden, from: u64, to: u64) {
    let (used, throttled) = hidden.score(secs(from), secs(to), LATENCY);
    assert!(
        used >= 80.0 && throttled < 2.0,
        "{:?}: {used}% used, {throttled}% throttled",
        hidden.rules
    );
}

#[test]
fn a_window_a_bucket_and_a_cap_are_each_found_for_what_they_are() {
    for seed in 0..3 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (amount, window) = (f64::from(random.u32(12..24)), millis(random.u64(1000..2000)));
        for rule in
            [Sliding(amount, window), Bucket(2.0 * amount, 3.0), Cap((amount / 4.0).floor())]
        {
            let (hidden, limit) = run(Hidden::new(&[rule], seed), eager(70, seed));

            assert_well_used(&hidden, 25, 70);
            assert_eq!(limit.origin, AmountOrigin::Inferred);
            let is_right = match rule {
                Cap(_) => limit.kind == Kind::Concurrency,
                Bucket(..) => matches!(limit.kind, Kind::Bucket { .. }),
                _ => matches!(limit.kind, Kind::Rate { .. }),
            };
            assert!(is_right, "{rule:?} was taken for {:?}", limit.kind);
        }
    }
}

#[test]
fn a_long_window_is_found_without_retry_after() {
    let (hidden, _) = run(Hidden::new(&[Fixed(180.0, secs(60))], 1), eager(900, 1));
    assert_well_used(&hidden, 240, 900);
}

#[test]
fn a_limit_that_halves_or_doubles_is_followed() {
    for (rule, factor) in
        [Sliding(12.0, secs(1)), Cap(4.0)].into_iter().flat_map(|it| [(it, 0.5), (it, 2.0)])
    {
        let mut hidden = Hidden::new(&[rule], 2);
        hidden.change = Some((secs(60), factor));
        assert_well_used(&run(hidden, eager(220, 2)).0, 160, 220);
    }
}

#[test]
fn stray_throttles_do_not_bring_the_pace_down() {
    let used = [0, 1, 2].map(|seed| {
        let mut hidden = Hidden::new(&[Sliding(12.0, secs(1))], seed);
        hidden.strays = 0.003;
        run(hidden, eager(300, seed)).0.score(secs(100), secs(300), LATENCY).0
    });
    assert!(used.iter().sum::<f64>() / 3.0 >= 80.0, "{used:?}");
}

#[test]
fn the_pace_does_not_grow_while_demand_is_low() {
    let rest = |now| if now < secs(40) { Duration::ZERO } else { secs(120) };
    let (_, limit) =
        run(Hidden::new(&[Sliding(12.0, secs(1))], 4), Simulation { rest, ..eager(3600, 4) });
    assert!((10.0..=13.0).contains(&limit.amount().as_f64()), "{}", limit.amount());
}

#[test]
fn after_its_first_reply_a_scope_is_not_slowed_until_it_is_throttled() {
    let (hidden, limit) = run(Hidden::new(&[Cap(1000.0)], 5), eager(1, 5));

    assert!(limit.is_open());
    assert!(hidden.accepted[1] >= millis(300));
    assert!(hidden.accepted[60] - hidden.accepted[1] < millis(10));
}
