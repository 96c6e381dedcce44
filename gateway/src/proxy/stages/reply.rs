//! The last stage: streaming the reply to the caller, and closing the attempt's accounts.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::TRAILER;
use outpace_core::scan;
use pingora::http::ResponseHeader;

use super::send::{BODY_TIMEOUT, BODY_USUAL_DELAY, Sent};
use super::settle::Settled;
use crate::proxy::upstream::{RelayError, Upstream};
use crate::proxy::{Downstream, Failure, grpc};
use crate::telemetry::{CallRecord, Outcome};

/// How long the end of an event stream is waited for once its caller has left.
const END_OF_STREAM_DELAY: Duration = Duration::from_millis(100);

/// Takes a copy of a reply's body as it passes, for the cache or for a deferred call.
pub trait BodySink: Send {
    fn chunk(&mut self, chunk: &Bytes);

    /// Whether to stop reading the reply. It must be false while a caller is reading it.
    fn is_full(&self) -> bool {
        false
    }

    /// What to wait for before the next chunk is read.
    fn ready(&mut self) -> Option<BoxFuture<'_, ()>> {
        None
    }

    /// The whole body has passed. This comes before the caller has its last byte.
    ///
    /// Without `is_certain`, the body ended with its connection, in a way that anyone on the path could
    /// have caused. Clients take such a body for whole, but it may not be.
    fn end(&mut self, is_throttle: bool, is_certain: bool, record: &CallRecord);

    /// The reply paused its scope for this long. Zero if the pause lasts until an operator ends it.
    fn paused_for(&mut self, _wait: Duration) {}
}

/// If a stop drops the call in the middle of its reply, this records the usage that has passed.
struct Streaming<'a, 'p> {
    sent: &'a mut Sent<'p>,
    record: &'a mut CallRecord,
    has_ended: bool,
}

impl Drop for Streaming<'_, '_> {
    fn drop(&mut self) {
        if let Some(settlement) = self.sent.settlement.as_ref().filter(|_| !self.has_ended) {
            settlement.note_progress(&self.sent.head, self.record);
        }
    }
}

pub async fn reply(
    settled: Settled<'_>,
    sink: &mut dyn BodySink,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<(), Failure> {
    let mut sent = settled.sent;
    record.outcome = Outcome::Forwarded;
    if downstream.may_abort_upload(sent.head.status)
        && Box::pin(sent.read_ahead_for(BODY_TIMEOUT)).await
    {
        Box::pin(downstream.discard_body()).await;
    }
    let mut head = take_head(&mut sent);
    sent.planned.decorate(&mut head, downstream, record);
    let (dialer, is_success) = (&sent.planned.routed.gateway.dialer, head.status.is_success());
    let unfinished = if sent.upstream.has_ended() && sent.read_ahead.is_empty() {
        let unfinished = close(sent, Some(sink), true, record).await;
        downstream.send_head(head, true).await?;
        unfinished
    } else {
        let (is_event_stream, mut has_said_done) = (scan::is_event_stream(&head.headers), false);
        let last = {
            let mut streaming = Streaming { sent: &mut sent, record, has_ended: false };
            let last = stream(streaming.sent, head, (sink, &mut has_said_done), downstream).await;
            streaming.has_ended = true;
            last
        };
        if is_event_stream && matches!(last, Err(Failure::CallerLeft)) && !sink.is_full() {
            // SDKs close at a stream's last event, a moment before its HTTP body ends.
            Box::pin(sent.read_ahead_for(END_OF_STREAM_DELAY)).await;
            if has_said_done
                || (sent.upstream.has_ended() && sent.read_ahead.iter().all(Bytes::is_empty))
            {
                sent.read_ahead.iter().for_each(|chunk| sink.chunk(chunk));
                close(sent, Some(sink), true, record).await;
                return Err(Failure::CallerHasAll);
            }
        }
        let trailers = sent.upstream.trailers.clone();
        // Before the last byte goes, so that the caller's next call finds the limits settled.
        let unfinished = close(sent, Some(sink), last.is_ok(), record).await;
        downstream.send_chunk(last?, trailers.is_none()).await?;
        if let Some(trailers) = trailers {
            downstream.send_trailers(trailers).await?;
        }
        unfinished
    };
    // A provider may accept an upload before it has read it. An error, or the end of a gRPC call, tells
    // the caller to stop sending instead.
    if let Some(mut upstream) = unfinished
        && is_success
        && !downstream.request().is_some_and(grpc::is_call)
    {
        Box::pin(async {
            upstream.finish_upload(downstream).await;
            upstream.release(dialer).await;
        })
        .await;
    }
    Ok(())
}

/// For a reply that the caller is not to get. A short body is read, to keep the connection.
pub async fn discard(settled: Settled<'_>, record: &mut CallRecord) {
    let mut sent = settled.sent;
    sent.read_ahead_for(BODY_USUAL_DELAY).await;
    close(sent, None, false, record).await;
}

/// Copies the head only if the settlement is likely to read it again at the end of the body.
fn take_head(sent: &mut Sent<'_>) -> ResponseHeader {
    let has_trailers =
        sent.head.headers.contains_key(TRAILER) || grpc::is_call(&sent.planned.routed.head);
    if sent.settlement.as_ref().is_some_and(|it| has_trailers || it.needs_end_of_body()) {
        return sent.head.clone();
    }
    let (mut bare, ()) = http::Response::new(()).into_parts();
    bare.status = sent.head.status;
    std::mem::replace(&mut sent.head, bare.into())
}

/// Sends the head and all but the last chunk, which it returns.
async fn stream(
    sent: &mut Sent<'_>,
    head: ResponseHeader,
    (sink, has_said_done): (&mut dyn BodySink, &mut bool),
    downstream: &mut Downstream,
) -> Result<Bytes, Failure> {
    downstream.send_head(head, false).await?;
    loop {
        let chunk = match sent.read_ahead.pop_front() {
            Some(chunk) => chunk,
            None if sent.is_broken => return Err(Failure::Truncated),
            None => match sent.upstream.next_chunk(downstream).await {
                Ok(chunk) => {
                    sent.scan(&chunk);
                    chunk
                }
                Err(RelayError::Caller(_)) => return Err(Failure::CallerLeft),
                Err(RelayError::Provider(_)) => return Err(Failure::Truncated),
            },
        };
        sink.chunk(&chunk);
        *has_said_done = chunk.trim_ascii_end().ends_with(b"[DONE]");
        if sent.upstream.has_ended() && sent.read_ahead.is_empty() {
            return Ok(chunk);
        }
        if sink.is_full() {
            return Err(Failure::CallerLeft);
        }
        sent.upstream.pass_on(chunk, downstream).await?;
        if let Some(ready) = sink.ready() {
            ready.await;
        }
    }
}

/// Ends the attempt. With `is_whole`, the sink has had all of the body. Returns the provider's side
/// if some of the request has yet to be sent.
async fn close(
    sent: Box<Sent<'_>>,
    sink: Option<&mut dyn BodySink>,
    is_whole: bool,
    record: &mut CallRecord,
) -> Option<Box<Upstream>> {
    let Sent { planned, mut head, upstream, mut settlement, first_byte, .. } = *sent;
    record.first_byte = first_byte;
    if let Some((settlement, trailers)) = settlement.as_mut().zip(upstream.trailers.as_ref()) {
        settlement.read_trailers(&mut head, trailers, record);
    }
    let has_ended = upstream.has_ended();
    let is_certain = !upstream.connection.transport.lacks_close_notify();
    let unfinished = if upstream.is_uploading() {
        Some(Box::new(upstream))
    } else {
        // Before the concurrency slot is given back, so that the next call finds the connection pooled.
        upstream.release(&planned.routed.gateway.dialer).await;
        None
    };
    let (mut is_throttle, mut pause) = (false, None);
    if let Some(mut settlement) = settlement {
        settlement.read_end(&head, has_ended, record).await;
        (is_throttle, pause) = (settlement.is_throttle(), settlement.pause());
        settlement.close(record);
    }
    let sink = sink?;
    if let Some(wait) = pause {
        sink.paused_for(wait);
    }
    if is_whole {
        sink.end(is_throttle, is_certain, record);
    }
    unfinished
}
