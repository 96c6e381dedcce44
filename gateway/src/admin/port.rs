//! The admin port's connections. Their number and lifetime are bounded, so that they cannot use up
//! the descriptors that the proxy needs.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::serve::Listener;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

/// Further connections wait in the kernel's listen queue.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The time allowed from when a connection opens or falls idle until the next request head is
/// whole.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection takes new requests for this long. Its last request then has as long again to end.
const LIFETIME: Duration = Duration::from_secs(60);

/// When the port closes, a connection that has just been accepted gets this long to send its request.
const CLOSING_GRACE: Duration = Duration::from_millis(100);

/// Returns when `closed` is cancelled and every connection has ended.
pub async fn serve(
    mut listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    closed: CancellationToken,
) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(Ok(permit)) = closed.run_until_cancelled(permits.clone().acquire_owned()).await
// Unlike Tokio's `accept`, axum's waits and tries again when descriptors run out.
&& let Some((socket, peer)) = closed.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        let (router, tls, closed) = (router.clone(), tls.clone(), closed.clone());
        tokio::spawn(async move {
            match tls {
                None => serve_connection(socket, peer, router, closed).await,
                Some(tls) => {
                    if let Ok(Ok(socket)) = timeout(HEAD_TIMEOUT, tls.accept(socket)).await {
                        serve_connection(socket, peer, router, closed).await;
                    }
                }
            }
            drop(permit);
        });
    }
    drop(listener);
    let _ = permits.acquire_many(MAX_CONNECTIONS as u32).await;
}

async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    router: Router,
    closed: CancellationToken,
) {
    let service = TowerToHyperService::new(router.layer(Extension(ConnectInfo(peer))));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(socket), service)
    );
    let closing = async {
        closed.cancelled().await;
        tokio::time::sleep(CLOSING_GRACE).await
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = timeout(LIFETIME, closing) => connection.as_mut().graceful_shutdown(),
    }
    let _ = timeout(LIFETIME, connection).await;
}
