//! The policy as it is written. The doc comments here become the JSON Schema's descriptions.

mod containers;
mod credential;
mod limit;
mod provider;
mod refusal;
mod scalar;
mod store;
mod throttle;
mod usage;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::{Mode, Priority};

pub use containers::*;
pub use credential::*;
pub use limit::*;
pub use provider::*;
pub use refusal::*;
pub use scalar::*;
pub use store::*;
pub use throttle::*;
pub use usage::*;

/// An Outpace policy.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The version of the policy language: 1.
    pub version: Option<Count>,
    pub server: Server,
    /// The mode of each provider that has none of its own. Default: enforce.
    pub mode: Option<Mode>,
    /// What happens to calls to hosts of no provider. Default: pass.
    pub unmatched: Option<Unmatched>,
    /// Who may call. With these, every call needs a caller's name and password.
    pub callers: Named<Caller>,
    /// Limits over several providers together.
    pub limits: Named<Limit>,
    /// The APIs whose limits are kept.
    pub providers: Named<Provider>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unmatched {
    Pass,
    Deny,
}

/// The gateway's own settings. Paths are relative to the policy's file.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    /// Where callers connect. Default: 127.0.0.1:8080.
    pub listen: Option<Address>,
    /// The admin port. Default: 127.0.0.1:8081.
    pub admin: Option<Address>,
    /// The admin port's bearer token. Required unless that port is on loopback.
    pub admin_token: Option<Secret>,
    /// A second token, which only reads.
    pub admin_read_token: Option<Secret>,
    /// Who may connect. Default: anyone who can reach the port.
    pub allow_from: Option<List<Network>>,
    /// Private destinations that hosts not named exactly may resolve to.
    pub allow_private: List<Network>,
    /// Host names by which the gateway itself is addressed.
    pub names: List<Text>,
    /// Default: .outpace.
    pub state_dir: Option<Text>,
    /// Keys the hashes and the encryption. In a list, the first is for new data, and the others open
    /// old data. Default: made in state_dir.
    pub secret: Option<List<Secret>>,
    /// The certificate of both ports. Default: they speak plain HTTP.
    pub tls: Option<KeyPair>,
    /// The CA that signs certificates for providers' hosts. Default: made in state_dir.
    pub ca: Option<KeyPair>,
    /// A PEM file of roots, added to the system's.
    pub upstream_ca: Option<Text>,
    /// A proxy through which the gateway itself goes out: its URL, or url and except.
    pub upstream_proxy: Option<Either<Secret, UpstreamProxy>>,
    /// How long calls in flight get after SIGTERM. Default: 30s.
    pub drain: Option<Span>,
    /// Default: the cores available.
    pub threads: Option<Count>,
    /// Default: 256MiB.
    pub cache_size: Option<Size>,
    /// How much of the disk under state_dir the cache may use. Default: none.
    pub cache_disk: Option<Size>,
    /// Callers' connections that may be open at once. Default: 50000.
    pub max_connections: Option<Count>,
    /// A scrape of /metrics has fewer lines than this. Default: 50000.
    pub max_metric_lines: Option<Count>,
    /// Whether usage is recorded, and for how long. Default: true.
    pub history: Option<Either<Flag, History>>,
    /// Default: embedded, in state_dir.
    pub store: Option<Store>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// Default: 400d.
    pub keep: Option<Span>,
    /// The rows of one day. Further ones are counted as other. Default: 100000.
    pub max_rows: Option<Count>,
}

/// A certificate and its key, as two PEM files.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyPair {
    pub cert: Text,
    pub key: Text,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpstreamProxy {
    /// http://host:port, or http://name:password@host:port.
    pub url: Secret,
    /// Hosts, wildcards and networks that are reached directly.
    #[serde(default)]
    pub except: List<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Caller {
    pub password: Secret,
    /// Also the most that Egress-Priority can give. Default: normal.
    pub priority: Option<Priority>,
    /// A team, for limits that are counted by group.
    pub group: Option<Text>,
    /// Replaces the provider's queue.max_wait.
    pub max_wait: Option<Span>,
    /// The providers that it may call, each with patterns for match or for any scope name. Default: everything.
    pub allow: Option<Named<Named<List<Text>>>>,
}
