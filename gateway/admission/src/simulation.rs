//! Callers, admission and a provider on a virtual clock, for tests and benchmarks of learning. It does
//! for each reply what the proxy's `settlement` does.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use outpace_clock::Clock;
use outpace_core::budget::{PauseUpdate, Throttle};
use outpace_core::learn::Statement;
use outpace_core::model::{Fields, Origin, Priority, Reply, SecretKeys};
use outpace_core::policy::{self, BodySummary, Call, Policy, Request};
use outpace_core::testing::{START, millis};
use outpace_core::throttle::ThrottleDetector;
use outpace_store::{CurrentLimits, Embedded, Store};
use parking_lot::Mutex;

use crate::admission::Admission;
use crate::wait::WaitOptions;

pub struct Simulation {
    /// The keys of the one provider, in YAML.
    pub provider: String,
    pub callers: usize,
    /// The callers divide themselves among these.
    pub paths: Vec<&'static str>,
    pub length: Duration,
    /// How long a caller rests before a call, given the time since the start.
    pub rest: fn(Duration) -> Duration,
    pub seed: u64,
}

/// What the provider does with a call.
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub latency: Duration,
}

/// Is given the time since the start, and the call's path.
pub trait Provider: FnMut(Duration, &str) -> Answer + Send + 'static {}

impl<F: FnMut(Duration, &str) -> Answer + Send + 'static> Provider for F {}

struct Shared<P> {
    admission: Arc<Admission>,
    clock: Clock,
    provider: Mutex<P>,
    random: Mutex<fastrand::Rng>,
}

impl Simulation {
    /// 200 callers that never rest, for 30 minutes.
    pub fn new(provider: &str, seed: u64) -> Simulation {
        let (provider, length) = (provider.to_owned(), Duration::from_secs(1800));
        Simulation {
            provider,
            callers: 200,
            paths: vec!["/items"],
            length,
            rest: |_| Duration::ZERO,
            seed,
        }
    }

    /// Returns the first path's call, with the limits that it would have at the end.
    #[expect(clippy::expect_used, reason = "for tests")]
    pub fn run(&self, provider: impl Provider) -> Arc<outpace_core::model::BudgetRequest> {
        let text = format!(
            "providers: {{ api: {{ base_url: 'https://api.example', {} }} }}",
            self.provider
        );
        let policy = Arc::new(policy::load_text(&text).expect("a valid policy"));
        let (clock, runtime) = Clock::simulated(START).expect("a runtime");
        runtime.block_on(async {
            let (store, current) = (Embedded::in_memory(clock.clone()), policy.clone());
            store.set_policy(
                policy.summary(),
                CurrentLimits::new(move |key| current.limit_of(key).cloned()),
            );
            let (admission, random) =
                (Admission::new(store, clock.clone()), fastrand::Rng::with_seed(self.seed));
            let shared = Arc::new(Shared {
                admission,
                clock,
                provider: provider.into(),
                random: random.into(),
            });
            let call_to = |path| call_to(&policy, path).expect("a call");
            for path in self.paths.iter().copied().cycle().take(self.callers) {
                let (shared, call, rest) = (shared.clone(), call_to(path), self.rest);
                tokio::spawn(async move {
                    loop {
                        shared.clock.sleep(rest(shared.clock.now() - START)).await;
                        shared.call(&call, path).await;
                    }
                });
            }
            shared.clock.sleep(self.length).await;
            shared.admission.as_known(&call_to(self.paths[0]).budget_request)
        })
    }
}

fn call_to(policy: &Policy, path: &str) -> Option<Call> {
    let (caller, origin) = (&policy.caller(None)?, &Origin::parse("api.example", true)?);
    let (method, headers, priority) = (&Method::GET, &HeaderMap::new(), Priority::Normal);
    let request = Request { method, origin, path, query: None, headers, caller, priority };
    policy
        .providers
        .first()?
        .route(request)
        .call(&BodySummary::default(), &SecretKeys::new(b""))
        .ok()
}

impl<P: Provider> Shared<P> {
    async fn call(&self, call: &Call, path: &str) {
        let (Shared { admission, clock, .. }, provider) = (self, &call.provider);
        let (arrived, max_wait) = (clock.now(), Duration::from_secs(86_400));
        let options = WaitOptions { arrived, max_wait, max_queue: usize::MAX, generation: 0 };
        let Ok(mut permit) = admission.admit(&call.budget_request, options).await else {
            return clock.sleep(millis(1000)).await;
        };
        permit.mark_sent();
        let [there, back] = [(); 2].map(|()| millis(self.random.lock().u64(1..=5)));
        clock.sleep(there).await;
        let answer = (self.provider.lock())(clock.now() - START, path);
        clock.sleep(answer.latency + back).await;

        let headers = answer
            .headers
            .iter()
            .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
        let (status, headers) =
            (StatusCode::from_u16(answer.status).unwrap_or_default(), &headers.collect());
        let reply = Reply { status, headers, fields: Fields::NONE };
        permit.mark_replied(provider.latency_credit);
        for index in 0..call.budget_request.claims.len() {
            let statement =
                Statement::read(&permit.request().claims[index].limit, reply, clock.now());
            permit.note_statement(index, &statement);
        }
        let (throttling, claims) = (&provider.throttling, &call.budget_request.claims[..]);
        let Some(found) =
            (ThrottleDetector { throttling, route: None, claims }).detect(reply, clock.read())
        else {
            return permit.mark_not_throttled(throttling.ramp);
        };
        let (scope, jitter) = (call.scope(&found.pause), self.random.lock().f64());
        let throttle = Throttle {
            wait: found.wait,
            backoff: throttling.backoff,
            exhausted: false,
            hold: false,
            jitter,
        };
        let update = PauseUpdate::Throttle(throttle, permit.take_recovery(&scope));
        let state = admission.update_pause(&provider.partition.pause(scope.clone()), update).await;
        if let Some(pause) = state.ok().and_then(|state| state.pause) {
            permit.mark_throttled(&scope, pause.until - clock.now());
        }
    }
}
