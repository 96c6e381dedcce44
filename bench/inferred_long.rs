//! Limits that the provider does not state, over 30 minutes of virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use outpace_admission::simulation::{Answer, Simulation};
use outpace_testkit::HiddenRule::{Bucket, Cap, Fixed, Sliding};
use outpace_testkit::{Hidden, millis, secs};

use crate::adaptive::Adaptive;
use crate::report::{Report, Target, median};
use crate::unknown::{AFTER_ERROR, CALLERS, Contender, LATENCY, latency, seeds};

const LENGTH: Duration = secs(1800);
/// Bursty callers work for this long, and then rest for as long.
const BURST: Duration = secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Steady,
    Fixed,
    Bucket,
    Cap,
    Halves,
    Doubles,
    Strays,
    FixedWithNoWait,
    TenSeconds,
    TwoWindows,
    Bursty,
    Shared,
}

pub async fn run(report: &mut Report) {
    for (name, case) in [
        ("Sliding second", Case::Steady),
        ("Fixed minute", Case::Fixed),
        ("Bucket", Case::Bucket),
        ("Cap", Case::Cap),
        ("Sliding second that halves", Case::Halves),
        ("Sliding second that doubles", Case::Doubles),
        ("Sliding second, 0.1% strays", Case::Strays),
        ("Fixed minute, no `Retry-After`", Case::FixedWithNoWait),
        ("Sliding 10 s", Case::TenSeconds),
        ("A second and a minute", Case::TwoWindows),
        ("Sliding second, bursty demand", Case::Bursty),
        ("Sliding second, others take 0 to 50%", Case::Shared),
    ] {
        report.case(name);
        for contender in [Contender::Outpace, Contender::Adaptive, Contender::NoGateway] {
            let rounds = seeds(5)
                .map(|seed| tokio::task::spawn_blocking(move || case.play(contender, seed)));
            let scores = futures_util::future::try_join_all(rounds).await.expect("no panic");
            let (used, throttled): (Vec<_>, Vec<_>) = scores.into_iter().unzip();
            if contender != Contender::Outpace {
                report.note(&format!("Used, {}", contender.name()), median(&used), "%");
                report.note(&format!("Throttled, {}", contender.name()), median(&throttled), "%");
                continue;
            }
            let targets = match case {
                Case::Steady => Some((90.0, 0.5)),
                Case::Shared => None,
                _ => Some((80.0, 2.0)),
            };
            report.rounds("Used", &used, "%", targets.map(|it| Target::AtLeast(it.0)));
            report.rounds("Throttled", &throttled, "%", targets.map(|it| Target::Under(it.1)));
        }
    }
}

impl Case {
    /// The percentages used and throttled, over the whole run.
    fn play(self, contender: Contender, seed: u64) -> (f64, f64) {
        let hidden = match contender {
            Contender::Outpace => self.through_outpace(seed),
            _ => self.directly(contender == Contender::Adaptive, seed),
        };
        let (used, throttled) = hidden.score(Duration::ZERO, LENGTH, LATENCY);
        if self != Case::Bursty {
            return (used, throttled);
        }
        let bursts = (0..LENGTH.as_secs() / BURST.as_secs()).step_by(2).map(|at| BURST * at as u32);
        let used: Vec<_> = bursts.map(|from| hidden.score(from, from + BURST, LATENCY).0).collect();
        (used.iter().sum::<f64>() / used.len() as f64, throttled)
    }

    fn hidden(self, seed: u64) -> Hidden {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut about = |amount: f64| (amount * (0.6 + 0.8 * random.f64())).round();
        let rules = match self {
            Case::Fixed | Case::FixedWithNoWait => vec![Fixed(about(600.0), secs(60))],
            Case::Bucket => vec![Bucket(about(40.0), about(20.0) / 10.0)],
            Case::Cap => vec![Cap(about(8.0))],
            Case::TenSeconds => vec![Sliding(about(100.0), secs(10))],
            Case::TwoWindows => vec![Sliding(about(20.0), secs(1)), Fixed(about(600.0), secs(60))],
            _ => vec![Sliding(about(50.0), secs(1))],
        };
        let mut hidden = Hidden::new(&rules, seed);
        match self {
            Case::Halves => hidden.change = Some((LENGTH / 2, 0.5)),
            Case::Doubles => hidden.change = Some((LENGTH / 2, 2.0)),
            Case::Strays => hidden.strays = 0.001,
            Case::Shared => hidden.others = 0.5,
            _ => {}
        }
        hidden
    }

    fn rest(self) -> fn(Duration) -> Duration {
        match self {
            Case::Bursty => |now| {
                let phase = millis((now.as_millis() % (2 * BURST).as_millis()) as u64);
                if phase < BURST { Duration::ZERO } else { 2 * BURST - phase }
            },
            _ => |_| Duration::ZERO,
        }
    }

    fn through_outpace(self, seed: u64) -> Hidden {
        let hidden = Arc::new(Mutex::new(self.hidden(seed)));
        let (shared, mut random) = (hidden.clone(), fastrand::Rng::with_seed(seed));
        Simulation { rest: self.rest(), ..Simulation::new("learn: true", seed) }.run(
            move |now, _: &str| {
                let latency = latency(&mut random);
                let Err(wait) = shared.lock().expect("no panic").call(now, latency) else {
                    return Answer { status: 200, headers: Vec::new(), latency };
                };
                let is_stated = !wait.is_zero() && self != Case::FixedWithNoWait;
                let header =
                    is_stated.then(|| ("retry-after", wait.as_secs_f64().ceil().to_string()));
                Answer {
                    status: 429,
                    headers: header.into_iter().collect(),
                    latency: Duration::ZERO,
                }
            },
        );
        hidden.lock().expect("no panic").clone()
    }

    fn directly(self, is_adaptive: bool, seed: u64) -> Hidden {
        let (mut hidden, mut adaptive) = (self.hidden(seed), Adaptive::default());
        let (mut random, mut ready) = (fastrand::Rng::with_seed(seed), CALLERS);
        // Each is a reply and whether it is a throttle, or else a caller that is ready again.
        let mut events = BinaryHeap::<Reverse<(Duration, Option<bool>)>>::new();
        for now in (0..LENGTH.as_millis() as u64).map(millis) {
            while let Some(Reverse((_, reply))) = events.peek().copied().filter(|it| it.0.0 <= now)
            {
                events.pop();
                let Some(is_throttle) = reply else {
                    ready += 1;
                    continue;
                };
                adaptive.note_reply(is_throttle, now);
                let next = now + if is_throttle { AFTER_ERROR } else { Duration::ZERO };
                events.push(Reverse((next + self.rest()(next), None)));
            }
            while ready > 0 && (!is_adaptive || adaptive.take(now).is_ok()) {
                let (latency, wire) = (latency(&mut random), millis(random.u64(2..=10)));
                let is_throttle = hidden.call(now, latency).is_err();
                events.push(Reverse((
                    now + wire + if is_throttle { Duration::ZERO } else { latency },
                    Some(is_throttle),
                )));
                ready -= 1;
            }
        }
        hidden
    }
}
