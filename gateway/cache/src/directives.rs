//! `Cache-Control`, of requests and of replies (RFC 9111, section 5.2, and RFC 5861).

use std::time::Duration;

use http::{HeaderMap, HeaderName, header};
use serde::{Deserialize, Serialize};

/// The value of a number of seconds that is too large to hold (RFC 9111, section 1.2.2).
pub const FOREVER: Duration = Duration::from_secs(1 << 31);

/// Where a directive is repeated the strictest counts, and an unreadable number is zero.
/// The order of the fields is part of the format of `cache.db`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directives {
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    /// Set by `must-revalidate` and by `proxy-revalidate`.
    pub must_revalidate: bool,
    pub must_understand: bool,
    pub only_if_cached: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub max_stale: Option<Duration>,
    pub min_fresh: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Directives {
    pub fn of_request(headers: &HeaderMap) -> Directives {
        if headers.contains_key(header::CACHE_CONTROL) {
            return Directives::of(headers);
        }
        let mut pragmas = members(headers, header::PRAGMA);
        let no_cache = pragmas.any(|pragma| pragma.eq_ignore_ascii_case(b"no-cache"));
        Directives { no_cache, ..Directives::default() }
    }

    pub fn of(headers: &HeaderMap) -> Directives {
        let mut directives = Directives::default();
        for line in headers.get_all(header::CACHE_CONTROL) {
            for member in split_outside_quotes(line.as_bytes()) {
                let mut halves = member.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
                directives.add(halves.next().unwrap_or_default(), halves.next());
            }
        }
        directives
    }

    /// Whether a request forbids using any stored reply before the provider has validated it.
    pub fn demands_validation(&self) -> bool {
        self.no_cache || self.max_age == Some(Duration::ZERO)
    }

    fn add(&mut self, name: &[u8], value: Option<&[u8]>) {
        let unquoted = value.map(|text| {
            text.strip_prefix(b"\"").and_then(|text| text.strip_suffix(b"\"")).unwrap_or(text)
        });
        let span = unquoted.and_then(seconds).unwrap_or_default();
        let lower = |known: &mut Option<Duration>, span: Duration| {
            *known = Some(known.map_or(span, |known| known.min(span)));
        };
        let mut name = smallvec::SmallVec::<[u8; 32]>::from_slice(name);
        name.make_ascii_lowercase();
        match name.as_slice() {
            b"no-store" => self.no_store = true,
            b"no-cache" => self.no_cache = true,
            b"private" => self.private = true,
            b"must-revalidate" | b"proxy-revalidate" => self.must_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"only-if-cached" => self.only_if_cached = true,
            b"max-age" => lower(&mut self.max_age, span),
            b"s-maxage" => lower(&mut self.s_maxage, span),
            b"max-stale" => lower(&mut self.max_stale, value.map_or(FOREVER, |_| span)),
            b"min-fresh" => self.min_fresh = self.min_fresh.max(Some(span)),
            b"stale-while-revalidate" => lower(&mut self.stale_while_revalidate, span),
            b"stale-if-error" => lower(&mut self.stale_if_error, span),
            _ => {}
        }
    }
}

pub fn seconds(digits: &[u8]) -> Option<Duration> {
    number(digits).map(|count| Duration::from_secs(count).min(FOREVER))
}

/// As [`number`], for a length or a position in a body.
pub fn size(digits: &[u8]) -> Option<usize> {
    number(digits).map(|count| usize::try_from(count).unwrap_or(usize::MAX))
}

/// Parses a number made only of digits. One that is too large becomes `u64::MAX`.
fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
    (!digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
        .then(|| digits.iter().fold(0, add))
}

/// Splits a list at the commas that are not in a quoted string.
pub fn split_outside_quotes(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    let is_separator = move |byte: &u8| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            _ => return *byte == b',' && !quoted,
        }
        false
    };
    line.split(is_separator).map(<[u8]>::trim_ascii)
}

/// The members of a header that is a plain comma-separated list.
pub fn members(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let members = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}
