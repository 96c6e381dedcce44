//! A call on its way to the provider, and what its reply does to the cache.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderValue, Method, StatusCode};
use outpace_core::model::Time;

use crate::directives::{Directives, size};
use crate::disk::SavedEntry;
use crate::entry::{CacheEntry, Units};
use crate::memory::CountedBuffer;
use crate::shared::{AdmittedFlag, SharedFetch, SharedResult};
use crate::status::{CacheStatus, FetchFailure, ForwardReason};
use crate::storage::Found;
use crate::{Cache, CacheRequest, CachedReply, ReceivedHead, events, paging};

/// A body of unknown length is copied in pieces. Each is about as large as the body so far, within
/// these bounds.
const MIN_PIECE: usize = 4 << 10;
const MAX_PIECE: usize = 256 << 10;

/// A call that goes to the provider for a reply that the cache may store. If it is dropped without
/// a result, one of the calls that wait for it fetches in its place.
pub struct Fetch<'c> {
    pub(crate) cache: &'c Cache,
    pub(crate) found: Found,

    /// Set while other calls may wait for this fetch.
    pub(crate) shared: Option<Arc<SharedFetch>>,
}

/// What the proxy is to do with the provider's reply.
pub enum ReplyAction<'c> {
    /// The provider's 304 confirmed the stored reply. Serve this in place of the 304.
    Validated(CachedReply),
    /// Relay the reply, and give each chunk of its body to this writer.
    Store(Box<EntryWriter<'c>>),
    /// Relay the reply, and store nothing.
    Relay,
}

/// Copies a body into the cache while it is relayed. If it is dropped before
/// [`EntryWriter::finish`], nothing is stored.
pub struct EntryWriter<'c> {
    fetch: Fetch<'c>,
    /// `None` once the body has proved too large.
    entry: Option<CacheEntry>,
    pieces: Vec<CountedBuffer>,
    length: usize,
    content_length: Option<usize>,
    is_head: bool,
    /// The list's page size, if the route has `unvalidated_links`. See [`paging`].
    page_size: Option<usize>,
}

impl<'c> Fetch<'c> {
    pub fn reason(&self) -> ForwardReason {
        self.found.reason
    }

    /// The stored reply's validator, to add to the request that goes to the provider. `None` if
    /// there is none, or if the caller sent a condition of its own.
    pub fn condition(&self, request: &CacheRequest<'_>) -> Option<(HeaderName, HeaderValue)> {
        let has = |name| request.headers.contains_key(name);
        let is_conditional = has(header::IF_NONE_MATCH) || has(header::IF_MODIFIED_SINCE);
        let entry =
            self.found.entry.as_ref().filter(|_| !is_conditional && request.body.is_none())?;
        entry.validator(request.rule).map(|(name, value)| (name, value.clone()))
    }

    /// `None` if no other call can wait for this fetch.
    pub fn admitted_flag(&self) -> Option<AdmittedFlag> {
        self.shared.clone().map(AdmittedFlag)
    }

    /// The stale copy, if it may be served in place of `failure`.
    pub fn stale_reply(
        &self,
        request: &CacheRequest<'_>,
        failure: FetchFailure,
        now: Time,
    ) -> Option<CachedReply> {
        let entry = self.found.entry.as_ref().filter(|entry| entry.status.as_u16() < 500)?;
        let (rule, requested) = (request.rule, Directives::of_request(request.headers));
        let (allowed, failure) = match failure {
            FetchFailure::Limited(_) => (entry.may_replace_refusal(rule, &requested, now), failure),
            FetchFailure::Failed(_) => (entry.may_replace_error(rule, &requested, now), failure),
            FetchFailure::Unreachable if entry.may_replace_error(rule, &requested, now) => {
                (true, FetchFailure::Failed(None))
            }
            FetchFailure::Unreachable => {
                (entry.may_replace_no_reply(rule, &requested, now), failure)
            }
        };
        let status = CacheStatus::Stale { ttl: entry.ttl(rule, now), failure };
        let url = self.found.key.url;
        (allowed && !self.cache.shard(url).is_written_since(url, self.found.writes))
            .then(|| entry.reply(request, status, now))
    }

    /// Ends the fetch without a reply for the cache.
    ///
    /// After a refusal or a throttle, one waiter takes over. After a provider's failure all waiters
    /// go at once: if they led one after another, each could take a whole timeout to fail.
    pub fn abandon(mut self, failure: Option<FetchFailure>) {
        if matches!(failure, Some(FetchFailure::Failed(_) | FetchFailure::Unreachable)) {
            self.notify_waiters(SharedResult::Unshared);
        }
    }

    /// Reads the head of the provider's reply. `request` must be the caller's own, without the
    /// header from [`Fetch::condition`].
    pub fn receive(
        mut self,
        request: &CacheRequest<'_>,
        reply: &ReceivedHead<'_>,
    ) -> ReplyAction<'c> {
        // A 304 confirms the stored reply only if its validator was sent, by us or by the caller.
        if reply.status == StatusCode::NOT_MODIFIED
            && let Some(entry) = &self.found.entry
            && (entry.has_validator_of(request) || self.condition(request).is_some())
            && let Some(stored) = self.found.entry.take()
        {
            return ReplyAction::Validated(self.renew(&stored, request, reply));
        }
        let is_head = request.method == Method::HEAD;
        let content_length = match is_head || reply.status == StatusCode::NO_CONTENT {
            true => Some(0),
            false => reply.headers.get(header::CONTENT_LENGTH).and_then(|it| size(it.as_bytes())),
        };
        let fits = content_length.is_none_or(|length| length <= self.cache.memory.max_body());
        if let Some(entry) = fits.then(|| self.new_entry(request, reply)).flatten() {
            if !entry.is_shareable(request.rule) {
                self.notify_waiters(SharedResult::Unshared);
            }
            let page_size =
                request.rule.unvalidated_links.then(|| paging::page_size(request.target));
            return ReplyAction::Store(Box::new(EntryWriter {
                fetch: self,
                entry: Some(entry),
                pieces: Vec::new(),
                length: 0,
                content_length,
                is_head,
                page_size,
            }));
        }
        match reply.status.as_u16() {
            // These answer a range or a condition, so they do not show whether the whole reply
            // could be stored.
            206 | 304 | 412 | 416 => self.notify_waiters(SharedResult::Unshared),
            // An error does not remove the stored reply, which may yet be validated or served
            // stale.
            408 | 429 | 500.. if self.found.entry.is_some() => {
                self.notify_waiters(SharedResult::Unshared)
            }
            _ => self.mark_uncacheable(),
        }
        ReplyAction::Relay
    }

    fn new_entry(&self, request: &CacheRequest<'_>, head: &ReceivedHead<'_>) -> Option<CacheEntry> {
        CacheEntry::new(request, head, &self.cache.hasher, |bytes| self.cache.allocate(bytes))
    }

    /// Updates the stored reply from a 304, and returns it for the caller.
    fn renew(
        &mut self,
        stored: &CacheEntry,
        request: &CacheRequest<'_>,
        update: &ReceivedHead<'_>,
    ) -> CachedReply {
        let headers = stored.updated_headers(update.headers);
        let reply = ReceivedHead { status: stored.status, headers: &headers, ..*update };
        let kept = match self.new_entry(request, &reply) {
            Some(mut entry) => {
                entry.body = stored.body.clone();
                entry.full_page = stored.full_page;

                entry.set_used(stored.used.clone(), |bytes| self.cache.allocate(bytes));
                self.store(entry, update.received)
            }
            None => {
                self.mark_uncacheable();
                false
            }
        };
        // This caller also gets the headers that are not stored, such as the 304's cookies and
        // rate-limit headers.
        let status = CacheStatus::Validated { reason: self.found.reason, stored: kept };
        stored.reply_with(headers, request, status)
    }

    /// Stores `entry` and gives it to the waiters. Returns whether it was stored.
    ///
    /// It is not stored if its URL was written during the fetch. The waiters still get it, since
    /// they all arrived before that write ended.
    fn store(&mut self, entry: CacheEntry, now: Time) -> bool {
        let (entry, key) = (Arc::new(entry), self.found.key);
        let saved = self.cache.has_disk.then(|| SavedEntry::of(&entry)).flatten();
        let mut shard = self.cache.shard(key.url);
        let current = !shard.is_written_since(key.url, self.found.writes);
        if current {
            shard.put(key, entry.clone(), saved, now);
        }
        shard.set_unshared(&self.found.slot, false);
        drop(shard);
        self.notify_waiters(SharedResult::Reply(entry));
        current
    }

    /// For a reply that cannot be stored. The stored one is now out of date and is removed, and
    /// equal calls stop waiting for each other.
    fn mark_uncacheable(&mut self) {
        let slot = &self.found.slot;
        let mut shard = self.cache.shard(slot.url);
        shard.remove(slot);
        shard.set_unshared(slot, true);
        drop(shard);
        self.notify_waiters(SharedResult::Unshared);
    }

    fn notify_waiters(&mut self, result: SharedResult) {
        if let Some(shared) = self.shared.take() {
            self.cache.shard(self.found.slot.url).remove_shared_fetch(&self.found.slot, &shared);
            shared.finish(result);
        }
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        self.notify_waiters(SharedResult::Abandoned);
    }
}

impl EntryWriter<'_> {
    pub fn push(&mut self, chunk: &[u8]) {
        if self.entry.is_some() && self.copy(chunk).is_none() {
            (self.entry, self.pieces) = (None, Vec::new());
            self.fetch.mark_uncacheable();
        }
    }

    /// Stores the reply. Call this only if the body ended normally and did not turn out to be a
    /// throttle.
    pub fn finish(&mut self, used: Option<Units>, now: Time) {
        let whole = self.content_length.is_none_or(|length| length == self.length);
        let Some(mut entry) = self.entry.take().filter(|_| whole) else { return };
        if !self.is_head {
            let Some(body) = self.join() else { return self.fetch.mark_uncacheable() };
            let is_plain = entry.header(header::CONTENT_ENCODING).is_none();
            if entry.is_event_stream() && is_plain && !events::ends_well(&body) {
                return;
            }
            entry.body = Some(body);
        }
        entry.set_used(used, |bytes| self.fetch.cache.allocate(bytes));
        let encoding = entry.header(header::CONTENT_ENCODING);
        entry.full_page = self.page_size.is_some_and(|size| {
            entry.body.as_ref().is_none_or(|body| paging::may_be_full(size, encoding, body))
        });
        self.fetch.store(entry, now);
    }

    fn copy(&mut self, mut chunk: &[u8]) -> Option<()> {
        let cache = self.fetch.cache;
        let most = self.content_length.unwrap_or(cache.memory.max_body());
        self.length = self.length.checked_add(chunk.len()).filter(|length| *length <= most)?;
        while !chunk.is_empty() {
            if self.pieces.last().is_none_or(|piece| piece.spare() == 0) {
                let capacity =
                    self.content_length.unwrap_or(self.length.clamp(MIN_PIECE, MAX_PIECE));
                self.pieces.push(CountedBuffer::new(capacity, |bytes| cache.allocate(bytes))?);
            }
            chunk = self.pieces.last_mut()?.fill(chunk);
        }
        Some(())
    }

    /// The body in one allocation of its exact size.
    fn join(&mut self) -> Option<Bytes> {
        if matches!(self.pieces.as_slice(), [only] if only.spare() == 0) {
            return self.pieces.pop().map(CountedBuffer::freeze);
        }
        let mut body = CountedBuffer::new(self.length, |bytes| self.fetch.cache.allocate(bytes))?;
        for piece in self.pieces.drain(..) {
            body.fill(piece.as_ref());
        }
        Some(body.freeze())
    }
}
