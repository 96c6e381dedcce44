//! The admin port: health, metrics, the CA's certificate, the JSON API and the status page.

mod access;
pub mod api;

mod accounts;
mod budget_series;
mod budgets;
mod cache;
mod calls;
pub mod counts;
mod filter;
mod forecast;
mod gauges;
mod incidents;
mod inventory;
mod learned;
mod page;
mod paging;
mod pauses;
mod port;
mod problem;
mod queues;
mod recent;
mod related;
mod requested;
mod routes;
mod sampling;
mod scrape;
mod state;
mod status;
mod suggestion;
pub mod text;
mod unspent;
pub mod usage;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::problem::{Problem, Result};
use self::state::AdminState;

pub use self::state::Admin;

const MAX_BODY: usize = 64 << 10;

impl Admin {
    pub async fn serve(
        self,
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        closed: CancellationToken,
    ) {
        let admin = Arc::new(self);
        let _sampling =
            AbortOnDropHandle::new(tokio::spawn(sampling::keep_sampling(admin.clone())));
        let wrong_method = "this path does not take that method";
        let guarded = routes::api()
            .route("/metrics", get(gauges::metrics))
            .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such page".into()))
            .method_not_allowed_fallback(async || {
                Problem(StatusCode::METHOD_NOT_ALLOWED, wrong_method.into())
            })
            .layer(DefaultBodyLimit::max(MAX_BODY))
            .layer(middleware::from_fn_with_state(admin.clone(), access::check_token));
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(status::ready))
            .route("/ca.pem", get(ca))
            .merge(page::routes())
            .merge(guarded)
            .layer(middleware::from_fn_with_state(admin.clone(), access::check_site))
            .with_state(admin);
        port::serve(listener, tls, router, closed).await;
    }
}

async fn ca(State(admin): AdminState) -> Result<Response> {
    let missing = || Problem(StatusCode::NOT_FOUND, "this node has no CA; set server.ca".into());
    let pem = admin.ca_pem.clone().ok_or_else(missing)?;
    Ok(([(CONTENT_TYPE, "application/x-pem-file")], pem).into_response())
}
