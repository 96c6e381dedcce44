//! Bounding the values of metrics' labels.

use dashmap::DashMap;
use foldhash::fast::RandomState;
use outpace_core::model::{Label, Name};

/// How many values that the policy does not name get a label of their own, for each provider and
/// kind of label.
const UNLISTED_VALUES: usize = 10;
pub const OTHER: &str = "other";

/// Keeps the number of metric series bounded, whatever callers send.
#[derive(Default)]
pub struct Labels {
    admitted: DashMap<(Name, LabelKind), Vec<Name>, RandomState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LabelKind {
    Account,
    Caller,
    Host,
    Scope,
}

impl Labels {
    /// The value to use for `label`: its own text, or [`OTHER`] once too many unlisted values have
    /// been seen.
    pub fn bound<'a>(&self, provider: &Name, kind: LabelKind, label: &'a Label) -> &'a str {
        if label.listed || label.text.is_empty() || self.admit(provider, kind, &label.text) {
            &label.text
        } else {
            OTHER
        }
    }

    /// The unlisted values that have a label of their own.
    pub fn admitted(&self, provider: &Name, kind: LabelKind) -> Vec<Name> {
        let admitted = self.admitted.get(&(provider.clone(), kind));
        admitted.map(|admitted| admitted.clone()).unwrap_or_default()
    }

    fn admit(&self, provider: &Name, kind: LabelKind, value: &Name) -> bool {
        let key = (provider.clone(), kind);
        if let Some(admitted) = self.admitted.get(&key)
            && (admitted.contains(value) || admitted.len() == UNLISTED_VALUES)
        {
            return admitted.contains(value);
        }
        let mut admitted = self.admitted.entry(key).or_default();
        if admitted.len() < UNLISTED_VALUES && !admitted.contains(value) {
            admitted.push(value.clone());
        }
        admitted.contains(value)
    }
}
