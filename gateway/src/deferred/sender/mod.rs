//! Sends deferred calls.
//!
//! Each provider has a `scheduler` for its backlogs. A backlog whose turn may come soon has a
//! `window`: its first few calls, loaded into memory and waiting in the admission queue. Any other
//! backlog is only a time at which to look at it again. Each call in a window makes an `attempt`,
//! which runs the proxy's stages, and `order` keeps those attempts from overtaking each other.

mod attempt;
mod context;
mod load;
mod memory;
mod order;
mod outcome;
mod plan;
mod reply_buffer;
mod scheduler;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::context::Context;
use self::scheduler::Scheduler;
use super::service::Deferred;
use crate::proxy::Gateway;

pub use plan::budget_request_of;

pub struct Sender {
    stop: CancellationToken,
    tasks: TaskTracker,
    maintenance: AbortOnDropHandle<()>,
}

impl Sender {
    /// It does nothing until `may_begin` is cancelled.
    pub fn start(
        gateway: Arc<Gateway>,
        deferred: Arc<Deferred>,
        may_begin: CancellationToken,
    ) -> Sender {
        let (stop, tasks) = (deferred.stopping.clone(), TaskTracker::new());
        let dispatch = dispatch(gateway, deferred.clone(), stop.clone(), tasks.clone());
        let dispatch = may_begin.clone().cancelled_owned().then(|()| dispatch);
        tasks.spawn(stop.clone().run_until_cancelled_owned(dispatch));
        let maintenance = tokio::spawn(async move {
            may_begin.cancelled().await;
            deferred.keep_maintaining().await
        });
        Sender { stop, tasks, maintenance: AbortOnDropHandle::new(maintenance) }
    }

    /// Sends no more calls, and leaves the store's maintenance to another process.
    pub fn hand_over(&self) {
        self.stop.cancel();
        self.maintenance.abort();
    }

    /// Sends no more calls, and waits until the results of those in flight are stored.
    pub async fn drain(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Tells each provider's scheduler which of its backlogs have changed, starting it if need be.
async fn dispatch(
    gateway: Arc<Gateway>,
    deferred: Arc<Deferred>,
    stop: CancellationToken,
    tasks: TaskTracker,
) {
    let mut schedulers = HashMap::new();
    loop {
        for backlog in deferred.changed().await {
            let scheduler = schedulers.entry(backlog.provider).or_insert_with_key(|provider| {
                let (sender, changed) = mpsc::unbounded_channel();
                let context =
                    Context::new(gateway.clone(), deferred.clone(), stop.clone(), tasks.clone());
                tasks.spawn(Scheduler::new(context, provider.clone()).run(changed));
                sender
            });
            let _ = scheduler.send(backlog.key);
        }
    }
}
