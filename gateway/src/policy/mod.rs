//! The policy: YAML turned into checked types, and the matching of requests against them.
//! It reads the policy's own files and nothing else, and has no clock.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method};
use ipnet::IpNet;

use crate::model::{
    Amount, Ask, CacheRule, Fields, JsonPath, Keys, Label, Limit, Name, Origin, Priority, Refusal,
    Reply, Scope, Throttling,
};

/// Its `Display` gives file, line and cause.
#[derive(Debug, thiserror::Error)]
#[error("not written")]
pub struct PolicyError;

pub fn load(_file: &Path) -> Result<Policy, PolicyError> {
    todo!()
}

pub struct Policy {
    /// A short hash of the policy's text, before variables are filled in.
    pub revision: Name,
    pub server: Server,
    pub deny_unmatched: bool,
    pub providers: Vec<Arc<Provider>>,
    /// The policy file and every `${file:...}` it reads.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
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
    pub drain: Duration,
    pub threads: Option<usize>,
    pub cache_size: u64,
    pub max_connections: usize,
}

#[derive(Clone, PartialEq)]
pub struct CaFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// Who makes a call. Without `callers`, any name stands for itself, and may pick any priority.
#[derive(Clone, Debug)]
pub struct Caller {
    pub name: Label,
    pub group: Option<Name>,
    pub priority: Priority,
    /// The most that `Egress-Priority` can give.
    pub top_priority: Priority,
    pub max_wait: Option<Duration>,
}

pub struct HostMatch<'a> {
    pub provider: &'a Arc<Provider>,
    /// The policy names this very host and port, so it may be a private address.
    pub exact: bool,
}

impl Policy {
    /// `credentials` are a name and a password. `None` means that the call gets a 407.
    pub fn caller(&self, _credentials: Option<(&str, &str)>) -> Option<Caller> {
        todo!()
    }

    /// A caller that was authenticated earlier, as it stands in this policy.
    pub fn caller_named(&self, _name: &str) -> Option<Caller> {
        todo!()
    }

    pub fn has_callers(&self) -> bool {
        todo!()
    }

    pub fn provider_for(&self, _host: &str, _port: u16, _caller: &Caller) -> Option<HostMatch<'_>> {
        todo!()
    }

    pub fn provider(&self, _name: &str) -> Option<&Arc<Provider>> {
        todo!()
    }
}

pub struct Provider {
    pub name: Name,
    pub base_url: Option<BaseUrl>,
    /// Every limit as declared, before overrides.
    pub limits: Vec<Arc<Limit>>,
    pub max_wait: Duration,
    pub max_queue: usize,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub margin: Duration,
    /// Take steady latency off the time for which a unit stays counted.
    pub latency_credit: bool,
    pub retry: Retry,
    pub throttling: Throttling,
    /// Also send `X-RateLimit-*` copies of our fields.
    pub x_ratelimit: bool,
}

pub struct BaseUrl {
    pub origin: Origin,
    /// Empty, or with a leading slash and no trailing one.
    pub path: String,
}

pub struct Retry {
    pub attempts: u32,
    /// Retries as a fraction of recent calls.
    pub budget: f64,
    /// The provider makes a call with this header safe to repeat.
    pub idempotency_header: Option<HeaderName>,
}

pub struct Route {
    pub name: Name,
    /// As in `GET /items/{id}`.
    pub template: String,
}

/// A request as the provider will receive it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    pub origin: &'a Origin,
    /// Not yet normalised.
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
    pub caller: &'a Caller,
    pub priority: Priority,
}

/// What was read of a request's body.
#[derive(Default)]
pub struct RequestBody {
    pub size: u64,
    pub fields: Fields,
}

/// A request whose route is known, before its body is read.
pub struct Routed<'a> {
    request: Request<'a>,
}

/// A request, with all that the policy says of it.
pub struct Call {
    pub provider: Arc<Provider>,
    pub route: Option<Arc<Route>>,
    pub account: Label,
    pub ask: Arc<Ask>,
    /// Safe to send twice: by its method, its route or an idempotency header.
    pub idempotent: bool,
}

impl Provider {
    pub fn serves(&self, _caller: &Caller) -> bool {
        todo!()
    }

    pub fn route<'a>(self: &'a Arc<Self>, _request: Request<'a>) -> Routed<'a> {
        todo!()
    }

    /// The limit of this name as it applies to `scope`, with overrides and account plans.
    pub fn limit_for(&self, _name: &str, _scope: &Scope) -> Option<&Arc<Limit>> {
        todo!()
    }

    /// Whether the policy names every value in `scope`.
    pub fn lists(&self, _scope: &Scope) -> bool {
        todo!()
    }
}

impl Routed<'_> {
    /// The JSON fields of the request's body that `call` needs.
    pub fn body_fields(&self) -> &[JsonPath] {
        todo!()
    }

    /// Whether `call` needs the size of the request's body.
    pub fn needs_body_size(&self) -> bool {
        todo!()
    }

    /// Refuses an account that is denied, and a cost that can never fit.
    pub fn call(self, _body: &RequestBody, _keys: &Keys) -> Result<Call, Refusal> {
        todo!()
    }
}

impl Call {
    /// `None` where the cache is off.
    pub fn cache_rule(&self) -> Option<&CacheRule> {
        todo!()
    }

    /// This call's values for the sorted `names` of one of the provider's pause scopes.
    pub fn scope(&self, _names: &[Name]) -> Scope {
        todo!()
    }

    /// The JSON fields of the reply that settle this call's costs.
    pub fn cost_fields(&self) -> &[JsonPath] {
        todo!()
    }

    /// What the claim at `index` really cost, if the policy reads that from the reply and the
    /// reply says.
    pub fn settled_cost(&self, _index: usize, _reply: Reply<'_>) -> Option<Amount> {
        todo!()
    }
}

/// `path` as routes see it: unreserved characters decoded, and dot segments resolved.
pub fn normal_path(_path: &str) -> std::borrow::Cow<'_, str> {
    todo!()
}

/// Whether `path`, however a server decodes it, could climb above its own root.
pub fn escapes_root(_path: &str) -> bool {
    todo!()
}
