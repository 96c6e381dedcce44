//! A mock provider on loopback, scripted by a closure, which records all that arrives.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::raw::Socket;
use super::tls::{Authority, LOOPBACK_NAMES, MOCK_CA};
use super::{Error, Latch, MockReply, eventually, header_text};

/// Stops serving when dropped.
pub struct Mock {
    pub address: SocketAddr,
    pub wire: Wire,
    arrivals: Arrivals,
    _server: AbortOnDropHandle<()>,
}

/// The transport that a mock serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Plain,
    /// TLS that offers h2 and HTTP/1.1.
    Tls,
    TlsH1,
    /// As `Tls`, on `[::1]`.
    TlsIpv6,
    /// TLS under a CA that nobody trusts.
    TlsUntrusted,
    /// TLS with a trusted certificate for another host.
    TlsMisnamed,
}

/// A call as the mock received it.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// How many calls came before this one.
    pub index: usize,
    /// When the head had been read.
    pub at: Instant,
    /// Equal for calls that shared a connection.
    pub connection: usize,
    pub version: Version,
    pub method: Method,
    /// As on the request line; on h2, `:path`.
    pub target: String,
    /// `Host`; on h2, `:authority`.
    pub host: String,
    pub headers: HeaderMap,
    /// Empty until it has all come, and always under [`Mock::streaming`].
    pub body: Bytes,
}

type Arrivals = Arc<Mutex<Vec<Arrival>>>;
type Script =
    Arc<dyn Fn(Arrival, Request<Incoming>) -> BoxFuture<'static, MockReply> + Send + Sync>;

impl Mock {
    /// Answers every call with 200 and `ok`.
    pub async fn ok(wire: Wire) -> Mock {
        Mock::answering(wire, |_| MockReply::ok("ok")).await
    }

    /// Gives `first` to the first call, then answers as [`Mock::ok`] does.
    pub async fn answering_first(wire: Wire, first: MockReply) -> Mock {
        let first = Mutex::new(Some(first));
        Mock::answering(wire, move |_| first.lock().take().unwrap_or_else(|| MockReply::ok("ok")))
            .await
    }

    /// Holds every call until the latch opens, then answers as [`Mock::ok`] does.
    pub async fn latched(wire: Wire) -> (Mock, Latch) {
        Mock::latched_after(wire, None, || MockReply::ok("ok")).await
    }

    /// Gives `first`, if there is one, to the first call at once, and holds every other call until
    /// the latch opens.
    pub async fn latched_after(
        wire: Wire,
        first: Option<MockReply>,
        later: fn() -> MockReply,
    ) -> (Mock, Latch) {
        let (latch, first) = (Latch::default(), Mutex::new(first));
        let held = latch.clone();
        let mock = Mock::start(wire, move |_| {
            let (latch, first) = (held.clone(), first.lock().take());
            async move {
                if let Some(first) = first {
                    return first;
                }
                latch.opened().await;
                later()
            }
        });
        (mock.await, latch)
    }

    /// Reads each call's body, then answers at once.
    pub async fn answering(
        wire: Wire,
        script: impl Fn(&Arrival) -> MockReply + Send + Sync + 'static,
    ) -> Mock {
        Mock::start(wire, move |call| std::future::ready(script(&call))).await
    }

    /// Reads each call's body, then runs a script that may take its time.
    pub async fn start<F: Future<Output = MockReply> + Send + 'static>(
        wire: Wire,
        script: impl Fn(Arrival) -> F + Send + Sync + 'static,
    ) -> Mock {
        let arrivals = Arrivals::default();
        let (script, record) = (Arc::new(script), arrivals.clone());
        let read_first = move |mut call: Arrival, request: Request<Incoming>| {
            let (script, record) = (script.clone(), record.clone());
            async move {
                let Ok(body) = request.into_body().collect().await else {
                    return MockReply::reset();
                };
                call.body = body.to_bytes();
                record.lock()[call.index].body = call.body.clone();
                script(call).await
            }
            .boxed()
        };
        Mock::listen(wire, arrivals, Arc::new(read_first)).await
    }

    /// Hands the script each request with its body unread, for uploads and upgrades.
    pub async fn streaming<F: Future<Output = MockReply> + Send + 'static>(
        wire: Wire,
        script: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    ) -> Mock {
        let script = Arc::new(move |_, request| script(request).boxed());
        Mock::listen(wire, Arrivals::default(), script).await
    }

    /// `localhost:PORT`, or `[::1]:PORT`.
    pub fn host(&self) -> String {
        let host = if self.address.is_ipv6() { "[::1]" } else { "localhost" };
        format!("{host}:{}", self.address.port())
    }

    /// `path` is empty or starts with a slash.
    pub fn url(&self, path: &str) -> String {
        let scheme = if self.wire == Wire::Plain { "http" } else { "https" };
        format!("{scheme}://{}{path}", self.host())
    }

    pub fn count(&self) -> usize {
        self.arrivals.lock().len()
    }

    pub fn arrivals(&self) -> Vec<Arrival> {
        self.arrivals.lock().clone()
    }

    pub fn last(&self) -> Arrival {
        self.arrivals.lock().last().cloned().expect("no call has reached the mock")
    }

    pub fn targets(&self) -> Vec<String> {
        self.arrivals.lock().iter().map(|call| call.target.clone()).collect()
    }

    /// Waits until at least `count` calls have come.
    pub async fn received(&self, count: usize) {
        eventually(&format!("{count} calls at the mock"), async || self.count() >= count).await;
    }

    async fn listen(wire: Wire, arrivals: Arrivals, script: Script) -> Mock {
        let loopback = if wire == Wire::TlsIpv6 { "[::1]:0" } else { "127.0.0.1:0" };
        let listener = TcpListener::bind(loopback).await.expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let server = Server { tls: wire.acceptor(), arrivals: arrivals.clone(), script };
        let server = AbortOnDropHandle::new(tokio::spawn(server.accept(listener)));
        Mock { address, wire, arrivals, _server: server }
    }
}

impl Wire {
    pub(super) fn acceptor(self) -> Option<TlsAcceptor> {
        let both = &["h2", "http/1.1"];
        match self {
            Wire::Plain => None,
            Wire::Tls | Wire::TlsIpv6 => Some(MOCK_CA.acceptor(LOOPBACK_NAMES, both)),
            Wire::TlsH1 => Some(MOCK_CA.acceptor(LOOPBACK_NAMES, &["http/1.1"])),
            Wire::TlsUntrusted => Some(Authority::new("Stranger").acceptor(LOOPBACK_NAMES, both)),
            Wire::TlsMisnamed => Some(MOCK_CA.acceptor(&["other.example"], both)),
        }
    }
}

impl Arrival {
    /// Several lines are joined by a comma and a space.
    pub fn header(&self, name: &str) -> Option<String> {
        header_text(&self.headers, name)
    }

    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(&self.target, |(path, _)| path)
    }
}

#[derive(Clone)]
struct Server {
    tls: Option<TlsAcceptor>,
    arrivals: Arrivals,
    script: Script,
}

impl Server {
    async fn accept(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        for connection in 0.. {
            let (stream, _) = listener.accept().await.expect("the mock accepts");
            stream.set_nodelay(true).ok();
            connections.spawn(self.clone().serve(Box::new(stream), connection));
            while connections.try_join_next().is_some() {}
        }
    }

    async fn serve(self, mut stream: Box<dyn Socket>, connection: usize) -> Result<(), Error> {
        if let Some(tls) = &self.tls {
            stream = Box::new(tls.accept(stream).await?);
        }
        let service = service_fn(move |request| {
            let scripted = (self.script)(self.record(&request, connection), request);
            scripted.map(|scripted| scripted.into_response().map(|reply| reply.map(|body| body.0)))
        });
        let builder = auto::Builder::new(TokioExecutor::new());
        let served = builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
        served.map_err(Error::from_boxed)
    }

    fn record(&self, request: &Request<Incoming>, connection: usize) -> Arrival {
        let uri = request.uri();
        let (target, host) = match request.version() {
            Version::HTTP_2 => (
                uri.path_and_query().map(ToString::to_string),
                uri.authority().map(ToString::to_string),
            ),
            _ => (Some(uri.to_string()), header_text(request.headers(), "host")),
        };
        let mut arrivals = self.arrivals.lock();
        let arrival = Arrival {
            index: arrivals.len(),
            at: Instant::now(),
            connection,
            version: request.version(),
            method: request.method().clone(),
            target: target.unwrap_or_default(),
            host: host.unwrap_or_default(),
            headers: request.headers().clone(),
            body: Bytes::new(),
        };
        arrivals.push(arrival.clone());
        arrival
    }
}
