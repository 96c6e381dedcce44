//! Writes the record of a throttle.

use http::HeaderValue;
use http::header::{DATE, RETRY_AFTER};
use outpace_admission::Load;
use outpace_core::model::{Decided, Decision, Incident, Observed, Scope, Time};
use outpace_core::policy::Call;
use outpace_core::throttle::DetectedThrottle;
use pingora::http::ResponseHeader;

use super::route::Routed;
use crate::proxy::heads::{path_and_query, target_for_policy};
use crate::telemetry::CallRecord;

/// Bounds on what one incident keeps of a request or a reply.
const MAX_TEXTS: usize = 16;
const MAX_TEXT_CHARS: usize = 128;

/// The provider's traffic when a throttle came, and what the gateway did about the throttle.
pub struct Handling {
    pub received: Time,
    pub load: Load,
    pub scope: Scope,
    /// `None` while the scope is held for an operator.
    pub resume_at: Option<Time>,
    pub retry: bool,
}

pub fn record(
    (routed, call): (&Routed, &Call),
    record: &CallRecord,
    head: &ResponseHeader,
    throttle: DetectedThrottle,
    handling: Handling,
) {
    let Handling { received, load, scope, resume_at, retry } = handling;
    let text = |value: &HeaderValue| bounded(&String::from_utf8_lossy(value.as_bytes()));
    let review = throttle.hint.needs_review();
    let decision = match () {
        () if throttle.exhausted => Decision::Stop,
        () if retry => Decision::Retry,
        () if review => Decision::Review,
        () => Decision::Defer,
    };
    // Only names are kept. A part of the query that has no value may itself be a token.
    let target = target_for_policy(&routed.head);
    let pairs = path_and_query(&target).1.into_iter().flat_map(|query| query.split('&'));
    let named = pairs
        .filter_map(|pair| pair.split_once('='))
        .filter(|(_, value)| !value.trim_matches('=').is_empty());
    let retry_after = head.headers.get_all(RETRY_AFTER).iter().take(MAX_TEXTS);
    let incident = Incident {
        id: Incident::new_id(received),
        received_at: received.timestamp(),
        request_id: Some(record.request_id.to_string()).filter(|it| !it.is_empty()),
        provider_request_id: Some(record.provider_request_id.to_string())
            .filter(|it| !it.is_empty()),
        trace_id: record.trace_id.map(|id| id.to_string()),
        policy_revision: routed.policy.revision.to_string(),
        provider: call.provider.name.to_string(),
        account: call.account.text.to_string(),
        caller: routed.target.caller.name.text.to_string(),
        method: bounded(routed.head.method.as_str()),
        route: call.route.as_ref().map(|route| route.template.clone()),
        query: named.take(MAX_TEXTS).map(|(name, _)| bounded(name)).collect(),
        observed: Observed {
            status: head.status.as_u16(),
            retry_after: retry_after.map(text).collect(),
            read_as: throttle.hint,
            wait_seconds: throttle.stated.map(|wait| wait.as_secs_f64()),
            date: head.headers.get(DATE).map(text),
            calls_per_second: load.calls_per_second,
            in_flight: load.in_flight as u64,
            queue_oldest_seconds: load.oldest.as_secs_f64(),
        },
        decided: Decided {
            rule: throttle.rule.map(String::from),
            exhausted: throttle.exhausted,
            scope: call.provider.shown_scope(&scope).to_string(),
            scope_declared: throttle.scope_declared,
            decision,
            review,
            resume_at: resume_at.map(Time::timestamp),
        },
    };
    tracing::warn!(
        incident = incident.id,
        request_id = incident.request_id,
        provider = incident.provider,
        scope = incident.decided.scope,
        route = incident.route,
        status = incident.observed.status,
        read_as = throttle.hint.name(),
        exhausted = throttle.exhausted,
        resume_at = incident.decided.resume_at.map(tracing::field::display),
        "throttled"
    );
    routed.gateway.admission.store().record(incident);
}

fn bounded(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}
