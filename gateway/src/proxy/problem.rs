//! The gateway's own answers (RFC 9457), with the members that SDKs print.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::HeaderMap;
use http::header::{ACCEPT, CONTENT_TYPE};
use outpace_admission::DetailedRefusal;
use outpace_core::model::{BudgetRequest, ListItem, Reason, Refusal};
use outpace_core::policy::{Call, RefusalAdditions};
use pingora::http::ResponseHeader;
use pingora::protocols::http::ServerSession;
use serde_json::{Map, Value, json};

use super::added_fields::AddedFields;
use super::downstream::Downstream;
use super::ratelimit::{self, whole_seconds};
use super::{Failure, Gateway, grpc};
use crate::telemetry::{CallRecord, Outcome, ids};

const PROBLEM_JSON: &str = "application/problem+json";
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
/// A longer wait comes with `x-should-retry: false`, because some SDKs would sleep for days.
const LONGEST_SDK_WAIT: Duration = Duration::from_secs(60);

pub async fn send(
    gateway: &Gateway,
    downstream: &mut Downstream,
    refused: &DetailedRefusal,
    planned: Option<(&Call, &BudgetRequest)>,
    record: &CallRecord,
) -> Result<(), Failure> {
    let policy = gateway.policy();
    let provider = policy.provider(&record.provider);
    let added = provider.and_then(|it| it.additions_to(&refused.refusal, gateway.clock.now()));
    let is_plain_json =
        added.is_some() && downstream.request().is_some_and(|it| rules_out_problems(&it.headers));
    let RefusalAdditions { headers, json } = added.unwrap_or_default();
    let (mut head, body) =
        answer(&refused.refusal, record, json).map_err(|_| Failure::CallerLeft)?;
    if let Some(planned) = planned {
        // Into the head itself, since the policy's own headers may replace them.
        let mut fields = AddedFields::default();
        ratelimit::add(&mut fields, &head.headers, planned, &refused.availability, record);
        fields.append_to(&mut head);
    }
    let media_type = is_plain_json.then(|| (CONTENT_TYPE, "application/json".into()));
    for (name, value) in headers.into_iter().chain(media_type) {
        head.insert_header(name, value).map_err(|_| Failure::CallerLeft)?;
    }
    if downstream.request().is_some_and(grpc::is_call) {
        grpc::restate(&mut head, &message(&refused.refusal)).map_err(|_| Failure::CallerLeft)?;
        return downstream.send_head(head, true).await;
    }
    downstream.send_whole(head, body).await
}

/// Refuses a request that `session` could not parse.
pub async fn refuse_unread(gateway: &Gateway, mut session: Box<ServerSession>, refusal: Refusal) {
    let (outcome, arrived) = (Outcome::Refused(refusal.reason), gateway.clock.now());
    let status = Some(refusal.reason.status().as_u16());
    let record = CallRecord {
        arrived,
        outcome,
        status,
        request_id: ids::new_request_id(),
        ..CallRecord::default()
    };
    gateway.call_ended(&record);
    if let Ok((head, body)) = answer(&refusal, &record, Map::new()) {
        let _ = session.write_error_response(head, body).await;
    }
    session.shutdown().await;
}

/// A complete HTTP/1.1 refusal as bytes, for a connection that has no Pingora session.
pub fn raw_refusal(refusal: &Refusal, record: &CallRecord) -> Vec<u8> {
    let mut raw =
        format!("HTTP/1.1 {}\r\nConnection: close\r\n", refusal.reason.status()).into_bytes();
    if let Ok((head, body)) = answer(refusal, record, Map::new()) {
        head.header_to_h1_wire(&mut raw);
        raw.put_slice(b"\r\n");
        raw.put_slice(&body);
    }
    raw
}

/// Whether the request's `Accept` has no room for our media type. The most specific range decides.
fn rules_out_problems(headers: &HeaderMap) -> bool {
    let range = |name: &str| {
        ListItem::all(headers, ACCEPT).find(|it| it.value().eq_ignore_ascii_case(name))
    };
    match [PROBLEM_JSON, "application/*", "*/*"].into_iter().find_map(range) {
        Some(range) => range.get("q").and_then(|it| it.parse().ok()) == Some(0.0),
        None => ListItem::all(headers, ACCEPT).any(|it| !it.value().is_empty()),
    }
}

fn answer(
    refusal: &Refusal,
    record: &CallRecord,
    mut added: Map<String, Value>,
) -> pingora::Result<(ResponseHeader, Bytes)> {
    let (reason, status) = (refusal.reason, refusal.reason.status());
    let retry_after = refusal.retry_after.map(whole_seconds);
    let message = message(refusal);
    let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let mut body = json!({
        "type": if reason.is_limited() { QUOTA_EXCEEDED } else { "about:blank" },
        "title": status.canonical_reason(),
        "status": status.as_u16(),
        "detail": refusal.detail,
        "reason": reason.name(),
        "provider": known(&record.provider),
        "account": known(&record.account.text),
        "violated-policies": refusal.violated,
        "sent": refusal.sent,
    "request_id": record.request_id,
    "provider_request_id": known(&record.provider_request_id),
    "trace_id": record.trace_id.map(|id| id.to_string()),
        "message": message,
        "error": { "type": reason.name(), "code": reason.name(), "message": message },
    });
    if let Some(Value::Object(members)) = added.remove("error") {
        members.into_iter().for_each(|(name, value)| body["error"][name] = value);
    }
    added.into_iter().for_each(|(name, value)| body[name] = value);
    let body = Bytes::from(format!("{body}\n"));

    let mut head = ResponseHeader::build(status, Some(12))?;
    head.insert_header("Content-Type", PROBLEM_JSON)?;
    head.insert_header("Content-Length", body.len())?;
    head.insert_header("Cache-Control", "no-store")?;
    head.insert_header("Egress-Request-Id", record.request_id.as_str())?;
    let proxy_status =
        format!("outpace; error={}; details=\"{}\"", reason.proxy_error(), reason.name());
    head.insert_header("Proxy-Status", proxy_status)?;
    if let Some(seconds) = retry_after {
        head.insert_header("Retry-After", seconds)?;
    }
    if refusal.retry_after > Some(LONGEST_SDK_WAIT) {
        head.insert_header("x-should-retry", "false")?;
    }
    if reason == Reason::WrongApiKey {
        head.insert_header("WWW-Authenticate", "Bearer realm=\"outpace\"")?;
    }
    if reason == Reason::Unauthenticated {
        ask_for_login(&mut head)?;
    }
    Ok((head, body))
}

pub(super) fn ask_for_login(head: &mut ResponseHeader) -> pingora::Result<()> {
    head.insert_header("Proxy-Authenticate", "Basic realm=\"outpace\"")
}

fn message(refusal: &Refusal) -> String {
    let (detail, failed) = (&refusal.detail, refusal.reason.status().is_server_error());
    match refusal.retry_after.map(whole_seconds) {
        Some(seconds) => format!("Outpace: {detail}; try again in {seconds} s"),
        None if failed && refusal.sent => format!("Outpace: {detail}; the call was sent"),
        None if failed => format!("Outpace: {detail}; the call was not sent"),
        None => format!("Outpace: {detail}"),
    }
}
