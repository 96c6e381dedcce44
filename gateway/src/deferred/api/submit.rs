//! `Egress-Defer`: storing a call in place of sending it.

use std::time::Duration;

use http::header::{CONTENT_LENGTH, EXPECT, HOST, UPGRADE};
use http::{HeaderMap, StatusCode};
use outpace_cache as cache;
use outpace_core::model::{Reason, Refusal, Source};
use outpace_core::policy::{Deferral, Provider};

use super::status::{location, state_json};
use crate::deferred::call::CallSummary;
use crate::deferred::message::{Message, Request};
use crate::deferred::service::{Deferred, Submission};
use crate::proxy::stages::{Planned, Routed};
use crate::proxy::{CalledUrl, Downstream, Failure, send_json};
use crate::telemetry::{CallRecord, Outcome, ids};

const DEFER: &str = "Egress-Defer";
const SUPERSEDE: &str = "Egress-Supersede";
const IDEMPOTENCY_KEY: &str = "Idempotency-Key";

pub fn is_asked_for(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| matches!(name.as_str(), "egress-defer" | "egress-supersede"))
}

/// Stores the call, and answers 202 once it would outlast a crash.
pub async fn submit(
    deferred: &Deferred,
    planned: &Planned,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let Routed { target, head, .. } = &planned.routed;
    let call = planned.call().ok_or_else(no_provider)?;
    let (headers, rules) = (&head.headers, &call.provider.deferral);
    let valid_for = validity(headers, &call.provider)?;
    let body = body(downstream, rules).await?;

    let mut stored = head.clone();
    for name in [HOST, EXPECT, CONTENT_LENGTH] {
        stored.remove_header(&name);
    }
    stored.remove_header(SUPERSEDE);
    // Its attempts are logged under the same id, and their spans link to this one.
    stored.remove_header(&ids::SUBMITTER);
    let submitter =
        record.trace.as_ref().map(|it| (ids::SUBMITTER, ids::as_traceparent(&it.context)));
    for (name, value) in
        submitter.into_iter().chain([(ids::REQUEST_ID, record.request_id.to_string())])
    {
        let _ = stored.insert_header(name, value);
    }
    let mut wire = Vec::new();
    stored.header_to_h1_wire(&mut wire);
    let message = Message { headers: wire, body: body.clone() };
    let request = Request { url: CalledUrl::of(target, head), message };

    let (origin, supersede_key) = (target.origin.to_string(), single(headers, SUPERSEDE)?);
    let method = head.method.as_str();
    let mut identity = vec![method.as_bytes(), origin.as_bytes(), head.raw_path(), &body];
    identity.push(supersede_key.unwrap_or_default());
    // Every header that could be a credential is included. Otherwise a caller with another API key
    // and the same Idempotency-Key would be given this call's id, and so its reply.
    let mut significant: Vec<_> =
        stored.headers.iter().filter(|(name, _)| !cache::is_incidental(name)).collect();
    significant.sort_by_key(|(name, _)| name.as_str());
    identity.extend(
        significant.into_iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]),
    );

    let submission = Submission {
        needs: &call.budget_request,
        keys: deferred
            .keys_of(head, planned.routed.policy.has_callers().then_some(&target.caller.name.text)),
        about: CallSummary {
            account: call.provider.stored_account(&call.account.text).into(),
            caller: target.caller.name.text.clone(),
            method: method.into(),
            route: call.route.as_ref().map(|route| route.template.clone()),
        },
        request,
        identity,
        idempotency_key: single(headers, IDEMPOTENCY_KEY)?,
        supersede_key,
        valid_for,
        rules,
    };
    let found = deferred.submit(submission).await?;
    record.outcome = Outcome::Deferred;
    // The call stays stored even if its caller has left.
    let state = state_json(&planned.routed.policy, Some(&found.id), &found.call);
    let _ = send_json(
        downstream,
        StatusCode::ACCEPTED,
        Some(("Location", location(&found.id))),
        &state,
    )
    .await;
    Ok(())
}

/// Runs `submit`'s checks on the headers and the size of the body, without storing the call.
pub fn validate(
    headers: &HeaderMap,
    provider: Option<&Provider>,
    body: usize,
) -> Result<(), Refusal> {
    if !is_asked_for(headers) {
        return Ok(());
    }
    let provider = provider.ok_or_else(no_provider)?;
    validity(headers, provider)?;
    if body > provider.deferral.max_body { Err(too_large(&provider.deferral)) } else { Ok(()) }
}

fn validity(headers: &HeaderMap, provider: &Provider) -> Result<Duration, Refusal> {
    let Provider { name, deferral, .. } = provider;
    let given =
        single(headers, DEFER)?.ok_or_else(|| bad("Egress-Supersede needs Egress-Defer"))?;
    if !deferral.enabled {
        return Err(bad(format!("Egress-Defer needs `defer: true` in the policy for {name}")));
    }
    if headers.contains_key(UPGRADE) {
        return Err(bad("a WebSocket cannot be deferred; send it without Egress-Defer"));
    }
    let text = str::from_utf8(given).ok().filter(|text| !text.contains(','));
    let seconds = text.and_then(Source::parse_number).filter(|seconds| *seconds > 0.0);
    let seconds = seconds.ok_or_else(|| bad("Egress-Defer must be a number of seconds above 0"))?;
    let most = deferral.max_age.as_secs_f64();
    if seconds > most {
        return Err(bad(format!("Egress-Defer may be at most {most} (defer.max_age of {name})")));
    }
    Ok(Duration::from_secs_f64(seconds))
}

async fn body(downstream: &mut Downstream, rules: &Deferral) -> Result<bytes::Bytes, Failure> {
    downstream.read_body_up_to(rules.max_body, || too_large(rules).into()).await?;
    Ok(downstream.body.pieces().map(|piece| &piece[..]).collect::<Vec<_>>().concat().into())
}

fn single<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a [u8]>, Refusal> {
    let mut values = headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii());
    match values.next() {
        Some([]) => Err(bad(format!("{name} is empty"))),
        Some(first) if values.any(|other| other != first) => {
            Err(bad(format!("{name} is given twice, with different values")))
        }
        first => Ok(first),
    }
}

fn no_provider() -> Refusal {
    bad("only a call to a provider in the policy can be deferred")
}

fn too_large(rules: &Deferral) -> Refusal {
    let detail = format!(
        "the body is too large: a deferred body may have {} bytes (defer.max_body)",
        rules.max_body
    );
    Refusal::new(Reason::BodyTooLarge, detail)
}

fn bad(detail: impl Into<String>) -> Refusal {
    Refusal::new(Reason::BadRequest, detail)
}
