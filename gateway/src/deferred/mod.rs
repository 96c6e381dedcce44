//! Deferred calls: a caller leaves a request with the gateway, which sends it when its limits allow
//! and keeps the reply.
//!
//! `api` answers callers, `service` encrypts calls and keeps them in a `store`, and `sender` takes
//! them through the same stages as live calls.

mod api;
mod backlogs;
mod call;
mod credential;
mod message;
mod sender;
mod service;
mod store;
#[cfg(test)]
mod tests;

pub use api::{is_asked_for, look_up, submit, validate};
pub use backlogs::{SAMPLED_BACKLOGS, as_deferred};
pub use call::{Cause, State, StoredCall};
pub use sender::Sender;
pub use service::{Deferred, REFERENCE_DIGITS};
pub use store::{
    CallStore, FileCallStore, ListFilter, ProviderTotals, RedisCallStore, StateChange,
};
