//! Which rows of a list a request wants, and which of those it wants most.

use std::ops::BitOr;
use std::sync::Arc;

use outpace_core::model::Scope;
use outpace_core::policy::Policy;

/// Added to a row's rank for each word that is only a part of a name. It outweighs any other rank.
const INEXACT_RANK: i64 = 1 << 40;

/// A row must match every term.
pub struct Filter {
    policy: Arc<Policy>,
    provider: Option<String>,
    terms: Vec<Term>,
}

enum Term {
    /// In small letters. It may be any part of any name.
    Word(String),
    /// A name such as `account`, and the value that it must have.
    Value(&'static str, String),
}

/// The terms that a row matches, with one bit for each.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Matched {
    found: u32,
    /// Those that match the whole of a name.
    exact: u32,
}

impl Filter {
    pub fn new<'a>(
        policy: &Arc<Policy>,
        provider: Option<&str>,
        words: &[&str],
        values: impl IntoIterator<Item = (&'static str, &'a str)>,
    ) -> Filter {
        let words = words.iter().map(|word| Term::Word(word.to_lowercase()));
        let values = values.into_iter().map(|(name, value)| Term::Value(name, value.into()));
        Filter {
            policy: policy.clone(),
            provider: provider.map(String::from),
            terms: words.chain(values).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.provider.is_none() && !self.has_terms()
    }

    pub fn has_terms(&self) -> bool {
        !self.terms.is_empty()
    }

    pub fn allows(&self, provider: &str) -> bool {
        self.provider.as_ref().is_none_or(|wanted| wanted == provider)
    }

    /// Where a row of `provider` sorts, or `None` if it is not wanted. `matched` is from its other names.
    pub fn rank(&self, provider: &str, matched: Matched) -> Option<i64> {
        let Matched { found, exact } = matched | self.text(provider);
        let is_wanted = self.allows(provider) && found.count_ones() as usize == self.terms.len();
        is_wanted.then(|| i64::from((found & !exact).count_ones()) * INEXACT_RANK)
    }

    /// For text that only words can match, such as a limit's name or a reason.
    pub fn text(&self, text: &str) -> Matched {
        self.value("", text)
    }

    /// For a value that has a name. A word may be written as in `account=acme`.
    pub fn value(&self, name: &str, value: &str) -> Matched {
        if self.terms.is_empty() {
            return Matched::default();
        }
        let small = value.to_lowercase();
        let each = self.terms.iter().enumerate().map(|(bit, term)| {
            let (found, exact) = match term {
                Term::Value(wanted, whole) => {
                    [(*wanted, whole.as_str()) == (name, value); 2].into()
                }
                Term::Word(word) => match word.split_once('=') {
                    Some((wanted, start)) if wanted.eq_ignore_ascii_case(name) => {
                        (small.starts_with(start), small == start)
                    }
                    _ => (small.contains(word), small == *word),
                },
            };
            Matched { found: u32::from(found) << bit, exact: u32::from(exact) << bit }
        });
        each.fold(Matched::default(), Matched::bitor)
    }

    /// A caller is also found by the name of its group.
    pub fn caller(&self, caller: &str) -> Matched {
        let group = self.policy.group_of(caller).map(|group| self.value("group", group));
        self.value("caller", caller) | group.unwrap_or_default()
    }

    pub fn scope(&self, scope: &Scope) -> Matched {
        if self.terms.is_empty() {
            return Matched::default();
        }
        // The whole scope is there for a word with several pairs, both as it is stored and as people read it.
        let decoded = percent_encoding::percent_decode_str(scope.as_str()).decode_utf8_lossy();
        let whole = self.text(scope.as_str()) | self.text(&decoded);
        scope.pairs().fold(whole, |all, (name, value)| {
            all | if name == "caller" { self.caller(&value) } else { self.value(name, &value) }
        })
    }

    /// The term that was given as the parameter `wanted`, if there is one.
    pub fn given(&self, wanted: &str) -> Matched {
        let given = self.terms.iter().find_map(|term| match term {
            Term::Value(name, value) if *name == wanted => Some(self.value(name, value)),
            _ => None,
        });
        given.unwrap_or_default()
    }

    pub fn provider(&self) -> Option<&str> {
        self.provider.as_deref()
    }
}

impl Matched {
    /// Without the terms that match only a part of a name.
    pub fn exact(self) -> Matched {
        Matched { found: self.exact, ..self }
    }

    pub fn is_empty(self) -> bool {
        self.found == 0
    }
}

impl BitOr for Matched {
    type Output = Matched;

    fn bitor(self, other: Matched) -> Matched {
        Matched { found: self.found | other.found, exact: self.exact | other.exact }
    }
}
