//! The third stage: waiting until every limit has room.

use std::pin::pin;
use std::time::Duration;

use outpace_admission::{Permit, WaitOptions};
use outpace_core::model::Reason;

use super::plan::Planned;
use crate::proxy::request_body::MAX_BUFFERED;
use crate::proxy::{Downstream, Failure};
use crate::telemetry::CallRecord;

/// One attempt that has its share of each limit. Until it is sent, dropping it costs nothing.
pub struct Admitted<'p> {
    pub(super) planned: &'p Planned,
    /// `None` for a host of no provider.
    pub(super) permit: Option<Box<Permit>>,
}

pub async fn admit<'p>(
    planned: &'p Planned,
    max_wait: Duration,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Admitted<'p>, Failure> {
    let (gateway, generation) = (&planned.routed.gateway, planned.routed.generation);
    if gateway.is_closed() {
        return Err(Failure::refused(Reason::Overloaded, "the gateway is stopping"));
    }
    let Some(call) = planned.call() else { return Ok(Admitted { planned, permit: None }) };
    let (request, max_queue) = (&call.budget_request, call.provider.max_queue);
    let options = WaitOptions { arrived: record.arrived, max_wait, max_queue, generation };
    let permit = if call.provider.is_watched() {
        let (permit, would_have) = Box::pin(gateway.admission.watch(request, options)).await;
        // A call that is sent again on another connection is still one call.
        if !std::mem::replace(&mut record.is_watched, true) {
            record.would_have = would_have;
            gateway.metrics.watched(record);
        }
        permit
    } else {
        let began = gateway.clock.now();
        // Pinned here, because passing the future by value would store it twice in a waiting call.
        let admission = pin!(gateway.admission.admit(request, options));
        // More of the body is read ahead than socket buffers hold. Otherwise a caller could send all of
        // its body into those buffers and leave unseen, and its call would still be sent.
        let admitted = downstream
            .unless_left_reading(MAX_BUFFERED, planned.unless_down(admission, record))
            .await;
        record.waited += gateway.clock.now() - began;
        admitted??
    };

    record.availability = permit.availability().clone();
    for (claim, status) in request.claims.iter().zip(&record.availability.limits) {
        // Only a limit that is not enforced admits a call for which it has no room.
        if status.wait.is_some() {
            gateway.metrics.unenforced(record, &claim.limit.name);
        }
    }
    Ok(Admitted { planned, permit: Some(Box::new(permit)) })
}
