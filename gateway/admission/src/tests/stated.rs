use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::testing::millis;
use outpace_testkit::secs;
use parking_lot::Mutex;

use crate::simulation::{Answer, Simulation};

const OBSERVE: &str = "limit: X-Most, remaining: X-Left, reset: X-Reset";
type Headers = Vec<(&'static str, String)>;

/// When each call reached the provider, and whether it was accepted.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<(Duration, bool)>>>);

impl Log {
    fn answer(&self, now: Duration, is_accepted: bool, headers: Headers) -> Answer {
        self.0.lock().push((now, is_accepted));
        Answer { status: if is_accepted { 200 } else { 429 }, headers, latency: millis(50) }
    }

    fn accepted(&self, from: u64, to: u64) -> usize {
        let span = secs(from)..secs(to);
        self.0.lock().iter().filter(|(at, accepted)| *accepted && span.contains(at)).count()
    }

    fn throttled(&self) -> usize {
        self.0.lock().iter().filter(|(_, accepted)| !accepted).count()
    }
}

/// Allows an amount in any window of `length`.
struct Window {
    length: Duration,
    calls: VecDeque<Duration>,
    log: Log,
}

impl Window {
    fn new(seconds: u64, log: &Log) -> Window {
        Window { length: secs(seconds), calls: VecDeque::new(), log: log.clone() }
    }

    fn call(&mut self, now: Duration, amount: usize) -> Answer {
        self.calls.retain(|at| now - *at < self.length);
        let fits = self.calls.len() < amount;
        self.calls.extend(fits.then_some(now));
        let reset = self.calls[0] + self.length - now;
        let headers = vec![
            ("x-most", amount.to_string()),
            ("x-left", amount.saturating_sub(self.calls.len()).to_string()),
            ("x-reset", format!("{:.3}", reset.as_secs_f64())),
            ("x-policy", format!("\"calls\";q={amount};w={}", self.length.as_secs())),
        ];
        self.log.answer(now, fits, headers)
    }
}

fn simulation(limit: &str) -> Simulation {
    let provider = format!("limits: {{ calls: {{ {limit} }} }}");
    Simulation { length: secs(200), ..Simulation::new(&provider, 1) }
}

/// The provider allows `amount` of the time in any 10 seconds.
fn run(limit: &str, amount: fn(Duration) -> usize) -> Log {
    let log = Log::default();
    let mut window = Window::new(10, &log);
    simulation(limit).run(move |now, _: &str| window.call(now, amount(now)));
    log
}

#[test]
fn a_cold_start_uses_the_amount_and_draws_no_throttle() {
    for limit in [
        format!("rate: auto, per: 10s, observe: {{ {OBSERVE} }}"),
        "rate: auto, per: 10s, observe: { limit: X-Most }".into(),
        "rate: auto, per: 1s, observe: { limit: { header: X-Policy, item: calls, member: q }, \
         window: { header: X-Policy, item: calls, member: w } }"
            .into(),
    ] {
        let log = run(&limit, |_| 50);
        assert_eq!(log.throttled(), 0, "{limit}");
        assert!(log.accepted(0, 200) >= 950, "{} with {limit}", log.accepted(0, 200));
    }
}

#[test]
fn an_amount_that_doubles_is_followed_within_a_window() {
    let limit = format!("rate: auto, per: 10s, observe: {{ {OBSERVE} }}");
    let log = run(&limit, |now| if now < secs(95) { 50 } else { 100 });
    assert_eq!(log.throttled(), 0);
    assert!(log.accepted(100, 200) >= 950, "{}", log.accepted(100, 200));
}

#[test]
fn an_amount_that_halves_throttles_at_most_the_calls_in_flight() {
    let limit = format!("rate: auto, per: 10s, observe: {{ {OBSERVE} }}");
    let log = run(&limit, |now| if now < secs(95) { 100 } else { 50 });
    let late = log.0.lock().iter().filter(|(at, accepted)| *at > secs(105) && !accepted).count();
    assert!(log.throttled() <= 50 && late == 0, "{} throttled, {late} late", log.throttled());
    assert!(log.accepted(110, 200) >= 400, "{}", log.accepted(110, 200));
}

#[test]
fn a_typed_amount_is_a_ceiling_and_so_is_its_window() {
    let window = "window: { header: X-Policy, item: 1, member: w }";
    let log = run(&format!("rate: 20, per: 20s, observe: {{ {OBSERVE}, {window} }}"), |_| 50);
    assert_eq!(log.accepted(0, 200), 200);
}

#[test]
fn a_bucket_takes_its_size_and_its_refill_from_replies() {
    let log = Log::default();
    let (provider, mut level, mut at) = (log.clone(), 60.0, Duration::ZERO);
    let limit = "bucket: auto, per: 1s, observe: { limit: X-Most, refill: X-Refill }";
    simulation(limit).run(move |now: Duration, _: &str| {
        (level, at) = (f64::min(60.0, level + (now - at).as_secs_f64() * 3.0), now);
        let fits = level >= 1.0;
        level -= f64::from(fits);
        provider.answer(now, fits, vec![("x-most", "60".into()), ("x-refill", "3".into())])
    });
    assert_eq!(log.throttled(), 0);
    assert!(log.accepted(0, 1) >= 60 && log.accepted(0, 200) >= 650, "{}", log.accepted(0, 200));
}

#[test]
fn each_pool_has_its_own_amount_and_window() {
    let logs = [Log::default(), Log::default()];
    let mut windows = [Window::new(20, &logs[0]), Window::new(2, &logs[1])];
    let limit = format!("rate: auto, per: 20s, observe: {{ {OBSERVE}, pool: X-Pool }}");
    Simulation { paths: vec!["/a", "/b", "/c"], ..simulation(&limit) }.run(
        move |now, path: &str| {
            let pool = usize::from(path != "/a");
            let mut answer = windows[pool].call(now, [100, 5][pool]);
            answer.headers.push(("x-pool", format!("pool-{pool}")));
            answer
        },
    );
    let [first, second] = logs.map(|log| (log.accepted(0, 200), log.throttled()));
    assert!(first.0 >= 950 && second.0 >= 450, "{first:?} {second:?}");
    assert_eq!((first.1, second.1), (0, 0));
}
