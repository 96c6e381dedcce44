//! Deferred calls as callers and providers meet them: `submit` stores one, `lookup` answers for
//! it, and `deliver` sends it the way that a live call goes.

mod deliver;
mod keeper;
mod lookup;
mod submit;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use pingora::http::ResponseHeader;
use serde_json::json;

pub use deliver::{Courier, Delivery, Ending, Loss, ask_of, deliver};
pub(super) use lookup::{Lookup, answer as answer_for_call};
pub use submit::vet as vet_deferral;
pub(super) use submit::{is_asked_for, submit};

use super::Failure;
use super::downstream::Downstream;
use crate::deferred::{Claimed, State};
use outpace_core::model::Time;

/// A call's id follows.
const CALLS_PATH: &str = "/.well-known/outpace/calls/";

async fn send_state(
    downstream: &mut Downstream,
    status: StatusCode,
    Claimed { id, call }: &Claimed,
) -> Result<(), Failure> {
    let location = format!("{CALLS_PATH}{id}");
    let body = json!({
        "id": id,
        "reference": call.reference,
        "provider": call.backlog.provider,
        "state": call.state,
        "reason": call.cause.reason,
        "detail": call.cause.explained(),
        "attempts": call.attempts,
        "status": call.status,
        "response": call.has_reply().then(|| format!("{location}/response")),
        "submitted_at": call.submitted.timestamp(),
        "eligible_at": (call.state == State::Waiting).then(|| call.eligible.timestamp()),
        "deadline": call.deadline.timestamp(),
        "ended_at": call.ended.map(Time::timestamp),
    });
    let body = Bytes::from(format!("{body}\n"));
    let head = || -> pingora::Result<ResponseHeader> {
        let mut head = ResponseHeader::build(status, Some(5))?;
        head.insert_header("Content-Type", "application/json")?;
        head.insert_header("Content-Length", body.len())?;
        head.insert_header("Cache-Control", "no-store")?;
        if status == StatusCode::ACCEPTED {
            head.insert_header("Location", location)?;
        }
        Ok(head)
    };
    downstream.send_whole(head().map_err(|_| Failure::CallerLeft)?, body).await
}

/// Takes back what Pingora's `header_to_h1_wire` wrote.
fn header_lines(wire: &[u8]) -> impl Iterator<Item = (String, HeaderValue)> {
    wire.split(|byte| *byte == b'\n').filter_map(|line| {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
        Some((str::from_utf8(name).ok()?.to_owned(), value))
    })
}
