//! `/.well-known/outpace/calls/ID`: a call's state, its reply, and cancelling it.

use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};
use outpace_core::model::{Reason, Refusal};
use pingora::http::ResponseHeader;

use super::list::list;
use super::replace::replace;
use super::status::state_json;
use super::waiting::Patience;
use crate::deferred::call::{Cause, State, StoredCall};
use crate::deferred::service::{CallWithId, Deferred, unavailable};
use crate::proxy::stages::OwnRequest;
use crate::proxy::{Downstream, Failure, Gateway, send_json};
use crate::telemetry::{CallRecord, Outcome};

pub async fn look_up(
    gateway: &Gateway,
    deferred: &Deferred,
    request: OwnRequest,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    record.outcome = Outcome::LookedUp;
    let (caller, is_read) =
        (request.caller.as_deref(), matches!(record.method, Method::GET | Method::HEAD));
    let path = match request.path.strip_prefix("calls/") {
        None if request.path != "calls" => return Err(no_such_call().into()),
        None if is_read => return list(gateway, deferred, &request, downstream).await,
        Some("credential") if matches!(record.method, Method::POST | Method::PUT) => {
            return replace(deferred, caller, downstream).await;
        }
        None | Some("credential") => {
            return Err(Failure::refused(
                Reason::BadRequest,
                "the list of calls takes GET, and their credential takes POST",
            ));
        }
        Some(path) => path,
    };
    let (id, wants_reply) = path.strip_suffix("/response").map_or((path, false), |id| (id, true));
    let is_theirs = |found: &CallWithId| caller.is_none_or(|name| found.call.about.caller == name);
    let find =
        || async { deferred.find_by_id(id).await?.filter(is_theirs).ok_or_else(no_such_call) };
    let (mut found, patience) =
        (find().await?, Patience::of(downstream.request().ok_or(Failure::CallerLeft)?));
    if is_read && patience.applied().is_some() {
        let was_held = found.call.is_held();
        let is_news =
            |it: &CallWithId| it.call.state.is_final() || (it.call.is_held() && !was_held);
        let news = patience.wait(deferred, Some(&found.call.reference), find, is_news);
        found = downstream.unless_left(news).await??;
    }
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
    let state = state_json(&gateway.policy(), Some(&found.id), &found.call);
    send_json(downstream, StatusCode::OK, patience.applied(), &state).await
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
        let detail = "the gateway holds as many bodies as it can, and has no room for this one";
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
