//! The route and plan stages, for a call that comes from the store.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use outpace_core::model::{BudgetRequest, Reason, Refusal};
use pingora::http::RequestHeader;

use crate::deferred::call::StoredCall;
use crate::deferred::message::{Message, Request};
use crate::proxy::stages::{self, Planned};
use crate::proxy::{Downstream, Failure, Gateway};
use crate::telemetry::CallRecord;

/// Plans the call under the policy that is in force now.
pub async fn plan(
    gateway: &Arc<Gateway>,
    call: &StoredCall,
    request: &Request,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Planned, Failure> {
    let head = head(&call.about.method, &request.message);
    let head = head.map_err(|_| Refusal::new(Reason::BadRequest, "the request is not valid"))?;
    record.method = head.method.clone();
    let routed = stages::route_stored(gateway, &call.about.caller, &head, &request.url)?;
    stages::plan(routed, downstream, record).await
}

/// What the call would need from its limits now. `None` if the policy refuses it.
pub async fn budget_request_of(
    gateway: &Arc<Gateway>,
    call: &StoredCall,
    request: &Request,
) -> Option<Arc<BudgetRequest>> {
    let downstream = &mut Downstream::detached(request.message.body.clone());
    let planned =
        plan(gateway, call, request, downstream, &mut CallRecord::default()).await.ok()?;
    Some(planned.call()?.budget_request.clone())
}

fn head(method: &str, message: &Message) -> pingora::Result<RequestHeader> {
    let mut head = RequestHeader::build(method, b"/", None)?;
    for (name, value) in message.header_lines() {
        head.append_header(name, value)?;
    }
    if !message.body.is_empty() {
        head.insert_header(CONTENT_LENGTH, message.body.len())?;
    }
    Ok(head)
}
