//! The fifth stage: sending the request, up to the head of the reply.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use outpace_core::model::{Origin, Reason, Refusal, Time};
use pingora::http::ResponseHeader;
use tokio::time::{Instant, timeout_at};

use super::admit::Admitted;
use super::connect::Connected;
use super::plan::Planned;
use super::settlement::Settlement;
use crate::dial::Resend;
use crate::proxy::credentials::{self, Token};
use crate::proxy::upstream::{self, RelayError, Upstream};
use crate::proxy::{Downstream, Failure};
use crate::telemetry::{CallRecord, ids};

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
    pub(super) token: Option<Token>,
    pub(super) upstream: Upstream,
    /// `None` for a host of no provider.
    pub(super) settlement: Option<Settlement<'p>>,
    /// The start of the body, which the caller has yet to get.
    pub(super) read_ahead: VecDeque<Bytes>,
    /// The provider broke off while the body was being read ahead.
    pub(super) is_broken: bool,
    /// When the first byte of the body came.
    pub(super) first_byte: Option<Time>,
}

/// An attempt that got no reply.
pub struct SendError {
    pub failure: Failure,
    pub resend: Resend,
}

pub async fn send<'p>(
    connected: Connected<'p>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Box<Sent<'p>>, SendError> {
    let Connected { admitted: Admitted { planned, permit }, mut upstream, head, token } = connected;
    let (gateway, origin) = (&planned.routed.gateway, &planned.routed.target.origin);
    if token.as_ref().is_some_and(|token| token.expires <= gateway.clock.now()) {
        let failure =
            Failure::refused(Reason::NoToken, "each token expired before the call could be sent");
        return Err(SendError { failure, resend: Resend::Unprocessed });
    }
    let can_repeat = planned.can_repeat(downstream);
    // On h2 the provider may say that it did not process a request, and then any request can go again.
    downstream.body.rewind(can_repeat || upstream.connection.is_http2());
    record.attempts += 1;
    let sent_at = gateway.clock.now();
    let settlement = permit.zip(planned.call());
    let settlement = settlement
        .map(|(permit, call)| Settlement::begin(&planned.routed, call, permit, sent_at, record));

    let error = match upstream.send(head, downstream).await {
        Ok(mut head) => match upstream.connection.proxy_refusal(&head, origin) {
            Some(refusal) => SendError::from(Failure::from(refusal)),
            None => {
                let id = planned
                    .call()
                    .and_then(|it| ids::id_in(&head.headers, &it.provider.request_id_headers));
                record.note_reply(head.status.as_u16(), id);
                if !can_repeat {
                    downstream.body.stop_keeping();
                }
                if let Some(call) = planned.credential() {
                    credentials::remove_from_links(&mut head, &call.credential.place);
                }
                let (read_ahead, is_broken) = (VecDeque::new(), false);
                let sent = Sent {
                    planned,
                    sent_at,
                    head,
                    token,
                    upstream,
                    settlement,
                    read_ahead,
                    is_broken,
                    first_byte: None,
                };
                return Ok(Box::new(sent));
            }
        },
        Err(RelayError::Caller(failure)) => {
            gateway.dialer.note_failure(&upstream.connection, None);
            failure.into()
        }
        Err(RelayError::Provider(error)) => SendError {
            failure: upstream::refusal(&error, origin).into(),
            resend: gateway.dialer.note_failure(&upstream.connection, Some(&error)),
        },
    };
    if error.resend == Resend::Unprocessed {
        record.attempts -= 1;
        if let Some(settlement) = settlement {
            settlement.cancel(record);
        }
        return Err(SendError { failure: unprocessed(origin, downstream).into(), ..error });
    }
    if let Some(settlement) = settlement {
        gateway.metrics.attempted(record, None);
        settlement.close(record);
    }
    Err(error)
}

fn unprocessed(origin: &Origin, downstream: &Downstream) -> Refusal {
    let why = match downstream.body.is_intact() {
        true => "",
        false => ", and the gateway no longer held all of its body",
    };
    let host = origin.host_and_port();
    let detail = format!("{host} did not process the call{why}; it is safe to send again");
    Refusal::new(Reason::UpstreamFailed, detail)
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
        if self.first_byte.is_none() && !chunk.is_empty() {
            self.first_byte = Some(self.planned.routed.gateway.clock.now());
        }
        if let Some(scanner) = self.settlement.as_mut().and_then(Settlement::scanner) {
            scanner.push(chunk);
        }
    }
}

impl From<Failure> for SendError {
    fn from(failure: Failure) -> SendError {
        SendError { failure, resend: Resend::Never }
    }
}
