//! Opening connections, and pooling them for reuse.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use h2::Reason;
use pingora::connectors::{ConnectorOptions, TransportConnector};
use pingora::protocols::http::client::HttpSession;
use pingora::protocols::http::v1::client::HttpSession as Http1Session;
use pingora::protocols::http::v2::client::Http2Session;
use pingora::protocols::{ALPN, Stream};
use pingora::upstreams::peer::{HttpPeer, Peer};
use pingora::{Error, ErrorType};
use tokio::time::Instant;

use super::connection::{Transport, UpstreamConnection};
use super::http1::Http1Socket;
use super::http2::{Http2Pool, Http2Stream};
use super::idle::{IDLE_TIMEOUT, IdleConnections, POOL_SIZE, PoolKey};
use super::roots;
use super::socket::KEEPALIVE;

pub struct Pools {
    connector: TransportConnector,
    http1: Arc<IdleConnections>,
    http2: Arc<Http2Pool>,
}

/// Which version of HTTP a request needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    /// h2 if the destination offers it, and it has not failed there of late.
    Either,
    /// h2 if the destination offers it.
    Http2,
}

/// What a failure says about sending the request again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resend {
    Never,
    /// The connection was at fault, so another may well work. But the provider may have processed
    /// the request.
    IfIdempotent,
    /// The provider has not processed the request, so it may go again whatever its method.
    Unprocessed,
}

impl Pools {
    pub fn new(upstream_ca: Option<&Path>) -> anyhow::Result<Pools> {
        let bundle = roots::bundle(upstream_ca)?;
        let ca_file = Some(bundle.path().to_string_lossy().into_owned());
        let options = ConnectorOptions { ca_file, ..ConnectorOptions::new(POOL_SIZE) };
        let (connector, http1) =
            (TransportConnector::new(Some(options)), IdleConnections::start(POOL_SIZE));
        Ok(Pools { connector, http1, http2: Arc::default() })
    }

    pub fn reuse(&self, peer: &HttpPeer, protocol: Protocol) -> Option<Box<UpstreamConnection>> {
        let key = key(peer);
        if self.offers_http2(peer, &key, protocol)
            && let Some(opened) = self.http2.take(&key)
        {
            return Some(over_http2(key, opened));
        }
        // The pool may hold connections that were opened for requests which cannot go by h2.
        if protocol == Protocol::Http2 && peer.tls() {
            return None;
        }
        let (stream, idle_since) = self.http1.take(&key, Instant::now())?;
        let socket = (*stream).as_any().downcast_ref::<Http1Socket>()?.clone();
        Some(over_http1(key, stream, socket, Some(idle_since)))
    }

    pub async fn open(
        &self,
        mut peer: HttpPeer,
        protocol: Protocol,
    ) -> pingora::Result<Box<UpstreamConnection>> {
        let key = key(&peer);
        let offers_http2 = self.offers_http2(&peer, &key, protocol);
        peer.options.alpn = if offers_http2 { ALPN::H2H1 } else { ALPN::H1 };
        peer.options.tcp_keepalive = Some(KEEPALIVE);
        let stream = self.connector.new_stream(&peer).await?;
        if stream.selected_alpn_proto() == Some(ALPN::H2) {
            return Ok(over_http2(key, self.http2.add(key, stream).await?));
        }
        let socket = Http1Socket::new(stream);
        Ok(over_http1(key, Box::new(socket.clone()), socket, None))
    }

    pub async fn single_use(
        &self,
        stream: Stream,
        is_http2: bool,
    ) -> pingora::Result<Box<UpstreamConnection>> {
        if is_http2 {
            return Ok(over_http2(PoolKey::default(), self.http2.single_use(stream).await?));
        }
        let socket = Http1Socket::new(stream);
        Ok(over_http1(PoolKey::default(), Box::new(socket.clone()), socket, None))
    }

    /// Only for a connection whose request and reply both ended cleanly. An h2 connection stays in
    /// its pool while it is used, so its stream is just dropped.
    pub async fn release(&self, connection: Box<UpstreamConnection>) {
        let HttpSession::H1(mut session) = connection.session else { return };
        session.respect_keepalive();
        let (lifetime, now) = (lifetime(&session), Instant::now());
        if let Some(stream) = session.reuse().await {
            self.http1.put(connection.key, stream, now, lifetime);
        }
    }

    /// A request got no reply, either because of `error` or because its caller gave up. Keeps later
    /// calls from failing in the same way.
    pub fn note_failure(&self, connection: &UpstreamConnection, error: Option<&Error>) -> Resend {
        use ErrorType::{ConnectionClosed, H2Error, ReadError};
        let Transport::Http2(stream) = &connection.transport else {
            let Some(idle_since) = connection.idle_since else { return Resend::Never };
            // If this one died in the pool, those that have been there longer probably did too.
            self.http1.discard_older(&connection.key, idle_since);
            return match error.map(Error::etype) {
                Some(ConnectionClosed | ReadError) => Resend::IfIdempotent,
                _ => Resend::Never,
            };
        };
        let Some(error) = error else { return Resend::Never };
        let Some(cause) = error.root_cause().downcast_ref::<h2::Error>() else {
            return if error.etype() == &H2Error { Resend::IfIdempotent } else { Resend::Never };
        };
        let code = cause.reason().filter(|_| cause.is_remote());
        // `is_library` means that the provider broke the rules of h2.
        if code.is_some_and(Http2Pool::asks_for_http1) || cause.is_library() {
            self.http2.avoid(connection.key);
        }
        // The h2 library gives a stream a GOAWAY as its error only if the stream is above the last
        // one that the provider may have processed (RFC 9113, sections 6.8 and 8.7).
        let is_unprocessed = (code.is_some() && cause.is_go_away())
            || matches!(code, Some(Reason::REFUSED_STREAM | Reason::HTTP_1_1_REQUIRED))
            || connection.session.as_http2().is_some_and(|it| it.request_header().is_none());
        if is_unprocessed {
            stream.retire_connection();
            return Resend::Unprocessed;
        }
        Resend::IfIdempotent
    }

    fn offers_http2(&self, peer: &HttpPeer, key: &PoolKey, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Http1 => false,
            Protocol::Either => peer.tls() && !self.http2.is_avoided(key),
            Protocol::Http2 => peer.tls(),
        }
    }
}

fn key(peer: &HttpPeer) -> PoolKey {
    (peer.address().as_inet().copied(), peer.reuse_hash())
}

fn over_http1(
    key: PoolKey,
    stream: Stream,
    socket: Http1Socket,
    idle_since: Option<Instant>,
) -> Box<UpstreamConnection> {
    let (session, transport) =
        (HttpSession::H1(Http1Session::new(stream)), Transport::Http1(socket));
    Box::new(UpstreamConnection { session, transport, key, idle_since, relay: None })
}

fn over_http2(
    key: PoolKey,
    (session, stream): (Http2Session, Http2Stream),
) -> Box<UpstreamConnection> {
    let (session, transport) = (HttpSession::H2(session), Transport::Http2(stream));
    Box::new(UpstreamConnection { session, transport, key, idle_since: None, relay: None })
}

/// How long the connection may stay in the pool. A write that is sent just as the provider closes is
/// lost, so this stops a second short of what `Keep-Alive: timeout=5` announces.
fn lifetime(session: &Http1Session) -> Duration {
    let announced = session.get_header("keep-alive").and_then(|value| {
        let mut parameters = value.to_str().ok()?.split(',');
        parameters.find_map(|parameter| parameter.trim().strip_prefix("timeout=")?.parse().ok())
    });
    let shortened = |seconds: u64| {
        let announced = Duration::from_secs(seconds);
        announced - (announced / 2).min(Duration::from_secs(1))
    };
    announced.map_or(IDLE_TIMEOUT, shortened).min(IDLE_TIMEOUT)
}
