//! The soak's callers, and what they saw.

use std::time::{Duration, Instant};

use fastrand::Rng;
use outpace_testkit::{Call, Client, Error, Gateway, Reply, Way, millis, secs};
use tokio::time::{sleep, timeout};

use super::providers::{Providers, fault};

pub const KINDS: [Kind; 5] =
    [Kind::Capped, Kind::Windowed, Kind::Moody, Kind::Faulty, Kind::Unlisted];
/// Three times `max_wait`.
const TIMEOUT: Duration = secs(30);

/// Which of the [`Providers`] a caller uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Capped,
    Windowed,
    Moody,
    Faulty,
    Unlisted,
}

#[derive(Default)]
pub struct Seen {
    pub calls: usize,
    pub cache_hits: usize,
    pub waited: usize,
    pub refusals: usize,
    pub hang_ups: usize,
    pub unanswered: usize,
    /// The targets of calls whose refusal said `sent: false`.
    pub said_unsent: Vec<String>,
}

impl Kind {
    pub async fn call_until(
        self,
        end: Instant,
        caller: u64,
        gateway: &Gateway,
        providers: &Providers,
    ) -> Seen {
        let (mut random, mut seen) = (Rng::with_seed(caller), Seen::default());
        let mut client = self.connect(&mut random, gateway, providers);
        while Instant::now() < end {
            sleep(millis(random.u64(..if self == Kind::Unlisted { 1000 } else { 40 }))).await;
            if random.u32(..30) == 0 {
                client = self.connect(&mut random, gateway, providers);
            }
            seen.calls += 1;
            let write = format!("/write/{caller}-{}", seen.calls);
            let (target, call) = self.choose(&mut random, &client, write);
            let hangs_up = self != Kind::Capped && random.u32(..10) == 0;
            let limit = if hangs_up { millis(random.u64(..60)) } else { TIMEOUT };
            match timeout(limit, call.attempt()).await {
                Err(_) if hangs_up => seen.hang_ups += 1,
                result => seen.judge(target, result.unwrap_or_else(|late| Err(late.into()))),
            }
        }
        seen
    }

    fn connect(self, random: &mut Rng, gateway: &Gateway, providers: &Providers) -> Client {
        let way = Way::ALL[random.usize(..Way::ALL.len())];
        let (name, url) = match self {
            Kind::Capped => ("capped", providers.capped.url("")),
            Kind::Windowed => ("windowed", providers.windowed.url("")),
            Kind::Moody => ("moody", providers.moody.url("")),
            Kind::Faulty => ("faulty", providers.faulty.url()),
            Kind::Unlisted => {
                return gateway.client(Way::Tunnel, &providers.unlisted).trusting_mocks();
            }
        };
        if way == Way::BaseUrl { gateway.base_url(name) } else { gateway.proxy(way, &url) }
    }

    fn choose(self, random: &mut Rng, client: &Client, write: String) -> (String, Call) {
        let writes = random.bool();
        let mut target = if writes { write } else { format!("/pages/{}", random.u32(..20)) };
        if self == Kind::Faulty {
            target += &format!("?fault={}", random.u32(..60));
        }
        let call = if writes { client.post(&target, r#"{"most":9}"#) } else { client.get(&target) };
        let call = match (self, random.u32(..4)) {
            (Kind::Windowed, turn) => call.key(["one", "two"][turn as usize % 2]),
            // Accounts and pages that are never seen again must be forgotten.
            (Kind::Moody, 0) => call.key(&random.u64(..).to_string()),
            _ => call,
        };
        let call = call.header("egress-priority", if random.bool() { "normal" } else { "low" });
        (target, if random.u32(..20) == 0 { call.no_wait() } else { call })
    }
}

impl Seen {
    pub fn and(self, other: Seen) -> Seen {
        Seen {
            calls: self.calls + other.calls,
            cache_hits: self.cache_hits + other.cache_hits,
            waited: self.waited + other.waited,
            refusals: self.refusals + other.refusals,
            hang_ups: self.hang_ups + other.hang_ups,
            unanswered: self.unanswered + other.unanswered,
            said_unsent: [self.said_unsent, other.said_unsent].concat(),
        }
    }

    fn judge(&mut self, target: String, result: Result<Reply, Error>) {
        let fault = fault(&target);
        let proper = match &result {
            Ok(reply) if reply.header("proxy-status").is_some() => {
                let problem = reply.json();
                self.refusals += 1;
                self.said_unsent.extend((problem["sent"] == false).then(|| target.clone()));
                problem["reason"].is_string() && (reply.status == 429 || fault.is_some())
            }
            Ok(reply) => {
                let cached = reply.header("cache-status").is_some_and(|it| it.contains("; hit"));
                self.cache_hits += usize::from(cached);
                let timing = reply.header("server-timing").unwrap_or_default();
                let wait = timing
                    .strip_prefix("queue;dur=")
                    .and_then(|it| it.split(';').next()?.parse::<f64>().ok());
                self.waited += usize::from(wait >= Some(100.0));
                fault.is_none() && reply.body.ends_with(b"ok")
            }
            // Once a head is out, breaking off is the only way to say that the provider did.
            Err(error) => {
                fault.is_some_and(|(sent, _)| sent.contains("half")) && error.is::<hyper::Error>()
            }
        };
        if !proper {
            self.unanswered += 1;
            eprintln!("  {target}: {result:?}");
        }
    }
}
