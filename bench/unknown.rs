//! A run of eager callers on real sockets, against a limit that the policy does not give.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outpace_testkit::{
    Client, Gateway, Hidden, Mock, MockReply, Policy, RedisServer, Wire, millis,
};
use tokio::time::{sleep, timeout};

use crate::adaptive::Adaptive;

pub const CALLERS: usize = 200;
/// An accepted call takes from half of this to one and a half times it.
pub const LATENCY: Duration = Duration::from_millis(200);
/// How long a caller waits after an error.
pub const AFTER_ERROR: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    NoGateway,
    Adaptive,
    Outpace,
    ThreeNodes,
}

/// Adds to a reply what the provider states: the amount, what is left, and the time until it is back.
pub type Stating = fn(MockReply, (f64, f64, Duration)) -> MockReply;

pub struct Unknown<'a> {
    pub hidden: Hidden,
    pub stating: Stating,
    /// The provider's keys in the policy, and the path that is called.
    pub provider: &'a str,
    pub path: &'a str,
    pub length: Duration,
}

/// The seeds of the published figures. The estimator was tuned on seeds under 100.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let first = std::env::var("SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1000);
    first..first + count
}

pub fn latency(random: &mut fastrand::Rng) -> Duration {
    millis(random.u64(100..=300))
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Contender::NoGateway => "no gateway",
            Contender::Adaptive => "adaptive client",
            Contender::Outpace => "Outpace",
            Contender::ThreeNodes => "Outpace, three nodes",
        }
    }
}

impl Unknown<'_> {
    /// Returns what the provider saw.
    pub async fn play(&self, contender: Contender) -> Hidden {
        // The provider's time starts with the first call.
        let shared = Arc::new(Mutex::new((self.hidden.clone(), None, fastrand::Rng::with_seed(1))));
        let (state, stating) = (shared.clone(), self.stating);
        let mock = Mock::start(Wire::Plain, move |_| {
            let (hidden, start, random) = &mut *state.lock().expect("no panic");
            let (now, latency) =
                (start.get_or_insert_with(Instant::now).elapsed(), latency(random));
            let is_accepted = hidden.call(now, latency).is_ok();
            let reply = stating(
                MockReply::status(if is_accepted { 200 } else { 429 }),
                hidden.standing(now),
            );
            async move {
                sleep(if is_accepted { latency } else { Duration::ZERO }).await;
                reply
            }
        });
        let mock = mock.await;
        let policy =
            Policy::api(&mock, self.provider).provider("api", &mock, "queue: { max_wait: 5m }");
        let (mut redis, mut gateways) = (None, Vec::new());
        match contender {
            Contender::Outpace => gateways.push(Gateway::start(&policy).await),
            Contender::ThreeNodes => {
                let policy = policy.sharing(redis.insert(RedisServer::start().await));
                gateways.extend(Gateway::nodes::<3>(&policy).await);
            }
            Contender::NoGateway | Contender::Adaptive => {}
        }
        let mut clients: Vec<_> = gateways.iter().map(Gateway::api).collect();
        clients.extend(clients.is_empty().then(|| Client::direct(&mock)));

        let (start, adaptive) = (Instant::now(), &Mutex::new(Adaptive::default()));
        // Callers take tokens in turn, so that only one of them polls.
        let turn = &tokio::sync::Mutex::new(());
        let take = || adaptive.lock().expect("no panic").take(start.elapsed());
        let callers = clients.iter().cycle().take(CALLERS).map(async |client| {
            loop {
                if contender == Contender::Adaptive {
                    let _turn = turn.lock().await;
                    while let Err(wait) = take() {
                        sleep(wait.min(millis(50))).await;
                    }
                }
                let reply = client.post(self.path, "{}").key("a").attempt().await;
                let is_error = !reply.is_ok_and(|reply| reply.status == 200);
                adaptive.lock().expect("no panic").note_reply(is_error, start.elapsed());
                sleep(if is_error { AFTER_ERROR } else { Duration::ZERO }).await;
            }
        });
        let _: Result<Vec<()>, _> = timeout(self.length + millis(500), join_all(callers)).await;
        join_all(gateways.iter_mut().map(Gateway::kill)).await;
        shared.lock().expect("no panic").0.clone()
    }
}
