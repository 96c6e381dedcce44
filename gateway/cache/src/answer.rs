//! A stored reply as one caller asked for it: whole, in part, or as a 304.

use std::ops::Range;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::directives::{number, split_outside_quotes};
use super::entry::{Entry, date};
use super::{Request, Status};
use outpace_core::model::Time;

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub cache_status: Status,
}

/// Room for the headers that the gateway adds.
const SPARE_HEADERS: usize = 10;

impl Answer {
    pub(super) fn new(entry: &Entry, request: &Request<'_>, status: Status, now: Time) -> Answer {
        let capacity = entry.headers.len() + SPARE_HEADERS;
        let mut headers = HeaderMap::try_with_capacity(capacity).unwrap_or_default();
        for (name, value) in &entry.headers {
            headers.append(name, value.clone());
        }
        headers.insert(header::AGE, entry.age(now).as_secs().into());
        Answer::with_headers(entry, headers, request, status)
    }

    pub(super) fn with_headers(
        entry: &Entry,
        headers: HeaderMap,
        request: &Request<'_>,
        cache_status: Status,
    ) -> Answer {
        let mut answer = Answer { status: entry.status, headers, body: Bytes::new(), cache_status };
        if entry.status.is_success() && is_unchanged(entry, request.headers) {
            answer.status = StatusCode::NOT_MODIFIED;
            for name in [header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING] {
                answer.headers.remove(name);
            }
            return answer;
        }
        let Some(body) = entry.body.as_ref().filter(|_| entry.status != StatusCode::NO_CONTENT)
        else {
            return answer;
        };
        if request.method == Method::HEAD {
            answer.headers.insert(header::CONTENT_LENGTH, body.len().into());
            return answer;
        }
        let length = body.len();
        match asked_range(entry, request.headers, length) {
            None => answer.body = body.clone(),
            Some(range) if range.is_empty() => {
                answer.status = StatusCode::RANGE_NOT_SATISFIABLE;
                answer.headers.clear();
                answer.set(header::CONTENT_RANGE, format!("bytes */{length}"));
            }
            Some(range) => {
                answer.status = StatusCode::PARTIAL_CONTENT;
                let (first, last) = (range.start, range.end - 1);
                answer.set(header::CONTENT_RANGE, format!("bytes {first}-{last}/{length}"));
                answer.headers.remove("content-md5");
                answer.headers.remove("content-digest");
                answer.body = body.slice(range);
            }
        }
        answer.headers.insert(header::CONTENT_LENGTH, answer.body.len().into());
        answer
    }

    fn set(&mut self, name: HeaderName, text: String) {
        self.headers.extend(HeaderValue::try_from(text).map(|value| (name, value)));
    }
}

/// RFC 9111, section 4.3.2.
fn is_unchanged(entry: &Entry, request: &HeaderMap) -> bool {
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
        modified.unwrap_or(entry.received()) <= since
    })
}

/// One range of bytes, which is empty if it lies past the end. For several, or one that cannot be
/// read, the whole reply is a valid answer (RFC 9110, section 14.2).
fn asked_range(entry: &Entry, request: &HeaderMap, length: usize) -> Option<Range<usize>> {
    let (unit, range) = request.get(header::RANGE)?.to_str().ok()?.split_once('=')?;
    let is_current = |validator: &HeaderValue| match validator.as_bytes() {
        [b'"', ..] => entry.header(header::ETAG) == Some(validator),
        _ => entry.header(header::LAST_MODIFIED) == Some(validator) && entry.has_strong_date(),
    };
    let applies = entry.status == StatusCode::OK
        && length > 0
        && unit.eq_ignore_ascii_case("bytes")
        && request.get(header::IF_RANGE).is_none_or(is_current);
    let position =
        |text: &str| Some(usize::try_from(number(text.as_bytes())?).unwrap_or(usize::MAX));
    match range.trim().split_once('-').filter(|_| applies)? {
        ("", suffix) => Some(length.saturating_sub(position(suffix)?)..length),
        (first, "") => Some(position(first)?..length),
        (first, last) => {
            let (first, last) = (position(first)?, position(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(length))
        }
    }
}
