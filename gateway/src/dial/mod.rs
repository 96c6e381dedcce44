//! Reaching a destination: names, the guard on addresses, and Pingora's connection pools.

mod dns;
mod guard;
mod roots;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;
use pingora::ErrorType;
use pingora::connectors::http::Connector;
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::upstreams::peer::HttpPeer;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use self::dns::Resolver;
use crate::model::{Origin, Reason, Refusal};

const POOL_SIZE: usize = 1024;
/// Shorter than most servers keep a connection, so that few are found dead when reused.
const POOL_IDLE: Duration = Duration::from_secs(30);
const H2_STREAMS: usize = 100;
/// Bounds what a provider can make us hold for a caller that reads slowly.
const H2_STREAM_WINDOW: u32 = 1 << 20;
/// How long an address gets while there are others to try.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Dialer {
    resolver: Resolver,
    connector: Connector,
    own_ports: Vec<SocketAddr>,
}

pub struct Destination<'a> {
    pub origin: &'a Origin,
    /// The policy names this very host and port, so it may be a private address.
    pub named: bool,
    pub allow_private: &'a [IpNet],
    pub timeout: Duration,
}

/// An exchange on a pooled or a new connection.
pub struct Link {
    pub session: HttpSession,
    pub reused: bool,
    peer: HttpPeer,
}

impl Dialer {
    pub fn new(upstream_ca: Option<&Path>, own_ports: Vec<SocketAddr>) -> anyhow::Result<Dialer> {
        let connector = roots::connector(upstream_ca, POOL_SIZE)?;
        Ok(Dialer { resolver: Resolver::default(), connector, own_ports })
    }

    pub async fn http(&self, to: &Destination<'_>, http1_only: bool) -> Result<Link, Refusal> {
        let connect = |address| async move {
            let mut peer = HttpPeer::new(address, to.origin.tls, to.origin.host.to_string());
            peer.options.alpn = if http1_only || !to.origin.tls { ALPN::H1 } else { ALPN::H2H1 };
            peer.options.max_h2_streams = H2_STREAMS;
            peer.options.h2_stream_window_size = Some(H2_STREAM_WINDOW);
            peer.options.h2_connection_window_size = Some(H2_STREAM_WINDOW * H2_STREAMS as u32);
            match self.connector.get_http_session(&peer).await {
                Ok((session, reused)) => Ok(Link { session, reused, peer }),
                Err(error) => Err(connect_failure(to.origin, &error)),
            }
        };
        self.try_addresses(to, connect).await
    }

    pub async fn tcp(&self, to: &Destination<'_>) -> Result<TcpStream, Refusal> {
        let connect = |address| async move {
            let stream = TcpStream::connect(address).await;
            let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
            stream.map_err(|error| failure(Reason::ConnectFailed, to.origin, error))
        };
        self.try_addresses(to, connect).await
    }

    /// For a link whose exchange ended cleanly.
    pub async fn release(&self, link: Link) {
        self.connector.release_http_session(link.session, &link.peer, Some(POOL_IDLE)).await;
    }

    pub fn prefer_http1(&self, link: &Link) {
        self.connector.prefer_h1(&link.peer);
    }

    async fn try_addresses<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        to: &Destination<'_>,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, Refusal> {
        let origin = to.origin;
        let deadline = Instant::now() + to.timeout;
        let timed_out = || failure(Reason::ConnectTimeout, origin, "it did not answer in time");
        let addresses = match timeout_at(deadline, self.resolver.resolve(origin)).await {
            Ok(found) => found.map_err(|error| failure(Reason::Dns, origin, error))?,
            Err(_) => return Err(failure(Reason::Dns, origin, "its name did not resolve in time")),
        };
        let mut refusal = None;
        let mut untried = addresses.in_order().peekable();
        while let Some(ip) = untried.next() {
            let address = SocketAddr::new(ip, origin.port);
            if let Err(why) = guard::check(address, to, &self.own_ports) {
                refusal.get_or_insert_with(|| failure(Reason::DeniedAddress, origin, why));
                continue;
            }
            let patience = untried.peek().map(|_| Instant::now() + ADDRESS_PATIENCE);
            let limit = patience.map_or(deadline, |patience| patience.min(deadline));
            match timeout_at(limit, connect(address)).await.unwrap_or_else(|_| Err(timed_out())) {
                Ok(connected) => {
                    addresses.prefer(ip);
                    return Ok(connected);
                }
                Err(failed) if failed.reason == Reason::UpstreamTls => return Err(failed),
                Err(failed) => refusal = Some(failed),
            }
        }
        Err(refusal.unwrap_or_else(|| failure(Reason::Dns, origin, "its name has no address")))
    }
}

fn connect_failure(origin: &Origin, error: &pingora::Error) -> Refusal {
    let reason = match error.etype() {
        ErrorType::ConnectTimedout | ErrorType::TLSHandshakeTimedout => Reason::ConnectTimeout,
        ErrorType::InvalidCert | ErrorType::TLSHandshakeFailure => Reason::UpstreamTls,
        _ => Reason::ConnectFailed,
    };
    failure(reason, origin, error.root_cause())
}

fn failure(reason: Reason, origin: &Origin, cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(reason, format!("cannot reach {}: {cause}", origin.host_and_port()))
}
