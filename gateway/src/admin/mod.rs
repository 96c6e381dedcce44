//! The admin port: health, metrics, the CA's certificate, the JSON API and the status page.

mod access;
pub mod api;
mod budgets;
mod cache;
mod calls;
mod census;
mod drain;
mod forecast;
mod gauges;
mod incidents;
mod page;
mod paging;
mod pauses;
mod port;
mod problem;
mod queues;
mod routes;
mod status;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};

use self::census::Counter;
use self::problem::{Body, Params, Problem};
use crate::proxy::Gateway;
use outpace_core::policy::{Policy, Provider};

const MAX_BODY: usize = 64 << 10;
/// More requests than this wait their turn, so that onlookers cannot take every core.
const THREADS: usize = 4;

pub struct Admin {
    gateway: Arc<Gateway>,
    ca_pem: Option<String>,
    /// Turns true when the gateway starts to drain.
    stopping: watch::Receiver<bool>,
    counter: Counter,
    threads: Arc<Semaphore>,
}

type Shared = State<Arc<Admin>>;

impl Admin {
    pub fn new(
        gateway: Arc<Gateway>,
        ca_pem: Option<String>,
        stopping: watch::Receiver<bool>,
    ) -> Admin {
        let threads = Arc::new(Semaphore::new(THREADS));
        Admin { gateway, ca_pem, stopping, counter: Counter::default(), threads }
    }

    pub async fn serve(self, listener: TcpListener) {
        let admin = Arc::new(self);
        let wrong_method = "this path does not take that method";
        let guarded = routes::api()
            .route("/metrics", get(gauges::metrics))
            .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such page".into()))
            .method_not_allowed_fallback(async || {
                Problem(StatusCode::METHOD_NOT_ALLOWED, wrong_method.into())
            })
            .layer(DefaultBodyLimit::max(MAX_BODY))
            .layer(middleware::from_fn_with_state(admin.clone(), access::check));
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(status::ready))
            .route("/ca.pem", get(ca))
            .merge(page::routes())
            .merge(guarded)
            .layer(middleware::from_fn_with_state(admin.clone(), access::check_site))
            .with_state(admin);
        port::serve(listener, router).await;
    }
}

/// Runs `work` on a thread that relays no calls, since it may go through a million scopes.
async fn off_thread<T: Send + 'static>(
    admin: Arc<Admin>,
    work: impl AsyncFnOnce(&Admin) -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    let turn = admin.threads.clone().acquire_owned().await;
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        Handle::current().block_on(work(&admin))
    });
    done.await.map_err(|error| Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
}

fn provider<'a>(policy: &'a Policy, name: &str) -> Result<&'a Arc<Provider>, Problem> {
    policy.provider(name).ok_or_else(|| {
        let names = policy.providers.iter().map(|provider| provider.name.as_str());
        let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, name));
        let hint = nearest.map(|name| format!("; the nearest is `{name}`")).unwrap_or_default();
        Problem(StatusCode::NOT_FOUND, format!("the policy has no such provider{hint}"))
    })
}

async fn ca(State(admin): Shared) -> Result<Response, Problem> {
    let missing = || Problem(StatusCode::NOT_FOUND, "this node has no CA; set server.ca".into());
    let pem = admin.ca_pem.clone().ok_or_else(missing)?;
    Ok(([(CONTENT_TYPE, "application/x-pem-file")], pem).into_response())
}
