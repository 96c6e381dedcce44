//! Connecting to a destination: DNS, the guard on addresses, the upstream proxy, and the pools of
//! connections.

mod connection;
mod dns;
mod error;
mod guard;
mod http1;
mod http2;
mod idle;
mod pools;
mod roots;
mod socket;
mod upstream_proxy;

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use outpace_core::model::{Origin, Reason, Refusal};
use pingora::http::RequestHeader;
use pingora::protocols::l4::{self, ext::set_tcp_keepalive};
use pingora::upstreams::peer::HttpPeer;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout, timeout_at};

use self::dns::Resolver;
use self::error::DialError;
use self::pools::Pools;
use self::socket::KEEPALIVE;
use self::upstream_proxy::{ProxyRelay, ProxyTunnel, connect_tcp};

pub use self::connection::{Transport, UpstreamConnection};
pub use self::guard::Destination;
pub use self::pools::{Protocol, Resend};
pub use self::roots::bundle as root_bundle;
pub use self::socket::MonitoredSocket;

/// How long to try one address of a name, if it has others that are still untried. They get at least
/// half of the time that is left.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Dialer {
    resolver: Resolver,
    pools: Pools,
    own_ports: Vec<SocketAddr>,
}

/// What a request needs of its connection.
#[derive(Clone, Copy)]
pub struct Needs<'a> {
    pub head: &'a RequestHeader,
    pub protocol: Protocol,
    /// It must not be one from the pool.
    pub is_new: bool,
}

impl Dialer {
    pub fn new(upstream_ca: Option<&Path>, own_ports: Vec<SocketAddr>) -> anyhow::Result<Dialer> {
        Ok(Dialer { resolver: Resolver::default(), pools: Pools::new(upstream_ca)?, own_ports })
    }

    /// A pooled connection, if there is one to the address that would be dialled first.
    pub fn reuse(&self, to: &Destination<'_>, needs: Needs<'_>) -> Option<Box<UpstreamConnection>> {
        // Behind an upstream proxy the proxy resolves names, and `preferred` would start a look-up
        // here.
        if to.proxy.is_some() || needs.is_new {
            return None;
        }
        let ip = self.resolver.preferred(to.origin)?;
        let address = SocketAddr::new(ip, to.origin.port);
        guard::check(address, to, &self.own_ports).ok()?;
        self.pools.reuse(&peer(address, to.origin), needs.protocol)
    }

    pub async fn http(
        &self,
        to: &Destination<'_>,
        needs: Needs<'_>,
    ) -> Result<Box<UpstreamConnection>, Refusal> {
        let origin = to.origin;
        let connect = |address| async move {
            let mut peer = peer(address, origin);
            let relay = to.proxy.and_then(|proxy| ProxyRelay::of(proxy, origin, needs.head));
            if let (Some(proxy), None) = (to.proxy, &relay) {
                ProxyTunnel::new(proxy, origin).install_on(&mut peer);
            }
            let pooled = if needs.is_new { None } else { self.pools.reuse(&peer, needs.protocol) };
            let mut connection = match pooled {
                Some(connection) => connection,
                None => Box::pin(self.pools.open(peer, needs.protocol)).await?,
            };
            connection.relay = relay;
            Ok(connection)
        };
        self.dial(to, connect).await
    }

    pub async fn tcp(&self, to: &Destination<'_>) -> Result<MonitoredSocket<TcpStream>, Refusal> {
        let connect = |address| async move {
            let stream = match to.proxy {
                Some(proxy) => ProxyTunnel::new(proxy, to.origin).open(address).await?,
                None => connect_tcp(address).await?,
            };
            set_tcp_keepalive(&stream, &KEEPALIVE)?;
            let fd = stream.as_raw_fd();
            Ok(MonitoredSocket::new(stream, fd))
        };
        self.dial(to, connect).await
    }

    /// Speaks HTTP on `socket`, for one request.
    pub async fn over_unix(
        &self,
        socket: UnixStream,
        is_http2: bool,
    ) -> pingora::Result<Box<UpstreamConnection>> {
        self.pools.single_use(Box::new(l4::stream::Stream::from(socket)), is_http2).await
    }

    /// Returns a connection to the pool. Only for one whose request and reply both ended cleanly.
    pub async fn release(&self, connection: Box<UpstreamConnection>) {
        self.pools.release(connection).await;
    }

    /// A request on `connection` got no reply. Without `error`, its caller gave up.
    pub fn note_failure(
        &self,
        connection: &UpstreamConnection,
        error: Option<&pingora::Error>,
    ) -> Resend {
        self.pools.note_failure(connection, error)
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
            let now = Instant::now();
            let limit = untried
                .peek()
                .map_or(deadline, |_| now + ADDRESS_TIMEOUT.min((deadline - now) / 2));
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
            self.resolver.note_failure(&addresses, ip);
            last = Some(error);
        }
        Err(last.unwrap_or_else(|| DialError::new(Reason::Dns, "its name has no address")))
    }
}

fn peer(address: SocketAddr, origin: &Origin) -> HttpPeer {
    HttpPeer::new(address, origin.tls, origin.host.as_str().into())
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
            let needs = Needs { head: &head, protocol: Protocol::Either, is_new: false };
            assert!(dialer.reuse(&to, needs).is_none());
            assert_eq!(tasks() - before, look_ups);
        }
    }
}
