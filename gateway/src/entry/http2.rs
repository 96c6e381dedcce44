//! Serving h2 inside an intercepted tunnel.

use std::sync::Arc;

use async_trait::async_trait;
use pingora::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora::server::ShutdownWatch;
use tokio::time::timeout;

use super::Entry;
use super::http1::HEAD_TIMEOUT;
use super::http2_paths::{PREFACE_BYTES, PathFilter, ReplacedPaths};
use super::idle::{IDLE_TIMEOUT, IdleTimer};
use crate::deferred::Deferred;
use crate::handler;
use crate::proxy::{Connection, Gateway, Peer, Tunnel, WayIn};
use crate::telemetry::Progress;

/// The most streams on a connection. Each call that waits in a queue holds one.
const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 128 << 10;
/// How much of a reply is queued for a stream whose caller does not read its connection.
const SEND_BUFFER: usize = 64 << 10;

struct StreamHandler {
    gateway: Arc<Gateway>,
    deferred: Arc<Deferred>,
    peer: Peer,
    tunnel: Tunnel,
    earlier: Option<Progress>,
    paths: ReplacedPaths,
    options: HttpServerOptions,
}

pub async fn serve(
    entry: &Entry,
    mut connection: Box<Connection>,
    tunnel: Tunnel,
    earlier: Option<Progress>,
) {
    let paths = ReplacedPaths::default();
    connection.wrap(|stream| PathFilter::new(stream, paths.clone()));
    // Pingora would wait for h2's preface without a time limit.
    let preface = async {
        IdleTimer::new(entry).await_bytes(&mut connection).await?;
        while connection.unread.len() < PREFACE_BYTES {
            connection.read_more().await.ok().filter(|read| *read > 0)?;
        }
        Some(())
    };
    let Ok(Some(())) = timeout(HEAD_TIMEOUT, preface).await else { return };
    let mut options = HttpServerOptions::default();
    options.h2_idle_timeout = Some(IDLE_TIMEOUT);
    let (gateway, deferred) = (entry.gateway.clone(), entry.deferred.clone());
    let handler = Arc::new(StreamHandler {
        gateway,
        deferred,
        peer: connection.peer,
        tunnel,
        earlier,
        paths,
        options,
    });
    handler.process_new(connection, &entry.stopping).await;
}

#[async_trait]
impl HttpServerApp for StreamHandler {
    async fn process_new_http(
        self: &Arc<Self>,
        mut session: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        self.paths.restore(session.req_header_mut());
        let way_in =
            WayIn { peer: self.peer, tunnel: Some(&self.tunnel), earlier: self.earlier.as_ref() };
        handler::serve(&self.gateway, &self.deferred, Box::new(session), way_in).await;
        None
    }

    fn h2_options(&self) -> Option<H2Options> {
        let mut options = default_h2_options();
        options.max_concurrent_streams(MAX_STREAMS).initial_window_size(STREAM_WINDOW);
        options.max_send_buffer_size(SEND_BUFFER);
        // The connection's window covers every stream's, so that the unread bodies of queued calls
        // cannot block the body of a call that has been admitted.
        options.initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW);
        Some(options)
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }
}
