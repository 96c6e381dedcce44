//! Purging the cache.

use std::net::IpAddr;
use std::sync::Arc;

use outpace_cache::Purge;

use super::api::{PurgeRequest, Purged};
use super::problem::{Problem, Result, find_provider};
use super::state::Admin;

pub async fn purge(admin: Arc<Admin>, _: IpAddr, request: PurgeRequest) -> Result<Purged> {
    let PurgeRequest { provider, prefix } = request;
    if let Some(name) = &provider {
        find_provider(&admin.gateway.policy(), name)?;
    } else if prefix.is_none() {
        return Err(Problem::bad("send a JSON object with `provider`, `prefix` or both"));
    }
    let purge = Purge::new(provider.as_deref(), prefix.as_deref());
    let purge = purge.map_err(|error| Problem::bad(error.to_string()))?;
    let (purged, sent_to_nodes) = admin.gateway.cache.purge(&purge).await;
    tracing::info!(provider, purged, "cache purged");
    Ok(Purged { purged, sent_to_nodes })
}
