//! This node's status, for people and for health checks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use outpace_core::breaker::Probe;
use outpace_usage::RowKey;
use serde_json::json;
use tokio::time::timeout;

use super::access::Rights;
use super::api::{Outage, ProviderLoad, Status, Watched};
use super::state::AdminState;
use crate::deferred;

const MAX_OUTAGES: usize = 100;
const STORE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn show(State(admin): AdminState, Extension(rights): Extension<Rights>) -> Json<Status> {
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    // The status must come quickly even while the store hangs.
    let stored =
        timeout(STORE_TIMEOUT, admin.deferred.calls.totals(0)).await.ok().and_then(Result::ok);
    let providers = policy.providers.iter().map(|provider| {
        let load = gateway.admission.load(&provider.partition);
        ProviderLoad {
            name: provider.name.to_string(),
            calls_per_second: load.calls_per_second,
            in_flight: load.in_flight,
            waiting: load.waiting,
            oldest_seconds: load.oldest.as_secs_f64(),
            deferred_waiting: stored.as_ref().map(|all| {
                all.iter()
                    .filter(|it| it.provider == provider.partition.as_str())
                    .map(|it| it.by_state[deferred::State::Waiting as usize])
                    .sum()
            }),
            mode: provider.mode,
            accounts_keep_changing: gateway.new_accounts.are_nearly_all_calls(&provider.name),
            watched: provider.is_watched().then(|| {
                let counts = gateway.metrics.watched_calls(&provider.name);
                let owned = |all: BTreeMap<&str, u64>| {
                    all.into_iter().map(|(reason, calls)| (reason.into(), calls)).collect()
                };
                Watched {
                    calls: counts.calls,
                    would_have_waited: owned(counts.waited),
                    would_have_refused: owned(counts.refused),
                }
            }),
        }
    });
    let now = gateway.clock.now();
    let down = gateway.breakers.outages(&policy, now);
    let outages = down.iter().take(MAX_OUTAGES).map(|(host, outage)| Outage {
        provider: host.provider.to_string(),
        host: host.origin.host_and_port(),
        last_failure: outage.last_failure.name(),
        seconds: (now - outage.since).as_secs_f64(),
        next_probe_seconds: (outage.next_probe(Probe::Free) - now).as_secs_f64(),
    });
    Json(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        policy_revision: policy.revision.to_string(),
        reload_failed: gateway.metrics.reload_failed(),
        store_trouble: gateway.admission.store().trouble(),
        store_warning: gateway.admission.store().warning(),
        draining: *admin.stopping.borrow(),
        read_only: rights == Rights::Read,
        providers: providers.collect(),
        hosts_down: down.len(),
        outages: outages.collect(),
        usage_names: policy.server.history.map_or(Vec::new(), |_| {
            let shown = BTreeSet::from_iter(
                policy.shown_value_names().filter(|it| !RowKey::NAMES.contains(it)),
            );
            RowKey::NAMES.into_iter().chain(shown).map(String::from).collect()
        }),
    })
}

/// An unusable store shows in the body but does not fail the check. It affects all nodes alike, and
/// taking them all out of service would not mend it. A wrong secret is this node's alone, and does.
/// So does waiting for the nodes of an earlier release to stop.
pub async fn ready(State(admin): AdminState) -> Response {
    let draining = *admin.stopping.borrow();
    let store = admin.gateway.admission.store();
    let trouble = store.trouble();
    let is_ready = !draining
        && !store.peers().is_some_and(|peers| peers.has_wrong_secret || peers.awaits_upgrade);
    let mut body = json!({ "ready": is_ready, "store": trouble.as_deref().unwrap_or("ok") });
    if let Some(peers) = store.peers() {
        body["peers"] = json!(peers);
    }
    (if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
        .into_response()
}
