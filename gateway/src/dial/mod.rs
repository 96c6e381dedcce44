//! Connecting to a destination: DNS, the guard on addresses, the upstream proxy, and the pools of
//! connections.

mod dns;
mod error;
mod guard;
mod idle;
mod pools;
mod roots;
mod upstream_proxy;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use http::header::UPGRADE;
use outpace_core::model::{Origin, Reason, Refusal};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::upstreams::peer::HttpPeer;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use self::dns::Resolver;
use self::error::DialError;
use self::pools::Pools;
use self::upstream_proxy::{ProxyRelay, ProxyTunnel, connect_tcp};

pub use self::guard::Destination;
pub use self::roots::bundle as root_bundle;

const H2_STREAMS: usize = 100;
/// Bounds what a provider can make us hold for a caller that reads slowly.
const H2_STREAM_WINDOW: u32 = 1 << 20;
/// How long to try one address of a name, if it has others that are still untried.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Dialer {
    resolver: Resolver,
    pools: Pools,
    own_ports: Vec<SocketAddr>,
}

/// A connection to a destination, pooled or new, for one request and its reply. On h2 it is one
/// stream.
pub struct UpstreamConnection {
    pub session: HttpSession,
    pub reused: bool,
    peer: HttpPeer,
    relay: Option<ProxyRelay>,
}

impl Dialer {
    pub fn new(upstream_ca: Option<&Path>, own_ports: Vec<SocketAddr>) -> anyhow::Result<Dialer> {
        Ok(Dialer { resolver: Resolver::default(), pools: Pools::new(upstream_ca)?, own_ports })
    }

    /// A pooled connection, if there is one to the address that would be dialled first.
    pub async fn reuse(
        &self,
        to: &Destination<'_>,
        head: &RequestHeader,
    ) -> Option<Box<UpstreamConnection>> {
        // Behind an upstream proxy the proxy resolves names, and `preferred` would start a look-up
        // here.
        if to.proxy.is_some() {
            return None;
        }
        let ip = self.resolver.preferred(to.origin)?;
        let address = SocketAddr::new(ip, to.origin.port);
        guard::check(address, to, &self.own_ports).ok()?;
        let peer = peer(address, to.origin, head);
        let session = self.pools.reuse(&peer).await?;
        Some(Box::new(UpstreamConnection { session, reused: true, peer, relay: None }))
    }

    pub async fn http(
        &self,
        to: &Destination<'_>,
        head: &RequestHeader,
    ) -> Result<Box<UpstreamConnection>, Refusal> {
        let origin = to.origin;
        let connect = |address| async move {
            let mut peer = peer(address, origin, head);
            let relay = to.proxy.and_then(|proxy| ProxyRelay::of(proxy, origin, head));
            if let (Some(proxy), None) = (to.proxy, &relay) {
                ProxyTunnel::new(proxy, origin).install_on(&mut peer);
            }
            let (session, reused) = match self.pools.reuse(&peer).await {
                Some(session) => (session, true),
                None => (Box::pin(self.pools.connector.new_http_session(&peer)).await?, false),
            };
            Ok(Box::new(UpstreamConnection { session, reused, peer, relay }))
        };
        self.dial(to, connect).await
    }

    pub async fn tcp(&self, to: &Destination<'_>) -> Result<TcpStream, Refusal> {
        let connect = |address| async move {
            match to.proxy {
                Some(proxy) => ProxyTunnel::new(proxy, to.origin).open(address).await,
                None => connect_tcp(address).await,
            }
        };
        self.dial(to, connect).await
    }

    /// Returns a connection to the pool. Only for one whose request and reply both ended cleanly.
    pub async fn release(&self, connection: Box<UpstreamConnection>) {
        self.pools.release(connection.session, &connection.peer).await;
    }

    pub fn prefer_http1(&self, connection: &UpstreamConnection) {
        self.pools.connector.prefer_h1(&connection.peer);
    }

    /// Calls `connect` on each address of the destination until one works. With an upstream proxy,
    /// those are the proxy's addresses.
    async fn dial<T, F: Future<Output = pingora::Result<T>>>(
        &self,
        to: &Destination<'_>,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, Refusal> {
        let denied = |cause| DialError::new(Reason::DeniedAddress, cause).refusal(to.origin, false);
        let first_hop = match to.proxy {
            Some(proxy) => {
                Box::pin(self.check_for_proxy(to)).await.map_err(denied)?;
                &Destination { origin: &proxy.origin, named: true, ..*to }
            }
            None => to,
        };
        let reached = self.try_addresses(first_hop, connect).await;
        reached.map_err(|error| error.refusal(to.origin, to.proxy.is_some()))
    }

    /// Checks a destination that is reached through the upstream proxy. An IP address gets the
    /// usual check. A name is left for the proxy to check, except that it must not lead to one of
    /// the gateway's own ports.
    async fn check_for_proxy(&self, to: &Destination<'_>) -> guard::GuardResult {
        let port = to.origin.port;
        if let Some(ip) = to.origin.ip() {
            return guard::check((ip, port).into(), to, &self.own_ports);
        }
        guard::check_name(&to.origin.host)?;
        // Behind a proxy, outside names often do not resolve at all, so a failed look-up is no
        // error.
        if self.own_ports.iter().any(|own| own.port() == port)
            && let Ok(Ok(found)) = timeout(ADDRESS_TIMEOUT, self.resolver.resolve(to.origin)).await
        {
            let check = |ip| guard::check_not_own((ip, port).into(), &self.own_ports);
            found.in_order().try_for_each(check)?;
        }
        Ok(())
    }

    async fn try_addresses<T, F: Future<Output = pingora::Result<T>>>(
        &self,
        to: &Destination<'_>,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, DialError> {
        let origin = to.origin;
        let deadline = Instant::now() + to.timeout;
        let addresses = match timeout_at(deadline, self.resolver.resolve(origin)).await {
            Ok(found) => found.map_err(|error| DialError::from_cause(Reason::Dns, &*error))?,
            Err(_) => return Err(DialError::new(Reason::Dns, "its name did not resolve in time")),
        };
        let mut last = None;
        let mut untried = addresses.in_order().peekable();
        while let Some(ip) = untried.next() {
            let address = SocketAddr::new(ip, origin.port);
            if let Err(cause) = guard::check(address, to, &self.own_ports) {
                last.get_or_insert_with(|| DialError::new(Reason::DeniedAddress, cause));
                continue;
            }
            let limit =
                untried.peek().map_or(deadline, |_| deadline.min(Instant::now() + ADDRESS_TIMEOUT));
            let error = match timeout_at(limit, connect(address)).await {
                Ok(Ok(connected)) => {
                    addresses.prefer(ip);
                    return Ok(connected);
                }
                Ok(Err(error)) => DialError::from(error),
                Err(_) => DialError::new(Reason::ConnectTimeout, "it did not answer in time"),
            };
            if !error.is_specific_to_address() {
                return Err(error);
            }
            last = Some(error);
        }
        Err(last.unwrap_or_else(|| DialError::new(Reason::Dns, "its name has no address")))
    }
}

impl UpstreamConnection {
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

fn peer(address: SocketAddr, origin: &Origin, head: &RequestHeader) -> HttpPeer {
    let mut peer = HttpPeer::new(address, origin.tls, origin.host.as_str().into());
    let may_be_h2 = origin.tls && !head.headers.contains_key(UPGRADE);
    peer.options.alpn = if may_be_h2 { ALPN::H2H1 } else { ALPN::H1 };
    peer.options.max_h2_streams = H2_STREAMS;
    peer.options.h2_stream_window_size = Some(H2_STREAM_WINDOW);
    peer.options.h2_connection_window_size = Some(H2_STREAM_WINDOW * H2_STREAMS as u32);
    peer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_that_goes_to_the_upstream_proxy_is_not_looked_up() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("outpace.yaml");
        let text = "server: { upstream_proxy: 'http://127.0.0.1:1' }
providers: { api: { hosts: [localhost] } }";
        std::fs::write(&file, text).unwrap();
        let policy = outpace_core::policy::load(&file).unwrap();
        let dialer = Dialer::new(None, Vec::new()).unwrap();
        let head = RequestHeader::build("GET", b"/", None).unwrap();
        let origin = &Origin::parse("localhost", true).unwrap();
        // Each look-up is a task, which nothing here lets run.
        let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
        let before = tasks();

        for (proxy, look_ups) in [(policy.server.upstream_proxy.as_ref(), 0), (None, 1)] {
            let timeout = Duration::ZERO;
            let to = Destination { origin, named: true, allow_private: &[], timeout, proxy };
            assert!(dialer.reuse(&to, &head).await.is_none());
            assert_eq!(tasks() - before, look_ups);
        }
    }
}
