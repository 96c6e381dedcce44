//! How a policy points at parts of a provider's reply.

use http::{HeaderMap, HeaderName, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Capture, FieldValue, Fields, ItemKey, JsonPath, ListItem, Name};

/// A provider's reply. `fields` has the JSON fields that have been read from its body so far.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub fields: &'a Fields,
}

/// Where in a reply a value is read from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Header(HeaderName),
    /// The `name=value` members of a header that have one of these names, such as `api-usage` in
    /// `api-usage=18/5000`.
    Member(HeaderName, Vec<Name>),
    /// An item of a header that is a list: its value, or the first of these parameters that it has.
    Item(HeaderName, ItemKey, Vec<Name>),
    Json(JsonPath),
    /// A part of each value at another source.
    Captured(Box<Source>, Capture),
}

/// Holds if some value at `source` fits some pattern.
#[derive(Clone, Debug)]
pub struct Condition {
    pub source: Source,
    pub any_of: Vec<Pattern>,
}

/// Text in which `*` stands for anything. Letter case is ignored.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern(String);

// No doc comments here: they would change the policy's JSON Schema.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TimeFormat {
    #[default]
    Seconds,
    Milliseconds,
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
    /// Every value that `reply` has at this source. A header may be given more than once.
    pub fn texts<'a>(&self, reply: Reply<'a>) -> Vec<&'a str> {
        let lines = |name| reply.headers.get_all(name).iter().filter_map(|line| line.to_str().ok());
        match self {
            Source::Header(name) => lines(name).map(str::trim).collect(),
            Source::Member(name, members) => lines(name)
                .flat_map(|line| line.split([',', ';']))
                .filter_map(|pair| pair.split_once('='))
                .filter(|(key, _)| members.iter().any(|it| key.trim().eq_ignore_ascii_case(it)))
                .map(|(_, value)| value.trim())
                .collect(),
            Source::Item(name, key, members) => ListItem::all(reply.headers, name)
                .enumerate()
                .filter(|(index, item)| key.selects(*index, *item))
                .filter_map(|(_, item)| match members.is_empty() {
                    true => Some(item.value()),
                    false => members.iter().find_map(|member| item.get(member)),
                })
                .collect(),
            Source::Captured(source, capture) => {
                source.texts(reply).into_iter().filter_map(|text| capture.of(text)).collect()
            }
            Source::Json(path) => {
                reply.fields.get(path).iter().filter_map(FieldValue::text).collect()
            }
        }
    }

    /// The first value at this source that is a number.
    pub fn number(&self, reply: Reply<'_>) -> Option<f64> {
        self.texts(reply).into_iter().find_map(Source::parse_number)
    }

    /// Reads `12`, `1.5` and `1,200.00`. A negative number gives `None`, since providers send one
    /// to mean "unknown".
    pub fn parse_number(text: &str) -> Option<f64> {
        let number: f64 = text.trim().replace(',', "").parse().ok()?;
        (number.is_finite() && number >= 0.0).then_some(number)
    }

    pub fn json_path(&self) -> Option<&JsonPath> {
        match self {
            Source::Json(path) => Some(path),
            Source::Captured(source, _) => source.json_path(),
            Source::Header(_) | Source::Member(..) | Source::Item(..) => None,
        }
    }

    pub fn header(&self) -> Option<&HeaderName> {
        match self {
            Source::Header(name) | Source::Member(name, _) | Source::Item(name, ..) => Some(name),
            Source::Captured(source, _) => source.header(),
            Source::Json(_) => None,
        }
    }
}

impl Condition {
    pub fn holds(&self, reply: Reply<'_>) -> bool {
        let fits = |text: &str| self.any_of.iter().any(|pattern| pattern.fits(text));
        self.source.texts(reply).into_iter().any(fits)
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

    pub fn fits(&self, text: &str) -> bool {
        let text = text.to_lowercase();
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
