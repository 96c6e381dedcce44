//! `/.well-known/outpace/calls/ID`: a call's state, its reply, and cancelling it.

use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};
use pingora::http::ResponseHeader;

use super::{CALLS_PATH, header_lines, send_state};
use crate::deferred::{Cause, Claimed, State, StoredCall, unavailable};
use crate::proxy::downstream::Downstream;
use crate::proxy::{Failure, Gateway};
use crate::telemetry::{CallRecord, Outcome};
use outpace_core::model::{Reason, Refusal};
use outpace_core::policy::{Caller, Policy};

pub struct Lookup {
    caller: Caller,
    /// What follows [`CALLS_PATH`].
    path: String,
}

impl Lookup {
    pub fn of(path: &str, caller: &Caller) -> Option<Box<Lookup>> {
        let path = path.strip_prefix(CALLS_PATH)?.into();
        Some(Box::new(Lookup { caller: caller.clone(), path }))
    }
}

pub async fn answer(
    gateway: &Gateway,
    policy: &Policy,
    lookup: Box<Lookup>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let (Lookup { caller, path }, deferred) = (*lookup, &gateway.deferred);
    let path = path.split('?').next().unwrap_or_default().trim_end_matches('/');
    let (id, wants_reply) = path.strip_suffix("/response").map_or((path, false), |id| (id, true));
    let is_theirs =
        |found: &Claimed| !policy.has_callers() || found.call.about.caller == caller.name.text;
    let mut claimed = deferred.claim(id).await?.filter(is_theirs).ok_or_else(no_such_call)?;
    record.outcome = Outcome::LookedUp;
    match (&record.method, wants_reply) {
        (&Method::GET | &Method::HEAD, true) => {
            return send_reply(gateway, &claimed.call, downstream).await;
        }
        (&Method::GET | &Method::HEAD, false) => {}
        (&Method::DELETE, false) => {
            let after = deferred.cancel(&claimed.call, Cause::BY_CALLER).await;
            claimed.call = after.map_err(unavailable)?.ok_or_else(no_such_call)?;
            if claimed.call.state != State::Cancelled {
                let state = claimed.call.state.name();
                let detail = format!("only a waiting call can be cancelled, and this is {state}");
                return Err(Failure::refused(Reason::Conflict, detail));
            }
        }
        _ => {
            let detail = "a deferred call takes GET and DELETE, and its response takes GET";
            return Err(Failure::refused(Reason::BadRequest, detail));
        }
    }
    send_state(downstream, StatusCode::OK, &claimed).await
}

async fn send_reply(
    gateway: &Gateway,
    call: &StoredCall,
    downstream: &mut Downstream,
) -> Result<(), Failure> {
    let Some(status) = call.status.filter(|_| call.has_reply()) else {
        let (state, why) = (call.state.name(), call.cause.explained());
        let detail = format!("there is no reply to give; the call's state is {state}: {why}");
        return Err(Failure::refused(Reason::Conflict, detail));
    };
    let loan = gateway.buffers.lend(call.size as usize);
    if loan.is_none() && !call.is_small() {
        return Err(Failure::refused(
            Reason::Overloaded,
            "the gateway holds as many bodies as it can",
        ));
    }
    let reply = gateway.deferred.reply(call).await?.ok_or_else(no_such_call)?;
    let head = || -> pingora::Result<ResponseHeader> {
        let mut head = ResponseHeader::build(status, None)?;
        for (name, value) in header_lines(&reply.headers) {
            head.append_header(name, value)?;
        }
        if !matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
            head.insert_header(CONTENT_LENGTH, reply.body.len())?;
        }
        Ok(head)
    };
    downstream.send_whole(head().map_err(|_| Failure::CallerLeft)?, reply.body).await
}

fn no_such_call() -> Refusal {
    Refusal::new(Reason::NotFound, "there is no such deferred call, or it is no longer kept")
}
