//! Gets a reply for a live call, with as many attempts as are safe and allowed.

use std::time::Duration;

use http::{HeaderName, HeaderValue};
use outpace_cache::AdmittedFlag;

use super::stages::{self, Planned, SendError, Settled};
use super::{Downstream, Failure};
use crate::dial::Resend;
use crate::telemetry::CallRecord;

/// How often an idempotent call is sent again because its connection failed.
const MAX_RESENDS: u32 = 2;
/// How long a call waits each time that the provider says it did not process it. The usual cause is a
/// connection that is being retired, which needs no wait. A provider that keeps refusing is overloaded.
const UNPROCESSED_WAITS_MS: [u64; 8] = [0, 0, 25, 50, 100, 200, 400, 800];

/// What the cache adds to a call whose reply it may store.
#[derive(Default)]
pub struct CacheHooks {
    /// Asks the provider whether the stored reply is still good.
    pub condition: Option<(HeaderName, HeaderValue)>,
    /// Tells the equal calls that wait for this one whether it has been admitted.
    pub admitted_flag: Option<AdmittedFlag>,
}

/// Returns the reply that the caller is to get. Every attempt is admitted and charged on its own.
pub async fn fetch<'p>(
    planned: &'p Planned,
    cache: &CacheHooks,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Settled<'p>, Failure> {
    let gateway = &planned.routed.gateway;
    let max_attempts = planned.call().map_or(1, |call| call.provider.retry.attempts);
    if max_attempts > 1 && record.attempts == 0 {
        gateway.retries.note_call(&record.provider, gateway.clock.now());
    }
    let (mut resends, mut unprocessed, mut renewals) = (0, 0, 0);
    let mut failure = loop {
        cache.set_admitted(false);
        let max_wait = planned.max_wait(record);
        let admitted = match stages::admit(planned, max_wait, downstream, record).await {
            Ok(admitted) => admitted,
            Err(failure) => break failure,
        };
        cache.set_admitted(true);
        // Boxed, so that a call holds no memory for these stages while it waits in the queue.
        let attempt = Box::pin(async {
            let condition = cache.condition.as_ref();
            let failures = resends + unprocessed;
            let connected =
                stages::connect(admitted, condition, failures, downstream, record).await?;
            stages::send(connected, downstream, record).await
        });
        let sent = match attempt.await {
            Ok(sent) => sent,
            Err(SendError { resend: Resend::Unprocessed, .. })
                if downstream.body.is_intact()
                    && let Some(wait) = UNPROCESSED_WAITS_MS.get(unprocessed as usize) =>
            {
                unprocessed += 1;
                let wait = tokio::time::sleep(Duration::from_millis(*wait));
                Box::pin(downstream.unless_left(wait)).await?;
                continue;
            }
            Err(SendError { resend: Resend::IfIdempotent, .. })
                if resends < MAX_RESENDS && planned.can_repeat(downstream) =>
            {
                resends += 1;
                continue;
            }
            Err(SendError { failure, .. }) => {
                planned.note_failure(&failure, downstream, record);
                break failure;
            }
        };
        let may_retry =
            record.attempts - resends - renewals < max_attempts && planned.can_repeat(downstream);
        let settled =
            stages::settle(sent, may_retry.then(|| planned.max_wait(record)), record).await;
        let may_renew = renewals == 0 && planned.can_repeat(downstream);
        if settled.replace_rejected_token(may_renew).await {
            renewals += 1;
        } else if !settled.should_retry {
            return Ok(settled);
        }
        Box::pin(stages::discard(settled, record)).await;
    };
    if let Failure::Refused(refused) = &mut failure {
        refused.refusal.sent = record.attempts > 0;
    }
    Err(failure)
}

impl CacheHooks {
    fn set_admitted(&self, is_admitted: bool) {
        if let Some(admitted_flag) = &self.admitted_flag {
            admitted_flag.set(is_admitted);
        }
    }
}
