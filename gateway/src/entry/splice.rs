//! Copying bytes through a blind tunnel.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::{Instant, sleep_until};

/// This is long, since a blind tunnel may carry a session that is quiet for a long time.
const TUNNEL_IDLE: Duration = Duration::from_secs(3600);
/// A large buffer saves system calls in a download, and a small one saves memory in a quiet tunnel.
const MIN_BUFFER: usize = 4 << 10;
const MAX_BUFFER: usize = 128 << 10;

/// Copies both ways, until both ends have closed or nothing has passed for [`TUNNEL_IDLE`].
pub async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let deadline = Mutex::new(Instant::now() + TUNNEL_IDLE);
    let moved = || *deadline.lock() = Instant::now() + TUNNEL_IDLE;
    let ((from_one, to_one), (from_other, to_other)) = (split(one), split(other));
    let both = async {
        tokio::try_join!(copy(from_one, to_other, moved), copy(from_other, to_one, moved))
    };
    let idle = async {
        let deadline = || *deadline.lock();
        while Instant::now() < deadline() {
            sleep_until(deadline()).await;
        }
    };
    tokio::select! {
        _ = both => {}
        () = idle => {}
    }
}

/// Each read gets room for twice what the last one brought.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    moved: impl Fn(),
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(MIN_BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        moved();
        to.write_all(&buffer).await?;
        to.flush().await?;
        match (2 * buffer.len()).next_power_of_two().clamp(MIN_BUFFER, MAX_BUFFER) {
            size if size == buffer.capacity() => buffer.clear(),
            size => buffer = Vec::with_capacity(size),
        }
    }
    to.shutdown().await
}
