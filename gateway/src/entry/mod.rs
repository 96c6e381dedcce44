//! The proxy's port: connections, CONNECT and TLS. Each request found here goes to `proxy`.

mod ca;

mod head;
mod http1;
mod http2;
mod http2_paths;
mod idle;
mod splice;
mod state;
mod tunnel;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use outpace_core::model::{Reason, Refusal};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::unconstrained;
use tokio_util::task::TaskTracker;

use crate::proxy::Connection;
use crate::telemetry::CallRecord;

pub use ca::Authority;
pub use state::Entry;

/// How long to wait after `accept` fails. While no file descriptor is free, new connections stay in
/// the kernel's backlog.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How many connections beyond `max_connections` may be getting a refusal at one time. Any more are
/// closed without a reply.
const MAX_BEING_REFUSED: usize = 256;

impl Entry {
    /// Returns when the gateway is stopping and every connection has ended.
    pub async fn serve(self, listener: TcpListener) {
        let entry = Arc::new(self);
        let connections = TaskTracker::new();
        let mut failing = false;
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = entry.stopped() => break,
            };
            let was_failing = std::mem::replace(&mut failing, accepted.is_err());
            match accepted {
                Ok((socket, peer)) => entry.accept(socket, peer, &connections),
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
            entry.accept(socket, peer, &connections);
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }

    fn accept(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr, connections: &TaskTracker) {
        let server = &self.gateway.policy().server;
        let connection = Connection::accepted(socket);
        // A quarter of the descriptors is kept for reaching providers, or no call could leave.
        let files = rlimit::Resource::NOFILE.get_soft().map_or(usize::MAX, |files| files as usize);
        let max = server.max_connections.min(files - files / 4);
        let refusal = if connections.len() >= max + MAX_BEING_REFUSED.min(files / 16) {
            return;
        } else if connections.len() >= max {
            let bound = match max == server.max_connections {
                true => "server.max_connections",
                false => "its limit on open files (ulimit -n)",
            };
            let detail = format!("the gateway has {max} connections, all that {bound} allows");
            Refusal::new(Reason::Overloaded, detail)
        } else if !server.admits(peer.ip()) {
            Refusal::new(Reason::Denied, format!("{} is not in server.allow_from", peer.ip()))
        } else {
            connections.spawn(serve_connection(self.clone(), connection));
            return;
        };
        let (entry, record) = (self.clone(), CallRecord::default());
        connections.spawn(async move { entry.refuse(connection, refusal, record).await });
    }
}

async fn serve_connection(entry: Arc<Entry>, connection: Box<Connection>) {
    let Some((connection, connect)) = http1::serve(&entry, connection, None).await else { return };
    Box::pin(tunnel::open(entry, connection, connect)).await;
}
