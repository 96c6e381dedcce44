//! A stored reply: whether it may be kept, and for how long it may be used.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::directives::{Directives, FOREVER, seconds};
use super::key::{Vary, is_authenticated};
use super::memory::{Buffer, Charge, allocated};
use super::purge::Address;
use super::shard::SLOT_BYTES;
use super::{Cache, Received, Request, members, paging};
use outpace_core::model::{CacheRule, Limit, Source, Time};

/// What a header's name that is not a standard one allocates, beside its text.
const NAME_BYTES: usize = 32;

pub struct Entry {
    pub status: StatusCode,
    pub headers: Box<[(HeaderName, HeaderValue)]>,
    /// `None` for the reply to a HEAD.
    pub body: Option<Bytes>,
    pub vary: Vary,
    pub address: Address,
    /// When the request left that fetched or last validated it.
    pub sent: Time,
    /// See [`paging`].
    pub full_page: bool,
    freshness: Freshness,
    _charge: Charge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Yes,
    /// Stale, but within the provider's `stale-while-revalidate`.
    WhileRefreshing,
    Validate,
    /// Fresh, but not as fresh as the request demands.
    Unwanted,
}

#[derive(Clone, Copy)]
struct Freshness {
    received: Time,
    /// When its age was zero.
    born: Time,
    /// As the provider stated it.
    lifetime: Option<Duration>,
    directives: Directives,
}

impl Entry {
    /// `None` if the reply may not be kept, would be of no use, or finds no room.
    pub fn new(cache: &Cache, request: &Request<'_>, reply: &Received<'_>) -> Option<Entry> {
        let directives = Directives::of(reply.headers);
        if !is_worth_keeping(request, reply, &directives) {
            return None;
        }
        let vary = Vary::new(reply.headers, request)?;
        let address = Address::new(request, &cache.keyer);

        let hop_by_hop: Vec<_> = members(reply.headers, header::CONNECTION).collect();
        let is_kept = |name: &HeaderName| {
            !hop_by_hop.iter().any(|listed| listed.eq_ignore_ascii_case(name.as_ref()))
                && !is_about_the_transfer(name)
                && !is_about_the_moment(name, reply.limits)
                && (name != header::CONTENT_LENGTH || request.method == Method::HEAD)
        };
        let kept: Vec<_> = reply.headers.iter().filter(|(name, _)| is_kept(name)).collect();
        let names = kept.iter().map(|(name, _)| *name).chain(vary.names());
        let bytes = SLOT_BYTES
            + allocated(size_of::<Entry>() + 2 * size_of::<usize>())
            + allocated((kept.len() + vary.names().len()) * size_of::<(HeaderName, HeaderValue)>())
            + names.map(|name| NAME_BYTES + allocated(name.as_str().len())).sum::<usize>()
            + address.heap_bytes();
        Some(Entry {
            _charge: cache.charge(bytes)?,
            status: reply.status,
            headers: copy_headers(cache, &kept)?,
            body: None,
            vary,
            address,
            sent: reply.sent,
            full_page: false,
            freshness: Freshness::new(reply, directives),
        })
    }

    pub fn header(&self, name: HeaderName) -> Option<&HeaderValue> {
        self.headers.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn date(&self, name: HeaderName) -> Option<Time> {
        date(self.header(name)?)
    }

    pub fn received(&self) -> Time {
        self.freshness.received
    }

    pub fn age(&self, now: Time) -> Duration {
        (now - self.freshness.born).min(FOREVER)
    }

    /// Seconds of freshness left; negative when stale.
    pub fn ttl(&self, rule: &CacheRule, now: Time) -> i64 {
        let micros = self.expiry(rule).micros() - now.micros();
        if micros > 0 { (micros + 999_999) / 1_000_000 } else { (micros / 1_000_000).min(-1) }
    }

    pub fn reuse(&self, rule: &CacheRule, wants: &Directives, now: Time) -> Reuse {
        let stated = &self.freshness.directives;
        if rule.revalidate || stated.no_cache {
            return Reuse::Validate;
        }
        let expiry = self.expiry(rule);
        let unwanted = wants.demands_validation()
            || wants.max_age.is_some_and(|most| self.age(now) > most)
            || wants.min_fresh.is_some_and(|least| now + least > expiry);
        let within = |window| self.may_be_stale() && self.is_within(window, rule, now);
        match (now < expiry, unwanted) {
            (true, false) => Reuse::Yes,
            (true, true) => Reuse::Unwanted,
            (false, false) if within(stated.stale_while_revalidate) => Reuse::WhileRefreshing,
            (false, false) if within(wants.max_stale) => Reuse::Yes,
            (false, _) => Reuse::Validate,
        }
    }

    /// Whether a reply like this one serves the calls that waited for it.
    pub fn is_shareable(&self, rule: &CacheRule) -> bool {
        rule.revalidate || (!self.freshness.directives.no_cache && self.sent < self.expiry(rule))
    }

    pub fn stands_in_for_error(&self, rule: &CacheRule, wants: &Directives, now: Time) -> bool {
        let offered =
            self.freshness.directives.stale_if_error.filter(|_| !wants.demands_validation());
        !rule.revalidate
            && self.may_be_stale()
            && self.is_within(wants.stale_if_error.or(offered), rule, now)
    }

    /// The operator's word outweighs `s-maxage`, which only implies what the other two say.
    pub fn stands_in_for_refusal(&self, rule: &CacheRule, wants: &Directives, now: Time) -> bool {
        let stated = &self.freshness.directives;
        !(stated.no_cache || stated.must_revalidate || wants.demands_validation())
            && wants.max_age.is_none_or(|most| self.age(now) <= most)
            && self.is_within(rule.stale_when_limited, rule, now)
    }

    /// The condition under which a 304 proves this reply current.
    pub fn validator(&self, rule: &CacheRule) -> Option<(HeaderName, &HeaderValue)> {
        let is_next =
            |(name, value): &(_, _)| name == header::LINK && paging::names_next_page(value);
        if self.status != StatusCode::OK || (self.full_page && !self.headers.iter().any(is_next)) {
            return None;
        }
        if let Some(tag) = self.header(header::ETAG) {
            return Some((header::IF_NONE_MATCH, tag));
        }
        // A date cannot tell apart two writes in one second.
        let modified = self.header(header::LAST_MODIFIED)?;
        (!rule.revalidate || self.has_strong_date())
            .then_some((header::IF_MODIFIED_SINCE, modified))
    }

    /// Whether the caller's own condition is the one that we would send.
    pub fn is_named_by(&self, request: &Request<'_>) -> bool {
        self.validator(request.rule).is_some_and(|(name, value)| {
            (name == header::IF_NONE_MATCH || !request.headers.contains_key(header::IF_NONE_MATCH))
                && request.headers.get_all(name).iter().eq([value])
        })
    }

    /// RFC 9110, section 8.8.2.2.
    pub fn has_strong_date(&self) -> bool {
        let served = self.date(header::DATE).unwrap_or(self.sent);
        let modified = self.date(header::LAST_MODIFIED);
        modified.is_some_and(|modified| served - modified >= Duration::from_secs(1))
    }

    /// The stored headers with those of a 304 laid over them (RFC 9111, section 3.2).
    pub fn updated_headers(&self, update: &HeaderMap) -> HeaderMap {
        let describes_stored_bytes = |name: &HeaderName| {
            matches!(
                name.as_str(),
                "content-length"
                    | "content-encoding"
                    | "content-range"
                    | "content-md5"
                    | "content-digest"
                    | "etag"
            )
        };
        let is_new = |name: &HeaderName| update.contains_key(name) && !describes_stored_bytes(name);
        let old = self.headers.iter().map(|(name, value)| (name, value));
        let old = old.filter(|(name, _)| !is_new(name) && *name != header::DATE);
        let mut headers = HeaderMap::new();
        for (name, value) in old.chain(update.iter().filter(|(name, _)| is_new(name))) {
            headers.try_append(name, value.clone()).ok();
        }
        headers
    }

    fn expiry(&self, rule: &CacheRule) -> Time {
        let Freshness { received, born, lifetime, .. } = self.freshness;
        match (lifetime, rule.ttl) {
            (Some(lifetime), _) => born + lifetime,
            (None, Some(ttl)) => received + ttl,
            (None, None) => born,
        }
    }

    fn may_be_stale(&self) -> bool {
        let stated = &self.freshness.directives;
        !(stated.no_cache || stated.must_revalidate || stated.s_maxage.is_some())
    }

    fn is_within(&self, window: Option<Duration>, rule: &CacheRule, now: Time) -> bool {
        window.is_some_and(|window| now < self.expiry(rule) + window)
    }
}

impl Freshness {
    /// RFC 9111, sections 4.2.1 and 4.2.3. What cannot be read makes the reply stale.
    fn new(reply: &Received<'_>, directives: Directives) -> Freshness {
        let only = |name| {
            let mut lines = reply.headers.get_all(name).into_iter();
            lines.next().map(|first| lines.next().is_none().then_some(first))
        };
        let served = reply.headers.get(header::DATE).and_then(date).unwrap_or(reply.at);
        let expires = only(header::EXPIRES)
            .map(|line| line.and_then(date).map_or(Duration::ZERO, |expires| expires - served));
        let mut lifetime = directives.s_maxage.or(directives.max_age).or(expires);
        let age = only(header::AGE).map(|line| seconds(line?.as_bytes().trim_ascii()));
        if age == Some(None) {
            lifetime = lifetime.map(|_| Duration::ZERO);
        }
        // `Date` is rounded down, which alone must not age a reply.
        let apparent_age = (reply.at - served).saturating_sub(Duration::from_secs(1));
        let born = (reply.sent - age.flatten().unwrap_or_default()).min(reply.at - apparent_age);
        Freshness { received: reply.at, born, lifetime, directives }
    }
}

pub fn date(value: &HeaderValue) -> Option<Time> {
    httpdate::parse_http_date(value.to_str().ok()?).ok().map(Time::from)
}

pub fn is_event_stream(media_type: &HeaderValue) -> bool {
    const NAME: &[u8] = b"text/event-stream";
    media_type.as_bytes().get(..NAME.len()).is_some_and(|start| start.eq_ignore_ascii_case(NAME))
}

fn is_worth_keeping(request: &Request<'_>, reply: &Received<'_>, stated: &Directives) -> bool {
    let has = |name| reply.headers.contains_key(name);
    let rule = request.rule;
    let has_validator = || has(header::ETAG) || has(header::LAST_MODIFIED);
    let lifetime = stated.s_maxage.or(stated.max_age);
    let may_be_fresh = match lifetime {
        Some(lifetime) => !lifetime.is_zero(),
        None => has(header::EXPIRES) || (reply.status == StatusCode::OK && rule.ttl.is_some()),
    };
    let stale_use =
        rule.stale_when_limited.or(stated.stale_if_error).or(stated.stale_while_revalidate);
    let useful = (may_be_fresh && !stated.no_cache)
        || (reply.status == StatusCode::OK && (stale_use.is_some() || has_validator()));
    useful
        && !stated.no_store
        // These answer a condition, a range or a rate, none of which is in the key.
        && !matches!(reply.status.as_u16(), ..200 | 206 | 304 | 412 | 416 | 429 | 600..)
        && (!stated.must_understand || reply.status.canonical_reason().is_some())
        && (!stated.private || is_authenticated(request))
        && !has(header::SET_COOKIE)
        && !reply.headers.get(header::CONTENT_TYPE).is_some_and(is_event_stream)
}

fn is_about_the_transfer(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "age"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
    )
}

/// A provider's count of its limits is wrong by the time it would be replayed.
fn is_about_the_moment(name: &HeaderName, limits: &[std::sync::Arc<Limit>]) -> bool {
    const WORDS: [&str; 7] =
        ["ratelimit", "rate-limit", "retry-after", "quota", "call-limit", "limit-info", "-usage"];
    let observed = limits.iter().flat_map(|limit| &limit.observe);
    let mut sources =
        observed.flat_map(|observe| [&observe.count].into_iter().chain(&observe.reset));
    WORDS.iter().any(|word| name.as_str().contains(word))
        || sources.any(|source| {
            matches!(source, Source::Header(known) | Source::Member(known, _) if known == name)
        })
}

/// Values as they arrive are slices of a network buffer, which they would keep alive.
fn copy_headers(
    cache: &Cache,
    headers: &[(&HeaderName, &HeaderValue)],
) -> Option<Box<[(HeaderName, HeaderValue)]>> {
    let length = headers.iter().map(|(_, value)| value.len()).sum();
    let mut block = Buffer::new(length, |bytes| cache.charge(bytes))?;
    for (_, value) in headers {
        block.fill(value.as_bytes());
    }
    let mut block = block.freeze();
    let mut copies = Vec::with_capacity(headers.len());
    for (name, value) in headers {
        let value = HeaderValue::from_maybe_shared(block.split_to(value.len())).ok()?;
        copies.push(((*name).clone(), value));
    }
    Some(copies.into())
}
