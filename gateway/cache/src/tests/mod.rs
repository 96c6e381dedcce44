//! The cache as the proxy drives it, on a clock that the tests move.

mod bounds;
mod freshness;
mod posts;
mod privacy;
mod replies;
mod sharing;

use std::time::{Duration, UNIX_EPOCH};

use http::{HeaderMap, Method, StatusCode, header};
use outpace_core::model::{CacheRule, Origin, Priority, SecretKeys, Time};

use super::*;

const START: u64 = 1_800_000_000;
const FRESH: &str = "cache-control: max-age=60";

struct Fixture {
    cache: Cache,
}

/// One caller's request. Headers are written `name: value | name: value`.
#[derive(Clone, Debug)]
struct TestCall {
    provider: &'static str,
    rule: CacheRule,
    method: Method,
    origin: Origin,
    target: String,
    headers: HeaderMap,
    body: Option<Digest>,
    priority: Priority,
    /// Seconds from the start.
    at: u64,
}

fn keys() -> SecretKeys {
    SecretKeys::new(b"secret")
}

fn time(seconds: u64) -> Time {
    Time::ZERO + Duration::from_secs(START + seconds)
}

fn http_date(seconds: i64) -> String {
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(START.saturating_add_signed(seconds)))
}

fn headers(text: &str) -> HeaderMap {
    let lines = text.split('|').filter_map(|line| line.split_once(':'));
    lines
        .map(|(name, value)| (name.trim().parse().unwrap(), value.trim().parse().unwrap()))
        .collect()
}

fn get(target: &str) -> TestCall {
    TestCall {
        provider: "crm",
        rule: CacheRule::default(),
        method: Method::GET,
        origin: Origin::parse("api.example", true).unwrap(),
        target: target.into(),
        headers: HeaderMap::new(),
        body: None,
        priority: Priority::Normal,
        at: 0,
    }
}

impl TestCall {
    fn with(&self, text: &str) -> TestCall {
        TestCall { headers: headers(text), ..self.clone() }
    }

    fn at(&self, at: u64) -> TestCall {
        TestCall { at, ..self.clone() }
    }

    fn under(&self, edit: impl FnOnce(&mut CacheRule)) -> TestCall {
        let mut call = self.clone();
        edit(&mut call.rule);
        call
    }

    fn request(&self) -> CacheRequest<'_> {
        CacheRequest {
            credential: None,
            provider: self.provider,
            rule: &self.rule,
            method: &self.method,
            origin: &self.origin,
            target: &self.target,
            headers: &self.headers,
            body: self.body.as_ref(),
            priority: self.priority,
            arrived: time(self.at),
        }
    }

    /// Gives `fetch` a reply at once. Returns the caller's reply if that was a 304 for the stored
    /// reply.
    fn reply(&self, fetch: Fetch<'_>, status: u16, head: &str, body: &[u8]) -> Option<CachedReply> {
        match self.head(fetch, status, head) {
            ReplyAction::Validated(cached) => return Some(cached),
            ReplyAction::Store(mut writer) => {
                body.chunks(1000).for_each(|chunk| writer.push(chunk));
                writer.finish(None, time(self.at));
            }
            ReplyAction::Relay => {}
        }
        None
    }

    fn head<'c>(&self, fetch: Fetch<'c>, status: u16, head: &str) -> ReplyAction<'c> {
        let (status, now) = (StatusCode::from_u16(status).unwrap(), time(self.at));
        let reply =
            ReceivedHead { status, headers: &headers(head), sent: now, received: now, limits: &[] };
        fetch.receive(&self.request(), &reply)
    }
}

impl Fixture {
    fn new() -> Fixture {
        Fixture { cache: Cache::new(1 << 20, &keys(), None) }
    }

    fn holding(call: &TestCall, head: &str, body: &str) -> Fixture {
        let fixture = Fixture::new();
        fixture.store(call, head, body);
        fixture
    }

    fn lookup(&self, call: &TestCall) -> Lookup<'_> {
        self.cache.lookup(&call.request(), Sharing::Share, &[], time(call.at))
    }

    #[track_caller]
    fn fetch(&self, call: &TestCall) -> Fetch<'_> {
        match self.lookup(call) {
            Lookup::Fetch(fetch) => fetch,
            _ => panic!("the call should go to the provider"),
        }
    }

    #[track_caller]
    fn waiter_for(&self, call: &TestCall) -> FetchWaiter {
        match self.lookup(call) {
            Lookup::Wait(waiter) => waiter,
            _ => panic!("the call should wait for another"),
        }
    }

    #[track_caller]
    fn store(&self, call: &TestCall, head: &str, body: &str) {
        call.reply(self.fetch(call), 200, head, body.as_bytes());
    }

    fn hit(&self, call: &TestCall) -> Option<CachedReply> {
        match self.lookup(call) {
            Lookup::Hit(cached) | Lookup::HitAndRefresh(cached) => Some(cached),
            _ => None,
        }
    }

    /// A write to `target`, whose reply has `head`.
    fn write(&self, target: &str, head: &str) {
        for url in self.cache.outdated_by(&get("/").origin, target, Some(&headers(head))) {
            self.cache.invalidate(url);
        }
    }

    fn has(&self, call: &TestCall) -> bool {
        self.hit(call).is_some()
    }
}
