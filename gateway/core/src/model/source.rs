//! Where a value is in a message's headers or body.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};

use super::{Capture, FieldValue, Fields, ItemKey, JsonPath, ListItem, Name};

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Header(HeaderName),
    /// The `name=value` members of a header that have one of these names, such as `api-usage` in
    /// `api-usage=18/5000`.
    Member(HeaderName, Vec<Name>),
    /// An item of a header that is a list: its value, or the first of these parameters that it has.
    Item(HeaderName, ItemKey, Vec<Name>),
    Body(JsonPath),
    /// A field of the JSON or the form that is the value at another source.
    Inside(Box<Source>, JsonPath),
    /// A part of each value at another source.
    Captured(Box<Source>, Capture),
    /// The first of these that has a value.
    FirstOf(Vec<Source>),
}

impl Source {
    pub fn in_header(name: HeaderName, item: Option<ItemKey>, members: Vec<Name>) -> Source {
        match item {
            Some(item) => Source::Item(name, item, members),
            None if members.is_empty() => Source::Header(name),
            None => Source::Member(name, members),
        }
    }

    /// Every value at this source. A header may be given more than once.
    pub fn texts_in<'a>(&self, headers: &'a HeaderMap, fields: &'a Fields) -> Vec<Cow<'a, str>> {
        let lines = |name| headers.get_all(name).iter().filter_map(|line| line.to_str().ok());
        match self {
            Source::Header(name) => lines(name).map(|line| line.trim().into()).collect(),
            Source::Member(name, members) => lines(name)
                .flat_map(|line| line.split([',', ';']))
                .filter_map(|pair| pair.split_once('='))
                // The first may follow a scheme, as in `OAuth oauth_token="t"`.
                .filter_map(|(key, value)| Some((key.split_whitespace().next_back()?, value)))
                .filter(|(key, _)| members.iter().any(|it| key.eq_ignore_ascii_case(it)))
                .map(|(_, value)| value.trim().trim_matches('"').into())
                .collect(),
            Source::Item(name, key, members) => ListItem::all(headers, name)
                .enumerate()
                .filter(|(index, item)| key.selects(*index, *item))
                .filter_map(|(_, item)| match members.is_empty() {
                    true => Some(item.value()),
                    false => members.iter().find_map(|member| item.get(member)),
                })
                .map(Cow::from)
                .collect(),
            Source::Body(path) => {
                fields.get(path).iter().filter_map(FieldValue::text).map(Cow::from).collect()
            }
            Source::Inside(source, path) => {
                let outer = source.texts_in(headers, fields);
                outer.iter().flat_map(|text| path.texts_in(text)).map(Cow::from).collect()
            }
            Source::Captured(source, capture) => {
                let whole = source.texts_in(headers, fields);
                whole.iter().filter_map(|text| Some(capture.of(text)?.to_owned().into())).collect()
            }
            Source::FirstOf(sources) => {
                let mut all = sources.iter().map(|source| source.texts_in(headers, fields));
                all.find(|texts| !texts.is_empty()).unwrap_or_default()
            }
        }
    }

    /// The part of a value from this source that may be a number.
    ///
    /// A header is a list whose items have parameters, so `3,120` and `3;w=60` both begin with a 3.
    /// Only a fraction shows that a comma groups thousands, as in `1,200.00`.
    pub fn numeral<'a>(&self, text: &'a str) -> &'a str {
        if !self.is_header_text() {
            return text;
        }
        let item = text.split(';').next().unwrap_or_default();
        let is_grouped = item.split_once('.').is_some_and(|(whole, fraction)| {
            !fraction.contains(',') && whole.split(',').skip(1).all(|group| group.len() == 3)
        });
        let first = if is_grouped { item } else { item.split(',').next().unwrap_or_default() };
        first.trim().trim_matches('"')
    }

    /// Reads `12`, `1.5` and `1,200.00`. A negative number gives `None`, since providers send one
    /// to mean "unknown".
    pub fn parse_number(text: &str) -> Option<f64> {
        let number: f64 = text.trim().replace(',', "").parse().ok()?;
        (number.is_finite() && number >= 0.0).then_some(number)
    }

    /// The field of the body that must have been read.
    pub fn json_path(&self) -> Option<&JsonPath> {
        match self {
            Source::Body(path) => Some(path),
            Source::Captured(source, _) => source.json_path(),
            _ => None,
        }
    }

    pub fn header(&self) -> Option<&HeaderName> {
        match self {
            Source::Header(name) | Source::Member(name, _) | Source::Item(name, ..) => Some(name),
            Source::Inside(source, _) | Source::Captured(source, _) => source.header(),
            Source::FirstOf(sources) => sources.first()?.header(),
            Source::Body(_) => None,
        }
    }

    fn is_header_text(&self) -> bool {
        match self {
            Source::Body(_) | Source::Inside(..) => false,
            Source::Captured(source, _) => source.is_header_text(),
            _ => true,
        }
    }
}
