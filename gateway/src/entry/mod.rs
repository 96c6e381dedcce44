//! The proxy's port: connections, CONNECT and TLS. Each request found here goes to `proxy`.

mod ca;

mod head;
mod http1;
mod http2;
mod http2_paths;
mod idle;
mod splice;
mod state;
mod tls;
mod tunnel;

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use outpace_core::model::{Reason, Refusal};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::unconstrained;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::idle::IdleTimer;
use crate::proxy::Connection;
use crate::proxy::successor::PassedRequest;
use crate::telemetry::CallRecord;

pub use ca::Authority;
pub use state::Entry;
pub use tls::{PortTls, crypto, port_chain};

/// How long to wait after `accept` fails. While no file descriptor is free, new connections stay in
/// the kernel's backlog.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How many connections beyond `max_connections` may be getting a refusal at one time. Any more are
/// closed without a reply.
const MAX_BEING_REFUSED: usize = 256;

impl Entry {
    /// Accepts connections until `closed` is cancelled.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, closed: CancellationToken) {
        let mut failing = false;
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = closed.cancelled() => break,
            };
            let was_failing = std::mem::replace(&mut failing, accepted.is_err());
            match accepted {
                Ok((socket, peer)) => self.accept(socket, peer),
                Err(error) => {
                    if !was_failing {
                        tracing::error!(%error, "cannot accept connections");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
        // Accept the connections in the kernel's backlog too, since their callers already see them
        // as open.
        while let Some(Ok((socket, peer))) = unconstrained(listener.accept()).now_or_never() {
            self.accept(socket, peer);
        }
    }

    /// Serves a request that the process before this one has passed on. `socket` is past its greeting.
    pub async fn serve_passed(&self, socket: BufReader<UnixStream>, request: PassedRequest) {
        let (fd, tunnel) = (socket.get_ref().as_raw_fd(), request.tunnel());
        let connection = Connection::passed_on(socket, fd, request.peer, request.is_http2);
        match tunnel {
            Some(tunnel) if request.is_http2 => {
                Box::pin(http2::serve(self, connection, tunnel, Some(request.progress))).await
            }
            tunnel => {
                drop(http1::serve(self, connection, tunnel.as_ref(), Some(&request.progress)).await)
            }
        }
    }

    fn accept(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr) {
        let (server, accepted) = (&self.gateway.policy().server, &self.accepted);
        let connection = Connection::accepted(socket, peer.ip());
        // A quarter of the descriptors is kept for reaching providers, or no call could leave.
        let files = rlimit::Resource::NOFILE.get_soft().map_or(usize::MAX, |files| files as usize);
        let max = server.max_connections.min(files - files / 4);
        let refusal = if accepted.len() >= max + MAX_BEING_REFUSED.min(files / 16) {
            return;
        } else if accepted.len() >= max {
            let bound = match max == server.max_connections {
                true => "server.max_connections",
                false => "its limit on open files (ulimit -n)",
            };
            let detail = format!("the gateway has {max} connections, all that {bound} allows");
            Refusal::new(Reason::Overloaded, detail)
        } else if !server.admits(peer.ip()) {
            Refusal::new(
                Reason::Denied,
                format!("{} is not in server.allow_from, so it may not use the gateway", peer.ip()),
            )
        } else {
            self.connections
                .spawn(accepted.track_future(serve_connection(self.clone(), connection)));
            return;
        };
        let (entry, record) = (self.clone(), CallRecord::default());
        self.connections.spawn(accepted.track_future(async move {
            if let Some(connection) = secure(&entry, connection).await {
                entry.refuse(connection, refusal, record).await;
            }
        }));
    }
}

/// Does the handshake, if the port has TLS.
async fn secure(entry: &Entry, mut connection: Box<Connection>) -> Option<Box<Connection>> {
    let Some(acceptor) = &entry.acceptor else { return Some(connection) };
    let handshake = async {
        IdleTimer::new(entry).await_bytes(&mut connection).await?;
        if connection.unread.first() != Some(&head::TLS_HANDSHAKE) {
            let refusal = Refusal::new(
                Reason::BadRequest,
                "this port speaks TLS; the gateway's URL must start with https://",
            );
            entry.refuse(connection, refusal, CallRecord::default()).await;
            return None;
        }
        connection.peer.has_tls = true;
        let accepted =
            timeout(http1::HEAD_TIMEOUT, connection.accept_tls(acceptor.clone())).await.ok()?;
        accepted.inspect_err(|error| tracing::info!(%error, "a caller's TLS handshake failed; does it trust server.tls.cert?")).ok()
    };
    Box::pin(handshake).await
}

async fn serve_connection(entry: Arc<Entry>, connection: Box<Connection>) {
    let Some(connection) = secure(&entry, connection).await else { return };
    let Some((connection, connect)) = http1::serve(&entry, connection, None, None).await else {
        return;
    };
    Box::pin(tunnel::open(&entry, connection, &connect)).await;
}
