//! Opening connections and using them again. Pingora's joint connector does both in one future of
//! 20 KiB, which every call would pay for even when it finds a connection pooled.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pingora::connectors::ConnectorOptions;
use pingora::connectors::http::v2::Connector;
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::protocols::http::v1::client::HttpSession as Http1Session;
use pingora::upstreams::peer::{HttpPeer, Peer};

use super::idle::{IdleConnections, Key};
use super::roots;

const SIZE: usize = 1024;
/// Shorter than most servers keep a connection, so that few are found dead when reused.
const IDLE: Duration = Duration::from_secs(30);

pub struct Pools {
    /// Opens both kinds, and pools those that speak h2.
    connector: Connector,
    http1: Arc<IdleConnections>,
}

impl Pools {
    pub fn new(upstream_ca: Option<&Path>) -> anyhow::Result<Pools> {
        let bundle = roots::bundle(upstream_ca)?;
        let ca_file = Some(bundle.path().to_string_lossy().into_owned());
        let options = Some(ConnectorOptions { ca_file, ..ConnectorOptions::new(SIZE) });
        Ok(Pools { connector: Connector::new(options), http1: IdleConnections::start(SIZE, IDLE) })
    }

    pub async fn reuse(&self, peer: &HttpPeer) -> Option<HttpSession> {
        if peer.options.alpn != ALPN::H1
            && let Ok(Some(session)) = self.connector.reused_http_session(peer).await
        {
            return Some(HttpSession::H2(session));
        }
        let stream = self.http1.take(&key(peer))?;
        Some(HttpSession::H1(Http1Session::new_with_options(stream, peer)))
    }

    pub async fn open(&self, peer: &HttpPeer) -> pingora::Result<HttpSession> {
        self.connector.new_http_session(peer).await
    }

    pub async fn release(&self, session: HttpSession, peer: &HttpPeer) {
        match session {
            HttpSession::H1(mut session) => {
                session.respect_keepalive();
                if let Some(stream) = session.reuse().await {
                    self.http1.put(key(peer), stream);
                }
            }
            HttpSession::H2(session) => {
                // Two threads can each list a connection as in use. Pingora would strike out only
                // one of the entries, and the other would keep it open for good.
                let in_use = self.connector.in_use_pool();
                while in_use.release(peer.reuse_hash(), session.fd()).is_some() {}
                self.connector.release_http_session(session, peer, Some(IDLE));
            }
            HttpSession::Custom(_) => {}
        }
    }

    pub fn prefer_http1(&self, peer: &HttpPeer) {
        self.connector.prefer_h1(peer);
    }
}

fn key(peer: &HttpPeer) -> Key {
    (peer.address().as_inet().copied(), peer.reuse_hash())
}
