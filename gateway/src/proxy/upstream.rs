//! The provider's side of one attempt. The request's body goes up while the reply comes down.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};
use outpace_core::model::{Origin, Reason, Refusal};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::client::HttpSession;
use pingora::{Error, ErrorType, RetryType};

use super::downstream::Downstream;
use super::{Failure, heads};
use crate::dial::{Dialer, UpstreamConnection};

/// Reading the reply comes first, so a reply that is always ready could starve the upload. The
/// upload therefore goes first once in this many reads.
const READS_PER_UPLOAD: u32 = 16;
/// The most informational replies, such as `102 Processing`, before the final one.
const MAX_INTERIM: u32 = 1000;

pub struct Upstream {
    pub connection: Box<UpstreamConnection>,
    idle: Duration,
    upload: Upload,
    reads: u32,
    /// How many bytes of the reply's `Content-Length` have yet to come.
    outstanding: Option<usize>,
    ended: bool,
    pub trailers: Option<HeaderMap>,
}

/// Which side an attempt failed on.
pub enum RelayError {
    Caller(Failure),
    Provider(Box<Error>),
}

#[derive(Clone, Copy, PartialEq)]
enum Upload {
    Running,
    Done,
    /// The provider stopped reading. It may still have answered.
    Stopped,
}

impl Upstream {
    pub fn new(mut connection: Box<UpstreamConnection>, idle: Duration) -> Upstream {
        connection.session.set_read_timeout(Some(idle));
        connection.session.set_write_timeout(Some(idle));
        Upstream {
            connection,
            idle,
            upload: Upload::Done,
            reads: 0,
            outstanding: None,
            ended: false,
            trailers: None,
        }
    }

    /// Sends the request, and returns the head of the final reply.
    pub async fn send(
        &mut self,
        head: Box<RequestHeader>,
        downstream: &mut Downstream,
    ) -> Result<ResponseHeader, RelayError> {
        let has_body = downstream.has_body();
        self.upload = if has_body { Upload::Running } else { Upload::Done };
        match &mut self.connection.session {
            HttpSession::H2(session) => {
                session.write_request_header(head, !has_body)?;
                // Pingora does not pass on an h2 provider's `100 Continue`, so the gateway sends its own.
                downstream.send_continue().await.map_err(RelayError::Caller)?;
            }
            session => session.write_request_header(head).await?,
        }
        for _ in 0..=MAX_INTERIM {
            self.while_uploading(downstream, Read::Head).await?;
            let head = self.connection.session.response_header();
            let mut head = head.ok_or_else(|| Error::new(ErrorType::InvalidHTTPHeader))?.clone();
            match (head.status, &mut self.connection.session) {
                (StatusCode::SWITCHING_PROTOCOLS, HttpSession::H1(session))
                    if session.was_upgraded() =>
                {
                    session.maybe_upgrade_body_writer();
                    self.upload = Upload::Running;
                    downstream.body.rewind(false);
                }
                (StatusCode::SWITCHING_PROTOCOLS, _) | (_, HttpSession::H2(_))
                    if head.status.is_informational() =>
                {
                    return Err(Error::new(ErrorType::InvalidHTTPHeader).into());
                }
                (StatusCode::CONTINUE, _) => {
                    downstream.send_continue().await.map_err(RelayError::Caller)?;
                    continue;
                }
                (status, _) if status.is_informational() => continue,
                _ => {}
            }
            let length = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok());
            self.outstanding = length.and_then(|length| length.parse().ok());
            self.note_end()?;
            heads::from_upstream(&mut head);
            return Ok(head);
        }
        Err(Error::new(ErrorType::InvalidHTTPHeader).into())
    }

    pub fn has_ended(&self) -> bool {
        self.ended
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

    /// Keeps the connection for another call if this one left it clean.
    pub async fn release(mut self, dialer: &Dialer) {
        if self.connection.session.as_http2().is_some()
            || (self.ended && self.upload == Upload::Done)
        {
            if let HttpSession::H2(session) = &mut self.connection.session {
                session.shutdown();
            }
            dialer.release(self.connection).await;
        }
    }

    /// Whether `error` shows that the connection was dead, or could not speak h2, before this call.
    pub fn was_stale(&self, error: &Error, dialer: &Dialer) -> bool {
        use ErrorType::{ConnectionClosed, H2Downgrade, H2Error, InvalidH2, ReadError, WriteError};
        if matches!(error.etype(), H2Downgrade | InvalidH2) {
            dialer.prefer_http1(&self.connection);
        }
        error.retry == RetryType::Decided(true)
            || self.connection.reused
                && matches!(error.etype(), ConnectionClosed | ReadError | WriteError | H2Error)
    }

    fn note_chunk(&mut self, chunk: Option<&Bytes>) -> Result<(), Box<Error>> {
        let Some(chunk) = chunk else {
            self.ended = true;
            return Ok(());
        };
        self.outstanding = self.outstanding.map(|bytes| bytes.saturating_sub(chunk.len()));
        self.note_end()
    }

    fn note_end(&mut self) -> Result<(), Box<Error>> {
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
        self.reads = self.reads.wrapping_add(1);
        if self.upload == Upload::Running
            && self.reads.is_multiple_of(READS_PER_UPLOAD)
            && let Some(piece) = downstream.next_piece().now_or_never()
        {
            Box::pin(self.forward(piece.map_err(RelayError::Caller)?, downstream)).await?;
        }
        loop {
            // The upload is ended before the reply is read. If the reply ended first, the connection
            // could not be used again.
            if self.upload == Upload::Running && downstream.has_no_more_pieces() {
                Box::pin(self.forward(None, downstream)).await?;
            }
            let uploading = self.upload == Upload::Running;
            let from_caller = async {
                if uploading {
                    return downstream.next_piece().await;
                }
                downstream.left().await;
                Err(Failure::CallerLeft)
            };
            let piece = tokio::select! {
                biased;
                read = read(&mut self.connection.session, what, &mut self.trailers) => return Ok(read?),
                piece = from_caller => piece.map_err(RelayError::Caller)?,
            };
            Box::pin(self.forward(piece, downstream)).await?;
        }
    }

    async fn forward(
        &mut self,
        piece: Option<Bytes>,
        downstream: &mut Downstream,
    ) -> Result<(), RelayError> {
        let session = &mut self.connection.session;
        let upgraded = matches!(session, HttpSession::H1(session) if session.was_upgraded());
        let write = async {
            match piece {
                // An empty chunk would end a chunked body.
                Some(piece) if piece.is_empty() => Ok(Upload::Running),
                Some(piece) => {
                    session.write_request_body(piece, false).await.map(|()| Upload::Running)
                }
                // Pingora puts no timeout on this write.
                None => tokio::time::timeout(self.idle, session.finish_request_body())
                    .await
                    .unwrap_or_else(|_| Error::err(ErrorType::WriteTimedout))
                    .map(|()| Upload::Done),
            }
        };
        // What was sent on a WebSocket before it closed is still to be delivered.
        let written = match upgraded {
            true => write.await,
            false => downstream.unless_left(write).await.map_err(RelayError::Caller)?,
        };
        match written {
            Err(error) if error.etype() == &ErrorType::WriteTimedout => return Err(error.into()),
            written => self.upload = written.unwrap_or(Upload::Stopped),
        }
        Ok(())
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
        ErrorType::ReadTimedout | ErrorType::WriteTimedout => {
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
