//! `/.well-known/outpace/calls/ID`: a call's state, its reply, and cancelling it.

use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};
use outpace_core::model::{Reason, Refusal};
use pingora::http::ResponseHeader;

use super::status::send_state;
use crate::deferred::call::{Cause, State, StoredCall};
use crate::deferred::service::{CallWithId, Deferred, unavailable};
use crate::proxy::stages::OwnRequest;
use crate::proxy::{Downstream, Failure, Gateway};
use crate::telemetry::{CallRecord, Outcome};

pub async fn look_up(
    gateway: &Gateway,
    deferred: &Deferred,
    OwnRequest { caller, path }: OwnRequest,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let path = path.split('?').next().unwrap_or_default().trim_end_matches('/');
    let (id, wants_reply) = path.strip_suffix("/response").map_or((path, false), |id| (id, true));
    let is_theirs =
        |found: &CallWithId| caller.as_ref().is_none_or(|name| found.call.about.caller == name);
    let mut found = deferred.find_by_id(id).await?.filter(is_theirs).ok_or_else(no_such_call)?;
    record.outcome = Outcome::LookedUp;
    match (&record.method, wants_reply) {
        (&Method::GET | &Method::HEAD, true) => {
            return send_reply(gateway, deferred, &found.call, downstream).await;
        }
        (&Method::GET | &Method::HEAD, false) => {}
        (&Method::DELETE, false) => {
            let after = deferred.cancel(&found.call, Cause::BY_CALLER).await;
            found.call = after.map_err(unavailable)?.ok_or_else(no_such_call)?;
            if found.call.state != State::Cancelled {
                let state = found.call.state.name();
                let detail = format!("only a waiting call can be cancelled, and this is {state}");
                return Err(Failure::refused(Reason::Conflict, detail));
            }
        }
        _ => {
            let detail = "a deferred call takes GET and DELETE, and its response takes GET";
            return Err(Failure::refused(Reason::BadRequest, detail));
        }
    }
    send_state(&gateway.policy(), downstream, StatusCode::OK, &found).await
}

async fn send_reply(
    gateway: &Gateway,
    deferred: &Deferred,
    call: &StoredCall,
    downstream: &mut Downstream,
) -> Result<(), Failure> {
    let Some(status) = call.status.filter(|_| call.has_reply()) else {
        let (state, why) = (call.state.name(), call.cause.explained());
        let detail = format!("there is no reply to give; the call's state is {state}: {why}");
        return Err(Failure::refused(Reason::Conflict, detail));
    };
    let memory = gateway.buffers.try_take(call.size as usize);
    if memory.is_none() && !call.is_small() {
        let detail = "the gateway holds as many bodies as it can";
        return Err(Failure::refused(Reason::Overloaded, detail));
    }
    let reply = deferred.reply(call).await?.ok_or_else(no_such_call)?;
    let head = || -> pingora::Result<ResponseHeader> {
        let mut head = ResponseHeader::build(status, None)?;
        for (name, value) in reply.header_lines() {
            head.append_header(name, value)?;
        }
        if !matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            head.insert_header(CONTENT_LENGTH, reply.body.len())?;
        }
        Ok(head)
    };
    downstream.send_whole(head().map_err(|_| Failure::CallerLeft)?, reply.body.clone()).await
}

fn no_such_call() -> Refusal {
    Refusal::new(Reason::NotFound, "there is no such deferred call, or it is no longer kept")
}
