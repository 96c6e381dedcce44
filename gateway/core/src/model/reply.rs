//! How a policy points at parts of a provider's reply.

use std::borrow::Cow;

use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Fields, JsonPath, Source};

/// A provider's reply. `fields` has the JSON fields that have been read from its body so far.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub fields: &'a Fields,
}

/// Holds if some value at `source` fits some pattern.
#[derive(Clone, Debug)]
pub struct Condition {
    pub source: Source,
    pub any_of: Vec<Pattern>,
}

/// Text in which `*` stands for anything. Letter case is ignored, unless a method says otherwise.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern(String);

// No doc comments here: they would change the policy's JSON Schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TimeFormat {
    #[default]
    Seconds,
    Milliseconds,
    Minutes,
    // Seconds since 1970.
    Epoch,
    EpochMilliseconds,
    Rfc3339,
    HttpDate,
    // Such as `1m30s` or `6ms`.
    Duration,
}

/// Where a provider states its own count of a limit.
#[derive(Clone, Debug)]
pub struct Observe {
    /// Where the count is. It is what remains, or if `used` is set, what was used (`32` or
    /// `32/40`).
    pub count: Source,
    pub used: bool,
    pub reset: Option<Source>,
    pub format: TimeFormat,
    /// All must hold for the count to be about this limit.
    pub when: Vec<Condition>,
}

impl Source {
    pub fn texts<'a>(&self, reply: Reply<'a>) -> Vec<Cow<'a, str>> {
        self.texts_in(reply.headers, reply.fields)
    }

    /// The first value at this source that is a number.
    pub fn number(&self, reply: Reply<'_>) -> Option<f64> {
        self.texts(reply).iter().find_map(|text| Source::parse_number(self.numeral(text)))
    }
}

impl Condition {
    pub fn holds(&self, reply: Reply<'_>) -> bool {
        let fits = |text: &str| self.any_of.iter().any(|pattern| pattern.fits(text));
        self.source.texts(reply).iter().any(|text| fits(text))
    }
}

impl Observe {
    pub fn json_paths(&self) -> impl Iterator<Item = &JsonPath> {
        let conditions = self.when.iter().map(|condition| &condition.source);
        let sources = [&self.count].into_iter().chain(&self.reset).chain(conditions);
        sources.filter_map(Source::json_path)
    }
}

impl Pattern {
    pub fn new(text: &str) -> Pattern {
        Pattern(text.to_lowercase())
    }

    /// For [`Pattern::fits_with_case`].
    pub fn with_case(text: &str) -> Pattern {
        Pattern(text.into())
    }

    pub fn fits(&self, text: &str) -> bool {
        self.fits_with_case(&text.to_lowercase())
    }

    pub fn fits_with_case(&self, text: &str) -> bool {
        let mut parts = self.0.split('*');
        let Some(mut rest) = parts.next().and_then(|first| text.strip_prefix(first)) else {
            return false;
        };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        for part in parts {
            let Some((_, after)) = rest.split_once(part) else { return false };
            rest = after;
        }
        rest.ends_with(last)
    }
}
