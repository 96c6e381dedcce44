//! `/.well-known/outpace/calls`: a caller's calls, in the order in which they ended.

use http::StatusCode;
use outpace_core::model::{Reason, Refusal};
use serde_json::json;

use super::status::state_json;
use super::waiting::Patience;
use crate::deferred::service::{Deferred, unavailable};
use crate::proxy::stages::OwnRequest;
use crate::proxy::{Downstream, Failure, Gateway, send_json};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

pub async fn list(
    gateway: &Gateway,
    deferred: &Deferred,
    request: &OwnRequest,
    downstream: &mut Downstream,
) -> Result<(), Failure> {
    let head = downstream.request().ok_or(Failure::CallerLeft)?;
    let owner = deferred.keys_of(head, request.caller.as_deref()).owner.ok_or_else(no_owner)?;
    let (mut after, mut limit, patience) = (0, DEFAULT_PAGE_SIZE, Patience::of(head));
    for (name, value) in
        form_urlencoded::parse(request.query.as_bytes()).filter(|it| !it.1.is_empty())
    {
        let bad = |rule| Refusal::new(Reason::BadRequest, rule);
        match &*name {
            "after" => {
                after =
                    value.parse().map_err(|_| bad("`after` is the `next` of an earlier answer"))?
            }
            "limit" => limit = value.parse().map_err(|_| bad("`limit` is a whole number"))?,
            _ => {}
        }
    }
    let read = || async {
        deferred
            .calls
            .ended(&owner, after, limit.clamp(1, MAX_PAGE_SIZE))
            .await
            .map_err(unavailable)
    };
    let calls = patience.wait(deferred, None, read, |calls| !calls.is_empty());
    let calls = downstream.unless_left(calls).await??;

    let (policy, next) = (gateway.policy(), calls.last().and_then(|call| call.end_number));
    let calls = calls.iter().map(|call| state_json(&policy, deferred.id_of(call).as_deref(), call));
    let body = json!({ "calls": Vec::from_iter(calls), "next": next.unwrap_or(after).to_string() });
    send_json(downstream, StatusCode::OK, patience.applied(), &body).await
}

pub fn no_owner() -> Refusal {
    let detail =
        "the policy has no `callers`, so send the credential that the calls were submitted with";
    Refusal::new(Reason::Denied, detail)
}
