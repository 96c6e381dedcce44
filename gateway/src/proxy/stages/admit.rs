//! The third stage: waiting until every limit has room.

use std::pin::pin;
use std::time::Duration;

use outpace_admission::{Permit, WaitOptions};
use outpace_core::budget::Resource;
use outpace_core::model::{Reason, Time, Timing};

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

/// Adds a wait to the call's record when it is dropped, however the wait has ended.
struct Wait<'a> {
    planned: &'a Planned,
    record: &'a mut CallRecord,
    began: Time,
    held_by: Option<Resource>,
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
    if gateway.successor.get().is_some() {
        return Err(match planned.routed.timing {
            Timing::Live => Failure::Replan,
            Timing::Deferred => {
                Failure::refused(Reason::StoreUnavailable, "another process has taken over")
            }
        });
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
        let mut wait = Wait { planned, record, began: gateway.clock.now(), held_by: None };
        // Pinned here, because passing the future by value would store it twice in a waiting call.
        let admitted = {
            let admission =
                pin!(gateway.admission.admit_noting(request, options, &mut wait.held_by));
            // More of the body is read ahead than socket buffers hold. Otherwise a caller could send all of
            // its body into those buffers and leave unseen, and its call would still be sent.
            downstream
                .unless_left_reading(MAX_BUFFERED, planned.unless_down(admission, wait.record))
                .await?
        };
        if let Err(Failure::Refused(refused)) = &admitted {
            gateway.metrics.shortfalls.note_refused(
                request,
                &refused.availability,
                gateway.clock.now(),
            );
            if wait.held_by.is_none() {
                wait.held_by = refused.availability.block(request).map(|block| block.resource);
            }
        }
        admitted?
    };

    record.availability = permit.availability().clone();
    for (claim, status) in request.claims.iter().zip(&record.availability.limits) {
        // Only a limit that is not enforced admits a call for which it has no room.
        if status.wait.is_some() {
            gateway.metrics.unenforced(record, &claim.limit.name);
        }
    }
    Ok(Admitted { planned, permit: Some(permit) })
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let held_by = self.held_by.take().zip(self.planned.call()).and_then(|held| match held {
            (Resource::Limit(stored, _), call) => {
                let claim = call.budget_request.claims.iter().find(|it| it.key.limit == stored);
                Some(claim?.limit.name.clone())
            }
            (Resource::Pause(scope), call) => {
                Some(format!("pause:{}", call.provider.shown_scope(&scope)).into())
            }
        });
        self.record.add_wait(held_by, self.began, self.planned.routed.gateway.clock.now());
    }
}
