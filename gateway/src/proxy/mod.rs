//! Carries a request to its provider and the reply back, on Pingora's sessions and connectors.
//!
//! [`stages`] has the steps of one attempt. [`fetch`] repeats them for a caller who waits, and
//! [`cached`] puts the cache in front of that.

mod added_fields;
mod breakers;
pub mod cached;
mod connection;
mod credentials;
mod downstream;
mod escape;
mod failure;
mod fetch;
mod gateway;
mod grpc;
mod heads;
mod json;
mod login;
mod options;
pub mod problem;
mod ratelimit;
mod request_body;
mod retries;
mod site;
pub mod stages;
pub mod successor;
mod target;
mod upload;
mod upstream;

pub use connection::{Connection, Peer};
pub use downstream::Downstream;
pub use escape::escape;
pub use failure::Failure;
pub use gateway::{Gateway, Successor};
pub use json::send_json;
pub use login::Login;
pub use options::CallOptions;
pub use problem::{raw_refusal, refuse_unread};
pub use site::refuse_other_sites;
pub use stages::{identify, summarize_body};
pub use target::{
    CalledUrl, OWN_PATH, Tunnel, WayIn, base_url_of, destination, provider_of, split_target,
};
