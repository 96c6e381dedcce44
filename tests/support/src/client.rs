//! A small HTTP client that can take each way into the gateway.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, Method, Request, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::tls::MOCK_CA;
use super::{Body, Error, Mock, Raw, Reply, Streamed, with_timeout};

/// How a client sends its calls to the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The provider's name leads the path, as in `GET /api/items`.
    BaseUrl,
    /// Absolute form, as with `HTTP_PROXY`.
    Proxy,
    /// `CONNECT`, then HTTP/1.1: over TLS if the URL is https.
    Tunnel,
    /// `CONNECT`, then h2 over TLS.
    TunnelH2,
}

/// Keeps its connections alive. Clones share them.
#[derive(Clone)]
pub struct Client {
    way: Way,
    address: SocketAddr,
    /// Each call's path is appended to this URL.
    root: String,
    roots: String,
    caller: Option<String>,
    idle: Arc<Mutex<Vec<Sender>>>,
}

/// A request being built. Await it for the whole reply; a broken connection then panics.
pub struct Call {
    client: Client,
    method: Method,
    path: String,
    headers: HeaderMap,
    body: Body,
}

pub(super) enum Sender {
    H1(http1::SendRequest<UnsyncBoxBody<Bytes, Error>>),
    H2(http2::SendRequest<UnsyncBoxBody<Bytes, Error>>),
}

impl Way {
    pub const ALL: [Way; 4] = [Way::BaseUrl, Way::Proxy, Way::Tunnel, Way::TunnelH2];
}

impl Client {
    /// Connects to `address` and asks it for URLs under `root`.
    pub fn new(way: Way, address: SocketAddr, root: &str) -> Client {
        let (root, roots) = (root.to_owned(), MOCK_CA.pem());
        Client { way, address, root, roots, caller: None, idle: Arc::default() }
    }

    /// Calls the mock with no gateway in between.
    pub fn direct(mock: &Mock) -> Client {
        Client::new(Way::BaseUrl, mock.address, &mock.url(""))
    }

    /// Trusts only these PEM certificates.
    pub fn trusting(self, roots: String) -> Client {
        Client { roots, idle: Arc::default(), ..self }
    }

    /// Trusts only the mocks' own CA, so that TLS works through a blind tunnel alone.
    pub fn trusting_mocks(self) -> Client {
        self.trusting(MOCK_CA.pem())
    }

    /// Identifies the caller: in `Egress-Caller` by base URL, and otherwise in
    /// `Proxy-Authorization`.
    pub fn caller(self, name: &str, password: &str) -> Client {
        Client { caller: Some(format!("{name}:{password}")), idle: Arc::default(), ..self }
    }

    pub fn get(&self, path: &str) -> Call {
        self.call("GET", path)
    }

    pub fn post(&self, path: &str, body: impl Into<Bytes>) -> Call {
        self.call("POST", path).body(body)
    }

    pub fn call(&self, method: &str, path: &str) -> Call {
        Call {
            client: self.clone(),
            method: method.parse().expect("a method"),
            path: path.to_owned(),
            headers: HeaderMap::new(),
            body: Body::whole(""),
        }
    }

    /// A new connection, with its tunnel and TLS set up.
    pub async fn raw(&self) -> Result<Raw, Error> {
        let root: Uri = self.root.parse()?;
        let (host, secure) = (root.host().context("no host")?, root.scheme_str() == Some("https"));
        let mut raw = Raw::connect(self.address).await?;
        if matches!(self.way, Way::Tunnel | Way::TunnelH2) {
            let target = format!("{host}:{}", root.port_u16().context("no port")?);
            let login = self.basic().map(|basic| format!("Proxy-Authorization: {basic}\r\n"));
            let login = login.unwrap_or_default();
            let head = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
            let reply = raw.request(head).await;
            ensure!(reply.status == 200, "CONNECT was refused: {reply:?}");
        }
        if secure && self.way != Way::Proxy {
            let protocol = if self.way == Way::TunnelH2 { "h2" } else { "http/1.1" };
            raw = raw.secure(host, &self.roots, protocol).await?;
        }
        Ok(raw)
    }

    fn basic(&self) -> Option<String> {
        self.caller.as_ref().map(|caller| format!("Basic {}", BASE64_STANDARD.encode(caller)))
    }

    async fn sender(&self) -> Result<Sender, Error> {
        let mut idle = self.idle.lock().await;
        if self.way == Way::TunnelH2 {
            let sender = match idle.pop() {
                Some(Sender::H2(sender)) if !sender.is_closed() => sender,
                _ => {
                    let stream = TokioIo::new(self.raw().await?.0);
                    let (sender, driver) = http2::handshake(TokioExecutor::new(), stream).await?;
                    tokio::spawn(driver);
                    sender
                }
            };
            idle.push(Sender::H2(sender.clone()));
            return Ok(Sender::H2(sender));
        }
        while let Some(Sender::H1(sender)) = idle.pop() {
            if sender.is_ready() {
                return Ok(Sender::H1(sender));
            }
        }
        drop(idle);
        let (sender, driver) = http1::handshake(TokioIo::new(self.raw().await?.0)).await?;
        tokio::spawn(driver);
        Ok(Sender::H1(sender))
    }
}

impl Call {
    /// Adds a header, and keeps any others of the same name. `Host` replaces the one that the URL
    /// implies.
    pub fn header(mut self, name: &str, value: impl Display) -> Call {
        let name: HeaderName = name.parse().expect("a header name");
        self.headers.append(name, value.to_string().parse().expect("a header value"));
        self
    }

    /// Sends `key` as a bearer token.
    pub fn key(self, key: &str) -> Call {
        self.header("authorization", format!("Bearer {key}"))
    }

    /// Asks to be refused rather than queued.
    pub fn no_wait(self) -> Call {
        self.header("egress-max-wait", 0)
    }

    pub fn body(self, bytes: impl Into<Bytes>) -> Call {
        self.stream(Body::whole(bytes))
    }

    pub fn json(self, value: serde_json::Value) -> Call {
        self.header("content-type", "application/json").body(value.to_string())
    }

    pub fn stream(self, body: Body) -> Call {
        Call { body, ..self }
    }

    /// Sends the call in the background. Dropping the handle hangs up.
    pub fn spawn(self) -> AbortOnDropHandle<Reply> {
        AbortOnDropHandle::new(tokio::spawn(self.into_future()))
    }

    /// The whole reply, or the reason why there is none.
    pub async fn attempt(self) -> Result<Reply, Error> {
        let idle = self.client.idle.clone();
        let mut streamed = with_timeout("a reply", self.send()).await?;
        let reply = streamed.finish().await?;
        if let Sender::H1(mut sender) = streamed.sender
            && reply.status < 400
            && sender.ready().await.is_ok()
        {
            idle.lock().await.push(Sender::H1(sender));
        }
        Ok(reply)
    }

    /// Returns as soon as the reply's head has come.
    pub async fn open(self) -> Streamed {
        with_timeout("a reply", self.send()).await.expect("a reply")
    }

    async fn send(self) -> Result<Streamed, Error> {
        let Call { client, method, path, mut headers, body } = self;
        let url: Uri = format!("{}{path}", client.root).parse()?;
        if client.way != Way::TunnelH2 {
            let host = url.authority().context("no host")?.as_str();
            headers.entry("host").or_insert(host.parse()?);
        }
        match (client.way, &client.caller, client.basic()) {
            (Way::BaseUrl, Some(caller), _) => headers.append("egress-caller", caller.parse()?),
            (Way::Proxy, _, Some(basic)) => headers.append("proxy-authorization", basic.parse()?),
            _ => false,
        };
        let mut request = Request::new(body.0);
        *request.method_mut() = method;
        *request.headers_mut() = headers;
        *request.uri_mut() = match client.way {
            Way::Proxy | Way::TunnelH2 => url,
            Way::BaseUrl | Way::Tunnel => url.path_and_query().context("no path")?.clone().into(),
        };
        loop {
            let mut sender = client.sender().await?;
            let response = match &mut sender {
                Sender::H1(sender) => sender.send_request(request).await?,
                // hyper notices a GOAWAY only with the next request, and hands that back unsent.
                Sender::H2(sender) => match sender.try_send_request(request).await {
                    Ok(response) => response,
                    Err(mut error) => {
                        request = error.take_message().ok_or_else(|| error.into_error())?;
                        continue;
                    }
                },
            };
            return Ok(Streamed::new(response, sender));
        }
    }
}

impl IntoFuture for Call {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        let what = format!("{} {} by {:?}", self.method, self.path, self.client.way);
        let reply = self.attempt();
        reply.map(move |reply| reply.unwrap_or_else(|error| panic!("{what}: {error:?}"))).boxed()
    }
}
