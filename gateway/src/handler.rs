//! Answers one request that a connection has read, and logs how it ended.

use std::sync::Arc;

use outpace_core::model::Reason;
use pingora::protocols::http::{ReusableHttpStream, ServerSession};

use crate::budget;
use crate::deferred::{self, Deferred};
use crate::proxy::stages::{self, Planned, Routing};
use crate::proxy::{Downstream, Failure, Gateway, WayIn, cached, problem};
use crate::telemetry::{CallRecord, Outcome};

/// Logs the call when it is dropped, so that a call which a stop cuts off is logged too.
struct LogOnDrop<'g> {
    gateway: &'g Gateway,
    record: CallRecord,
    has_ended: bool,
    /// The process that has taken over logs it instead.
    is_passed_on: bool,
}

/// Returns the connection if it can carry another request.
pub async fn serve(
    gateway: &Arc<Gateway>,
    deferred: &Deferred,
    session: Box<ServerSession>,
    way_in: WayIn<'_>,
) -> Option<ReusableHttpStream> {
    let record = gateway.call_began(session.req_header(), gateway.clock.now(), false);
    let mut call = LogOnDrop { gateway, record, has_ended: false, is_passed_on: false };
    let record = &mut call.record;
    if let Some(earlier) = way_in.earlier {
        earlier.restore(record);
    }
    let mut downstream =
        Downstream::new(session, gateway.buffers.clone(), record.request_id.clone());
    let result = loop {
        if let Some(successor) = gateway.successor.get() {
            let relayed = Box::pin(successor.relay(gateway, way_in, &mut downstream, record)).await;
            call.is_passed_on = !matches!(relayed, Err(Failure::Refused(_)));
            break relayed;
        }
        match answer(gateway, deferred, way_in, &mut downstream, record).await {
            Err(failure) if must_start_again(gateway, &failure) => {}
            result => break result,
        }
    };

    let is_whole = matches!(result, Ok(()) | Err(Failure::Refused(_)));
    match result {
        Ok(()) | Err(Failure::Replan | Failure::CallerHasAll) => {}
        Err(Failure::Refused(refused)) => {
            record.outcome = Outcome::Refused(refused.refusal.reason);
            // A call that was refused before it was planned has no limits to report.
            if downstream.status().is_none() {
                let _ =
                    Box::pin(problem::send(gateway, &mut downstream, &refused, None, record)).await;
            }
        }
        Err(Failure::CallerLeft) => record.cancel(),
        Err(Failure::Truncated) => record.outcome = Outcome::Truncated,
    }
    record.status = downstream.status();
    call.has_ended = true;
    drop(call);
    Box::pin(downstream.finish(is_whole)).await
}

/// Answers the request under the policy that is in force now.
async fn answer(
    gateway: &Arc<Gateway>,
    deferred: &Deferred,
    way_in: WayIn<'_>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    // Boxed, so that a call holds no memory for these stages while it waits in the queue.
    let Some(planned) =
        Box::pin(plan_or_answer(gateway, deferred, way_in, downstream, record)).await?
    else {
        return Ok(());
    };
    let result = match deferred::is_asked_for(&planned.routed.head.headers) {
        true => Box::pin(deferred::submit(deferred, &planned, downstream, record)).await,
        false => cached::serve(&planned, downstream, record).await,
    };
    if let Err(failure @ Failure::Refused(refused)) = &result
        && !must_start_again(gateway, failure)
    {
        let known = planned.call().map(|call| gateway.admission.as_known(&call.budget_request));
        let planned = planned.call().zip(known.as_deref());
        let _ = Box::pin(problem::send(gateway, downstream, refused, planned, record)).await;
    }
    result
}

/// `None` if the request was for one of the gateway's own paths, and has been answered. The plan is
/// boxed because the allocator rounds one large future up by more than two smaller pieces.
async fn plan_or_answer(
    gateway: &Arc<Gateway>,
    deferred: &Deferred,
    way_in: WayIn<'_>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Option<Box<Planned>>, Failure> {
    let request = downstream.request().ok_or(Failure::CallerLeft)?;
    match stages::route(gateway, request, way_in, record).await? {
        Routing::Upstream(routed) => {
            return stages::plan(routed, downstream, record).await.map(Box::new).map(Some);
        }
        Routing::Own(request) if request.path == "budget" => {
            Box::pin(budget::answer((gateway, deferred), way_in, downstream, record)).await?
        }
        Routing::Own(request) => {
            Box::pin(deferred::look_up(gateway, deferred, request, downstream, record)).await?
        }
    }
    Ok(None)
}

/// A take-over closes the stores under a request that has already begun.
fn must_start_again(gateway: &Gateway, failure: &Failure) -> bool {
    match failure {
        Failure::Refused(it) => {
            it.refusal.reason == Reason::StoreUnavailable && gateway.successor.get().is_some()
        }
        other => matches!(other, Failure::Replan),
    }
}

impl Drop for LogOnDrop<'_> {
    fn drop(&mut self) {
        if self.is_passed_on {
            return self.gateway.note_usage_only(&self.record);
        }
        if !self.has_ended {
            self.record.cancel();
        }
        self.gateway.call_ended(&self.record);
    }
}
