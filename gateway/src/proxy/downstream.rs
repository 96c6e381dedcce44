//! The caller's side of a call.

use std::future::pending;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, DATE, EXPECT, TRANSFER_ENCODING};
use http::{HeaderMap, StatusCode, Version};
use outpace_core::model::{Name, Reason};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::date::get_cached_date;
use pingora::protocols::http::{HttpTask, ReusableHttpStream, ServerSession};
use tokio::time::{Instant, timeout};

use super::added_fields::AddedFields;
use super::connection::{CALLER_TIMEOUT, Connection, Edit};
use super::request_body::{BufferPool, MAX_BUFFERED, MAX_REPLAYED, RequestBody};
use super::{Failure, heads};
use crate::telemetry::ids;

/// The time allowed for a body that is read before its call is admitted. Such a body takes memory
/// that all calls share.
const WHOLE_BODY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the rest of a refused request's body is read, so that the caller gets to the answer.
pub const LINGER: Duration = Duration::from_secs(5);
const SOCKET_CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Downstream {
    /// `None` for a call that nobody waits for. What is sent to it is dropped.
    session: Option<Box<ServerSession>>,
    pub body: RequestBody,
    has_body: bool,
    status: Option<u16>,
    /// These two go into the head of the reply.
    request_id: Name,
    pub(super) added: AddedFields,
}

impl Downstream {
    pub fn new(mut session: Box<ServerSession>, pool: BufferPool, request_id: Name) -> Downstream {
        session.set_read_timeout(None);
        // A stalled socket fails by itself, but h2 can also stall a single stream.
        session.set_write_timeout(session.is_http2().then_some(CALLER_TIMEOUT));
        session.set_total_drain_timeout(Some(LINGER));
        // Or an informational reply would close the connection.
        session.set_close_on_response_before_downstream_finish(false);
        let has_body = !session.is_body_empty();
        Downstream {
            session: Some(session),
            body: RequestBody::new(pool),
            has_body,
            status: None,
            request_id,
            added: AddedFields::default(),
        }
    }

    /// For a call that the gateway makes with no caller connected. `content` is the request's body.
    pub fn detached(content: Bytes) -> Downstream {
        let has_body = !content.is_empty();
        let mut body = RequestBody::default();
        body.push(content);
        let (request_id, added) = Default::default();
        Downstream { session: None, body, has_body, status: None, request_id, added }
    }

    pub fn request(&self) -> Option<&RequestHeader> {
        self.session.as_deref().map(ServerSession::req_header)
    }

    pub fn has_body(&self) -> bool {
        self.has_body
    }

    /// Whether all that was sent of the body is still held, and the rest is not too long.
    pub fn can_replay(&self) -> bool {
        let length = self.session.as_deref().and_then(declared_length);
        self.body.is_intact() && self.body.held().max(length.unwrap_or(0)) <= MAX_REPLAYED
    }

    /// Has the reply tell an HTTP/1.1 caller to open a new connection for its next request.
    pub fn close_after_reply(&mut self) {
        if let Some(session) = &mut self.session {
            session.set_keepalive(None);
        }
    }

    /// The status that the caller has been sent, if any.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// Runs `work` unless the caller leaves first.
    pub fn unless_left<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T, Failure>> {
        self.unless_left_reading(MAX_REPLAYED, work)
    }

    /// Like [`Downstream::unless_left`], but reads up to `max_bytes` of the body meanwhile.
    pub async fn unless_left_reading<T>(
        &mut self,
        max_bytes: usize,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.left_reading(max_bytes) => Err(Failure::CallerLeft),
        }
    }

    /// Ends when the caller is seen to have left.
    pub fn left(&mut self) -> impl Future<Output = ()> {
        self.left_reading(MAX_REPLAYED)
    }

    /// On HTTP/1.1 the end of the connection can be read only after the body, so a body of up to
    /// `max_bytes` is read ahead. With a longer body the socket's TCP state is polled, which shows
    /// that the caller has left only if all that it sent has reached this machine.
    async fn left_reading(&mut self, max_bytes: usize) {
        let Some(session) = &mut self.session else { return pending().await };
        if let Some(reset) = session.watch_h2_stream_close() {
            return drop(reset.await);
        }
        let short = declared_length(session).is_none_or(|length| length <= max_bytes);
        while !session.is_body_done() {
            if short && self.body.held() <= max_bytes && self.body.pool_has_spare() {
                match session.read_request_body().await {
                    Ok(Some(piece)) => self.body.push(piece),
                    Ok(None) => {}
                    Err(_) => return,
                }
            } else if http1_connection(session).is_some_and(Connection::is_disconnected) {
                return;
            } else {
                tokio::time::sleep(SOCKET_CHECK_EVERY).await;
            }
        }
        let _ = session.read_body_or_idle(true).await;
    }

    /// Reads all of the body into [`Downstream::body`].
    pub async fn read_whole_body(&mut self) -> Result<(), Failure> {
        let too_large = || {
            let detail = format!(
                "the body is too large: one that the gateway must read may have {} MiB",
                MAX_BUFFERED >> 20
            );
            Failure::refused(Reason::BodyTooLarge, detail)
        };
        self.read_body_up_to(MAX_BUFFERED, too_large).await
    }

    pub async fn read_body_up_to(
        &mut self,
        max_bytes: usize,
        too_large: impl Fn() -> Failure,
    ) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if self.body.held().max(declared_length(session).unwrap_or(0)) > max_bytes {
            return Err(too_large());
        }
        send_continue(session).await?;
        let began = Instant::now();
        while let Some(piece) = read_piece(session, true).await? {
            if began.elapsed() > WHOLE_BODY_TIMEOUT {
                let detail = "the request's body came too slowly";
                return Err(Failure::refused(Reason::CallerTimeout, detail));
            }
            self.body.push(piece);
            if self.body.held() > max_bytes {
                return Err(too_large());
            }
            if !self.body.pool_has_room() {
                let detail = "the gateway holds as many request bodies as it can, and has no room for this one";
                return Err(Failure::refused(Reason::Overloaded, detail));
            }
        }
        Ok(())
    }

    /// The next piece of the body for the present attempt, or `None` at its end.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Failure> {
        if let Some(piece) = self.body.next_to_send() {
            return Ok(Some(piece));
        }
        let Some(session) = &mut self.session else { return Ok(None) };
        // A WebSocket or a gRPC stream may be silent for as long as the provider allows.
        let open_ended =
            session.was_upgraded() || (session.is_http2() && declared_length(session).is_none());
        let Some(piece) = read_piece(session, !open_ended).await? else { return Ok(None) };
        self.body.push(piece);
        Ok(self.body.next_to_send())
    }

    /// Whether [`Downstream::next_piece`] would give `None` at once.
    pub fn has_no_more_pieces(&mut self) -> bool {
        self.body.is_all_sent()
            && self.session.as_mut().is_none_or(|session| session.is_body_done())
    }

    /// Sends `100 Continue`, if the caller waits for one.
    pub async fn send_continue(&mut self) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        send_continue(session).await
    }

    /// Passes on an informational reply, such as `103 Early Hints`. HTTP/1.0 has none, and Pingora
    /// sends none on h2.
    pub async fn send_interim(&mut self, head: ResponseHeader) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        match (head.status, session.req_header().version) {
            (StatusCode::CONTINUE, _) => send_continue(session).await,
            (_, Version::HTTP_11) => sent(session.write_response_header(head.into()).await),
            _ => Ok(()),
        }
    }

    pub async fn send_head(&mut self, mut head: ResponseHeader, end: bool) -> Result<(), Failure> {
        self.status = Some(head.status.as_u16());
        let Some(session) = &mut self.session else { return Ok(()) };
        heads::frame(&mut head, session.req_header());
        head.remove_header(&ids::REQUEST_ID);
        self.added.add("Egress-Request-Id", &self.request_id);
        let added = std::mem::take(&mut self.added);
        match http1_connection(session) {
            Some(connection) => {
                let date =
                    head.headers.get(DATE).filter(|date| **date != get_cached_date()).cloned();
                connection.edit_next_write(Edit::Head { date, added });
            }
            None => added.append_to(&mut head),
        }
        // The rest of the body is read after the reply. But a caller that waits for `100 Continue` may
        // never send it, so its connection is closed.
        let unsent = awaits_continue(session);
        session.set_close_on_response_before_downstream_finish(unsent);
        if end && session.is_http2() {
            // gRPC needs END_STREAM on the HEADERS frame itself, not on an empty DATA frame.
            let only_head = vec![HttpTask::Header(head.into(), true)];
            return sent(session.response_duplex_vec(only_head).await);
        }

        sent(session.write_response_header(head.into()).await)
    }

    /// Hands over a chunk for [`Downstream::send_queued`]. Returns false, and does nothing, unless the
    /// caller speaks HTTP/1.
    pub fn queue_chunk(&mut self, chunk: &Bytes) -> bool {
        let Some(session) = self.session.as_mut().filter(|session| !session.is_http2()) else {
            return false;
        };
        let task = if session.was_upgraded() { HttpTask::UpgradedBody } else { HttpTask::Body };
        session.send_downstream_proxy_task(task(Some(chunk.clone()), false));
        true
    }

    /// Unlike [`Downstream::send_chunk`], this can be given up and started again.
    pub async fn send_queued(&mut self) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        sent(session.write_downstream_proxy_tasks().await)
    }

    pub async fn send_chunk(&mut self, chunk: Bytes, end: bool) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        sent(session.write_response_body(chunk, end).await)
    }

    /// Ends the reply. On HTTP/1.1 only a chunked reply can have trailers.
    pub async fn send_trailers(&mut self, trailers: HeaderMap) -> Result<(), Failure> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let Some(connection) = http1_connection(session) else {
            return sent(session.write_response_trailers(trailers).await);
        };
        if session
            .response_written()
            .is_some_and(|head| head.headers.contains_key(TRANSFER_ENCODING))
        {
            connection.edit_next_write(Edit::Trailers(trailers.into()));
        }
        sent(session.finish_body().await)
    }

    /// Whether the caller may stop its upload when it sees `status`, as curl does on an error. On h2 a
    /// body that is shorter than its `Content-Length` resets the stream, and the reply is lost with it.
    pub fn may_abort_upload(&mut self, status: StatusCode) -> bool {
        self.session.as_deref_mut().is_some_and(|session| {
            status.as_u16() >= 300
                && session.is_http2()
                && !session.is_body_done()
                && !awaits_continue(session)
                && declared_length(session).is_some()
        })
    }

    /// Reads and drops what comes of the body within [`LINGER`].
    pub async fn discard_body(&mut self) {
        if let Some(session) = &mut self.session {
            let _ = session.drain_request_body().await;
        }
    }

    /// A reply that is all in hand. For a HEAD request, `body` is left out.
    pub async fn send_whole(&mut self, head: ResponseHeader, body: Bytes) -> Result<(), Failure> {
        if self.may_abort_upload(head.status) {
            Box::pin(self.discard_body()).await;
        }
        let bodiless =
            body.is_empty() || self.request().is_some_and(|r| r.method == http::Method::HEAD);
        self.send_head(head, bodiless).await?;
        if bodiless { Ok(()) } else { self.send_chunk(body, true).await }
    }

    /// Ends the call, and returns the connection if it can be used again. If the reply is not `whole`,
    /// the connection or stream is broken off, so that the caller does not take it for whole.
    pub async fn finish(self, whole: bool) -> Option<ReusableHttpStream> {
        let mut session = self.session?;
        if !whole {
            session.shutdown().await;
            return None;
        }
        if !session.is_body_done() && !session.was_upgraded() {
            // Closing with bytes unread would reset the connection or the stream, and the reply with it.
            session.finish_body().await.ok()?;
            session.drain_request_body().await.ok()?;
        }
        session.finish().await.ok()?
    }
}

async fn read_piece(session: &mut ServerSession, timed: bool) -> Result<Option<Bytes>, Failure> {
    if session.is_body_done() {
        return Ok(None);
    }
    let limit = if timed { CALLER_TIMEOUT } else { Duration::MAX };
    match timeout(limit, session.read_request_body()).await {
        Ok(piece) => piece.map_err(|_| Failure::CallerLeft),
        Err(_) => Err(Failure::refused(Reason::CallerTimeout, "the request's body stopped coming")),
    }
}

fn declared_length(session: &ServerSession) -> Option<usize> {
    session.get_header(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

fn http1_connection(session: &ServerSession) -> Option<&Connection> {
    (**session.stream()?).as_any().downcast_ref()
}

async fn send_continue(session: &mut ServerSession) -> Result<(), Failure> {
    if !awaits_continue(session) {
        return Ok(());
    }
    let head =
        ResponseHeader::build(StatusCode::CONTINUE, Some(0)).map_err(|_| Failure::CallerLeft)?;
    sent(session.write_response_header(head.into()).await)
}

fn awaits_continue(session: &mut ServerSession) -> bool {
    let is_only_a_hint = |head: &ResponseHeader| matches!(head.status.as_u16(), 102..200);
    session.response_written().is_none_or(is_only_a_hint)
        && !session.is_body_done()
        && heads::has_token(&session.req_header().headers, EXPECT, "100-continue")
}

fn sent<T>(result: pingora::Result<T>) -> Result<(), Failure> {
    result.map(drop).map_err(|_| Failure::CallerLeft)
}
