//! How nodes share a store.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Name, Partition};

/// `server.store`.
#[derive(Clone, PartialEq)]
pub struct SharedStore {
    /// They may hold a password.
    pub urls: Vec<String>,
    pub password: Option<String>,
    pub ca: Option<PathBuf>,
    pub topology: Topology,
    pub prefix: String,
    pub timeout: Duration,
    /// `on_failure: share`.
    pub shares: bool,
}

#[derive(Clone, PartialEq)]
pub enum Topology {
    Server,
    Sentinel(Sentinel),
    Cluster,
}

#[derive(Clone, PartialEq)]
pub struct Sentinel {
    pub master: String,
    pub password: Option<String>,
}

/// What other nodes need to know of a policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PolicySummary {
    pub revision: Name,
    pub providers: Vec<Partition>,
    /// Each provider, limit and shape.
    pub shapes: BTreeSet<(Partition, Name, i64)>,
}
