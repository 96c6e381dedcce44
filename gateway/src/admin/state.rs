//! What the admin port's handlers share.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};

use super::inventory::InventoryCache;
use super::problem::{Problem, Result};
use super::recent::RecentSpendCache;
use crate::deferred::Deferred;
use crate::proxy::Gateway;

/// At most this many slow requests run at once, so that dashboards cannot take every core.
const THREADS: usize = 4;

pub struct Admin {
    pub(super) gateway: Arc<Gateway>,
    pub(super) deferred: Arc<Deferred>,
    pub(super) ca_pem: Option<String>,
    /// Turns true when the gateway starts to drain.
    pub(super) stopping: watch::Receiver<bool>,
    pub(super) inventory: InventoryCache,
    pub(super) recent: RecentSpendCache,
    threads: Arc<Semaphore>,
}

pub type AdminState = State<Arc<Admin>>;

impl Admin {
    pub fn new(
        gateway: Arc<Gateway>,
        deferred: Arc<Deferred>,
        ca_pem: Option<String>,
        stopping: watch::Receiver<bool>,
    ) -> Admin {
        let threads = Arc::new(Semaphore::new(THREADS));
        Admin {
            gateway,
            deferred,
            ca_pem,
            stopping,
            inventory: InventoryCache::default(),
            recent: RecentSpendCache::default(),
            threads,
        }
    }

    /// While a shared store is down, a node has only its own part of a list. An empty part must not pass for an empty list.
    pub(super) fn ensure_known(&self, is_empty: bool) -> Result<()> {
        let is_shared = self.gateway.policy().server.store.is_some();
        if is_empty && is_shared { self.ensure_store_usable() } else { Ok(()) }
    }

    pub(super) fn ensure_store_usable(&self) -> Result<()> {
        match self.gateway.admission.store().trouble() {
            Some(trouble) => Err(Problem(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("the store cannot be used: {trouble}"),
            )),
            None => Ok(()),
        }
    }
}

/// Runs `work` on a thread that relays no calls, since it may go through a million scopes.
pub async fn off_thread<T: Send + 'static>(
    admin: Arc<Admin>,
    work: impl AsyncFnOnce(&Admin) -> Result<T> + Send + 'static,
) -> Result<T> {
    let permit = admin.threads.clone().acquire_owned().await;
    let done = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        Handle::current().block_on(work(&admin))
    });
    done.await.map_err(|error| Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
}
