//! Serving the HTTP/1.1 requests of one caller's connection.

use std::time::Duration;

use outpace_core::model::{Reason, Refusal};
use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, timeout_at};

use super::Entry;
use super::head::{self, Connect, HeadKind, MAX_HEAD_BYTES};
use super::idle::IdleTimer;
use crate::handler;
use crate::proxy::{self, Connection, Tunnel, WayIn};
use crate::telemetry::{CallRecord, Progress};

/// The longest that a head or a TLS handshake may take, from its first byte to its last.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves requests until the connection ends, or until a CONNECT, which it returns.
pub async fn serve(
    entry: &Entry,
    mut connection: Box<Connection>,
    tunnel: Option<&Tunnel>,
    earlier: Option<&Progress>,
) -> Option<(Box<Connection>, Connect)> {
    let mut idle_timer = IdleTimer::new(entry);
    loop {
        let refusal = match next_head(&mut idle_timer, &mut connection).await? {
            Ok(HeadKind::Connect(connect)) if tunnel.is_none() => {
                return Some((connection, connect));
            }
            Ok(_) => {
                connection = Box::pin(serve_request(entry, connection, tunnel, earlier)).await?;
                continue;
            }
            Err(refusal) => refusal,
        };
        Box::pin(entry.refuse(connection, refusal, CallRecord::default())).await;
        return None;
    }
}

async fn next_head(
    idle_timer: &mut IdleTimer<'_>,
    connection: &mut Connection,
) -> Option<Result<HeadKind, Refusal>> {
    idle_timer.await_bytes(connection).await?;
    let mut deadline = None;
    loop {
        match head::inspect(&mut connection.unread) {
            Ok(HeadKind::Incomplete) => {}
            head => return Some(head),
        }
        let deadline = *deadline.get_or_insert_with(|| Instant::now() + HEAD_TIMEOUT);
        // A head can end only at a newline. Waiting for one avoids parsing a slow head again for
        // each byte.
        let mut from = connection.unread.len();
        while !connection.unread[from..].contains(&b'\n')
            && connection.unread.len() < MAX_HEAD_BYTES
        {
            from = connection.unread.len();
            match timeout_at(deadline, connection.read_more()).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return None,
                Err(_) => {
                    let detail = "the request's headers came too slowly";
                    return Some(Err(Refusal::new(Reason::CallerTimeout, detail)));
                }
            }
        }
    }
}

async fn serve_request(
    entry: &Entry,
    mut connection: Box<Connection>,
    tunnel: Option<&Tunnel>,
    earlier: Option<&Progress>,
) -> Option<Box<Connection>> {
    let way_in = WayIn { peer: connection.peer, tunnel, earlier };
    // The session parses these bytes where they are. Otherwise it would copy them into a buffer of
    // 4 KiB, and hold that for as long as the call waits.
    let unread = std::mem::take(&mut connection.unread);
    let mut session = Box::new(ServerSession::new_http1(connection));
    session.set_pipelining_enabled(true);
    session.set_pipelined_prefix(unread);
    if !session.read_request().await.unwrap_or(false) {
        let detail = "the request's Host differs from its URL, or its framing is not valid";
        let refusal = Refusal::new(Reason::BadRequest, detail);
        Box::pin(proxy::refuse_unread(&entry.gateway, session, refusal)).await;
        return None;
    }
    if *entry.stopping.borrow() {
        session.set_keepalive(None);
    }
    let (stream, overread) =
        handler::serve(&entry.gateway, &entry.deferred, session, way_in).await?.into_parts();
    let mut connection = stream.into_any().downcast::<Connection>().ok()?;
    if let Some(mut overread) = overread {
        overread.extend_from_slice(&connection.unread);
        connection.unread = overread;
    }
    Some(connection)
}
