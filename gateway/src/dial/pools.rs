//! Pingora's two pools. Its joint connector would do, but the future that may open a connection
//! has 20 KiB, which every call would pay for even when it finds one pooled.

use std::path::Path;
use std::time::Duration;

use pingora::connectors::ConnectorOptions;
use pingora::connectors::http::{v1, v2};
use pingora::protocols::ALPN;
use pingora::protocols::http::client::HttpSession;
use pingora::upstreams::peer::HttpPeer;

use super::roots;

const SIZE: usize = 1024;
/// Shorter than most servers keep a connection, so that few are found dead when reused.
const IDLE: Duration = Duration::from_secs(30);

pub struct Pools {
    http1: v1::Connector,
    http2: v2::Connector,
}

impl Pools {
    pub fn new(upstream_ca: Option<&Path>) -> anyhow::Result<Pools> {
        let bundle = roots::bundle(upstream_ca)?;
        let ca_file = Some(bundle.path().to_string_lossy().into_owned());
        let options = Some(ConnectorOptions { ca_file, ..ConnectorOptions::new(SIZE) });
        Ok(Pools { http1: v1::Connector::new(options.clone()), http2: v2::Connector::new(options) })
    }

    pub async fn reuse(&self, peer: &HttpPeer) -> Option<HttpSession> {
        if peer.options.alpn != ALPN::H1
            && let Ok(Some(session)) = self.http2.reused_http_session(peer).await
        {
            return Some(HttpSession::H2(session));
        }
        self.http1.reused_http_session(peer).await.map(HttpSession::H1)
    }

    /// Also says whether a pooled connection turned up after all.
    pub async fn open(&self, peer: &HttpPeer) -> pingora::Result<(HttpSession, bool)> {
        if peer.options.alpn != ALPN::H1 {
            return Ok((self.http2.new_http_session(peer).await?, false));
        }
        let (session, reused) = self.http1.get_http_session(peer).await?;
        Ok((HttpSession::H1(session), reused))
    }

    pub async fn release(&self, session: HttpSession, peer: &HttpPeer) {
        match session {
            HttpSession::H1(session) => {
                self.http1.release_http_session(session, peer, Some(IDLE)).await;
            }
            HttpSession::H2(session) => self.http2.release_http_session(session, peer, Some(IDLE)),
            HttpSession::Custom(_) => {}
        }
    }

    pub fn prefer_http1(&self, peer: &HttpPeer) {
        self.http2.prefer_h1(peer);
    }
}
