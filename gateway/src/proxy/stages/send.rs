//! The fifth stage: sending the request, up to the head of the reply.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use outpace_core::model::Time;
use pingora::http::ResponseHeader;
use tokio::time::{Instant, timeout_at};

use super::admit::Admitted;
use super::connect::Connected;
use super::plan::Planned;
use super::settlement::Settlement;
use crate::proxy::upstream::{self, RelayError, Upstream};
use crate::proxy::{Downstream, Failure};
use crate::telemetry::CallRecord;

/// The most of a reply's body that is read before the caller gets the head.
const MAX_READ_AHEAD: usize = 64 << 10;
/// An error's body nearly always comes within this long of its head.
pub(super) const BODY_USUAL_DELAY: Duration = Duration::from_millis(20);
/// The longest that a reply's head is kept from the caller while its body is read ahead.
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(2);

/// An attempt whose reply's head has come.
pub struct Sent<'p> {
    pub(super) planned: &'p Planned,
    pub(super) sent_at: Time,
    pub(super) head: ResponseHeader,
    pub(super) upstream: Upstream,
    /// `None` for a host of no provider.
    pub(super) settlement: Option<Settlement<'p>>,
    /// The start of the body, which the caller has yet to get.
    pub(super) read_ahead: VecDeque<Bytes>,
    /// The provider broke off while the body was being read ahead.
    pub(super) is_broken: bool,
}

/// An attempt that got no reply. The provider may have received it.
pub struct SendError {
    pub failure: Failure,
    /// The connection seems to have been dead before the attempt, so another one may well work.
    pub was_stale: bool,
}

pub async fn send<'p>(
    connected: Connected<'p>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Box<Sent<'p>>, SendError> {
    let Connected { admitted: Admitted { planned, permit }, mut upstream, head } = connected;
    let (gateway, origin) = (&planned.routed.gateway, &planned.routed.target.origin);
    downstream.body.rewind(planned.can_repeat(downstream));
    record.attempts += 1;
    let sent_at = gateway.clock.now();
    let settlement = permit.zip(planned.call());
    let settlement = settlement
        .map(|(permit, call)| Settlement::begin(&planned.routed, call, permit, sent_at, record));

    let error = match upstream.send(head, downstream).await {
        Ok(head) => match upstream.connection.proxy_refusal(&head, origin) {
            Some(refusal) => SendError::from(Failure::from(refusal)),
            None => {
                let (read_ahead, is_broken) = (VecDeque::new(), false);
                let sent =
                    Sent { planned, sent_at, head, upstream, settlement, read_ahead, is_broken };
                return Ok(Box::new(sent));
            }
        },
        Err(RelayError::Caller(failure)) => failure.into(),
        Err(RelayError::Provider(error)) => SendError {
            failure: upstream::refusal(&error, origin).into(),
            was_stale: upstream.was_stale(&error, &gateway.dialer),
        },
    };
    if let Some(settlement) = settlement {
        gateway.metrics.attempted(record, None);
        settlement.close(record);
    }
    upstream.release(&gateway.dialer).await;
    Err(error)
}

impl Sent<'_> {
    /// Reads ahead in the body for up to `timeout`. Returns whether no more of it will come.
    pub(super) async fn read_ahead_for(&mut self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let mut held: usize = self.read_ahead.iter().map(Bytes::len).sum();
        while !self.upstream.has_ended() && !self.is_broken && held < MAX_READ_AHEAD {
            match timeout_at(deadline, self.upstream.read_chunk()).await {
                Ok(Ok(chunk)) => {
                    held += chunk.len().max(1);
                    self.scan(&chunk);
                    self.read_ahead.push_back(chunk);
                }
                Ok(Err(_)) => self.is_broken = true,
                Err(_) => break,
            }
        }
        self.upstream.has_ended() || self.is_broken
    }

    pub(super) fn scan(&mut self, chunk: &Bytes) {
        if let Some(scanner) = self.settlement.as_mut().and_then(Settlement::scanner) {
            scanner.push(chunk);
        }
    }
}

impl From<Failure> for SendError {
    fn from(failure: Failure) -> SendError {
        SendError { failure, was_stale: false }
    }
}
