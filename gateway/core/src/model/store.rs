//! The settings of a shared store, and what nodes tell each other of their policies.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amount, Name, Partition};

/// `server.store`.
#[derive(Clone, PartialEq)]
pub struct SharedStore {
    /// A URL may hold a password, which is why this type has no `Debug`.
    pub urls: Vec<String>,
    pub password: Option<String>,
    pub ca: Option<PathBuf>,
    /// The files of a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub topology: Topology,
    pub prefix: String,
    pub timeout: Duration,
    pub on_failure: OnFailure,
    /// How long the others leave a node its share after its last heartbeat.
    pub share_for: Duration,
}

/// What calls get while a node cannot reach the store.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    Share,
    ShareThenRefuse,
    Refuse,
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
    /// The partition, name and [`super::Limit::shape`] of every limit.
    pub shapes: BTreeSet<(Partition, Name, i64)>,
    /// The `refill` and `per` of every bucket, which its shape leaves out. Only this node needs them.
    #[serde(skip)]
    pub refills: BTreeSet<(Partition, Name, (Amount, Duration))>,
}

impl PolicySummary {
    pub fn longest_rate_window(&self) -> Duration {
        let longest = self.shapes.iter().map(|(.., shape)| *shape).max().unwrap_or_default();
        Duration::from_micros(longest.max(0) as u64)
    }
}
