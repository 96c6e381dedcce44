use std::sync::Arc;
use std::time::Duration;

use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::head::{self, Connect, Head, MAX_HEAD_BYTES};
use super::vigil::Vigil;
use super::{Entry, tunnel};
use crate::proxy::{self, Tunnel};
use crate::telemetry::CallRecord;
use outpace_core::model::{Reason, Refusal};

/// From the first byte of a head, or of a TLS handshake, to its last.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve_port(entry: Arc<Entry>, connection: Box<Connection>) {
    let Some((connection, connect)) = serve(&entry, connection, None).await else { return };
    Box::pin(tunnel::open(entry, connection, connect)).await;
}

/// Serves requests until the connection ends, or until a CONNECT, which it returns.
pub async fn serve(
    entry: &Entry,
    mut connection: Box<Connection>,
    tunnel: Option<&Tunnel>,
) -> Option<(Box<Connection>, Connect)> {
    let mut vigil = Vigil::new(entry);
    loop {
        let refusal = match next_head(&mut vigil, &mut connection).await? {
            Ok(Head::Connect(connect)) if tunnel.is_none() => return Some((connection, connect)),
            Ok(_) => {
                connection = Box::pin(serve_request(entry, connection, tunnel)).await?;
                continue;
            }
            Err(refusal) => refusal,
        };
        Box::pin(entry.refuse(connection, refusal, CallRecord::default())).await;
        return None;
    }
}

async fn next_head(
    vigil: &mut Vigil<'_>,
    connection: &mut Connection,
) -> Option<Result<Head, Refusal>> {
    vigil.await_bytes(connection).await?;
    let mut deadline = None;
    loop {
        match head::look_at(&connection.unread) {
            Ok(Head::Incomplete) => {}
            head => return Some(head),
        }
        let deadline = *deadline.get_or_insert_with(|| Instant::now() + HEAD_TIMEOUT);
        // A head can end only with a line, so one that drips in is not parsed for each byte.
        let mut from = connection.unread.len();
        while !connection.unread[from..].contains(&b'\n')
            && connection.unread.len() < MAX_HEAD_BYTES
        {
            from = connection.unread.len();
            match timeout_at(deadline, connection.read_more()).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return None,
                Err(_) => {
                    return Some(Err(Refusal::new(
                        Reason::CallerTimeout,
                        "the request's head came too slowly",
                    )));
                }
            }
        }
    }
}

async fn serve_request(
    entry: &Entry,
    connection: Box<Connection>,
    tunnel: Option<&Tunnel>,
) -> Option<Box<Connection>> {
    let mut session = Box::new(ServerSession::new_http1(connection));
    session.set_pipelining_enabled(true);
    if !session.read_request().await.unwrap_or(false) {
        let detail = "the request's Host differs from its URL, or its framing is not valid";
        Box::pin(proxy::refuse_unread(
            &entry.gateway,
            session,
            Refusal::new(Reason::BadRequest, detail),
        ))
        .await;
        return None;
    }
    if entry.is_stopping() {
        session.set_keepalive(None);
    }
    let (stream, overread) = proxy::serve(&entry.gateway, session, tunnel).await?.into_parts();
    let mut connection = stream.into_any().downcast::<Connection>().ok()?;
    if let Some(mut overread) = overread {
        overread.extend_from_slice(&connection.unread);
        connection.unread = overread;
    }
    Some(connection)
}
