//! Ending connections on which nothing moves.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tokio_util::io::InspectReader;

use crate::proxy::CALLER_TIMEOUT;

/// What a blind tunnel carries is unknown, and may be a session that is quiet for long.
const TUNNEL_IDLE: Duration = Duration::from_secs(3600);

/// A caller's socket, whose writes fail once it has taken nothing for [`CALLER_TIMEOUT`]. Pingora's
/// own timeout leaves out heads and flushes.
pub struct Impatient {
    socket: TcpStream,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl Impatient {
    pub fn new(socket: TcpStream) -> Impatient {
        Impatient { socket, stalled: None }
    }
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.socket).poll_write(context, bytes) {
            self.stalled = None;
            return Poll::Ready(written);
        }
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(CALLER_TIMEOUT)));
        ready!(stalled.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

/// Copies both ways, until both ends have closed or nothing has passed for [`TUNNEL_IDLE`].
pub async fn splice(
    one: impl AsyncRead + AsyncWrite + Unpin,
    other: impl AsyncRead + AsyncWrite + Unpin,
) {
    let deadline = Mutex::new(Instant::now() + TUNNEL_IDLE);
    let moved = |_: &[u8]| *deadline.lock() = Instant::now() + TUNNEL_IDLE;
    let (mut one, mut other) = (InspectReader::new(one, moved), InspectReader::new(other, moved));
    let idle = async {
        let deadline = || *deadline.lock();
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    };
    tokio::select! {
        _ = copy_bidirectional(&mut one, &mut other) => {}
        () = idle => {}
    }
}
