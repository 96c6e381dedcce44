use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use pingora::http::ResponseHeader;
use tokio::time::{Instant, timeout_at};

use super::Failure;
use super::downstream::Downstream;
use super::exchange::Exchange;
use super::settlement::Settlement;
use super::upstream::{Break, Upstream};
use crate::telemetry::Outcome;

/// The body of an error is read this far before the caller sees its head, if a rule needs it.
const MAX_READ_AHEAD: usize = 64 << 10;
/// Such a body nearly always comes with its head. Past this, the head alone pauses the scope.
const BODY_GRACE: Duration = Duration::from_millis(20);
const BODY_PATIENCE: Duration = Duration::from_secs(2);

/// A provider's reply whose head has come. It must be relayed or discarded.
pub struct Answer {
    pub head: ResponseHeader,
    upstream: Upstream,
    /// `None` for a host of no provider.
    settlement: Option<Settlement>,
    read_ahead: VecDeque<Bytes>,
    /// The provider broke off while its body was being read ahead.
    broken: bool,
}

/// Sees a reply's body on its way to the caller.
pub trait Tap: Send {
    fn chunk(&mut self, _chunk: &Bytes) {}

    /// It wants no more, and there is no caller who does.
    fn is_full(&self) -> bool {
        false
    }

    /// What to wait for before more is read.
    fn hold_up(&mut self) -> Option<BoxFuture<'_, ()>> {
        None
    }

    /// The body was whole. This comes before the caller has its last byte.
    fn end(&mut self, _throttled: bool) {}
}

impl Tap for () {}

impl Answer {
    pub fn new(
        head: ResponseHeader,
        upstream: Upstream,
        settlement: Option<Settlement>,
    ) -> Box<Answer> {
        Box::new(Answer { head, upstream, settlement, read_ahead: VecDeque::new(), broken: false })
    }

    /// As far as is known. A rule that reads the body of a success is judged only at its end.
    pub fn is_throttle(&self) -> bool {
        self.settlement.as_ref().is_some_and(Settlement::is_throttle)
    }

    /// Reads the head for throttles and counts. Returns whether the call is to be tried again.
    pub(super) async fn judge(&mut self, exchange: &Exchange, may_retry: bool) -> bool {
        let Some(settlement) = &mut self.settlement else { return false };
        if settlement.replied(exchange, &self.head) && !self.upstream.has_ended() {
            if self.head.status.is_success() {
                Box::pin(settlement.await_body(exchange, &self.head)).await;
                return false;
            }
            if !Box::pin(self.read_error(exchange)).await {
                return false;
            }
        }
        let Some(settlement) = &mut self.settlement else { return false };
        settlement.conclude(exchange, &self.head, may_retry).await
    }

    /// Returns whether there is no more of the body to come.
    async fn read_error(&mut self, exchange: &Exchange) -> bool {
        if self.read_ahead_for(BODY_GRACE).await {
            return true;
        }
        if let Some(settlement) = &mut self.settlement {
            settlement.pause_on_head(exchange, &self.head).await;
        }
        self.read_ahead_for(BODY_PATIENCE).await
    }

    async fn read_ahead_for(&mut self, max_wait: Duration) -> bool {
        let deadline = Instant::now() + max_wait;
        let mut held: usize = self.read_ahead.iter().map(Bytes::len).sum();
        while !self.upstream.has_ended() && !self.broken && held < MAX_READ_AHEAD {
            match timeout_at(deadline, self.upstream.read_chunk()).await {
                Ok(Ok(chunk)) => {
                    held += chunk.len().max(1);
                    self.settlement.iter_mut().for_each(|settlement| settlement.scan(&chunk));
                    self.read_ahead.push_back(chunk);
                }
                Ok(Err(_)) => self.broken = true,
                Err(_) => break,
            }
        }
        self.upstream.has_ended() || self.broken
    }

    /// Streams the reply to the caller.
    pub async fn relay(
        mut self: Box<Self>,
        exchange: &mut Exchange,
        downstream: &mut Downstream,
        tap: &mut dyn Tap,
    ) -> Result<(), Failure> {
        exchange.record.outcome = Outcome::Forwarded;
        if downstream.may_break_off(self.head.status)
            && Box::pin(self.read_ahead_for(BODY_PATIENCE)).await
        {
            Box::pin(downstream.discard_body()).await;
        }
        let mut head = self.head_for_caller();
        exchange.decorate(&mut head);
        if self.upstream.has_ended() && self.read_ahead.is_empty() {
            tap.end(self.finish(exchange).await);
            return downstream.send_head(head, true).await;
        }
        let last = match self.stream(head, downstream, tap).await {
            Ok(last) => last,
            Err(failure) => {
                self.finish(exchange).await;
                return Err(failure);
            }
        };
        // Accounts are settled first, so that the caller's next call finds them so.
        let trailers = self.upstream.trailers.take();
        tap.end(self.finish(exchange).await);
        downstream.send_chunk(last, trailers.is_none()).await?;
        match trailers {
            Some(trailers) => downstream.send_trailers(trailers).await,
            None => Ok(()),
        }
    }

    /// A copy only if the accounts will read the head again.
    fn head_for_caller(&mut self) -> ResponseHeader {
        if self.settlement.as_ref().is_some_and(Settlement::is_unfinished) {
            return self.head.clone();
        }
        std::mem::replace(&mut self.head, http::Response::new(()).into_parts().0.into())
    }

    /// Sends all but the last chunk, which it returns.
    async fn stream(
        &mut self,
        head: ResponseHeader,
        downstream: &mut Downstream,
        tap: &mut dyn Tap,
    ) -> Result<Bytes, Failure> {
        downstream.send_head(head, false).await?;
        loop {
            let chunk = match self.read_ahead.pop_front() {
                Some(chunk) => chunk,
                None if self.broken => return Err(Failure::Truncated),
                None => {
                    let chunk =
                        self.upstream.next_chunk(downstream).await.map_err(
                            |broke| match broke {
                                Break::Caller(_) => Failure::CallerLeft,
                                Break::Provider(_) | Break::Proxy(_) => Failure::Truncated,
                            },
                        )?;
                    self.settlement.iter_mut().for_each(|settlement| settlement.scan(&chunk));
                    chunk
                }
            };
            tap.chunk(&chunk);
            if self.upstream.has_ended() && self.read_ahead.is_empty() {
                return Ok(chunk);
            }
            if tap.is_full() {
                return Err(Failure::CallerLeft);
            }
            downstream.send_chunk(chunk, false).await?;
            if let Some(wait) = tap.hold_up() {
                wait.await;
            }
        }
    }

    /// For a reply that the caller is not to get. A short body is read, to keep the connection.
    pub async fn discard(mut self: Box<Self>, exchange: &mut Exchange) {
        self.read_ahead_for(BODY_GRACE).await;
        self.finish(exchange).await;
    }

    /// Returns whether the reply was a throttle.
    async fn finish(self: Box<Self>, exchange: &mut Exchange) -> bool {
        let Answer { head, upstream, settlement, .. } = *self;
        let whole = upstream.has_ended();
        // Before the slot is given back, so that the next call finds the connection pooled.
        upstream.release(&exchange.gateway.dialer).await;
        let Some(mut settlement) = settlement else { return false };
        settlement.ended(exchange, &head, whole).await;
        let throttled = settlement.is_throttle();
        settlement.close(exchange);
        throttled
    }
}
