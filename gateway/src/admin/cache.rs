//! Purging the cache, and the metrics of what it holds.

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, IntCounter, Registry};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Problem, Shared};
use crate::cache::{Cache, Purge};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Order {
    provider: Option<String>,
    prefix: Option<String>,
}

pub async fn purge(State(admin): Shared, body: Bytes) -> Result<Json<Value>, Problem> {
    let bad = |detail: String| Problem(StatusCode::BAD_REQUEST, detail);
    // The parser's own message could quote a URL with a key in it.
    let order = serde_json::from_slice(&body).ok();
    let Order { provider, prefix } = order
        .filter(|order: &Order| order.provider.is_some() || order.prefix.is_some())
        .ok_or_else(|| {
            bad("send a JSON object with `provider`, `prefix` or both, and no more".into())
        })?;
    if provider.as_ref().is_some_and(|name| admin.gateway.policy().provider(name).is_none()) {
        return Err(Problem(StatusCode::NOT_FOUND, "the policy has no such provider".into()));
    }
    let purge = Purge::new(provider.as_deref(), prefix.as_deref());
    let purged = admin.gateway.cache.purge(&purge.map_err(|error| bad(error.to_string()))?);
    tracing::info!(provider, purged, "cache purged");
    Ok(Json(json!({ "purged": purged })))
}

pub fn gather(cache: &Cache) -> prometheus::Result<Vec<MetricFamily>> {
    let (registry, usage) =
        (Registry::new_custom(Some("outpace_cache".into()), None)?, cache.usage());
    for (name, help, value) in [
        ("size_bytes", "Memory that the cache holds", usage.bytes),
        ("capacity_bytes", "The policy's cache_size", usage.capacity),
        ("entries", "Replies stored", usage.entries),
    ] {
        let gauge = Gauge::new(name, help)?;
        gauge.set(value as f64);
        registry.register(Box::new(gauge))?;
    }
    let evictions = IntCounter::new("evictions_total", "Replies dropped to make room")?;
    evictions.inc_by(usage.evictions);
    registry.register(Box::new(evictions))?;
    Ok(registry.gather())
}
