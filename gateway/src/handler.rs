//! Answers one request that a connection has read, and logs how it ended.

use std::sync::Arc;

use pingora::protocols::http::{ReusableHttpStream, ServerSession};

use crate::budget;
use crate::deferred::{self, Deferred};
use crate::proxy::stages::{self, Routing};
use crate::proxy::{Downstream, Failure, Gateway, WayIn, cached, problem};
use crate::telemetry::{CallRecord, Outcome};

/// Logs the call when it is dropped, so that a call which a stop cuts off is logged too.
struct LogOnDrop<'g> {
    gateway: &'g Gateway,
    record: CallRecord,
    has_ended: bool,
}

/// Returns the connection if it can carry another request.
pub async fn serve(
    gateway: &Arc<Gateway>,
    deferred: &Deferred,
    session: Box<ServerSession>,
    way_in: WayIn<'_>,
) -> Option<ReusableHttpStream> {
    let record = gateway.call_began(session.req_header(), gateway.clock.now(), false);
    let mut call = LogOnDrop { gateway, record, has_ended: false };
    let record = &mut call.record;
    let mut downstream = Downstream::new(session, gateway.buffers.clone(), &record.request_id);
    let result = loop {
        match answer(gateway, deferred, way_in, &mut downstream, record).await {
            Err(Failure::Replan) => {}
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
    downstream.finish(is_whole).await
}

/// Answers the request under the policy that is in force now.
async fn answer(
    gateway: &Arc<Gateway>,
    deferred: &Deferred,
    way_in: WayIn<'_>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let request = downstream.request().ok_or(Failure::CallerLeft)?;
    let routed = match stages::route(gateway, request, way_in, record).await? {
        Routing::Upstream(routed) => routed,
        Routing::Own(request) if request.path == "budget" => {
            return Box::pin(budget::answer((gateway, deferred), way_in, downstream, record)).await;
        }
        Routing::Own(request) => {
            return Box::pin(deferred::look_up(gateway, deferred, request, downstream, record))
                .await;
        }
    };
    let planned = stages::plan(routed, downstream, record).await?;
    let result = match deferred::is_asked_for(&planned.routed.head.headers) {
        true => Box::pin(deferred::submit(deferred, &planned, downstream, record)).await,
        false => cached::serve(&planned, downstream, record).await,
    };
    if let Err(Failure::Refused(refused)) = &result {
        let known = planned.call().map(|call| gateway.admission.as_known(&call.budget_request));
        let planned = planned.call().zip(known.as_deref());
        let _ = Box::pin(problem::send(gateway, downstream, refused, planned, record)).await;
    }
    result
}

impl Drop for LogOnDrop<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.record.cancel();
        }
        self.gateway.call_ended(&self.record);
    }
}
