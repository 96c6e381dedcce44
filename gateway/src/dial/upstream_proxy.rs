//! Going out through `server.upstream_proxy`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use http::header::{HOST, PROXY_AUTHORIZATION, UPGRADE};
use http::{HeaderValue, Method, StatusCode};
use outpace_core::model::Origin;
use outpace_core::policy::UpstreamProxy;
use pingora::connectors::L4Connect;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::l4;
use pingora::upstreams::peer::HttpPeer;
use pingora::{Error, ErrorType, OrErr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_REPLY_HEAD: usize = 16 << 10;
const MAX_REPLY_HEADERS: usize = 128;

/// A `CONNECT` through the upstream proxy to one destination.
#[derive(Debug, Hash)]
pub struct ProxyTunnel {
    target: String,
    authorization: Option<HeaderValue>,
}

/// Plain HTTP that the proxy reads and passes on. It is not tunnelled, since most proxies allow
/// `CONNECT` only to port 443.
pub struct ProxyRelay {
    authorization: Option<HeaderValue>,
}

impl ProxyTunnel {
    pub fn new(proxy: &UpstreamProxy, to: &Origin) -> ProxyTunnel {
        ProxyTunnel { target: to.host_and_port(), authorization: proxy.authorization.clone() }
    }

    /// Makes Pingora connect to `peer` through this tunnel. `peer` must have the proxy's address
    /// and the destination's name. Its connections are pooled apart from those of other tunnels.
    pub fn install_on(self, peer: &mut HttpPeer) {
        let mut pool = DefaultHasher::new();
        self.hash(&mut pool);
        peer.group_key = pool.finish();
        peer.options.custom_l4 = Some(Arc::new(self));
    }

    /// Opens the tunnel. If the proxy refuses, the error is `ErrorType::HTTPStatus`.
    pub async fn open(&self, proxy: SocketAddr) -> pingora::Result<TcpStream> {
        let mut stream = connect_tcp(proxy).await?;
        let mut request =
            format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n", self.target).into_bytes();
        if let Some(authorization) = &self.authorization {
            request.extend([b"Proxy-Authorization: ", authorization.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        stream.write_all(&request).await.or_err(ErrorType::ConnectProxyFailure, "CONNECT")?;
        match read_status(&mut stream).await {
            Some(200..=299) => Ok(stream),
            Some(status) => Error::err(ErrorType::HTTPStatus(status)),
            None => Error::err(ErrorType::ConnectProxyFailure),
        }
    }
}

#[async_trait]
impl L4Connect for ProxyTunnel {
    async fn connect(&self, proxy: &l4::socket::SocketAddr) -> pingora::Result<l4::stream::Stream> {
        let proxy = proxy.as_inet().ok_or_else(|| Error::new(ErrorType::ConnectProxyFailure))?;
        Ok(self.open(*proxy).await?.into())
    }
}

/// Reads the proxy's reply byte by byte, since whatever follows its head comes from the
/// destination.
async fn read_status(stream: &mut TcpStream) -> Option<u16> {
    let mut head = Vec::new();
    while head.len() < MAX_REPLY_HEAD {
        head.push(stream.read_u8().await.ok()?);
        if head.ends_with(b"\n") {
            let mut headers = [httparse::EMPTY_HEADER; MAX_REPLY_HEADERS];
            let mut reply = httparse::Response::new(&mut headers);
            if reply.parse(&head).ok()?.is_complete() {
                return reply.code;
            }
        }
    }
    None
}

impl ProxyRelay {
    /// `None` if the call needs a tunnel.
    pub fn of(proxy: &UpstreamProxy, to: &Origin, head: &RequestHeader) -> Option<ProxyRelay> {
        // A proxy may answer TRACE itself, with a copy of the request and our password in it.
        let relayed =
            !to.tls && !head.headers.contains_key(UPGRADE) && head.method != Method::TRACE;
        relayed.then(|| ProxyRelay { authorization: proxy.authorization.clone() })
    }

    pub fn rewrite(&self, head: &mut RequestHeader) -> pingora::Result<()> {
        let host = head.headers.get(HOST).map_or(&[][..], HeaderValue::as_bytes);
        let path = Some(head.raw_path()).filter(|path| *path != b"*").unwrap_or_default();
        head.set_raw_path(&[b"http://", host, path].concat())?;
        match &self.authorization {
            Some(authorization) => head.insert_header(PROXY_AUTHORIZATION, authorization),
            None => Ok(()),
        }
    }

    /// Whether `reply` is the proxy's own error, which must not be passed on. A caller would think
    /// that a 407 came from the gateway, and Squid's error pages quote the request with the proxy's
    /// password in it.
    pub fn failed(reply: &ResponseHeader) -> bool {
        reply.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
            || reply.headers.contains_key("x-squid-error")
    }
}

pub async fn connect_tcp(address: SocketAddr) -> pingora::Result<TcpStream> {
    let stream = TcpStream::connect(address).await;
    let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
    stream.or_err(ErrorType::ConnectError, "connecting")
}
