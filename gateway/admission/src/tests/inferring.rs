use std::sync::Arc;
use std::time::Duration;

use outpace_core::testing::millis;
use outpace_testkit::HiddenRule::*;
use outpace_testkit::{Hidden, secs};
use parking_lot::Mutex;

use crate::simulation::{Answer, Simulation};

#[test]
fn tune() {
    let env = |n: &str| std::env::var(n).unwrap_or_default();
    let short = env("SHORT") != "";
    let seeds: Vec<u64> = match env("SEED").parse() {
        Ok(s) => vec![s],
        _ => (0..env("SEEDS").parse().unwrap_or(6)).collect(),
    };
    for name in [
        "slide",
        "bare",
        "fixed",
        "fixed1",
        "bucket",
        "bigbucket",
        "cap",
        "halves",
        "doubles",
        "stray",
        "stray1",
        "nolimit",
        "fixedbare",
        "slide10",
        "two",
        "others",
        "slow",
        "capfast",
        "few",
        "caphalves",
        "buckhalves",
        "capdoubles",
    ] {
        if env("ONLY") != "" && !env("ONLY").split(',').any(|n| n == name) {
            continue;
        }
        let mut line = format!("{name:10}");
        for &seed in &seeds {
            let mut r = fastrand::Rng::with_seed(seed * 77 + 1);
            let mut f = |a: f64, b: f64| a + r.f64() * (b - a);
            let n = f(20.0, 70.0).round();
            let rules = match name {
                "bare" => vec![Sliding(n, Duration::from_secs_f64(f(1.0, 2.0)))],
                "fixed" | "fixedbare" => vec![Fixed(n * 12.0, secs(60))],
                "fixed1" => vec![Fixed(n, Duration::from_secs_f64(f(1.0, 2.0)))],
                "bucket" | "buckhalves" => vec![Bucket(n, f(2.0, 5.0))],
                "bigbucket" => vec![Bucket(n, f(10.0, 40.0))],
                "cap" | "capfast" | "caphalves" | "capdoubles" => vec![Cap(f(4.0, 16.0).round())],
                "slide10" => vec![Sliding(n * 2.0, secs(10))],
                "two" => vec![Sliding(20.0, secs(1)), Fixed(600.0, secs(60))],
                "slow" => vec![Sliding(f(3.0, 10.0).round(), secs(1))],
                "nolimit" => vec![Sliding(1000.0, secs(1))],
                _ => vec![Sliding(n, secs(1))],
            };
            let length = if short { secs(60) } else { secs(env("LEN").parse().unwrap_or(900)) };
            let mut hidden = Hidden::new(&rules, seed);
            match name {
                "halves" | "caphalves" | "buckhalves" => hidden.change = Some((length / 2, 0.5)),
                "doubles" | "capdoubles" => hidden.change = Some((length / 2, 2.0)),
                "stray" => hidden.strays = 0.001,
                "stray1" | "nolimit" => hidden.strays = 0.01,
                "others" => hidden.others = 0.5,
                _ => {}
            }
            let hidden = Arc::new(Mutex::new(hidden));
            let (shared, bare) = (hidden.clone(), name.contains("bare") || short);
            let (lo, hi) = if name == "capfast" { (45, 55) } else { (100, 300) };
            let callers = if name == "few" { 16 } else { 200 };
            let end = Simulation { length, callers, ..Simulation::new("learn: true", seed) }.run(
                move |now, _: &str| {
                    let latency = millis(r.u64(lo..=hi));
                    match shared.lock().call(now, latency) {
                        Ok(()) => Answer { status: 200, headers: vec![], latency },
                        Err(wait) => {
                            let headers = (!bare && !wait.is_zero())
                                .then(|| ("retry-after", wait.as_secs_f64().ceil().to_string()));
                            Answer {
                                status: 429,
                                headers: headers.into_iter().collect(),
                                latency: if seed % 3 == 2 { latency } else { millis(1) },
                            }
                        }
                    }
                },
            );
            let (used, throttled) = hidden.lock().score(secs(25), length, millis((lo + hi) / 2));
            let kind = match end.claims[0].limit.kind {
                outpace_core::model::Kind::Concurrency => 'C',
                outpace_core::model::Kind::Bucket { .. } => 'B',
                _ => ' ',
            };
            line += &format!(" {used:3.0}/{throttled:<4.2}{kind}");
            if seeds.len() == 1 {
                line += &format!("{rules:?}");
            }
        }
        println!("{line}");
    }
}
