//! What all the connections of the proxy's port share.

use std::sync::Arc;

use outpace_core::model::Refusal;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::ca::Authority;
use crate::deferred::Deferred;
use crate::proxy::{Connection, Gateway, raw_refusal};
use crate::telemetry::{CallRecord, Outcome, ids};

pub struct Entry {
    pub gateway: Arc<Gateway>,
    pub deferred: Arc<Deferred>,
    /// Signs certificates for intercepted hosts. Without it, TLS to a provider's host is refused.
    pub authority: Option<Authority>,
    /// `None` if the port speaks plain HTTP.
    pub acceptor: Option<TlsAcceptor>,
    /// Turns true when the gateway starts to drain.
    pub stopping: watch::Receiver<bool>,
    /// A stop waits for these.
    pub connections: TaskTracker,
    /// Those that came in on the proxy's port, and so count against `server.max_connections`.
    pub accepted: TaskTracker,
}

impl Entry {
    pub(super) async fn stopped(&self) {
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }

    /// Refuses a caller for which Pingora has no session, and closes the connection.
    pub(super) async fn refuse(
        &self,
        connection: Box<Connection>,
        refusal: Refusal,
        mut record: CallRecord,
    ) {
        record.arrived = self.gateway.clock.now();
        record.request_id = ids::new_request_id();
        record.outcome = Outcome::Refused(refusal.reason);
        record.status = Some(refusal.reason.status().as_u16());
        self.gateway.call_ended(&record);
        connection.close_with(&raw_refusal(&refusal, &record)).await;
    }
}
