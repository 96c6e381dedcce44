//! CONNECT: interception for a provider's host, and a blind tunnel for any other.

use std::sync::Arc;

use bytes::Buf;
use http::Method;
use outpace_core::model::{Origin, Reason, Refusal};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::head::{Connect, TLS_HANDSHAKE};
use super::http1::{self, HEAD_TIMEOUT};
use super::idle::IdleTimer;
use super::splice::splice;
use super::{Entry, http2};
use crate::dial::MonitoredSocket;
use crate::proxy::{self, Connection, Peer, Tunnel};
use crate::telemetry::{CallRecord, Outcome, ids};

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub async fn open(entry: &Entry, connection: Box<Connection>, connect: &Connect) {
    // Boxed, so that an intercepted tunnel holds no memory for it.
    if let Some(connection) = Box::pin(splice_if_blind(entry, connection, connect)).await {
        intercept(entry, connection, connect).await;
    }
}

/// Answers the CONNECT. Returns the connection if it is to be intercepted.
async fn splice_if_blind(
    entry: &Entry,
    mut connection: Box<Connection>,
    connect: &Connect,
) -> Option<Box<Connection>> {
    connection.unread.advance(connect.length);
    let (arrived, host) = (entry.gateway.clock.now(), connect.origin.host.clone());
    let mut record = CallRecord { arrived, host, method: Method::CONNECT, ..CallRecord::default() };
    let upstream = match Box::pin(dial_if_blind(entry, connect, connection.peer, &mut record)).await
    {
        Ok(upstream) => upstream,
        Err(refusal) => {
            Box::pin(entry.refuse(connection, refusal, record)).await;
            return None;
        }
    };
    connection.write_all(ESTABLISHED).await.ok()?;
    connection.flush().await.ok()?;
    let Some(upstream) = upstream else { return Some(connection) };
    let (outcome, request_id) = (Outcome::Tunneled, ids::new_request_id());
    entry.gateway.call_ended(&CallRecord { outcome, status: Some(200), request_id, ..record });
    Box::pin(splice(connection, upstream)).await;
    None
}

/// Decides what to do with a CONNECT. Returns the connection to the destination for a blind tunnel,
/// or `None` to intercept.
async fn dial_if_blind(
    entry: &Entry,
    connect: &Connect,
    peer: Peer,
    record: &mut CallRecord,
) -> Result<Option<MonitoredSocket<TcpStream>>, Refusal> {
    let policy = entry.gateway.policy();
    let caller = proxy::identify(&entry.gateway, &policy, connect.login.as_ref(), peer).await?;
    record.caller = caller.name.clone();
    match proxy::provider_of(&policy, &connect.origin, &caller)? {
        // Without a CA the TLS handshake would fail with no explanation, so refuse the CONNECT
        // itself. Port 80 is let through, since it will not carry TLS.
        (Some(_), _) if entry.authority.is_none() && connect.origin.port != 80 => {
            let detail =
                "nodes that share a store need server.ca to end TLS; `outpace ca DIR` makes one";
            Err(Refusal::new(Reason::NoCa, detail))
        }
        (Some(_), _) => Ok(None),
        (None, _) => {
            entry.gateway.unmatched.note(&connect.origin, true);
            let to = proxy::destination(&policy, &connect.origin, None, false);
            entry.gateway.dialer.tcp(&to).await.map(Some)
        }
    }
}

async fn intercept(
    entry: &Entry,
    mut connection: Box<Connection>,
    connect: &Connect,
) -> Option<()> {
    IdleTimer::new(entry).await_bytes(&mut connection).await?;
    let tls = connection.unread.first() == Some(&TLS_HANDSHAKE);
    let tunnel =
        Tunnel { origin: Origin { tls, ..connect.origin.clone() }, login: connect.login.clone() };
    if tls {
        connection =
            Box::pin(terminate_tls(entry, connection, &tunnel.origin, connect.is_git)).await?;
    }
    if connection.speaks_h2 {
        Box::pin(http2::serve(entry, connection, tunnel, None)).await;
    } else {
        http1::serve(entry, connection, Some(&tunnel), None).await;
    }
    Some(())
}

async fn terminate_tls(
    entry: &Entry,
    connection: Box<Connection>,
    origin: &Origin,
    is_git: bool,
) -> Option<Box<Connection>> {
    let host = origin.host.as_str();
    let acceptor = entry.authority.as_ref()?.acceptor(&origin.host);
    let acceptor =
        acceptor.inspect_err(|error| tracing::error!(host, %error, "cannot make a certificate"));
    let acceptor = if is_git { without_h2(&acceptor.ok()?) } else { acceptor.ok()? };
    let accepted = timeout(HEAD_TIMEOUT, connection.accept_tls(acceptor)).await.ok()?;
    let hint = "a caller's TLS handshake failed; does it trust the gateway's CA?";
    accepted.inspect_err(|error| tracing::info!(host, %error, "{hint}")).ok()
}

/// git is not offered h2, because a large push can hang on it. If flow control leaves under 2 KiB of
/// a body unsent, libcurl 7.88 asks git for more. When git says that the body has ended, libcurl sends
/// the rest and asks again, and git then waits for ever. It does not do that for a chunked body.
fn without_h2(acceptor: &TlsAcceptor) -> TlsAcceptor {
    let mut config = (**acceptor.config()).clone();
    config.alpn_protocols.retain(|protocol| protocol != b"h2");
    Arc::new(config).into()
}
