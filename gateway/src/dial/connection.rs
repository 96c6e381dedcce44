//! A connection to a destination, for one request and its reply. On h2 it is one stream.

use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use outpace_core::model::{Origin, Refusal};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::client::HttpSession;
use tokio::time::Instant;

use super::error::DialError;
use super::http1::Http1Socket;
use super::http2::Http2Stream;
use super::idle::PoolKey;
use super::upstream_proxy::ProxyRelay;

/// The `write` methods never wait. What they write goes out when [`Transport::poll_sent`] is polled,
/// which can be done while `session` reads.
pub struct UpstreamConnection {
    pub session: HttpSession,
    pub transport: Transport,
    pub(super) key: PoolKey,
    /// When an HTTP/1.1 connection was put into the pool, if it came from there.
    pub(super) idle_since: Option<Instant>,
    pub(super) relay: Option<ProxyRelay>,
}

pub enum Transport {
    Http1(Http1Socket),
    Http2(Http2Stream),
}

impl UpstreamConnection {
    pub fn is_http2(&self) -> bool {
        matches!(self.transport, Transport::Http2(_))
    }

    pub fn is_upgraded(&self) -> bool {
        matches!(&self.session, HttpSession::H1(session) if session.was_upgraded())
    }

    pub async fn write_head(
        &mut self,
        head: Box<RequestHeader>,
        has_body: bool,
    ) -> pingora::Result<()> {
        match (&mut self.session, &mut self.transport) {
            (HttpSession::H2(session), Transport::Http2(stream)) => {
                session.write_request_header(head, !has_body)?;
                stream.take_body_from(session);
                Ok(())
            }
            (session, _) => session.write_request_header(head).await,
        }
    }

    /// The piece before must have been sent.
    pub async fn write_piece(&mut self, piece: Bytes) -> pingora::Result<()> {
        match &mut self.transport {
            Transport::Http2(stream) => stream.write(piece),
            // An empty chunk would end a chunked body.
            Transport::Http1(_) if piece.is_empty() => {}
            Transport::Http1(_) => self.session.write_request_body(piece, false).await?,
        }
        Ok(())
    }

    pub async fn write_end(&mut self) -> pingora::Result<()> {
        match &mut self.transport {
            Transport::Http2(stream) => stream.end(),
            Transport::Http1(_) => self.session.finish_request_body().await?,
        }
        Ok(())
    }

    /// If the upstream proxy relays this request, puts `head` in absolute form and adds the
    /// credentials for the proxy.
    pub fn rewrite_for_proxy(&self, head: &mut RequestHeader) -> pingora::Result<()> {
        self.relay.as_ref().map_or(Ok(()), |relay| relay.rewrite(head))
    }

    /// What the caller gets in place of `reply`, if that is an error of the upstream proxy's own.
    pub fn proxy_refusal(&self, reply: &ResponseHeader, origin: &Origin) -> Option<Refusal> {
        let failed = self.relay.is_some() && ProxyRelay::failed(reply);
        failed.then(|| DialError::from_proxy_status(reply.status.as_u16()).refusal(origin, true))
    }
}

impl Transport {
    /// Sends all that has been written. An error means that the provider takes no more.
    pub fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Transport::Http1(socket) => socket.poll_sent(context),
            Transport::Http2(stream) => stream.poll_sent(context),
        }
    }

    /// The reply's head has been read, or this many bytes of its body.
    pub fn note_received(&mut self, bytes: usize) {
        if let Transport::Http2(stream) = self {
            stream.note_received(bytes);
        }
    }

    pub fn lacks_close_notify(&self) -> bool {
        matches!(self, Transport::Http1(socket) if socket.lacks_close_notify())
    }
}
