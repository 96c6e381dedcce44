//! Limits that the provider does not state, on real sockets.

use std::time::Duration;

use futures_util::future::join_all;
use outpace_testkit::HiddenRule::{self, Bucket, Cap, Sliding};
use outpace_testkit::{Hidden, millis, secs};

use crate::report::{Report, Target, median};
use crate::unknown::{Contender, LATENCY, Unknown, seeds};

const FROM: Duration = secs(25);
/// Under the minute after which the test client gives a call up.
const LENGTH: Duration = secs(55);

type Draw = fn(&mut fastrand::Rng) -> HiddenRule;

pub async fn run(report: &mut Report) {
    let cases: [(&str, Draw); 3] = [
        ("A sliding window", |it| Sliding(it.u32(20..=70).into(), millis(it.u64(1000..=2000)))),
        ("A bucket", |it| Bucket(it.u32(20..=70).into(), it.u32(2..=20).into())),
        ("A cap", |it| Cap(it.u32(4..=16).into())),
    ];
    for (case, draw) in cases {
        let rounds = seeds(3).map(|seed| {
            let hidden = Hidden::new(&[draw(&mut fastrand::Rng::with_seed(seed))], seed);
            Unknown {
                hidden,
                stating: |reply, _| reply,
                provider: "learn: true",
                path: "/items",
                length: LENGTH,
            }
        });
        let rounds: Vec<_> = rounds.collect();
        let play =
            async |contender| join_all(rounds.iter().map(|round| round.play(contender))).await;
        let contenders =
            [Contender::NoGateway, Contender::Adaptive, Contender::Outpace, Contender::ThreeNodes];
        let mut by_one_node = 0.0;
        for (contender, seen) in contenders.into_iter().zip(join_all(contenders.map(&play)).await) {
            report.case(&format!("{case}: {}", contender.name()));
            let (used, throttled): (Vec<_>, Vec<_>) =
                seen.iter().map(|it| it.score(FROM, LENGTH, LATENCY)).unzip();
            let least = match contender {
                Contender::Outpace => Some(80.0),
                Contender::ThreeNodes => Some(f64::round(by_one_node - 5.0)),
                Contender::NoGateway | Contender::Adaptive => None,
            };
            by_one_node = median(&used);
            report.rounds("Allowance used", &used, "%", least.map(Target::AtLeast));
            report.rounds("Throttled", &throttled, "%", least.map(|_| Target::Under(2.0)));
            let before = seen.iter().map(|it| it.throttled.partition_point(|at| *at < FROM) as f64);
            report.rounds("429s in the first 25 s", &before.collect::<Vec<_>>(), "", None);
        }
    }
}
