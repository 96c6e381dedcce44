//! A call on its way to the provider, and what its reply does to the cache.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderValue, Method, StatusCode};

use super::directives::{Directives, number};
use super::entry::Entry;
use super::flight::{Departure, Flight, Landing};
use super::memory::Buffer;
use super::{Answer, Cache, Forward, Found, Received, Request, Status, paging};
use outpace_core::model::Time;

/// The least and the most by which a body of unknown length grows.
const PIECE_BYTES: (usize, usize) = (4 << 10, 256 << 10);

/// Dropping it hands the lead to one of its followers.
pub struct Fetch<'c> {
    cache: &'c Cache,
    found: Found,
    /// The shard's count of writes at the lookup.
    began: u64,
    flight: Option<Arc<Flight>>,
    validation: Validation,
}

pub enum Verdict<'c> {
    /// The provider's 304 vouched for the stored reply.
    Validated(Answer),
    /// Relay the reply, and show its body to this.
    Store(Box<Fill<'c>>),
    Pass,
}

/// What a stale copy may stand in for, with the provider's status if it answered.
#[derive(Clone, Copy)]
pub enum Trouble {
    Limited(Option<StatusCode>),
    Failed(Option<StatusCode>),
}

/// A body being copied as it passes. Dropping it stores nothing.
pub struct Fill<'c> {
    fetch: Fetch<'c>,
    /// `None` once the body has proved too large.
    entry: Option<Entry>,
    pieces: Vec<Buffer>,
    length: usize,
    announced: Option<usize>,
    is_head: bool,
    /// Set where a full last page cannot be validated.
    page_size: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Validation {
    None,
    /// We add the stored reply's validator.
    Ours,
    /// The caller sent that very validator.
    Callers,
}

impl<'c> Fetch<'c> {
    pub(super) fn new(
        cache: &'c Cache,
        request: &Request<'_>,
        found: Found,
        began: u64,
        flight: Option<Arc<Flight>>,
    ) -> Fetch<'c> {
        let has = |name| request.headers.contains_key(name);
        let validation = match &found.entry {
            Some(entry) if entry.is_named_by(request) => Validation::Callers,
            Some(_) if has(header::IF_NONE_MATCH) || has(header::IF_MODIFIED_SINCE) => {
                Validation::None
            }
            Some(entry) if entry.validator(request.rule).is_some() => Validation::Ours,
            _ => Validation::None,
        };
        Fetch { cache, found, began, flight, validation }
    }

    pub fn why(&self) -> Forward {
        self.found.why
    }

    /// A header to add to the request while it goes to the provider.
    pub fn condition(&self, request: &Request<'_>) -> Option<(HeaderName, HeaderValue)> {
        let entry = self.found.entry.as_ref().filter(|_| self.validation == Validation::Ours)?;
        entry.validator(request.rule).map(|(name, value)| (name, value.clone()))
    }

    /// `None` unless other calls may follow this one.
    pub fn departure(&self) -> Option<Departure> {
        self.flight.clone().map(Departure)
    }

    /// The stale copy, if it may be served in place of `trouble`.
    pub fn stand_in(&self, request: &Request<'_>, trouble: Trouble, now: Time) -> Option<Answer> {
        let entry = self.found.entry.as_ref().filter(|entry| entry.status.as_u16() < 500)?;
        let (rule, wants) = (request.rule, Directives::of_request(request.headers));
        let ttl = entry.ttl(rule, now);
        let (allowed, status) = match trouble {
            Trouble::Limited(reply) => {
                (entry.stands_in_for_refusal(rule, &wants, now), Status::Limited { ttl, reply })
            }
            Trouble::Failed(reply) => {
                (entry.stands_in_for_error(rule, &wants, now), Status::Failed { ttl, reply })
            }
        };
        let url = self.found.key.url;
        (allowed && !self.cache.shard(url).is_written_since(url, self.began))
            .then(|| Answer::new(entry, request, status, now))
    }

    /// Ends without a reply for the cache. After a failure the followers do not take turns to
    /// lead, since each could take a whole timeout to fail.
    pub fn abandon(mut self, trouble: Option<Trouble>) {
        if matches!(trouble, Some(Trouble::Failed(_))) {
            self.land(Landing::Unshared);
        }
    }

    /// `request` is the caller's own, without [`Fetch::condition`].
    pub fn receive(mut self, request: &Request<'_>, reply: &Received<'_>) -> Verdict<'c> {
        if reply.status == StatusCode::NOT_MODIFIED
            && self.validation != Validation::None
            && let Some(stored) = self.found.entry.take()
        {
            return Verdict::Validated(self.renew(&stored, request, reply));
        }
        let announced = match request.method == Method::HEAD
            || reply.status == StatusCode::NO_CONTENT
        {
            true => Some(0),
            false => {
                reply.headers.get(header::CONTENT_LENGTH).and_then(|text| number(text.as_bytes()))
            }
        };
        let announced = announced.map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let fits = announced.is_none_or(|length| length <= self.cache.memory.max_body());
        if let Some(entry) = fits.then(|| Entry::new(self.cache, request, reply)).flatten() {
            if !entry.is_shareable(request.rule) {
                self.land(Landing::Unshared);
            }
            return Verdict::Store(Box::new(Fill {
                fetch: self,
                entry: Some(entry),
                pieces: Vec::new(),
                length: 0,
                announced,
                is_head: request.method == Method::HEAD,
                page_size: request
                    .rule
                    .unvalidated_links
                    .then(|| paging::page_size(request.target)),
            }));
        }
        match reply.status.as_u16() {
            // These say nothing of what a plain request would get.
            206 | 304 | 412 | 416 => self.land(Landing::Unshared),
            // A stored reply outlives an error, to be validated or to stand in.
            408 | 429 | 500.. if self.found.entry.is_some() => self.land(Landing::Unshared),
            _ => self.give_up(),
        }
        Verdict::Pass
    }

    fn renew(&mut self, stored: &Entry, request: &Request<'_>, update: &Received<'_>) -> Answer {
        let headers = stored.updated_headers(update.headers);
        let reply = Received { status: stored.status, headers: &headers, ..*update };
        let kept = match Entry::new(self.cache, request, &reply) {
            Some(mut entry) => {
                entry.body = stored.body.clone();
                entry.full_page = stored.full_page;
                self.store(entry, update.at)
            }
            None => {
                self.give_up();
                false
            }
        };
        // This caller also gets what is not kept: the 304's cookies and rate-limit headers.
        let status = Status::Validated { why: self.found.why, stored: kept };
        Answer::with_headers(stored, headers, request, status)
    }

    /// After a write the reply still serves the followers, who all came before that write ended.
    fn store(&mut self, entry: Entry, now: Time) -> bool {
        let (entry, key) = (Arc::new(entry), self.found.key);
        let mut shard = self.cache.shard(key.url);
        let current = !shard.is_written_since(key.url, self.began);
        if current {
            shard.put(key, entry.clone(), now);
        }
        shard.set_unshared(&self.found.slot, false);
        drop(shard);
        self.land(Landing::Reply(entry));
        current
    }

    /// The reply cannot be kept: it outdates the stored one, and equal calls stop waiting.
    fn give_up(&mut self) {
        let slot = &self.found.slot;
        let mut shard = self.cache.shard(slot.url);
        shard.remove(slot);
        shard.set_unshared(slot, true);
        drop(shard);
        self.land(Landing::Unshared);
    }

    fn land(&mut self, landing: Landing) {
        if let Some(flight) = self.flight.take() {
            self.cache.land(&self.found.slot, &flight, landing);
        }
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        self.land(Landing::Abandoned);
    }
}

impl Fill<'_> {
    pub fn push(&mut self, chunk: &[u8]) {
        if self.entry.is_some() && self.copy(chunk).is_none() {
            (self.entry, self.pieces) = (None, Vec::new());
            self.fetch.give_up();
        }
    }

    /// The body was whole, and no throttle.
    pub fn finish(&mut self, now: Time) {
        let whole = self.announced.is_none_or(|length| length == self.length);
        let Some(mut entry) = self.entry.take().filter(|_| whole) else {
            return;
        };
        if !self.is_head {
            let Some(body) = self.join() else {
                return self.fetch.give_up();
            };
            entry.body = Some(body);
        }
        let encoding = entry.header(header::CONTENT_ENCODING);
        entry.full_page = self.page_size.is_some_and(|size| {
            entry.body.as_ref().is_none_or(|body| paging::may_be_full(size, encoding, body))
        });
        self.fetch.store(entry, now);
    }

    fn copy(&mut self, mut chunk: &[u8]) -> Option<()> {
        let cache = self.fetch.cache;
        let most = self.announced.unwrap_or(cache.memory.max_body());
        self.length = self.length.checked_add(chunk.len()).filter(|length| *length <= most)?;
        while !chunk.is_empty() {
            if self.pieces.last().is_none_or(|piece| piece.room() == 0) {
                let size =
                    self.announced.unwrap_or(self.length.clamp(PIECE_BYTES.0, PIECE_BYTES.1));
                self.pieces.push(Buffer::new(size, |bytes| cache.charge(bytes))?);
            }
            chunk = self.pieces.last_mut()?.fill(chunk);
        }
        Some(())
    }

    /// The body in one allocation of its exact size.
    fn join(&mut self) -> Option<Bytes> {
        if matches!(self.pieces.as_slice(), [only] if only.room() == 0) {
            return self.pieces.pop().map(Buffer::freeze);
        }
        let mut body = Buffer::new(self.length, |bytes| self.fetch.cache.charge(bytes))?;
        for piece in self.pieces.drain(..) {
            body.fill(piece.as_ref());
        }
        Some(body.freeze())
    }
}
