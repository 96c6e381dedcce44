//! Reaching a destination: names, the guard on addresses, the upstream proxy, and the pools of
//! connections.

mod chain;
mod dns;
mod fault;
mod guard;
mod idle;
mod pools;
mod roots;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use http::header::UPGRADE;
use ipnet::IpNet;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::upstreams::peer::HttpPeer;
use pingora::{ErrorType, OrErr};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

pub use self::roots::bundle as root_bundle;

use self::chain::{Relay, Tunnel};
use self::dns::Resolver;
use self::fault::Fault;
use self::pools::Pools;
use outpace_core::model::{Origin, Reason, Refusal};
use outpace_core::policy::UpstreamProxy;

const H2_STREAMS: usize = 100;
/// Bounds what a provider can make us hold for a caller that reads slowly.
const H2_STREAM_WINDOW: u32 = 1 << 20;
/// How long an address gets while there are others to try.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Dialer {
    resolver: Resolver,
    pools: Pools,
    own_ports: Vec<SocketAddr>,
}

pub struct Destination<'a> {
    pub origin: &'a Origin,
    /// The policy names this very host and port, so it may be a private address.
    pub named: bool,
    pub allow_private: &'a [IpNet],
    pub timeout: Duration,
    /// `None` to go directly.
    pub proxy: Option<&'a UpstreamProxy>,
}

/// An exchange on a pooled or a new connection.
pub struct Link {
    pub session: HttpSession,
    pub reused: bool,
    peer: HttpPeer,
    relay: Option<Relay>,
}

impl Dialer {
    pub fn new(upstream_ca: Option<&Path>, own_ports: Vec<SocketAddr>) -> anyhow::Result<Dialer> {
        Ok(Dialer { resolver: Resolver::default(), pools: Pools::new(upstream_ca)?, own_ports })
    }

    /// A link on a pooled connection, if there is one to the address that would be dialled first.
    pub async fn reuse(&self, to: &Destination<'_>, head: &RequestHeader) -> Option<Box<Link>> {
        // Asking for an address starts a look-up, and these names are the proxy's to resolve.
        if to.proxy.is_some() {
            return None;
        }
        let ip = self.resolver.preferred(to.origin)?;
        let address = SocketAddr::new(ip, to.origin.port);
        guard::check(address, to, &self.own_ports).ok()?;
        let peer = peer(address, to.origin, head);
        let session = self.pools.reuse(&peer).await?;
        Some(Box::new(Link { session, reused: true, peer, relay: None }))
    }

    pub async fn http(
        &self,
        to: &Destination<'_>,
        head: &RequestHeader,
    ) -> Result<Box<Link>, Refusal> {
        let (origin, upgrade) = (to.origin, head.headers.contains_key(UPGRADE));
        let connect = |address| async move {
            let mut peer = peer(address, origin, head);
            let relay = to.proxy.and_then(|proxy| Relay::of(proxy, origin, &head.method, upgrade));
            if let (Some(proxy), None) = (to.proxy, &relay) {
                Tunnel::new(proxy, origin).carry(&mut peer);
            }
            let (session, reused) = match self.pools.reuse(&peer).await {
                Some(session) => (session, true),
                None => (Box::pin(self.pools.open(&peer)).await?, false),
            };
            Ok(Box::new(Link { session, reused, peer, relay }))
        };
        self.reach(to, connect).await
    }

    pub async fn tcp(&self, to: &Destination<'_>) -> Result<TcpStream, Refusal> {
        let connect = |address| async move {
            match to.proxy {
                Some(proxy) => Tunnel::new(proxy, to.origin).open(address).await,
                None => connect_tcp(address).await,
            }
        };
        self.reach(to, connect).await
    }

    /// For a link whose exchange ended cleanly.
    pub async fn release(&self, link: Box<Link>) {
        self.pools.release(link.session, &link.peer).await;
    }

    pub fn prefer_http1(&self, link: &Link) {
        self.pools.prefer_http1(&link.peer);
    }

    /// Gives `connect` the addresses of the destination, or those of the proxy.
    async fn reach<T, F: Future<Output = pingora::Result<T>>>(
        &self,
        to: &Destination<'_>,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, Refusal> {
        let first_hop = match to.proxy {
            Some(proxy) => {
                let checked = Box::pin(self.check_for_proxy(to)).await;
                let denied = |why| Fault::new(Reason::DeniedAddress, why).refusal(to.origin, false);
                checked.map_err(denied)?;
                &Destination { origin: &proxy.origin, named: true, ..*to }
            }
            None => to,
        };
        let reached = self.try_addresses(first_hop, connect).await;
        reached.map_err(|fault| fault.refusal(to.origin, to.proxy.is_some()))
    }

    /// A name is the proxy's to check, unless it leads back to us.
    async fn check_for_proxy(&self, to: &Destination<'_>) -> Result<(), &'static str> {
        let port = to.origin.port;
        if let Some(ip) = to.origin.ip() {
            return guard::check((ip, port).into(), to, &self.own_ports);
        }
        guard::check_name(&to.origin.host)?;
        // Behind a proxy, outside names often do not resolve at all.
        if self.own_ports.iter().any(|own| own.port() == port)
            && let Ok(Ok(found)) = timeout(ADDRESS_PATIENCE, self.resolver.resolve(to.origin)).await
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
    ) -> Result<T, Fault> {
        let origin = to.origin;
        let deadline = Instant::now() + to.timeout;
        let addresses = match timeout_at(deadline, self.resolver.resolve(origin)).await {
            Ok(found) => found.map_err(|error| Fault::caused(Reason::Dns, &*error))?,
            Err(_) => return Err(Fault::new(Reason::Dns, "its name did not resolve in time")),
        };
        let mut last = None;
        let mut untried = addresses.in_order().peekable();
        while let Some(ip) = untried.next() {
            let address = SocketAddr::new(ip, origin.port);
            if let Err(why) = guard::check(address, to, &self.own_ports) {
                last.get_or_insert_with(|| Fault::new(Reason::DeniedAddress, why));
                continue;
            }
            let patience = untried.peek().map(|_| Instant::now() + ADDRESS_PATIENCE);
            let limit = patience.map_or(deadline, |patience| patience.min(deadline));
            let fault = match timeout_at(limit, connect(address)).await {
                Ok(Ok(connected)) => {
                    addresses.prefer(ip);
                    return Ok(connected);
                }
                Ok(Err(error)) => Fault::from(error),
                Err(_) => Fault::new(Reason::ConnectTimeout, "it did not answer in time"),
            };
            if !fault.is_of_one_address() {
                return Err(fault);
            }
            last = Some(fault);
        }
        Err(last.unwrap_or_else(|| Fault::new(Reason::Dns, "its name has no address")))
    }
}

impl Link {
    /// Makes `head` one for the upstream proxy, if that is who reads it.
    pub fn address(&self, head: &mut RequestHeader) -> pingora::Result<()> {
        self.relay.iter().try_for_each(|relay| relay.address(head))
    }

    /// What the caller gets in place of `reply`, if that is an error of the upstream proxy's own.
    pub fn proxy_refusal(&self, reply: &ResponseHeader, origin: &Origin) -> Option<Refusal> {
        let failed = self.relay.is_some() && Relay::failed(reply);
        failed.then(|| Fault::of_proxy(reply.status.as_u16()).refusal(origin, true))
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

async fn connect_tcp(address: SocketAddr) -> pingora::Result<TcpStream> {
    let stream = TcpStream::connect(address).await;
    let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
    stream.or_err(ErrorType::ConnectError, "connecting")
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
