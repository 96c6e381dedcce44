//! The policy: YAML turned into checked types, and the matching of requests against them. It reads
//! the policy's own files and nothing else, and has no clock.
//!
//! `load` runs two steps: `read` turns text into the types of `raw`, and `check` turns those into a
//! [`Policy`]. `demand` reads the planner's files in the same way. The other modules hold the
//! checked types and match requests.

mod accounts;
mod allow;
mod call;
mod callers;
mod check;
mod cost;
mod credentials;
mod demand;
mod described;
mod error;
mod hosts;
mod limits;
mod load;
mod loaded;
mod locations;
mod mode;
mod names;
mod operator;
mod path;
mod plans;
mod prices;
mod provider;
mod raw;
mod read;
mod refusals;
mod reload;
mod request;
mod route_match;
mod routes;
mod scopes;
mod server;
mod stored_names;
mod suggest;
mod summary;
#[cfg(test)]
mod tests;
mod upstream_proxy;
mod usage;

pub use call::{Call, fits};
pub use callers::Caller;
pub use credentials::Credentials;
pub use demand::{DAY, Demand, Outage, Step, Task};
pub use described::CallDescription;
pub use error::PolicyError;
#[cfg(any(test, feature = "testing"))]
pub use load::load_text;
pub use load::{
    STARTER, is_like_preset, load, load_without_secrets, merged_text, preset_names, preset_text,
    schema,
};
pub use loaded::{HostMatch, Policy};
pub use operator::ANY;
pub use path::escapes_root;
pub use prices::USD;
pub use provider::{BaseUrl, Deferral, Docs, Provider, Retry, Route};
pub use raw::span as parse_span;
pub use refusals::RefusalAdditions;
pub use request::{BodySummary, Request};
pub use server::{HistorySettings, KeyPairFiles, Server};
pub use stored_names::StoredNames;
pub use suggest::{SuggestedLimit, Suggestion, UnmatchedHost};
pub use summary::LimitSummary;
pub use upstream_proxy::UpstreamProxy;
pub use usage::{Bill, Metered, Tokens};
