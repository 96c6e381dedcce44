//! The ids by which one call can be found in logs, incidents and traces.

use http::{HeaderMap, HeaderName};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use outpace_core::model::{Name, hex, long_random_id};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("egress-request-id");
const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// In a stored deferred call, the span that submitted it, written as a `traceparent` is.
pub const SUBMITTER: HeaderName = HeaderName::from_static("egress-submitter");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const MAX_ID_LENGTH: usize = 128;

/// The caller's own id, or else a new one.
pub fn request_id(headers: &HeaderMap) -> Name {
    id_in(headers, &[REQUEST_ID, X_REQUEST_ID]).unwrap_or_else(new_request_id)
}

pub fn new_request_id() -> Name {
    hex(&long_random_id().to_le_bytes()[..12])
}

/// The first of these headers that has an id. Only its printable ASCII is kept.
pub fn id_in(headers: &HeaderMap, names: &[HeaderName]) -> Option<Name> {
    names.iter().find_map(|name| {
        let bytes = headers.get(name)?.as_bytes().iter().filter(|it| (b' '..=b'~').contains(it));
        let id: Name = bytes.take(MAX_ID_LENGTH).map(|byte| char::from(*byte)).collect();
        Some(Name::new(id.trim())).filter(|id| !id.is_empty())
    })
}

/// The span that a valid `traceparent` names.
pub fn parent_in(headers: &HeaderMap) -> Option<SpanContext> {
    headers.get(TRACEPARENT)?;
    let context = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}

pub fn submitter_in(headers: &HeaderMap) -> Option<SpanContext> {
    parent_in(&HeaderMap::from_iter([(TRACEPARENT, headers.get(SUBMITTER)?.clone())]))
}

pub fn as_traceparent(span: &SpanContext) -> String {
    format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags())
}
