//! Building the reply for one caller from a stored entry: the whole body, a range of it, or a 304.

use std::ops::Range;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use outpace_core::model::Time;

use crate::directives::{size, split_outside_quotes};
use crate::entry::{CacheEntry, Units, date};
use crate::{CacheRequest, CacheStatus};

#[derive(Debug)]
pub struct CachedReply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub cache_status: CacheStatus,
    /// What the call that fetched the reply used.
    pub used: Option<Units>,
}

/// Room for the headers that the gateway adds.
const SPARE_HEADERS: usize = 10;

impl CacheEntry {
    /// This entry as the reply to `request`, with its `Age`.
    pub fn reply(&self, request: &CacheRequest<'_>, status: CacheStatus, now: Time) -> CachedReply {
        let capacity = self.headers.len() + SPARE_HEADERS;
        let mut headers = HeaderMap::try_with_capacity(capacity).unwrap_or_default();
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        headers.insert(header::AGE, self.age(now).as_secs().into());
        self.reply_with(headers, request, status)
    }

    /// As [`CacheEntry::reply`], with `headers` in place of the stored ones.
    pub fn reply_with(
        &self,
        headers: HeaderMap,
        request: &CacheRequest<'_>,
        cache_status: CacheStatus,
    ) -> CachedReply {
        let mut reply = CachedReply {
            status: self.status,
            headers,
            body: Bytes::new(),
            cache_status,
            used: self.used.clone(),
        };
        if self.status.is_success() && is_unchanged(self, request.headers) {
            reply.status = StatusCode::NOT_MODIFIED;
            for name in [header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING] {
                reply.headers.remove(name);
            }
            return reply;
        }
        let body = self.body.as_ref().filter(|_| self.status != StatusCode::NO_CONTENT);
        let Some(body) = body else { return reply };
        if request.method == Method::HEAD {
            reply.headers.insert(header::CONTENT_LENGTH, body.len().into());
            return reply;
        }
        if self.is_event_stream() {
            // A stream has no `Content-Length`.
            reply.body = body.clone();
            return reply;
        }
        let length = body.len();
        let content_range = |text: String| Some((header::CONTENT_RANGE, text.try_into().ok()?));
        match requested_range(self, request.headers, length) {
            None => reply.body = body.clone(),
            Some(range) if range.is_empty() => {
                reply.status = StatusCode::RANGE_NOT_SATISFIABLE;
                reply.headers.clear();
                reply.headers.extend(content_range(format!("bytes */{length}")));
            }
            Some(range) => {
                reply.status = StatusCode::PARTIAL_CONTENT;
                let (first, last) = (range.start, range.end - 1);
                reply.headers.extend(content_range(format!("bytes {first}-{last}/{length}")));
                reply.headers.remove("content-md5");
                reply.headers.remove("content-digest");
                reply.body = body.slice(range);
            }
        }
        reply.headers.insert(header::CONTENT_LENGTH, reply.body.len().into());
        reply
    }
}

/// Whether the caller's `If-None-Match` or `If-Modified-Since` shows that it already has this reply
/// (RFC 9111, section 4.3.2).
fn is_unchanged(entry: &CacheEntry, request: &HeaderMap) -> bool {
    fn opaque(tag: &[u8]) -> &[u8] {
        tag.strip_prefix(b"W/").unwrap_or(tag)
    }
    if request.contains_key(header::IF_NONE_MATCH) {
        let stored = entry.header(header::ETAG).map(|tag| opaque(tag.as_bytes()));
        let lines = request.get_all(header::IF_NONE_MATCH).into_iter();
        let mut tags = lines.flat_map(|line| split_outside_quotes(line.as_bytes()));
        return tags.any(|tag| tag == b"*" || Some(opaque(tag)) == stored);
    }
    request.get(header::IF_MODIFIED_SINCE).and_then(date).is_some_and(|since| {
        let modified = entry.date(header::LAST_MODIFIED).or_else(|| entry.date(header::DATE));
        modified.unwrap_or(entry.freshness.received) <= since
    })
}

/// The range of bytes that the caller asked for, which is empty if it lies past the body's end.
/// `None` means the whole body, which is also a valid reply to several ranges or to one that cannot
/// be parsed (RFC 9110, section 14.2).
fn requested_range(entry: &CacheEntry, request: &HeaderMap, length: usize) -> Option<Range<usize>> {
    let (unit, range) = request.get(header::RANGE)?.to_str().ok()?.split_once('=')?;
    let is_current = |validator: &HeaderValue| match validator.as_bytes() {
        [b'"', ..] => entry.header(header::ETAG) == Some(validator),
        _ => entry.header(header::LAST_MODIFIED) == Some(validator) && entry.has_strong_date(),
    };
    let applies = entry.status == StatusCode::OK
        && length > 0
        && unit.eq_ignore_ascii_case("bytes")
        && request.get(header::IF_RANGE).is_none_or(is_current);
    let position = |text: &str| size(text.as_bytes());
    match range.trim().split_once('-').filter(|_| applies)? {
        ("", suffix) => Some(length.saturating_sub(position(suffix)?)..length),
        (first, "") => Some(position(first)?..length),
        (first, last) => {
            let (first, last) = (position(first)?, position(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(length))
        }
    }
}
