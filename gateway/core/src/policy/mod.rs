//! The policy: YAML turned into checked types, and the matching of requests against them.
//! It reads the policy's own files and nothing else, and has no clock.
//!
//! `read` turns text into the types of `raw`, and `check` turns those into a [`Policy`]. The other
//! modules match requests.

mod call;
mod callers;
mod check;
mod cost;
mod demand;
mod described;
mod error;
mod hosts;
mod limits;
mod load;
mod naming;
mod path;
mod places;
mod provider;
mod raw;
mod read;
mod renames;
mod routes;
mod scopes;
mod sheet;
#[cfg(test)]
mod tests;
mod upstream_proxy;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

pub use call::{Call, Request, RequestBody, fits};
pub use callers::Caller;
pub use demand::{DAY, Demand, Outage, Step, Task};
pub use described::Described;
pub use error::PolicyError;
pub use load::{
    STARTER, load, load_without_secrets, merged_text, preset_names, preset_text, schema,
};
pub use naming::ANY;
pub use path::escapes_root;
pub use provider::{BaseUrl, Deferral, Docs, Provider, Retry, Route};
pub use raw::span as parse_span;
pub use sheet::SheetEntry;
pub use upstream_proxy::UpstreamProxy;

use crate::model::{BudgetKey, Limit, Name, Partition, PolicySummary, SharedStore, hex};

pub struct Policy {
    /// A short hash of the policy's text, before variables are filled in.
    pub revision: Name,
    pub server: Server,
    pub deny_unmatched: bool,
    /// In order of name.
    pub providers: Vec<Arc<Provider>>,
    /// The policy file and every `${file:...}` it reads.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    callers: callers::Callers,
    /// Without `callers`, the names of callers that the policy mentions.
    caller_labels: HashSet<Name>,
    hosts: hosts::HostTable,
}

/// Paths are absolute.
#[derive(Clone, PartialEq)]
pub struct Server {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub admin_token: Option<String>,
    pub admin_read_token: Option<String>,
    /// Empty for anyone.
    pub allow_from: Vec<IpNet>,
    pub allow_private: Vec<IpNet>,
    /// Names by which callers and browsers may address the gateway, in lower case.
    pub names: Vec<Name>,
    pub state_dir: PathBuf,
    pub secret: Option<String>,
    pub ca: Option<CaFiles>,
    pub upstream_ca: Option<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub drain: Duration,
    pub threads: Option<usize>,
    pub cache_size: u64,
    pub max_connections: usize,
    /// `None` for the embedded store.
    pub store: Option<SharedStore>,
}

#[derive(Clone, PartialEq)]
pub struct CaFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub struct HostMatch<'a> {
    pub provider: &'a Arc<Provider>,
    /// The policy names this very host and port, so it may be a private address.
    pub exact: bool,
}

impl Server {
    pub fn admits(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.allow_from.is_empty() || self.allow_from.iter().any(|net| net.contains(&peer))
    }
}

impl Policy {
    /// `host` is normalised, as in an `Origin`.
    pub fn provider_for(&self, host: &str, port: u16, caller: &Caller) -> Option<HostMatch<'_>> {
        let (index, exact) = self.hosts.find(host, port, &caller.name.text)?;
        Some(HostMatch { provider: self.providers.get(index)?, exact })
    }

    /// Whether some provider lists this very host, on any port. `host` is normalised.
    pub fn names_host(&self, host: &str) -> bool {
        self.hosts.names(host)
    }

    pub fn summary(&self) -> PolicySummary {
        let shapes = self.providers.iter().flat_map(|provider| {
            let limits = provider.every_limit();
            limits.map(|limit| (provider.partition.clone(), limit.name.clone(), limit.shape()))
        });
        PolicySummary {
            revision: self.revision.clone(),
            providers: self.providers.iter().map(|provider| provider.partition.clone()).collect(),
            shapes: shapes.collect(),
        }
    }

    /// The provider whose spend and pauses are stored under `partition`.
    pub fn provider_in(&self, partition: &Partition) -> Option<&Arc<Provider>> {
        self.provider(partition.as_str())
    }

    /// The limit that applies to a stored budget, unless the policy no longer has it.
    pub fn limit_of(&self, key: &BudgetKey) -> Option<&Arc<Limit>> {
        self.provider_in(&key.partition)?.limit_for(&key.limit, &key.scope)
    }

    pub fn provider(&self, name: &str) -> Option<&Arc<Provider>> {
        let found = self.providers.binary_search_by(|provider| provider.name.as_str().cmp(name));
        self.providers.get(found.ok()?)
    }
}

/// Twelve hex digits. It has no key, so it is not for secrets.
fn short_hash(text: &str) -> Name {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hex(&digest.as_ref()[..6])
}
