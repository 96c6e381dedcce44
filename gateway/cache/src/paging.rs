//! Paged lists whose validator covers only the body, as GitHub's `ETag` does.
//!
//! When an item is added after a full last page, that page's body stays the same and only its
//! `Link` header changes. The provider still answers 304, and the stored `Link` would hide the new
//! page. So a full last page is never validated, but fetched again.

use std::io::{BufReader, Read};

use flate2::read::GzDecoder;
use http::HeaderValue;
use serde::de::IgnoredAny;

const DEFAULT_PAGE_SIZE: usize = 30;
/// A provider may cap `per_page` at one of these, so a page of that length may be full even though
/// the caller asked for more.
const PAGE_SIZE_CAPS: [usize; 2] = [50, 100];
const MAX_DECODED_BYTES: u64 = 16 << 20;

pub fn page_size(target: &str) -> usize {
    let query = target.split_once('?').map_or("", |(_, query)| query);
    let requested = query.rsplit('&').find_map(|pair| pair.strip_prefix("per_page=")?.parse().ok());
    requested.filter(|size| *size > 0).unwrap_or(DEFAULT_PAGE_SIZE)
}

/// Whether `body` may be a JSON array with no room for another item.
pub fn may_be_full(size: usize, encoding: Option<&HeaderValue>, body: &[u8]) -> bool {
    match encoding.map(HeaderValue::as_bytes) {
        None | Some(b"identity") => is_full(size, body),
        Some(b"gzip") => is_full(size, GzDecoder::new(body)),
        Some(_) => true,
    }
}

pub fn names_next_page(link: &HeaderValue) -> bool {
    let parameters = link.to_str().unwrap_or_default().split([';', ',']);
    let mut relations = parameters.filter_map(|parameter| parameter.trim().strip_prefix("rel="));
    relations.any(|names| names.trim_matches('"').split(' ').any(|name| name == "next"))
}

fn is_full(size: usize, body: impl Read) -> bool {
    let body = BufReader::new(body.take(MAX_DECODED_BYTES));
    match serde_json::from_reader::<_, Vec<IgnoredAny>>(body) {
        Ok(items) => items.len() >= size || PAGE_SIZE_CAPS.contains(&items.len()),
        // JSON that is not an array is safe to validate: a list inside an object comes with a
        // total, which the validator covers. A body that was cut short or could not be decoded may
        // be a full page.
        Err(error) => error.is_eof() || error.is_io(),
    }
}
