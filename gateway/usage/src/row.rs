//! What the history tells apart, and what it counts.

use outpace_core::model::Name;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// Stands for the names of the rows that there was no room for.
pub const OTHER: Name = Name::const_new("other");

/// The provider and the account are as they are stored. An empty name is one that the call did not have.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RowKey {
    pub provider: Name,
    pub account: Name,
    pub caller: Name,
    pub group: Name,
    pub route: Name,
    /// The shown values, in order of name.
    pub values: Vec<(Name, Name)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Measure {
    /// The calls that ended in this way.
    Outcome(Name),
    /// The calls some of whose units are estimates.
    Estimated,
    /// The calls to a model that has no price.
    Unpriced,
    WaitSeconds,
    Unit(Name),
    /// What was counted under the limit that is stored by this name.
    Spent(Name),
    /// What calls that the cache answered would have used of this unit.
    Saved(Name),
}

pub type Amounts = SmallVec<[(Measure, f64); 3]>;

impl RowKey {
    pub const NAMES: [&str; 5] = ["provider", "account", "caller", "group", "route"];

    /// Empty if the row has no such name.
    pub fn get(&self, name: &str) -> &str {
        match name {
            "provider" => &self.provider,
            "account" => &self.account,
            "caller" => &self.caller,
            "group" => &self.group,
            "route" => &self.route,
            _ => self.values.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value),
        }
    }

    /// The row that takes this one's figures if there is no room for it. It keeps the names that the
    /// policy bounds, and with `keeps_caller` the caller, which a policy without `callers` does not.
    pub(crate) fn overflow(self, keeps_caller: bool) -> RowKey {
        let values = self.values.into_iter().map(|(name, _)| (name, OTHER)).collect();
        RowKey {
            account: OTHER,
            caller: if keeps_caller { self.caller } else { OTHER },
            values,
            ..self
        }
    }
}
