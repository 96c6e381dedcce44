//! Waiting for a caller's next request.

use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::time::{Instant, Sleep, sleep};

use super::Entry;
use crate::proxy::Connection;

/// Longer than clients keep an idle connection, so that they are the ones to close it.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long an idle connection stays open once the gateway is stopping, so that a request which is
/// already on its way is still served.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);

/// Closes a connection that is idle for too long. One timer serves all its requests, since
/// resetting a timer costs far less than making a new one.
pub struct IdleTimer<'a> {
    idle: Pin<Box<Sleep>>,
    stopped: Fuse<BoxFuture<'a, ()>>,
}

impl IdleTimer<'_> {
    pub fn new(entry: &Entry) -> IdleTimer<'_> {
        IdleTimer { idle: Box::pin(sleep(IDLE_TIMEOUT)), stopped: entry.stopped().boxed().fuse() }
    }

    /// Waits until there is something in `unread`. `None` if nothing more is to come.
    pub async fn await_bytes(&mut self, connection: &mut Connection) -> Option<()> {
        while connection.unread.is_empty() {
            let timeout = if self.stopped.is_terminated() { SHUTDOWN_GRACE } else { IDLE_TIMEOUT };
            self.idle.as_mut().reset(Instant::now() + timeout);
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
