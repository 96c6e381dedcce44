//! The cache as the proxy drives it, on a clock that the tests move.

mod answers;
mod bounds;
mod freshness;
mod privacy;
mod sharing;

use std::time::{Duration, UNIX_EPOCH};

use super::*;

const START: u64 = 1_800_000_000;
const FRESH: &str = "cache-control: max-age=60";

struct Rig {
    cache: Cache,
}

/// One caller's request. Headers are written `name: value | name: value`.
#[derive(Clone, Debug)]
struct Call {
    provider: &'static str,
    rule: CacheRule,
    method: Method,
    origin: Origin,
    target: String,
    headers: HeaderMap,
    priority: Priority,
    /// Seconds from the start.
    at: u64,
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

fn get(target: &str) -> Call {
    Call {
        provider: "crm",
        rule: CacheRule::default(),
        method: Method::GET,
        origin: Origin::parse("api.example", true).unwrap(),
        target: target.into(),
        headers: HeaderMap::new(),
        priority: Priority::Normal,
        at: 0,
    }
}

impl Call {
    fn with(&self, text: &str) -> Call {
        Call { headers: headers(text), ..self.clone() }
    }

    fn at(&self, at: u64) -> Call {
        Call { at, ..self.clone() }
    }

    fn under(&self, edit: impl FnOnce(&mut CacheRule)) -> Call {
        let mut call = self.clone();
        edit(&mut call.rule);
        call
    }

    fn request(&self) -> Request<'_> {
        Request {
            provider: self.provider,
            rule: &self.rule,
            method: &self.method,
            origin: &self.origin,
            target: &self.target,
            headers: &self.headers,
            priority: self.priority,
            arrived: time(self.at),
        }
    }

    /// Gives `fetch` a reply at once. Returns the answer if that was a 304 for the stored reply.
    fn reply(&self, fetch: Fetch<'_>, status: u16, head: &str, body: &[u8]) -> Option<Answer> {
        match self.head(fetch, status, head) {
            Verdict::Validated(answer) => return Some(answer),
            Verdict::Store(mut fill) => {
                body.chunks(1000).for_each(|chunk| fill.push(chunk));
                fill.finish(time(self.at));
            }
            Verdict::Pass => {}
        }
        None
    }

    fn head<'c>(&self, fetch: Fetch<'c>, status: u16, head: &str) -> Verdict<'c> {
        let (status, now) = (StatusCode::from_u16(status).unwrap(), time(self.at));
        let reply = Received { status, headers: &headers(head), sent: now, at: now, limits: &[] };
        fetch.receive(&self.request(), &reply)
    }
}

impl Rig {
    fn new() -> Rig {
        Rig { cache: Cache::new(1 << 20) }
    }

    fn holding(call: &Call, head: &str, body: &str) -> Rig {
        let rig = Rig::new();
        rig.store(call, head, body);
        rig
    }

    fn lookup(&self, call: &Call) -> Lookup<'_> {
        self.cache.lookup(&call.request(), Sharing::Share, time(call.at))
    }

    #[track_caller]
    fn fetch(&self, call: &Call) -> Fetch<'_> {
        match self.lookup(call) {
            Lookup::Fetch(fetch) => fetch,
            _ => panic!("the call should go to the provider"),
        }
    }

    #[track_caller]
    fn follow(&self, call: &Call) -> Follower {
        match self.lookup(call) {
            Lookup::Follow(follower) => follower,
            _ => panic!("the call should follow another"),
        }
    }

    #[track_caller]
    fn store(&self, call: &Call, head: &str, body: &str) {
        call.reply(self.fetch(call), 200, head, body.as_bytes());
    }

    fn hit(&self, call: &Call) -> Option<Answer> {
        match self.lookup(call) {
            Lookup::Hit(answer) | Lookup::HitAndRefresh(answer) => Some(answer),
            _ => None,
        }
    }

    fn has(&self, call: &Call) -> bool {
        self.hit(call).is_some()
    }
}
