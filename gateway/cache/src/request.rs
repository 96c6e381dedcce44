//! What the proxy tells the cache about a call and about its reply.

use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use outpace_core::model::{CacheRule, CallCredential, Limit, Origin, Priority, Time};

/// A SHA-256.
pub type Digest = [u8; 32];

/// A read, as the provider would receive it.
#[derive(Clone, Copy)]
pub struct CacheRequest<'a> {
    pub provider: &'a str,
    pub rule: &'a CacheRule,
    pub method: &'a Method,
    pub origin: &'a Origin,
    /// The raw path and query.
    pub target: &'a str,
    pub headers: &'a HeaderMap,
    /// Set for a POST, and only for that. See [`crate::body_digest`].
    pub body: Option<&'a Digest>,
    /// The credential that the gateway will add, if any.
    pub credential: Option<&'a CallCredential>,
    pub priority: Priority,
    /// When the call reached the gateway.
    pub arrived: Time,
}

/// The head of a provider's reply. The cache is never given a reply that is a throttle.
#[derive(Clone, Copy)]
pub struct ReceivedHead<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    /// When the request was sent to the provider. It may be too early, but never too late.
    pub sent: Time,
    pub received: Time,
    /// The provider's limits. The headers that they observe hold a count that is soon out of date,
    /// so those headers are not stored.
    pub limits: &'a [Arc<Limit>],
}
