//! A caller's connection, plain or inside TLS, with the traits that Pingora's sessions need.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use bytes::{Buf, BytesMut};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use pingora::protocols::l4::ext::{get_tcp_info, set_tcp_keepalive};
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{
    ALPN, GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl,
    TcpKeepalive, TimingDigest, UniqueID,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};
use tokio_rustls::TlsAcceptor;

use super::added_fields::AddedFields;

/// How long a caller may leave a body unsent, or a reply unread.
pub const CALLER_TIMEOUT: Duration = Duration::from_secs(60);
/// Ends a quiet connection whose caller has vanished, and keeps a NAT from forgetting one whose call
/// waits in a queue.
const KEEPALIVE: TcpKeepalive = TcpKeepalive {
    idle: Duration::from_secs(30),
    interval: Duration::from_secs(10),
    count: 6,
    #[cfg(target_os = "linux")]
    user_timeout: Duration::ZERO,
};

const TCP_ESTABLISHED: u8 = 1;
const READ_SIZE: usize = 4096;
/// Writes are buffered up to the size of one TLS record, so that a head and a short body leave in
/// one packet.
const MAX_BUFFERED: usize = 16 << 10;
const LINGER: Duration = Duration::from_secs(1);

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Io for T {}

/// It holds no buffer while it is idle, so a call that waits in a queue costs little memory.
pub struct Connection {
    io: Transport,
    /// Bytes that were read from `io` ahead of time. The next read returns them first.
    pub unread: BytesMut,
    /// Bytes that are buffered for `io`. They go out on a flush, or as soon as anything tries to
    /// read.
    unsent: BytesMut,
    buffers_writes: bool,
    edit: Mutex<Option<Edit>>,
    pub speaks_h2: bool,
    pub peer: Peer,
    fd: i32,
}

/// Who has connected to the proxy's port, and how.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Peer {
    pub address: IpAddr,
    pub has_tls: bool,
}

/// A part of a reply that Pingora's HTTP/1 session cannot be made to write.
pub enum Edit {
    /// For a head. `date` is the provider's, where the session has put its own.
    Head { date: Option<HeaderValue>, added: AddedFields },
    /// For the last chunk of a body.
    Trailers(Box<HeaderMap>),
}

impl Edit {
    fn apply(self, written: &[u8], edited: &mut BytesMut) {
        match self {
            Edit::Head { date, added } => {
                edited.reserve(READ_SIZE);
                let lines = written.strip_suffix(b"\r\n").unwrap_or(written);
                match date {
                    Some(date) => replace_date(lines, &date, edited),
                    None => edited.extend_from_slice(lines),
                }
                edited.extend_from_slice(added.lines());
                edited.extend_from_slice(b"\r\n");
            }
            Edit::Trailers(trailers) => {
                edited.extend_from_slice(b"0\r\n");
                for (name, value) in &*trailers {
                    edited.extend([name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"].concat());
                }
                edited.extend_from_slice(b"\r\n");
            }
        }
    }
}

fn replace_date(lines: &[u8], date: &HeaderValue, edited: &mut BytesMut) {
    for line in lines.split_inclusive(|byte| *byte == b'\n') {
        match line.get(..5).is_some_and(|name| name.eq_ignore_ascii_case(b"date:")) {
            true => edited.extend_from_slice(&[b"Date: ", date.as_bytes(), b"\r\n"].concat()),
            false => edited.extend_from_slice(line),
        }
    }
}

/// The socket, or TLS over another [`Connection`].
struct Transport {
    stream: Box<dyn Io>,
    is_socket: bool,
    /// Runs while a write to the socket is blocked.
    write_timer: Option<Pin<Box<Sleep>>>,
}

impl Transport {
    /// Fails once the caller has taken nothing from the socket for [`CALLER_TIMEOUT`]. Pingora's
    /// own timeout does not cover heads and flushes.
    fn poll_write(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() || !self.is_socket {
            self.write_timer = None;
            return written;
        }
        let timer = self.write_timer.get_or_insert_with(|| Box::pin(sleep(CALLER_TIMEOUT)));
        timer.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl Connection {
    pub fn accepted(socket: TcpStream, address: IpAddr) -> Box<Connection> {
        let _ = socket.set_nodelay(true);
        let _ = set_tcp_keepalive(&socket, &KEEPALIVE);
        let fd = socket.as_raw_fd();
        let io = Transport { stream: Box::new(socket), is_socket: true, write_timer: None };
        Connection::over(io, Peer { address, has_tls: false }, fd)
    }

    /// A connection on which the process that this one took over from passes on a request.
    pub fn passed_on(
        socket: impl Io + 'static,
        fd: i32,
        peer: Peer,
        speaks_h2: bool,
    ) -> Box<Connection> {
        let io = Transport { stream: Box::new(socket), is_socket: true, write_timer: None };
        let mut connection = Connection::over(io, peer, fd);
        (connection.speaks_h2, connection.buffers_writes) = (speaks_h2, !speaks_h2);
        connection
    }

    fn over(io: Transport, peer: Peer, fd: i32) -> Box<Connection> {
        Box::new(Connection {
            io,
            unread: BytesMut::new(),
            unsent: BytesMut::new(),
            buffers_writes: true,
            edit: Mutex::new(None),
            speaks_h2: false,
            peer,
            fd,
        })
    }

    pub async fn accept_tls(mut self: Box<Self>, acceptor: TlsAcceptor) -> io::Result<Box<Self>> {
        self.buffers_writes = false;
        let (peer, fd) = (self.peer, self.fd);
        let tls = acceptor.accept(self).await?;
        let speaks_h2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        let io = Transport { stream: Box::new(tls), is_socket: false, write_timer: None };
        let mut inner = Connection::over(io, peer, fd);
        (inner.speaks_h2, inner.buffers_writes) = (speaks_h2, !speaks_h2);
        Ok(inner)
    }

    /// Puts a layer between this connection and its socket or TLS. Nothing must have been read yet.
    pub fn wrap<T: Io + 'static>(&mut self, layer: impl FnOnce(Box<dyn Io>) -> T) {
        let stream = std::mem::replace(&mut self.io.stream, Box::new(tokio::io::empty()));
        self.io.stream = Box::new(layer(stream));
    }

    /// Whether the kernel has seen the caller close, though bytes may still be unread.
    pub fn is_disconnected(&self) -> bool {
        cfg!(target_os = "linux")
            && get_tcp_info(self.fd).is_ok_and(|info| info.tcpi_state != TCP_ESTABLISHED)
    }

    /// The session's next write must be the whole of the part that `edit` is for.
    pub fn edit_next_write(&self, edit: Edit) {
        *self.edit.lock() = Some(edit);
    }

    /// Reads more into `unread`. Returns how many bytes came, which is zero once the caller has
    /// closed.
    pub async fn read_more(&mut self) -> io::Result<usize> {
        poll_fn(|context| {
            let mut space = [MaybeUninit::uninit(); READ_SIZE];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut self.io.stream).poll_read(context, &mut buffer))?;
            self.unread.extend_from_slice(buffer.filled());
            Poll::Ready(Ok(buffer.filled().len()))
        })
        .await
    }

    /// Sends `reply` and closes. In between it keeps reading for up to [`LINGER`], since closing a
    /// socket with unread bytes resets the connection, and the caller could then lose the reply.
    pub async fn close_with(mut self: Box<Self>, reply: &[u8]) {
        let closing = async {
            self.write_all(reply).await?;
            AsyncWriteExt::shutdown(&mut self).await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, closing).await;
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(self.io.poll_write(context, &self.unsent))? {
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
        if self.buffers_writes
            && let Poll::Ready(Err(error)) = self.as_mut().poll_flush(context)
        {
            return Poll::Ready(Err(error));
        }
        if self.unread.is_empty() {
            return Pin::new(&mut self.io.stream).poll_read(context, buffer);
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
        if let Some(edit) = self.edit.get_mut().take() {
            edit.apply(bytes, &mut self.unsent);
            return Poll::Ready(Ok(bytes.len()));
        }
        if self.buffers_writes && self.unsent.len() + bytes.len() <= MAX_BUFFERED {
            if self.unsent.is_empty() {
                self.unsent.reserve(READ_SIZE);
            }
            self.unsent.extend_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(self.poll_send(context))?;
        self.io.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.io.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.io.stream).poll_shutdown(context)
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
        None
    }
}

impl Peek for Connection {}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {}", self.fd)
    }
}
