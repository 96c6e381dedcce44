use std::sync::Arc;

use async_trait::async_trait;
use pingora::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora::server::ShutdownWatch;
use tokio::time::timeout;

use super::Entry;
use super::connection::Connection;
use super::http1::HEAD_TIMEOUT;
use super::vigil::{IDLE_TIMEOUT, Vigil};
use crate::proxy::{self, Gateway, Tunnel};

/// Calls that wait hold a stream each.
const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 128 << 10;
const PREFACE_BYTES: usize = 24;

struct Streams {
    gateway: Arc<Gateway>,
    tunnel: Tunnel,
    options: HttpServerOptions,
}

pub async fn serve(entry: &Entry, mut connection: Box<Connection>, tunnel: Tunnel) {
    // Pingora would wait for it for ever.
    let preface = async {
        Vigil::new(entry).await_bytes(&mut connection).await?;
        while connection.unread.len() < PREFACE_BYTES {
            connection.read_more().await.ok().filter(|read| *read > 0)?;
        }
        Some(())
    };
    let Ok(Some(())) = timeout(HEAD_TIMEOUT, preface).await else { return };
    let mut options = HttpServerOptions::default();
    options.h2_idle_timeout = Some(IDLE_TIMEOUT);
    let streams = Arc::new(Streams { gateway: entry.gateway.clone(), tunnel, options });
    streams.process_new(connection, &entry.stopping).await;
}

#[async_trait]
impl HttpServerApp for Streams {
    async fn process_new_http(
        self: &Arc<Self>,
        session: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        proxy::serve(&self.gateway, Box::new(session), Some(&self.tunnel)).await;
        None
    }

    fn h2_options(&self) -> Option<H2Options> {
        let mut options = default_h2_options();
        options.max_concurrent_streams(MAX_STREAMS).initial_window_size(STREAM_WINDOW);
        // The unread bodies of calls that wait must not hold up the one whose turn has come.
        options.initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW);
        Some(options)
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }
}
