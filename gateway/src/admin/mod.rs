//! The admin port: health, metrics, the CA's certificate and the JSON API.

mod access;
mod cache;
mod gauges;
mod incidents;

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::proxy::Gateway;
use crate::store::StoreError;

pub struct Admin {
    pub gateway: Arc<Gateway>,
    pub ca_pem: Option<String>,
    /// Turns true when the gateway starts to drain.
    pub stopping: watch::Receiver<bool>,
}

/// An error, as `application/problem+json`.
pub struct Problem(StatusCode, String);

type Shared = State<Arc<Admin>>;

impl Admin {
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let admin = Arc::new(self);
        let guarded = Router::new()
            .route("/metrics", get(metrics))
            .route("/v1/cache/purge", post(cache::purge))
            .route("/v1/incidents", get(incidents::list))
            .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such page".into()))
            .layer(middleware::from_fn_with_state(admin.clone(), access::check));
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/ca.pem", get(ca))
            .merge(guarded);
        axum::serve(listener, router.with_state(admin)).await
    }
}

/// Trouble with the store shows in the body only: taking every node out would not mend it.
async fn ready(State(admin): Shared) -> Response {
    let draining = *admin.stopping.borrow();
    let trouble = admin.gateway.admission.store().trouble();
    let body = json!({ "ready": !draining, "store": trouble.as_deref().unwrap_or("ok") });
    (if draining { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, Json(body))
        .into_response()
}

async fn ca(State(admin): Shared) -> Result<Response, Problem> {
    let missing = || Problem(StatusCode::NOT_FOUND, "this node has no CA; set server.ca".into());
    let pem = admin.ca_pem.clone().ok_or_else(missing)?;
    Ok(([(CONTENT_TYPE, "application/x-pem-file")], pem).into_response())
}

async fn metrics(State(admin): Shared) -> Result<Response, Problem> {
    let mut families = admin.gateway.metrics.registry.gather();
    families.extend(gauges::gather(&admin.gateway).await?);
    families.extend(cache::gather(&admin.gateway.cache)?);
    let text = TextEncoder::new().encode_to_string(&families)?;
    Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response())
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Problem(status, detail) = self;
        let body = json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
        (status, [(CONTENT_TYPE, "application/problem+json")], body.to_string()).into_response()
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Problem {
        Problem(StatusCode::SERVICE_UNAVAILABLE, error.0)
    }
}

impl From<prometheus::Error> for Problem {
    fn from(error: prometheus::Error) -> Problem {
        Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}
