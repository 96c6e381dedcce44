//! The proxy's port: connections, CONNECT and TLS. Each request found here goes to `proxy`.

mod ca;
mod connection;
mod head;
mod http1;
mod http2;
mod stall;
mod tunnel;
mod vigil;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

pub use ca::Authority;

use self::connection::Connection;
use crate::proxy::{Gateway, raw_refusal};
use crate::telemetry::{CallRecord, Outcome};
use outpace_core::model::{Reason, Refusal};

/// While no descriptor is free, connections stay in the kernel's backlog.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Connections past `max_connections` that are told so at a time. Any more are just closed.
const MAX_BEING_REFUSED: usize = 256;

pub struct Entry {
    pub gateway: Arc<Gateway>,
    /// Without one, TLS to a provider's host is refused.
    pub authority: Option<Authority>,
    /// Turns true when the gateway starts to drain.
    pub stopping: watch::Receiver<bool>,
}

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
            match (std::mem::replace(&mut failing, accepted.is_err()), accepted) {
                (_, Ok((socket, peer))) => entry.take(socket, peer, &connections),
                (known, Err(error)) => {
                    if !known {
                        tracing::error!(%error, "cannot accept connections");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
        // To their callers, the connections in the backlog are already open.
        while let Some(Ok((socket, peer))) =
            tokio::task::unconstrained(listener.accept()).now_or_never()
        {
            entry.take(socket, peer, &connections);
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }

    fn take(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr, connections: &TaskTracker) {
        let server = &self.gateway.policy().server;
        let connection = Connection::accepted(socket);
        // A quarter of the descriptors is kept for reaching providers, or no call could leave.
        let files = rlimit::Resource::NOFILE.get_soft().map_or(usize::MAX, |files| files as usize);
        let most = server.max_connections.min(files - files / 4);
        let refusal = if connections.len() >= most + MAX_BEING_REFUSED.min(files / 16) {
            return;
        } else if connections.len() >= most {
            let bound = match most == server.max_connections {
                true => "server.max_connections",
                false => "its limit on open files (ulimit -n)",
            };
            let detail = format!("the gateway has {most} connections, all that {bound} allows");
            Refusal::new(Reason::Overloaded, detail)
        } else if !server.admits(peer.ip()) {
            Refusal::new(Reason::Denied, format!("{} is not in server.allow_from", peer.ip()))
        } else {
            connections.spawn(http1::serve_port(self.clone(), connection));
            return;
        };
        let entry = self.clone();
        connections
            .spawn(async move { entry.refuse(connection, refusal, Default::default()).await });
    }

    async fn stopped(&self) {
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }

    fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    /// Answers where there is no session, and closes.
    async fn refuse(&self, connection: Box<Connection>, refusal: Refusal, mut record: CallRecord) {
        record.arrived = self.gateway.clock.now();
        record.outcome = Outcome::Refused(refusal.reason);
        record.status = Some(refusal.reason.status().as_u16());
        self.gateway.call_ended(&record);
        connection.close_with(&raw_refusal(&refusal)).await;
    }
}
