//! A stored reply: whether it may be kept, and for how long it may be used.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use outpace_core::model::{AmountSources, CacheRule, Limit, Name, Time};
use serde::{Deserialize, Serialize};

use crate::directives::{Directives, FOREVER, members, seconds};
use crate::events::is_event_stream;
use crate::key::{KeyHasher, Vary, is_authenticated};
use crate::memory::{CountedBuffer, CountedBytes, allocated_size};
use crate::purge::EntryUrl;
use crate::{CacheRequest, ReceivedHead, paging};

/// The bytes that a non-standard header name allocates, in addition to its text.
const NAME_BYTES: usize = 32;
/// The bytes that one entry takes in its shard's two indexes, when both have the most spare room.
const INDEX_BYTES: usize = 240;

type Header = (HeaderName, HeaderValue);

/// What a call used, by unit.
pub type Units = Arc<[(Name, f64)]>;

pub struct CacheEntry {
    pub status: StatusCode,
    pub headers: Box<[Header]>,
    /// `None` for the reply to a HEAD.
    pub body: Option<Bytes>,
    pub vary: Vary,
    pub url: EntryUrl,
    /// When the request that fetched or last validated this reply was sent.
    pub sent: Time,
    /// The body may be a page of a list with no room for another item. See [`paging`].
    pub full_page: bool,
    pub freshness: Freshness,
    /// What the call that fetched the reply used, which is what a hit saves.
    pub used: Option<Units>,
    allocation: CountedBytes,
}

/// What an entry knows beside its headers and its body.
pub struct EntryFacts {
    pub status: StatusCode,
    pub vary: Vary,
    pub url: EntryUrl,
    pub sent: Time,
    pub freshness: Freshness,
}

/// Whether a stored reply may be served to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Yes,
    /// Stale, but within the provider's `stale-while-revalidate`.
    WhileRefreshing,
    /// Only if the provider confirms it first.
    Validate,
    /// Fresh, but not as fresh as the request demands.
    NotFreshEnough,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Freshness {
    pub received: Time,
    /// When the provider generated the reply, which is when its age was zero.
    generated: Time,
    /// How long the reply is fresh, if the provider said so.
    lifetime: Option<Duration>,
    directives: Directives,
}

impl CacheEntry {
    /// An entry without its body. `None` if the reply may not be stored, could never be used again,
    /// or does not fit in memory.
    pub fn new(
        request: &CacheRequest<'_>,
        reply: &ReceivedHead<'_>,
        hasher: &KeyHasher,
        allocate: impl Fn(usize) -> Option<CountedBytes>,
    ) -> Option<CacheEntry> {
        let mut directives = Directives::of(reply.headers);
        // Servers put `no-cache` on every event stream, to keep proxies from holding events back.
        directives.no_cache &=
            !reply.headers.get(header::CONTENT_TYPE).is_some_and(is_event_stream);
        if !is_worth_keeping(request, reply, &directives) {
            return None;
        }
        let vary = Vary::new(reply.headers, request)?;
        let url = EntryUrl::new(request, hasher);

        let hop_by_hop: Vec<_> = members(reply.headers, header::CONNECTION).collect();
        let is_kept = |name: &HeaderName| {
            !hop_by_hop.iter().any(|listed| listed.eq_ignore_ascii_case(name.as_ref()))
                && !is_per_transfer(name)
                && !reports_rate_limit(name, reply.limits)
                && (name != header::CONTENT_LENGTH || request.method == Method::HEAD)
        };
        let mut kept: Vec<_> = reply.headers.iter().filter(|(name, _)| is_kept(name)).collect();
        // RFC 9110, section 6.6.1.
        let added_date = (!reply.headers.contains_key(header::DATE))
            .then(|| date_value(reply.received))
            .flatten();
        let name = header::DATE;
        kept.extend(added_date.as_ref().map(|date| (&name, date)));
        let (status, sent, freshness) =
            (reply.status, reply.sent, Freshness::new(reply, directives));
        CacheEntry::of(EntryFacts { status, vary, url, sent, freshness }, &kept, allocate)
    }

    /// An entry without its body. `None` if it does not fit in memory.
    pub fn of(
        EntryFacts { status, vary, url, sent, freshness }: EntryFacts,
        kept: &[(&HeaderName, &HeaderValue)],
        allocate: impl Fn(usize) -> Option<CountedBytes>,
    ) -> Option<CacheEntry> {
        let names = kept.iter().map(|(name, _)| *name).chain(vary.names.iter());
        let bytes = INDEX_BYTES
            + allocated_size(size_of::<CacheEntry>() + 2 * size_of::<usize>())
            + allocated_size((kept.len() + vary.names.len()) * size_of::<Header>())
            + names.map(|name| NAME_BYTES + allocated_size(name.as_str().len())).sum::<usize>()
            + url.heap_bytes();
        Some(CacheEntry {
            allocation: allocate(bytes)?,
            status,
            headers: copy_headers(kept, allocate)?,
            body: None,
            vary,
            url,
            sent,
            full_page: false,
            freshness,
            used: None,
        })
    }

    /// Sets [`CacheEntry::used`], if there is the memory for it.
    pub fn set_used(
        &mut self,
        used: Option<Units>,
        allocate: impl Fn(usize) -> Option<CountedBytes>,
    ) {
        let bytes = |used: &Units| allocated_size(size_of_val(&**used) + 2 * size_of::<usize>());
        if let Some(more) = used.as_ref().map(bytes).and_then(allocate) {
            self.allocation.add(more);
            self.used = used;
        }
    }

    pub fn is_event_stream(&self) -> bool {
        self.header(header::CONTENT_TYPE).is_some_and(is_event_stream)
    }

    pub fn header(&self, name: HeaderName) -> Option<&HeaderValue> {
        self.headers.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn date(&self, name: HeaderName) -> Option<Time> {
        date(self.header(name)?)
    }

    pub fn age(&self, now: Time) -> Duration {
        (now - self.freshness.generated).min(FOREVER)
    }

    /// Seconds of freshness left; negative when stale.
    pub fn ttl(&self, rule: &CacheRule, now: Time) -> i64 {
        let micros = self.expiry(rule).micros() - now.micros();
        if micros > 0 { (micros + 999_999) / 1_000_000 } else { (micros / 1_000_000).min(-1) }
    }

    pub fn reuse(&self, rule: &CacheRule, requested: &Directives, now: Time) -> Reuse {
        let stated = &self.freshness.directives;
        if rule.revalidate || stated.no_cache {
            return Reuse::Validate;
        }
        let expiry = self.expiry(rule);
        let too_old = requested.demands_validation()
            || requested.max_age.is_some_and(|most| self.age(now) > most)
            || requested.min_fresh.is_some_and(|least| now + least > expiry);
        let within = |window| self.may_be_stale() && self.is_within(window, rule, now);
        match (now < expiry, too_old) {
            (true, false) => Reuse::Yes,
            (true, true) => Reuse::NotFreshEnough,
            (false, false) if within(stated.stale_while_revalidate) => Reuse::WhileRefreshing,
            (false, false) if within(requested.max_stale) => Reuse::Yes,
            (false, _) => Reuse::Validate,
        }
    }

    /// Whether a reply like this one can be given to the calls that waited for it. One that is
    /// stale from the start cannot, except under `revalidate`.
    pub fn is_shareable(&self, rule: &CacheRule) -> bool {
        rule.revalidate || (!self.freshness.directives.no_cache && self.sent < self.expiry(rule))
    }

    /// Whether `stale-if-error`, from the caller or the provider, lets this reply be served in
    /// place of an error.
    pub fn may_replace_error(&self, rule: &CacheRule, requested: &Directives, now: Time) -> bool {
        let offered =
            self.freshness.directives.stale_if_error.filter(|_| !requested.demands_validation());
        !rule.revalidate
            && self.may_be_stale()
            && self.is_within(requested.stale_if_error.or(offered), rule, now)
    }

    /// Whether this reply may be served when the provider gives no reply at all (RFC 9111, section
    /// 4.2.4). One that was never fresh may not, and a `stale-if-error` decides by itself.
    pub fn may_replace_no_reply(
        &self,
        rule: &CacheRule,
        requested: &Directives,
        now: Time,
    ) -> bool {
        !rule.revalidate
            && self.may_be_stale()
            && self.expiry(rule) > self.freshness.generated
            && requested.stale_if_error.or(self.freshness.directives.stale_if_error).is_none()
            && !requested.demands_validation()
            && requested.min_fresh.or(requested.max_stale).is_none()
            && requested.max_age.is_none_or(|most| self.age(now) <= most)
            && self.is_within(Some(rule.unreachable_window()), rule, now)
    }

    /// Whether `stale_when_limited` lets this reply be served in place of a refusal or a throttle.
    ///
    /// `no-cache` and `must-revalidate` forbid that outright. `s-maxage` only implies it, so the
    /// operator's setting overrides `s-maxage`.
    pub fn may_replace_refusal(&self, rule: &CacheRule, requested: &Directives, now: Time) -> bool {
        let stated = &self.freshness.directives;
        !(stated.no_cache || stated.must_revalidate || requested.demands_validation())
            && requested.max_age.is_none_or(|most| self.age(now) <= most)
            && self.is_within(rule.stale_when_limited, rule, now)
    }

    /// The conditional header to send, so that a 304 proves this reply to be current. `None` if
    /// there is no such header, as for the full last page of a list (see [`paging`]).
    pub fn validator(&self, rule: &CacheRule) -> Option<(HeaderName, &HeaderValue)> {
        let is_next =
            |(name, value): &(_, _)| name == header::LINK && paging::names_next_page(value);
        if self.status != StatusCode::OK || (self.full_page && !self.headers.iter().any(is_next)) {
            return None;
        }
        if let Some(tag) = self.header(header::ETAG) {
            return Some((header::IF_NONE_MATCH, tag));
        }
        // A date cannot tell apart two writes in one second, and `revalidate` promises to see every
        // write.
        let modified = self.header(header::LAST_MODIFIED)?;
        (!rule.revalidate || self.has_strong_date())
            .then_some((header::IF_MODIFIED_SINCE, modified))
    }

    /// Whether the caller's own condition is the one that we would send.
    pub fn has_validator_of(&self, request: &CacheRequest<'_>) -> bool {
        self.validator(request.rule).is_some_and(|(name, value)| {
            (name == header::IF_NONE_MATCH || !request.headers.contains_key(header::IF_NONE_MATCH))
                && request.headers.get_all(name).iter().eq([value])
        })
    }

    /// Whether `Last-Modified` is a strong validator: at least a second before the reply's `Date`
    /// (RFC 9110, section 8.8.2.2).
    pub fn has_strong_date(&self) -> bool {
        let served = self.date(header::DATE).unwrap_or(self.sent);
        let modified = self.date(header::LAST_MODIFIED);
        modified.is_some_and(|modified| served - modified >= Duration::from_secs(1))
    }

    /// The stored headers with those of a 304 laid over them (RFC 9111, section 3.2).
    pub fn updated_headers(&self, update: &HeaderMap) -> HeaderMap {
        let describes_stored_bytes = |name: &HeaderName| {
            let content = name.as_str().strip_prefix("content-");
            matches!(content, Some("length" | "encoding" | "range" | "md5" | "digest"))
                || name == header::ETAG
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
        let Freshness { received, generated, lifetime, .. } = self.freshness;
        match (lifetime, rule.ttl) {
            (Some(lifetime), _) => generated + lifetime,
            (None, Some(ttl)) => received + ttl,
            (None, None) => generated,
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
    /// Follows RFC 9111, sections 4.2.1, 4.2.3 and 5.1. An `Expires` that is repeated or cannot be
    /// parsed makes the reply stale. Of several values of `Age` the first counts, if it is a number.
    fn new(reply: &ReceivedHead<'_>, directives: Directives) -> Freshness {
        let served = reply.headers.get(header::DATE).and_then(date).unwrap_or(reply.received);
        let mut lines = reply.headers.get_all(header::EXPIRES).into_iter();
        let expires = lines.next().map(|first| {
            let expires = date(first).filter(|_| lines.next().is_none());
            expires.map_or(Duration::ZERO, |expires| expires - served)
        });
        let lifetime = directives.s_maxage.or(directives.max_age).or(expires);
        let age = members(reply.headers, header::AGE).next().and_then(seconds);
        // `Date` is rounded down to a whole second, so one second of difference is not age.
        let apparent_age = (reply.received - served).saturating_sub(Duration::from_secs(1));
        let generated = (reply.sent - age.unwrap_or_default()).min(reply.received - apparent_age);
        Freshness { received: reply.received, generated, lifetime, directives }
    }
}

pub fn date(value: &HeaderValue) -> Option<Time> {
    httpdate::parse_http_date(value.to_str().ok()?).ok().map(Time::from)
}

fn date_value(time: Time) -> Option<HeaderValue> {
    httpdate::fmt_http_date(UNIX_EPOCH + (time - Time::ZERO)).try_into().ok()
}

fn is_worth_keeping(
    request: &CacheRequest<'_>,
    reply: &ReceivedHead<'_>,
    stated: &Directives,
) -> bool {
    let has = |name| reply.headers.contains_key(name);
    let rule = request.rule;
    let is_post = request.body.is_some();
    let has_validator = || !is_post && (has(header::ETAG) || has(header::LAST_MODIFIED));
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
        // 206, 304, 412 and 416 depend on a range or a condition, and 429 on the rate of calls.
        // None of those is in the key, so the reply would be wrong for the next call.
        && !matches!(reply.status.as_u16(), ..200 | 206 | 304 | 412 | 416 | 429 | 600..)
        && (!stated.must_understand || reply.status.canonical_reason().is_some())
        && (!stated.private || is_authenticated(request))
        && !has(header::SET_COOKIE)
        && (is_post || !reply.headers.get(header::CONTENT_TYPE).is_some_and(is_event_stream))
}

fn is_per_transfer(name: &HeaderName) -> bool {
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

/// Whether a header holds the provider's count of its limits, which would be out of date when the
/// stored reply is served.
fn reports_rate_limit(name: &HeaderName, limits: &[Arc<Limit>]) -> bool {
    const WORDS: [&str; 7] =
        ["ratelimit", "rate-limit", "retry-after", "quota", "call-limit", "limit-info", "-usage"];
    let observed = limits.iter().flat_map(|limit| &limit.observe);
    let counts = observed.flat_map(|observe| [&observe.count].into_iter().chain(&observe.reset));
    let amounts = limits.iter().filter_map(|limit| limit.amount_sources());
    let mut sources = counts.chain(amounts.flat_map(AmountSources::stated));
    WORDS.iter().any(|word| name.as_str().contains(word))
        || sources.any(|source| source.header() == Some(name))
}

/// Copies the values into one buffer. They arrive as slices of a network buffer, and storing them
/// as they are would keep that whole buffer in memory.
fn copy_headers(
    headers: &[(&HeaderName, &HeaderValue)],
    allocate: impl Fn(usize) -> Option<CountedBytes>,
) -> Option<Box<[Header]>> {
    let length = headers.iter().map(|(_, value)| value.len()).sum();
    let mut block = CountedBuffer::new(length, allocate)?;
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
