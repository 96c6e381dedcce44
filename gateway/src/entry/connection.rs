//! A caller's connection, plain or inside TLS, in the shape that Pingora's sessions take.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use bytes::{Buf, BytesMut};
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{
    ALPN, GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl,
    TimingDigest, UniqueID,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::stall::Impatient;

const READ_SIZE: usize = 4096;
/// Writes are gathered up to one TLS record, so that a head and a short body leave together.
const GATHER: usize = 16 << 10;
const LINGER: Duration = Duration::from_secs(1);

trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Io for T {}

/// Holds no buffer while it is idle, which is most of the life of a call that waits.
pub struct Connection {
    io: Box<dyn Io>,
    /// Read from `io`, and not yet from this.
    pub unread: BytesMut,
    /// Written to this, and not yet to `io`. It goes out on a flush, or as soon as anything waits
    /// to read.
    unsent: BytesMut,
    gathering: bool,
    pub speaks_h2: bool,
    fd: i32,
    socket: Arc<SocketDigest>,
}

impl Connection {
    pub fn accepted(socket: TcpStream) -> Box<Connection> {
        let _ = socket.set_nodelay(true);
        let fd = socket.as_raw_fd();
        Connection::over(
            Box::new(Impatient::new(socket)),
            fd,
            Arc::new(SocketDigest::from_raw_fd(fd)),
        )
    }

    fn over(io: Box<dyn Io>, fd: i32, socket: Arc<SocketDigest>) -> Box<Connection> {
        let (unread, unsent) = Default::default();
        Box::new(Connection { io, unread, unsent, gathering: true, speaks_h2: false, fd, socket })
    }

    pub async fn accept_tls(
        mut self: Box<Self>,
        acceptor: TlsAcceptor,
    ) -> io::Result<Box<Connection>> {
        self.gathering = false;
        let (fd, socket) = (self.fd, self.socket.clone());
        let tls = acceptor.accept(self).await?;
        let speaks_h2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        let mut inner = Connection::over(Box::new(tls), fd, socket);
        (inner.speaks_h2, inner.gathering) = (speaks_h2, !speaks_h2);
        Ok(inner)
    }

    /// Adds to `unread`. Returns how much came, which is zero at the end.
    pub async fn read_more(&mut self) -> io::Result<usize> {
        poll_fn(|context| {
            let mut space = [MaybeUninit::uninit(); READ_SIZE];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut self.io).poll_read(context, &mut buffer))?;
            self.unread.extend_from_slice(buffer.filled());
            Poll::Ready(Ok(buffer.filled().len()))
        })
        .await
    }

    /// Reads on for a moment after `answer`: closing with bytes unread could reset it away.
    pub async fn close_with(mut self: Box<Self>, answer: &[u8]) {
        let closing = async {
            self.write_all(answer).await?;
            AsyncWriteExt::shutdown(&mut self).await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, closing).await;
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        self.unsent = BytesMut::new();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.gathering
            && let Poll::Ready(Err(error)) = self.as_mut().poll_flush(context)
        {
            return Poll::Ready(Err(error));
        }
        if self.unread.is_empty() {
            return Pin::new(&mut self.io).poll_read(context, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.gathering && self.unsent.len() + bytes.len() <= GATHER {
            if self.unsent.is_empty() {
                self.unsent.reserve(READ_SIZE);
            }
            self.unsent.extend_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[async_trait]
impl Shutdown for Connection {
    async fn shutdown(&mut self) {
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

impl UniqueID for Connection {
    fn id(&self) -> i32 {
        self.fd
    }
}

impl Ssl for Connection {
    fn selected_alpn_proto(&self) -> Option<ALPN> {
        self.speaks_h2.then_some(ALPN::H2)
    }
}

impl GetTimingDigest for Connection {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for Connection {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl GetSocketDigest for Connection {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        Some(self.socket.clone())
    }
}

impl Peek for Connection {}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {}", self.fd)
    }
}
