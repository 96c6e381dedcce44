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

pub struct MockApi {
    pub address: SocketAddr,
    log: Arc<Mutex<CallLog>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Serialize)]
pub struct CallCounts {
    pub received: usize,
    pub served: usize,
    pub rejected: usize,
    /// The most calls received in any interval of one second.
    pub busiest_second: usize,
}

#[derive(Default)]
struct CallLog {
    received: Vec<Instant>,
    served: Vec<Instant>,
    busiest_second: usize,
}

impl MockApi {
    /// Serves `limit` calls in any second, and answers 429 to the rest.
    pub async fn start(limit: usize) -> std::io::Result<MockApi> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let log = Arc::new(Mutex::new(CallLog::default()));
        let shared = log.clone();
        let app = Router::new().fallback(async move || shared.lock().receive(limit));
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        Ok(MockApi { address, log, _server: AbortOnDropHandle::new(server) })
    }

    pub fn counts(&self) -> CallCounts {
        let log = self.log.lock();
        let (received, served) = (log.received.len(), log.served.len());
        let rejected = received - served;
        CallCounts { received, served, rejected, busiest_second: log.busiest_second }
    }
}

impl CallLog {
    fn receive(&mut self, limit: usize) -> StatusCode {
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
