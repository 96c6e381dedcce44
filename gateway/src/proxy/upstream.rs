//! The provider's side of one attempt. The request's body goes up while the reply comes down, and
//! neither waits for the other.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};
use outpace_core::model::{Origin, Reason, Refusal};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::client::HttpSession;
use pingora::{Error, ErrorType};
use tokio::time::timeout;

use super::downstream::{Downstream, LINGER};
use super::upload::Upload;
use super::{Failure, escape, heads};
use crate::dial::{Dialer, Transport, UpstreamConnection};

/// Reading the reply comes first, so a reply that is always ready could starve the upload. The
/// upload therefore goes first once in this many reads.
const READS_PER_UPLOAD: u32 = 16;
/// The most informational replies, such as `102 Processing`, before the final one.
const MAX_INTERIM: u32 = 1000;

pub struct Upstream {
    pub connection: Box<UpstreamConnection>,
    upload: Upload,
    reads: u32,
    /// On h2, how many bytes of the reply's `Content-Length` have yet to come.
    outstanding: Option<usize>,
    ended: bool,
    pub trailers: Option<HeaderMap>,
}

/// Which side an attempt failed on.
pub enum RelayError {
    Caller(Failure),
    Provider(Box<Error>),
}

impl Upstream {
    /// The attempt fails if for `idle` nothing comes from the provider and nothing can be sent to it.
    pub fn new(mut connection: Box<UpstreamConnection>, idle: Duration) -> Upstream {
        // Each step of the upload starts the read anew, and its timeout with it.
        connection.session.set_read_timeout(Some(idle));
        let upload = Upload::Done;
        Upstream { connection, upload, reads: 0, outstanding: None, ended: false, trailers: None }
    }

    /// Sends the request, and returns the head of the final reply.
    pub async fn send(
        &mut self,
        head: Box<RequestHeader>,
        downstream: &mut Downstream,
    ) -> Result<ResponseHeader, RelayError> {
        let (has_body, is_escaped) = (downstream.has_body(), heads::has_escaped_target(&head));
        self.upload = if has_body { Upload::Running } else { Upload::Ending };
        self.connection.write_head(head, has_body).await?;
        match &self.connection.transport {
            // Pingora does not pass on an h2 provider's `100 Continue`, so the gateway sends its own.
            Transport::Http2(_) => downstream.send_continue().await?,
            Transport::Http1(socket) if is_escaped => {
                socket.edit_unsent(escape::restore_request_line)
            }
            Transport::Http1(_) => {}
        }
        for _ in 0..=MAX_INTERIM {
            self.while_uploading(downstream, Read::Head).await?;
            let head = self.connection.session.response_header();
            let mut head = head.ok_or_else(|| Error::new(ErrorType::InvalidHTTPHeader))?.clone();
            heads::from_upstream(&mut head);
            match (head.status, &mut self.connection.session) {
                (StatusCode::SWITCHING_PROTOCOLS, HttpSession::H1(session))
                    if session.was_upgraded() =>
                {
                    session.maybe_upgrade_body_writer();
                    self.upload = Upload::Upgraded;
                    downstream.body.stop_keeping();
                }
                (StatusCode::SWITCHING_PROTOCOLS, _) | (_, HttpSession::H2(_))
                    if head.status.is_informational() =>
                {
                    return Err(Error::new(ErrorType::InvalidHTTPHeader).into());
                }
                (status, _) if status.is_informational() => {
                    Box::pin(downstream.send_interim(head)).await?;
                    continue;
                }
                (_, HttpSession::H2(_)) => {
                    let length = head.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok());
                    self.outstanding = length.and_then(|length| length.parse().ok());
                }
                _ => {}
            }
            self.note_read(0)?;
            return Ok(head);
        }
        Err(Error::new(ErrorType::InvalidHTTPHeader).into())
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Whether the provider has answered while the caller is still sending a body.
    pub fn is_uploading(&self) -> bool {
        self.upload.is_active() && !self.connection.is_upgraded()
    }

    /// The next chunk of the reply's body. The last may be empty.
    pub async fn next_chunk(&mut self, downstream: &mut Downstream) -> Result<Bytes, RelayError> {
        let chunk = self.while_uploading(downstream, Read::Body).await?;
        self.note_chunk(chunk.as_ref())?;
        // On h2 the end of the stream may come in a frame after the last byte. It is read now, because
        // a caller that has all of `Content-Length` may hang up, which would look like a cancelled call.
        while self.outstanding == Some(0) && !self.ended {
            let nothing = self.while_uploading(downstream, Read::Body).await?;
            self.note_chunk(nothing.as_ref())?;
        }
        Ok(chunk.unwrap_or_default())
    }

    /// Like [`Upstream::next_chunk`], but sends nothing, and so may be given up at any point.
    pub async fn read_chunk(&mut self) -> Result<Bytes, RelayError> {
        let chunk = read(&mut self.connection.session, Read::Body, &mut self.trailers).await?;
        self.note_chunk(chunk.as_ref())?;
        Ok(chunk.unwrap_or_default())
    }

    /// Gives the caller a chunk that is not the last. The upload goes on meanwhile, because many
    /// clients read nothing until they have sent all of their body.
    pub async fn pass_on(
        &mut self,
        chunk: Bytes,
        downstream: &mut Downstream,
    ) -> Result<(), Failure> {
        if !(self.upload.is_active() && downstream.queue_chunk(&chunk)) {
            return downstream.send_chunk(chunk, false).await;
        }
        loop {
            // Both need the caller's session, so each is started anew at every poll.
            let step = poll_fn(|context| {
                if let Poll::Ready(sent) = pin!(downstream.send_queued()).poll(context) {
                    return Poll::Ready(sent.map(|()| None));
                }
                let step = self.upload.next_step(&mut self.connection.transport, downstream);
                pin!(step).poll(context).map_ok(Some)
            });
            let Some(step) = step.await? else { return Ok(()) };
            self.upload.take(step, &mut self.connection).await;
        }
    }

    /// Sends the rest of the body after the whole reply has passed, for as long as both sides keep it
    /// moving.
    pub async fn finish_upload(&mut self, downstream: &mut Downstream) {
        while self.upload.is_active() {
            let step = self.upload.next_step(&mut self.connection.transport, downstream);
            let Ok(Ok(step)) = timeout(LINGER, step).await else { return };
            self.upload.take(step, &mut self.connection).await;
        }
    }

    /// Keeps the connection for another call if this one left it clean.
    pub async fn release(self, dialer: &Dialer) {
        if self.ended && self.upload == Upload::Done {
            dialer.release(self.connection).await;
        }
    }

    fn note_chunk(&mut self, chunk: Option<&Bytes>) -> Result<(), Box<Error>> {
        let Some(chunk) = chunk else {
            self.ended = true;
            return Ok(());
        };
        self.note_read(chunk.len())
    }

    fn note_read(&mut self, bytes: usize) -> Result<(), Box<Error>> {
        self.connection.transport.note_received(bytes);
        self.outstanding = self.outstanding.map(|outstanding| outstanding.saturating_sub(bytes));
        self.ended = match &mut self.connection.session {
            HttpSession::H2(session) => session.check_response_end_or_error()?,
            session => session.response_done(),
        };
        Ok(())
    }

    async fn while_uploading(
        &mut self,
        downstream: &mut Downstream,
        what: Read,
    ) -> Result<Option<Bytes>, RelayError> {
        let (upload, connection) = (&mut self.upload, &mut *self.connection);
        self.reads = self.reads.wrapping_add(1);
        if upload.is_active()
            && self.reads.is_multiple_of(READS_PER_UPLOAD)
            && let Some(step) =
                upload.next_step(&mut connection.transport, downstream).now_or_never()
        {
            Box::pin(upload.take(step?, connection)).await;
        }
        loop {
            upload.try_to_end(connection, downstream).await;
            let step = tokio::select! {
                biased;
                read = read(&mut connection.session, what, &mut self.trailers) => return Ok(read?),
                step = upload.next_step(&mut connection.transport, downstream) => step?,
            };
            Box::pin(upload.take(step, connection)).await;
        }
    }
}

#[derive(Clone, Copy)]
enum Read {
    Head,
    Body,
}

async fn read(
    session: &mut HttpSession,
    what: Read,
    trailers: &mut Option<HeaderMap>,
) -> Result<Option<Bytes>, Box<Error>> {
    if let Read::Head = what {
        return session.read_response_header().await.map(|()| None);
    }
    let chunk = session.read_response_body().await?;
    if let (None, HttpSession::H2(session)) = (&chunk, session) {
        *trailers = session.read_trailers().await?;
    }
    Ok(chunk)
}

/// The refusal for a failed attempt. It leaves out the error's own text, which can quote secrets
/// that were on the wire.
pub fn refusal(error: &Error, origin: &Origin) -> Refusal {
    let (reason, what) = match error.etype() {
        ErrorType::ReadTimedout => {
            (Reason::UpstreamTimeout, "was silent for longer than timeout.idle")
        }
        ErrorType::InvalidHTTPHeader | ErrorType::InvalidH2 => {
            (Reason::UpstreamFailed, "sent something that is not a valid reply")
        }
        _ => (Reason::UpstreamFailed, "broke the connection before its reply was whole"),
    };
    Refusal::new(reason, format!("{} {what}", origin.host_and_port()))
}

impl From<Box<Error>> for RelayError {
    fn from(error: Box<Error>) -> RelayError {
        RelayError::Provider(error)
    }
}

impl From<Failure> for RelayError {
    fn from(failure: Failure) -> RelayError {
        RelayError::Caller(failure)
    }
}
