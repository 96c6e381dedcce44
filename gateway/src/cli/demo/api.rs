//! The demo's mock API. It counts for itself, with none of the gateway's code.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::Router;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::cli::operate::parse_span;
use crate::cli::output::{counted, duration};

#[derive(clap::Args, Clone, Copy)]
pub struct Args {
    /// The port to listen on, at 127.0.0.1
    #[arg(long, default_value_t = 9000)]
    pub port: u16,
    /// How many calls each API key may make in any window
    #[arg(long, default_value_t = 20)]
    pub limit: usize,
    /// The length of that window
    #[arg(long, default_value = "1s", value_parser = parse_span, value_name = "DURATION")]
    pub per: Duration,
    /// State the limit in each reply, in X-RateLimit-* headers
    #[arg(long)]
    pub state_limit: bool,
}

pub struct MockApi {
    pub address: SocketAddr,
    log: SharedLog,
    server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Serialize, Default, Clone, Copy)]
pub struct CallCounts {
    pub received: usize,
    pub served: usize,
    pub rejected: usize,
    /// The most calls received in any interval of one second.
    pub busiest_second: usize,
}

type SharedLog = Arc<Mutex<CallLog>>;

struct CallLog {
    args: Args,
    received_in_second: VecDeque<Instant>,
    /// When each call was served, and with which API key.
    served_in_window: VecDeque<(Instant, Option<HeaderValue>)>,
    counts: CallCounts,
}

/// Runs the mock until the process is stopped.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let api = MockApi::start(args).await?;
    let (calls, window) = (counted(args.limit as f64, "calls"), duration(args.per));
    eprintln!("A mock API at http://{} allows each API key {calls} in {window}.", api.address);
    Ok(api.server.await??)
}

impl MockApi {
    pub async fn start(args: Args) -> anyhow::Result<MockApi> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on port {}; choose another with --port", args.port)
        })?;
        let address = listener.local_addr()?;
        let log = Arc::new(Mutex::new(CallLog {
            args,
            received_in_second: VecDeque::new(),
            served_in_window: VecDeque::new(),
            counts: CallCounts::default(),
        }));
        let app = Router::new()
            .route("/counts", get(take_counts))
            .route("/tokens/{account}", get(token))
            .fallback(answer)
            .with_state(log.clone());
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        Ok(MockApi { address, log, server: AbortOnDropHandle::new(server) })
    }

    pub fn counts(&self) -> CallCounts {
        self.log.lock().counts
    }
}

async fn take_counts(State(log): State<SharedLog>) -> Response {
    let counts = std::mem::take(&mut log.lock().counts);
    json_line(json!({ "served": counts.served, "throttled": counts.rejected }))
}

async fn token(Path(account): Path<String>) -> Response {
    json_line(json!({ "access_token": format!("token-of-{account}"), "expires_in": 3600 }))
}

// The body is read, so that the connection can be used again.
async fn answer(
    State(log): State<SharedLog>,
    url: Uri,
    headers: HeaderMap,
    _: bytes::Bytes,
) -> Response {
    let mut log = log.lock();
    let key = headers.get(AUTHORIZATION);
    let (status, body) = match log.receive(key) {
        false => (StatusCode::TOO_MANY_REQUESTS, json!({ "error": "too many requests" })),
        true if url.path() == "/v1/chat/completions" => (StatusCode::OK, completion()),
        true => (StatusCode::OK, json!({ "ok": true })),
    };
    let stated = log.args.state_limit.then(|| log.limit_headers(key));
    (status, stated, json_line(body)).into_response()
}

fn completion() -> Value {
    json!({
        "choices": [{ "index": 0, "message": { "role": "assistant", "content": "Hello." } }],
        "usage": { "prompt_tokens": 1000, "completion_tokens": 500, "total_tokens": 1500 },
    })
}

/// It ends with a line break, since people read it in a terminal.
fn json_line(body: Value) -> Response {
    ([(http::header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

impl CallLog {
    /// Counts a call, and says whether the limit allows it.
    fn receive(&mut self, key: Option<&HeaderValue>) -> bool {
        let now = Instant::now();
        self.received_in_second.retain(|at| now - *at < Duration::from_secs(1));
        self.received_in_second.push_back(now);
        self.served_in_window.retain(|(at, _)| now - *at < self.args.per);
        let is_allowed = self.served_with(key).count() < self.args.limit;
        if is_allowed {
            self.served_in_window.push_back((now, key.cloned()));
        }
        let counts = &mut self.counts;
        counts.received += 1;
        counts.served += usize::from(is_allowed);
        counts.rejected += usize::from(!is_allowed);
        counts.busiest_second = counts.busiest_second.max(self.received_in_second.len());
        is_allowed
    }

    fn served_with(&self, key: Option<&HeaderValue>) -> impl Iterator<Item = Instant> {
        self.served_in_window.iter().filter(move |(_, it)| it.as_ref() == key).map(|(at, _)| *at)
    }

    fn limit_headers(&self, key: Option<&HeaderValue>) -> [(&'static str, String); 4] {
        let age = self.served_with(key).next().map(|oldest| oldest.elapsed()).unwrap_or_default();
        let wait = self.args.per.saturating_sub(age).as_secs_f64();
        let reset = jiff::Timestamp::now().as_duration().as_secs_f64() + wait;
        [
            ("x-ratelimit-limit", self.args.limit.to_string()),
            (
                "x-ratelimit-remaining",
                (self.args.limit - self.served_with(key).count()).to_string(),
            ),
            ("x-ratelimit-reset", reset.ceil().to_string()),
            ("x-ratelimit-resource", "core".into()),
        ]
    }
}
