//! The keys under which a store keeps spend and pauses.
//!
//! A key is an identity, and a provider's or a limit's name is what people read. The policy makes
//! each key, and nothing else derives one from a name. That is how a renamed provider, limit
//! or account keeps its old key.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Name, Scope};

/// A set of budgets and pauses that are kept together. A call waits in its partition's queues, and
/// on Redis Cluster a partition is one slot. Each provider has one, stored under its first name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition(Name);

/// One scope's spend under one limit.
///
/// The limit's amount is no part of the key. It comes with each claim, so it may differ between
/// scopes and from one call to the next while the spend stays counted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BudgetKey {
    pub partition: Partition,
    pub limit: Name,
    pub scope: Scope,
}

/// A scope that can be paused.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PauseKey {
    pub partition: Partition,
    pub scope: Scope,
}

impl Partition {
    /// That of the top-level limits. It sorts before every provider's.
    pub const SHARED: Partition = Partition(Name::const_new("*limits"));

    /// The name that people see in the place of a provider's, for a top-level limit.
    pub const SHARED_OWNER: &str = "*";
    /// `name` is what the stores keep the partition under.
    pub fn new(name: &str) -> Partition {
        Partition(name.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn budget(&self, limit: &str, scope: Scope) -> BudgetKey {
        BudgetKey { partition: self.clone(), limit: limit.into(), scope }
    }

    pub fn pause(&self, scope: Scope) -> PauseKey {
        PauseKey { partition: self.clone(), scope }
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
