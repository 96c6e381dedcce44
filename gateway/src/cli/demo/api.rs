//! The demo's mock API. It counts for itself, with none of the gateway's code.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use http::StatusCode;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub struct Api {
    pub address: SocketAddr,
    ledger: Arc<Mutex<Ledger>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Serialize)]
pub struct Counted {
    pub received: usize,
    pub served: usize,
    pub rejected: usize,
    /// The most calls received in any interval of one second.
    pub busiest_second: usize,
}

#[derive(Default)]
struct Ledger {
    received: Vec<Instant>,
    served: Vec<Instant>,
    busiest_second: usize,
}

impl Api {
    /// Serves `limit` calls in any second, and answers 429 to the rest.
    pub async fn start(limit: usize) -> std::io::Result<Api> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let ledger = Arc::new(Mutex::new(Ledger::default()));
        let shared = ledger.clone();
        let app = Router::new().fallback(async move || shared.lock().judge(limit));
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Api { address, ledger, _server: AbortOnDropHandle::new(server) })
    }

    pub fn counted(&self) -> Counted {
        let ledger = self.ledger.lock();
        let (received, served) = (ledger.received.len(), ledger.served.len());
        Counted {
            received,
            served,
            rejected: received - served,
            busiest_second: ledger.busiest_second,
        }
    }
}

impl Ledger {
    fn judge(&mut self, limit: usize) -> StatusCode {
        let now = Instant::now();
        let in_last_second = |times: &[Instant]| {
            times.iter().filter(|&&at| now - at < Duration::from_secs(1)).count()
        };
        self.received.push(now);
        self.busiest_second = self.busiest_second.max(in_last_second(&self.received));
        if in_last_second(&self.served) >= limit {
            return StatusCode::TOO_MANY_REQUESTS;
        }
        self.served.push(now);
        StatusCode::OK
    }
}
