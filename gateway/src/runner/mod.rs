//! Sends stored calls through `proxy`.
//!
//! Each provider has a `rota` of its backlogs. One whose turn may be near has a `window` of its
//! first calls in the admission queue; any other is only a time at which to look again. Each call
//! in a window is a `trip`, and `verdict` says what its ending makes of it.

mod escort;
mod lane;
mod reading;
mod rota;
mod seats;
mod trip;
mod verdict;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::rota::Rota;
use crate::proxy::Gateway;

pub struct Runner {
    stop: CancellationToken,
    tasks: TaskTracker,
    _tending: AbortOnDropHandle<()>,
}

impl Runner {
    pub fn start(gateway: Arc<Gateway>) -> Runner {
        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let dispatch = dispatch(gateway.clone(), stop.clone(), tasks.clone());
        tasks.spawn(stop.clone().run_until_cancelled_owned(dispatch));
        let tending = tokio::spawn(async move { gateway.deferred.keep_tending().await });
        Runner { stop, tasks, _tending: AbortOnDropHandle::new(tending) }
    }

    /// Sends no more calls, and waits for those in flight to be recorded.
    pub async fn drain(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn dispatch(gateway: Arc<Gateway>, stop: CancellationToken, tasks: TaskTracker) {
    let mut rotas = HashMap::new();
    loop {
        for backlog in gateway.deferred.touched().await {
            let rota = rotas.entry(backlog.provider.clone()).or_insert_with_key(|provider| {
                let (touch, touched) = mpsc::unbounded_channel();
                let rota =
                    Rota::new(gateway.clone(), provider.clone(), stop.clone(), tasks.clone());
                tasks.spawn(rota.run(touched));
                touch
            });
            let _ = rota.send(backlog.key);
        }
    }
}
