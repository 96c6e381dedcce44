//! The sixth stage: what the reply means for the limits, as far as can be told before the caller
//! gets it. What needs the whole body is settled later, in `reply`.

use std::time::Duration;

use outpace_core::breaker::Ending;
use outpace_core::model::Time;
use pingora::http::ResponseHeader;

use super::send::{BODY_TIMEOUT, BODY_USUAL_DELAY, Sent};
use super::settlement::Settlement;
use crate::telemetry::CallRecord;

/// A reply that has been read for a throttle. It must go to `reply` or to `discard`.
#[must_use]
pub struct Settled<'p> {
    pub(super) sent: Box<Sent<'p>>,
    /// The reply is a throttle, and the call is to be sent again once the pause is over.
    pub should_retry: bool,
}

/// With `retry_within`, a throttled call may be retried if its pause is no longer than that.
pub async fn settle<'p>(
    mut sent: Box<Sent<'p>>,
    retry_within: Option<Duration>,
    record: &CallRecord,
) -> Settled<'p> {
    let should_retry = decide(&mut sent, retry_within, record).await.unwrap_or(false);
    let settled = Settled { sent, should_retry };
    let status = settled.head().status.as_u16();
    let ending = if settled.is_throttle() { Ending::Throttle } else { Ending::Reply(status) };
    settled.sent.planned.note_ending(ending, record);
    settled
}

/// Returns whether to retry, or `None` if the decision is left to the end of the body.
async fn decide(
    sent: &mut Sent<'_>,
    retry_within: Option<Duration>,
    record: &CallRecord,
) -> Option<bool> {
    let settlement = sent.settlement.as_mut()?;
    let rules_need_body = settlement.read_head(&sent.head, record);
    if rules_need_body && !sent.upstream.has_ended() {
        if sent.head.status.is_success() {
            Box::pin(settlement.decide_after_body(&sent.head)).await;
            return None;
        }
        Box::pin(read_error_body(sent)).await?;
    }
    Some(sent.settlement.as_mut()?.decide(&sent.head, retry_within, record).await)
}

/// `None` if the body is too slow or too long to be read before the caller gets the head.
async fn read_error_body(sent: &mut Sent<'_>) -> Option<()> {
    if sent.read_ahead_for(BODY_USUAL_DELAY).await {
        return Some(());
    }
    // Other calls must not go on being sent while a throttle's body trickles in.
    sent.settlement.as_mut()?.pause_on_head(&sent.head).await;
    sent.read_ahead_for(BODY_TIMEOUT).await.then_some(())
}

impl Settled<'_> {
    pub fn head(&self) -> &ResponseHeader {
        &self.sent.head
    }

    pub fn head_mut(&mut self) -> &mut ResponseHeader {
        &mut self.sent.head
    }

    pub fn sent_at(&self) -> Time {
        self.sent.sent_at
    }

    /// As far as is known. A rule that reads the body of a success can match only at its end.
    pub fn is_throttle(&self) -> bool {
        self.sent.settlement.as_ref().is_some_and(Settlement::is_throttle)
    }
}
