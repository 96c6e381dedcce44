//! Reads a header as a list whose items have parameters, such as `"day";q=100;w=86400, "minute";q=10`.
//!
//! Few providers keep to the grammar of structured fields, so a strict parser would not do.

use http::HeaderMap;
use http::header::AsHeaderName;

use super::Name;

#[derive(Clone, Copy)]
pub struct ListItem<'a>(&'a str);

/// Which of a list's items is meant.
#[derive(Clone, Debug, PartialEq)]
pub enum ItemKey {
    Named(Name),
    /// From 0.
    Index(usize),
}

impl<'a> ListItem<'a> {
    /// The items of all the header's lines, in order.
    pub fn all(headers: &'a HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = Self> {
        let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
        lines.flat_map(ListItem::in_line)
    }

    pub fn in_line(line: &'a str) -> impl Iterator<Item = Self> {
        split(line, ',').map(ListItem)
    }

    /// What stands before the parameters. Of `name=value`, it is the value.
    pub fn value(self) -> &'a str {
        self.name_and_value().1
    }

    /// The value of a parameter, or of the item itself if it is `key=value`.
    pub fn get(self, key: &str) -> Option<&'a str> {
        let mut pairs = split(self.0, ';').filter_map(pair);
        Some(pairs.find(|(name, _)| name.eq_ignore_ascii_case(key))?.1)
    }

    fn name_and_value(self) -> (&'a str, &'a str) {
        let first = split(self.0, ';').next().unwrap_or_default();
        pair(first).unwrap_or((bare(first), bare(first)))
    }
}

impl ItemKey {
    pub fn selects(&self, index: usize, item: ListItem<'_>) -> bool {
        match self {
            ItemKey::Named(name) => item.name_and_value().0.eq_ignore_ascii_case(name),
            ItemKey::Index(wanted) => *wanted == index,
        }
    }
}

/// Splits at each `separator` that is not inside quotes.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.split(move |letter| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = is_quoted && letter == '\\' && !is_escaped;
        letter == separator && !is_quoted
    })
}

fn pair(text: &str) -> Option<(&str, &str)> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.contains('"'))?;
    Some((name.trim(), bare(value)))
}

fn bare(text: &str) -> &str {
    text.trim().trim_matches('"')
}
