//! A socket to a destination, which notices when nothing answers at the other end.
//!
//! A NAT or a firewall that forgets a connection drops its packets and tells nobody. TCP's
//! keep-alive finds that out on a quiet connection. It does not run while sent bytes are waiting to
//! be acknowledged, and Linux repeats those for a quarter of an hour, so they are watched here.
//! `TCP_USER_TIMEOUT` would do that too, but it also ends an upload that a live provider is slow to
//! read.

use std::io::{self, IoSlice};
use std::os::fd::RawFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pingora::protocols::TcpKeepalive;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

/// Ends a quiet connection 14 s after the last sign of life. The probes also keep a NAT from
/// forgetting it.
pub const KEEPALIVE: TcpKeepalive = TcpKeepalive {
    idle: Duration::from_secs(5),
    interval: Duration::from_secs(3),
    count: 3,
    #[cfg(target_os = "linux")]
    user_timeout: Duration::ZERO,
};
/// A connection is dead if it keeps repeating bytes and has had no acknowledgement for this long.
#[cfg(target_os = "linux")]
const ACK_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// One task must do both the reading and the writing, since a dead connection is reported by a
/// read.
pub struct MonitoredSocket<S> {
    stream: S,
    fd: RawFd,
    /// When to look at the kernel's send queue again. `None` while that is known to be empty.
    next_check: Option<Pin<Box<Sleep>>>,
    /// A server that answers early and closes makes our writes fail, while its reply or its GOAWAY
    /// is still unread. So a failed write is reported only once everything has been read.
    write_error: Option<io::ErrorKind>,
    is_all_read: bool,
}

/// The state of the bytes that have been written to a socket.
#[derive(PartialEq)]
pub enum SendQueue {
    Empty,
    Sending,
    Unanswered,
}

impl SendQueue {
    #[cfg(target_os = "linux")]
    pub fn of(fd: RawFd) -> SendQueue {
        let Ok(tcp) = pingora::protocols::l4::ext::get_tcp_info(fd) else {
            return SendQueue::Empty;
        };
        let since_ack = Duration::from_millis(tcp.tcpi_last_ack_recv.into());
        if tcp.tcpi_retransmits >= 3 && since_ack >= ACK_TIMEOUT {
            SendQueue::Unanswered
        } else if tcp.tcpi_unacked > 0 || tcp.tcpi_notsent_bytes > 0 {
            SendQueue::Sending
        } else {
            SendQueue::Empty
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of(_: RawFd) -> SendQueue {
        SendQueue::Empty
    }
}

impl<S: Unpin> MonitoredSocket<S> {
    /// `stream` is the socket `fd`, or TLS over it.
    pub fn new(stream: S, fd: RawFd) -> MonitoredSocket<S> {
        MonitoredSocket { stream, fd, next_check: None, write_error: None, is_all_read: false }
    }

    fn poll_dead(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        while let Some(timer) = &mut self.next_check
            && timer.as_mut().poll(context).is_ready()
        {
            match SendQueue::of(self.fd) {
                SendQueue::Empty => self.next_check = None,
                SendQueue::Sending => timer.as_mut().reset(Instant::now() + CHECK_EVERY),
                SendQueue::Unanswered => return Poll::Ready(io::ErrorKind::TimedOut.into()),
            }
        }
        Poll::Pending
    }

    /// Runs `write`. While its error is kept back, this returns `success` instead.
    fn write<T>(
        &mut self,
        context: &mut Context<'_>,
        success: T,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let kind = match self.write_error {
            Some(kind) => kind,
            None => match write(Pin::new(&mut self.stream), context) {
                Poll::Ready(Err(error)) => *self.write_error.insert(error.kind()),
                written => return written,
            },
        };
        Poll::Ready(if self.is_all_read { Err(kind.into()) } else { Ok(success) })
    }

    fn start_checks(&mut self, context: &mut Context<'_>) {
        if self.next_check.is_none() {
            // Polled once, so that the timer wakes this task even if its read is already waiting.
            let _ = self.next_check.insert(Box::pin(sleep(CHECK_EVERY))).as_mut().poll(context);
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MonitoredSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let Poll::Ready(read) = Pin::new(&mut self.stream).poll_read(context, buffer) else {
            return self.poll_dead(context).map(Err);
        };
        self.is_all_read |= room > 0 && buffer.remaining() == room;
        // The kernel reports a reset only once. If a write got it, this read sees a clean end.
        let reset = self.write_error.filter(|_| self.is_all_read);
        Poll::Ready(reset.map_or(read, |kind| Err(kind.into())))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MonitoredSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.start_checks(context);
        self.write(context, bytes.len(), |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.start_checks(context);
        let length = slices.iter().map(|slice| slice.len()).sum();
        self.write(context, length, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(context, (), S::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(context, (), S::poll_shutdown)
    }
}
