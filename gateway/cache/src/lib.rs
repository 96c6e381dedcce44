//! Replies kept as RFC 9111 says, each private to the request headers that fetched it.
//! It does no I/O and has no clock: the proxy asks what to do, and reports what came.

mod answer;
mod directives;
mod entry;
mod fetch;
mod flight;
mod key;
mod memory;
mod paging;
mod purge;
mod shard;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http::header::{self, HeaderName};
use http::{HeaderMap, Method, StatusCode, Uri};
use parking_lot::{Mutex, MutexGuard};

pub use answer::Answer;
pub use fetch::{Fetch, Fill, Trouble, Verdict};
pub use flight::{Departure, Followed, Follower};
pub use key::is_incidental;
pub use purge::Purge;
pub use status::{Forward, Status};

use directives::Directives;
use entry::{Entry, Reuse};
use flight::{Flight, Landing};
use key::{Key, Keyer, UrlHash};
use memory::{Charge, Memory};
use outpace_core::model::{CacheRule, Limit, Origin, Priority, Time};
use shard::Shard;

const SHARDS: usize = 16;

pub struct Cache {
    keyer: Keyer,
    memory: Arc<Memory>,
    /// All variants of one URL live in one shard.
    shards: [Mutex<Shard>; SHARDS],
    evictions: AtomicU64,
}

/// A GET or HEAD without a body, as the provider would receive it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub provider: &'a str,
    pub rule: &'a CacheRule,
    pub method: &'a Method,
    pub origin: &'a Origin,
    /// The raw path and query.
    pub target: &'a str,
    pub headers: &'a HeaderMap,
    pub priority: Priority,
    /// When the call reached the gateway.
    pub arrived: Time,
}

/// The head of a provider's reply that is no throttle.
#[derive(Clone, Copy)]
pub struct Received<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    /// No later than when the request left for the provider.
    pub sent: Time,
    pub at: Time,
    /// The headers that these observe describe one moment, and are not kept.
    pub limits: &'a [Arc<Limit>],
}

pub enum Lookup<'c> {
    Hit(Answer),
    /// Answer with this, and start a [`Cache::refresh`] in the background.
    HitAndRefresh(Answer),
    /// An equal call that left after this one came has its reply.
    Shared(Answer),
    /// An equal call is under way.
    Follow(Follower),
    Fetch(Fetch<'c>),
    /// The cache has no part in this call.
    Bypass,
    /// The caller asked for a stored reply or none.
    NotCached,
}

/// Whether a call may wait for an equal one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Share,
    Alone,
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub capacity: u64,
    /// Stored replies, those being filled, and dropped ones still on their way to a caller.
    pub bytes: u64,
    pub entries: u64,
    pub evictions: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Cache {
        Cache {
            keyer: Keyer::new(),
            memory: Memory::new(capacity),
            shards: std::array::from_fn(|_| Mutex::new(Shard::new())),
            evictions: AtomicU64::new(0),
        }
    }

    pub fn lookup(&self, request: &Request<'_>, sharing: Sharing, now: Time) -> Lookup<'_> {
        let wants = Directives::of_request(request.headers);
        let shape = Shape::of(request.headers);
        if wants.no_store || shape.for_the_provider {
            return if wants.only_if_cached { Lookup::NotCached } else { Lookup::Bypass };
        }
        let hit = |entry: &Entry| {
            Answer::new(entry, request, Status::Hit { ttl: entry.ttl(request.rule, now) }, now)
        };
        if request.method == Method::HEAD {
            let (_, found) = self.find(&Request { method: &Method::GET, ..*request }, now);
            let fresh = |entry: &Arc<Entry>| entry.reuse(request.rule, &wants, now) == Reuse::Yes;
            if let Some(entry) = found.entry.filter(fresh) {
                return Lookup::Hit(hit(&entry));
            }
        }

        let (mut shard, mut found) = self.find(request, now);
        if let Some(entry) = &found.entry {
            match entry.reuse(request.rule, &wants, now) {
                // A follower that was slow to look again: the next request has come and gone.
                Reuse::Validate if request.rule.revalidate && entry.sent > request.arrived => {
                    drop(shard);
                    let status = Status::Collapsed(Forward::Stale);
                    return Lookup::Shared(Answer::new(entry, request, status, now));
                }
                Reuse::Validate => found.why = Forward::Stale,
                Reuse::Unwanted => found.why = Forward::Request,
                reuse @ (Reuse::Yes | Reuse::WhileRefreshing) => {
                    let refresh = reuse == Reuse::WhileRefreshing
                        && !wants.only_if_cached
                        && shard.flight(&found.slot).is_none();
                    drop(shard);
                    let lookup = if refresh { Lookup::HitAndRefresh } else { Lookup::Hit };
                    return lookup(hit(entry));
                }
            }
        }
        if wants.only_if_cached {
            return Lookup::NotCached;
        }

        let shareable = match &found.entry {
            Some(entry) => entry.is_shareable(request.rule),
            None => true,
        };
        let shares = sharing == Sharing::Share
            && shareable
            && !shard.is_unshared(&found.slot)
            && !shape.streams
            && (request.rule.revalidate || !wants.demands_validation());
        let ahead = shares.then(|| shard.flight(&found.slot)).flatten();
        if let Some(flight) = ahead.filter(|flight| !flight.is_outranked_by(request.priority)) {
            return Lookup::Follow(Follower::new(flight.clone(), found.why));
        }
        // The reply to a range or to the caller's own condition may be of no use to others.
        let vouches = || found.entry.as_ref().is_some_and(|entry| entry.is_named_by(request));
        let leads = shares && !shape.partial && (!shape.conditional || vouches());
        let flight = leads.then(|| shard.lead(found.slot, request.priority));
        let began = shard.writes();
        drop(shard);
        Lookup::Fetch(Fetch::new(self, request, found, began, flight))
    }

    /// The fetch that renews a stale reply, unless another has taken that on.
    pub fn refresh(&self, request: &Request<'_>, now: Time) -> Option<Fetch<'_>> {
        let (mut shard, found) = self.find(request, now);
        let reuse = found.entry.as_ref()?.reuse(request.rule, &Directives::default(), now);
        if reuse == Reuse::Yes || shard.flight(&found.slot).is_some() {
            return None;
        }
        let (flight, began) = (shard.lead(found.slot, request.priority), shard.writes());
        drop(shard);
        Some(Fetch::new(self, request, Found { why: Forward::Stale, ..found }, began, Some(flight)))
    }

    /// Drops a URL under every variant, and keeps the reads of it now under way from being stored.
    pub fn invalidate(&self, origin: &Origin, target: &str) {
        let url = self.keyer.url(origin, target);
        self.shard(url).invalidate(url);
    }

    /// Invalidates what a write's reply names on the same origin (RFC 9111, section 4.4).
    pub fn invalidate_named(&self, origin: &Origin, target: &str, reply: &HeaderMap) {
        for name in [header::LOCATION, header::CONTENT_LOCATION] {
            let reference = reply.get(name).and_then(|value| value.to_str().ok());
            if let Some(named) = reference.and_then(|text| resolve(origin, target, text)) {
                self.invalidate(origin, &named);
            }
        }
    }

    /// Returns how many replies were dropped. No read now under way is stored.
    pub fn purge(&self, purge: &Purge) -> usize {
        let covers = purge.matcher(&self.keyer);
        self.shards.iter().map(|shard| shard.lock().purge(|entry| covers(&entry.address))).sum()
    }

    pub fn resize(&self, capacity: u64) {
        self.memory.set_capacity(capacity);
        while self.memory.used() > self.memory.capacity() && self.evict() {}
    }

    pub fn usage(&self) -> Usage {
        Usage {
            capacity: self.memory.capacity() as u64,
            bytes: self.memory.used() as u64,
            entries: self.shards.iter().map(|shard| shard.lock().len() as u64).sum(),
            evictions: self.evictions.load(Ordering::Relaxed),
        }
    }

    fn shard(&self, url: UrlHash) -> MutexGuard<'_, Shard> {
        self.shards[url.shard(SHARDS)].lock()
    }

    fn find(&self, request: &Request<'_>, now: Time) -> (MutexGuard<'_, Shard>, Found) {
        let key = self.keyer.key(request);
        let mut shard = self.shard(key.url);
        let mut found =
            Found { key, slot: key, entry: shard.get(&key, now), why: Forward::UriMiss };
        if let Some(first) = found.entry.take_if(|entry| !entry.vary.matches(request.headers)) {
            found.slot = key.beside(&first.vary.select(request.headers));
            found.entry = shard.get(&found.slot, now);
            found.why = Forward::VaryMiss;
        }
        (shard, found)
    }

    /// Makes room for `bytes`. No shard may be locked.
    fn charge(&self, bytes: usize) -> Option<Charge> {
        loop {
            if let Some(charge) = self.memory.charge(bytes) {
                return Some(charge);
            }
            if bytes > self.memory.capacity() || !self.evict() {
                return None;
            }
        }
    }

    /// Drops the reply that was used longest ago, if there is one.
    fn evict(&self) -> bool {
        let aged = self.shards.iter().filter_map(|shard| Some((shard.lock().oldest()?, shard)));
        let Some((_, shard)) = aged.min_by_key(|(used, _)| *used) else {
            return false;
        };
        let evicted = shard.lock().pop_oldest();
        self.evictions.fetch_add(u64::from(evicted.is_some()), Ordering::Relaxed);
        true
    }

    fn land(&self, slot: &Key, flight: &Arc<Flight>, landing: Landing) {
        self.shard(slot.url).forget_flight(slot, flight);
        flight.land(landing);
    }
}

/// What the cache holds for a request.
struct Found {
    key: Key,
    /// Differs from `key` where the reply stored there varies on a header outside the key.
    slot: Key,
    entry: Option<Arc<Entry>>,
    why: Forward,
}

/// What a request's headers ask for, beyond the plain reply.
#[derive(Default)]
struct Shape {
    conditional: bool,
    partial: bool,
    streams: bool,
    for_the_provider: bool,
}

impl Shape {
    fn of(headers: &HeaderMap) -> Shape {
        let mut shape = Shape::default();
        for (name, value) in headers {
            match name.as_str() {
                "if-none-match" | "if-modified-since" => shape.conditional = true,
                "range" if value.as_bytes().starts_with(b"bytes=") => shape.partial = true,
                // Some APIs page through a list with a unit of their own.
                "range" => shape.for_the_provider = true,
                "if-match" | "if-unmodified-since" | "upgrade" => shape.for_the_provider = true,
                "accept" => shape.streams |= entry::is_event_stream(value),
                _ => {}
            }
        }
        shape
    }
}

/// The members of a header that is a plain comma-separated list.
fn members(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let members = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// The path and query that `reference` names, if it is on `origin`.
fn resolve(origin: &Origin, target: &str, reference: &str) -> Option<String> {
    let reference = reference.split('#').next()?;
    let path = target.split('?').next()?;
    let absolute = match reference.split(['/', '?']).next()? {
        "" if reference.starts_with("//") => format!("{}:{reference}", origin.scheme()),
        "" if reference.starts_with('/') => return Some(reference.to_owned()),
        "" => return Some(format!("{path}{reference}")),
        scheme if scheme.ends_with(':') => reference.to_owned(),
        _ => return Some(format!("{}/{reference}", path.rsplit_once('/')?.0)),
    };
    let (named, target) = split_url(&absolute)?;
    (named == *origin).then_some(target)
}

fn split_url(url: &str) -> Option<(Origin, String)> {
    let url: Uri = url.parse().ok()?;
    let tls = match url.scheme_str()? {
        "https" => true,
        "http" => false,
        _ => return None,
    };
    let target = match url.query() {
        Some(query) => format!("{}?{query}", url.path()),
        None => url.path().to_owned(),
    };
    Some((Origin::parse(url.authority()?.as_str(), tls)?, target))
}
