//! Opening connections, and pooling them for reuse.
//!
//! Pingora's combined connector does both in one future of 20 KiB. Every call would allocate that,
//! even one that finds a pooled connection, so the two are kept apart here.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pingora::connectors::ConnectorOptions;
use pingora::connectors::http::v2::Connector;
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::protocols::http::v1::client::HttpSession as Http1Session;
use pingora::upstreams::peer::{HttpPeer, Peer};
use tokio::time::Instant;

use super::idle::{IdleConnections, PoolKey};
use super::roots;

const POOL_SIZE: usize = 1024;
/// Shorter than most servers keep a connection, so that few are found dead when reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Pools {
    /// Opens HTTP/1.1 and h2 connections, and pools those that speak h2.
    pub connector: Connector,
    http1: Arc<IdleConnections>,
}

impl Pools {
    pub fn new(upstream_ca: Option<&Path>) -> anyhow::Result<Pools> {
        let bundle = roots::bundle(upstream_ca)?;
        let ca_file = Some(bundle.path().to_string_lossy().into_owned());
        let options = Some(ConnectorOptions { ca_file, ..ConnectorOptions::new(POOL_SIZE) });
        let connector = Connector::new(options);
        Ok(Pools { connector, http1: IdleConnections::start(POOL_SIZE, IDLE_TIMEOUT) })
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

    pub async fn release(&self, session: HttpSession, peer: &HttpPeer) {
        match session {
            HttpSession::H1(mut session) => {
                session.respect_keepalive();
                if let Some(stream) = session.reuse().await {
                    self.http1.put(key(peer), stream, Instant::now());
                }
            }
            HttpSession::H2(session) => {
                // Two threads can each list the same connection as in use. Pingora would remove
                // only one of the entries, and the other would keep the connection open for ever.
                let in_use = self.connector.in_use_pool();
                while in_use.release(peer.reuse_hash(), session.fd()).is_some() {}
                self.connector.release_http_session(session, peer, Some(IDLE_TIMEOUT));
            }
            HttpSession::Custom(_) => {}
        }
    }
}

fn key(peer: &HttpPeer) -> PoolKey {
    (peer.address().as_inet().copied(), peer.reuse_hash())
}
