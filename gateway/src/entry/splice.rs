//! Copying bytes through a blind tunnel.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::time::{Instant, sleep_until};
use tokio_util::io::InspectReader;

/// This is long, since a blind tunnel may carry a session that is quiet for a long time.
const TUNNEL_IDLE: Duration = Duration::from_secs(3600);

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
