//! The route and plan stages, for a call that comes from the store.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use outpace_core::model::{BudgetRequest, Reason, Refusal};
use pingora::http::RequestHeader;

use crate::deferred::call::StoredCall;
use crate::deferred::message::Request;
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
    let head = head(&call.about.method, request);
    let head = head.map_err(|_| Refusal::new(Reason::BadRequest, "the request is not valid"))?;
    *record = gateway.call_began(&head, record.arrived, true);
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

fn head(method: &str, request: &Request) -> pingora::Result<RequestHeader> {
    let mut head = request.head(method)?;
    if !request.message.body.is_empty() {
        head.insert_header(CONTENT_LENGTH, request.message.body.len())?;
    }
    Ok(head)
}
