//! What the policy is told about a request.

use http::{HeaderMap, Method};

use super::Caller;
use crate::model::{Fields, Origin, Priority};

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
pub struct BodySummary {
    pub size: u64,
    /// Its size less the files that are inline in it, if it was read.
    pub text_size: Option<u64>,
    pub fields: Fields,
    /// Empty unless `RouteMatch::needs_whole_body`.
    pub whole: Vec<u8>,
}
