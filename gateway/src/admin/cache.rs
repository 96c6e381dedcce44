//! Purging the cache, and the metrics of what it holds.

use axum::Json;
use axum::extract::State;
use prometheus::proto::MetricFamily;
use prometheus::{Gauge, IntCounter, Registry};

use super::api::{PurgeOrder, Purged};
use super::{Body, Problem, Shared};
use outpace_cache::{Cache, Purge};

pub async fn purge(
    State(admin): Shared,
    Body(PurgeOrder { provider, prefix }): Body<PurgeOrder>,
) -> Result<Json<Purged>, Problem> {
    if let Some(name) = &provider {
        super::provider(&admin.gateway.policy(), name)?;
    } else if prefix.is_none() {
        return Err(Problem::bad("send a JSON object with `provider`, `prefix` or both"));
    }
    let purge = Purge::new(provider.as_deref(), prefix.as_deref());
    let purge = purge.map_err(|error| Problem::bad(error.to_string()))?;
    let purged = admin.gateway.cache.purge(&purge);
    tracing::info!(provider, purged, "cache purged");
    Ok(Json(Purged { purged }))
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
