//! Scopes, and the values that they are made of.

use std::borrow::Cow;
use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::Name;

const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b',').add(b'=').add(b' ');

/// The calls that a budget or a pause applies to: `account=acme,route=search`, or empty for the
/// whole provider.
///
/// A scope is stored and shown, so values that could be secrets enter it only as keyed hashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope(Name);

/// A value that is safe to show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub text: Name,
    /// The policy names this value. The number of such values is bounded, so they are safe as
    /// metric labels.
    pub listed: bool,
}

impl Scope {
    pub const PROVIDER: Scope = Scope(Name::const_new(""));
    /// Shared by all the scopes past `max_scopes`.
    pub const OVERFLOW: Scope = Scope(Name::const_new("overflow"));

    /// `pairs` must come in order of name.
    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Scope {
        let mut text = Name::default();
        for (name, value) in pairs {
            if !text.is_empty() {
                text.push(',');
            }
            text.push_str(name);
            text.push('=');
            text.extend(utf8_percent_encode(value, RESERVED));
        }
        Scope(text)
    }

    /// The inverse of [`Scope::as_str`].
    pub fn from_stored(text: &str) -> Scope {
        Scope(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn account(&self) -> Option<Cow<'_, str>> {
        self.pairs().find(|(name, _)| *name == "account").map(|(_, account)| account)
    }

    /// This scope with `name` set to `value`, or without it.
    pub fn with(&self, name: &str, value: Option<&str>) -> Scope {
        let others = self.pairs().filter(|(own, _)| *own != name);
        let mut pairs: Vec<_> = others.chain(value.map(|value| (name, value.into()))).collect();
        pairs.sort();
        Scope::new(pairs.iter().map(|(name, value)| (*name, value.as_ref())))
    }

    /// Whether this scope has every name and value of `wider`.
    pub fn is_within(&self, wider: &Scope) -> bool {
        wider.pairs().all(|pair| self.pairs().any(|own| own == pair))
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
        let pairs = self.0.split(',').filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name, percent_decode_str(value).decode_utf8_lossy()))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
