//! Waiting for a caller's next request.

use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::time::{Instant, Sleep, sleep};

use super::Entry;
use super::connection::Connection;

/// Longer than clients keep an idle connection, so that they are the ones to close it.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// When the gateway stops, a request that is already on its way still gets in.
const LAST_CALL: Duration = Duration::from_millis(250);

/// Lasts as long as a connection, since moving a timer costs far less than setting a new one.
pub struct Vigil<'a> {
    idle: Pin<Box<Sleep>>,
    stopped: Fuse<BoxFuture<'a, ()>>,
}

impl Vigil<'_> {
    pub fn new(entry: &Entry) -> Vigil<'_> {
        Vigil { idle: Box::pin(sleep(IDLE_TIMEOUT)), stopped: entry.stopped().boxed().fuse() }
    }

    /// Waits until there is something in `unread`. `None` if nothing more is to come.
    pub async fn await_bytes(&mut self, connection: &mut Connection) -> Option<()> {
        while connection.unread.is_empty() {
            let patience = if self.stopped.is_terminated() { LAST_CALL } else { IDLE_TIMEOUT };
            self.idle.as_mut().reset(Instant::now() + patience);
            tokio::select! {
                biased;
                read = connection.read_more() => return (read.ok()? > 0).then_some(()),
                () = &mut self.idle => return None,
                () = &mut self.stopped => {}
            }
        }
        Some(())
    }
}
