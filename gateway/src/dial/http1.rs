//! An HTTP/1.1 connection to a provider, which can be read while a write is blocked.
//!
//! Pingora's session does one thing at a time, and a write of its cannot be interrupted. So its
//! writes only fill a buffer, and the relay sends that with [`Http1Socket::poll_sent`] while the
//! session reads.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use async_trait::async_trait;
use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl, Stream,
    TimingDigest, UniqueID,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::MonitoredSocket;

/// Clones are the same connection.
#[derive(Clone)]
pub struct Http1Socket(Arc<Mutex<Shared>>);

struct Shared {
    socket: MonitoredSocket<Stream>,
    id: i32,
    unsent: BytesMut,
    needs_flush: bool,
    lacks_close_notify: bool,
}

impl Http1Socket {
    pub fn new(stream: Stream) -> Http1Socket {
        let id = stream.id();
        Http1Socket(Arc::new(Mutex::new(Shared {
            socket: MonitoredSocket::new(stream, id),
            id,
            unsent: BytesMut::new(),
            needs_flush: false,
            lacks_close_notify: false,
        })))
    }

    /// Sends all that the session has written.
    pub fn poll_sent(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shared = &mut *self.0.lock();
        while !shared.unsent.is_empty() {
            shared.needs_flush = true;
            match ready!(Pin::new(&mut shared.socket).poll_write(context, &shared.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => shared.unsent.advance(written),
            }
        }
        if shared.needs_flush {
            shared.unsent = BytesMut::new();
            ready!(Pin::new(&mut shared.socket).poll_flush(context))?;
            shared.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Changes what the session has written and is not yet sent.
    pub fn edit_unsent(&self, edit: impl FnOnce(&mut BytesMut)) {
        edit(&mut self.0.lock().unsent);
    }

    /// Whether TLS ended with no `close_notify`. Anyone on the path could have ended it so.
    pub fn lacks_close_notify(&self) -> bool {
        self.0.lock().lacks_close_notify
    }
}

impl AsyncRead for Http1Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let shared = &mut *self.0.lock();
        match ready!(Pin::new(&mut shared.socket).poll_read(context, buffer)) {
            // Many servers close like this, and clients take it for an ordinary end. The session
            // still refuses a body that is short of its length or of its last chunk.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                shared.lacks_close_notify = true;
                Poll::Ready(Ok(()))
            }
            read => Poll::Ready(read),
        }
    }
}

impl AsyncWrite for Http1Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().unsent.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Does not wait, since the connection is dropped next, and the provider may not be reading.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = Pin::new(&mut self.0.lock().socket).poll_shutdown(context);
        Poll::Ready(Ok(()))
    }
}

#[async_trait]
impl Shutdown for Http1Socket {
    async fn shutdown(&mut self) {
        let _ = tokio::io::AsyncWriteExt::shutdown(self).await;
    }
}

impl UniqueID for Http1Socket {
    fn id(&self) -> i32 {
        self.0.lock().id
    }
}

impl Ssl for Http1Socket {}

impl Peek for Http1Socket {}

impl GetTimingDigest for Http1Socket {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for Http1Socket {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl GetSocketDigest for Http1Socket {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        None
    }
}

impl fmt::Debug for Http1Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {}", self.id())
    }
}
