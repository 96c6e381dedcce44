//! A deferred call's state, as its caller is told it.

use bytes::Bytes;
use http::StatusCode;
use outpace_core::model::Time;
use outpace_core::policy::Policy;
use pingora::http::ResponseHeader;
use serde_json::json;

use crate::deferred::call::State;
use crate::deferred::service::CallWithId;
use crate::proxy::{CALLS_PATH, Downstream, Failure};

pub async fn send_state(
    policy: &Policy,
    downstream: &mut Downstream,
    status: StatusCode,
    CallWithId { id, call }: &CallWithId,
) -> Result<(), Failure> {
    let location = format!("{CALLS_PATH}{id}");
    let body = json!({
        "id": id,
        "reference": call.reference,
        "provider": policy.shown_provider(&call.backlog.provider),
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
