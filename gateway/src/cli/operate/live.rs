//! Reads the state from which `outpace plan --live` starts.

use std::collections::BTreeMap;
use std::time::Duration;

use outpace_core::model::{AmountOrigin, Kind, Limit, Partition, ReserveId};
use outpace_core::policy::Demand;

use super::client::{AdminClient, GatewayArgs};
use crate::admin::api::{Budget, Budgets, PauseCause, Pauses};
use crate::planner::{LiveBudget, LiveState};

/// Reads only what `demand` needs.
pub fn live_state(gateway: &GatewayArgs, demand: &Demand) -> anyhow::Result<LiveState> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(read(&gateway.client()?, demand))
}

async fn read(client: &AdminClient, demand: &Demand) -> anyhow::Result<LiveState> {
    let requests =
        || demand.tasks.iter().flat_map(|task| &task.steps).map(|step| &step.budget_request);
    let claims = requests()
        .flat_map(|request| request.claims.iter().map(move |it| (&it.key, (request, it))));
    let mut state = LiveState::default();
    for (key, (request, claim)) in BTreeMap::from_iter(claims) {
        let provider = if key.partition == Partition::SHARED { "*" } else { &request.provider };
        let (words, mut cursor) = (format!("{provider} {} {}", claim.limit.name, key.scope), None);
        loop {
            let Budgets { budgets, page_info } =
                client.get("/v1/budgets", &query(&words, cursor)).await?;
            let is_it = |it: &&Budget| {
                it.provider == provider
                    && it.limit == claim.limit.name
                    && it.scope == key.scope.as_str()
            };
            state.budgets.extend(
                budgets.iter().find(is_it).map(|it| (key.clone(), live_budget(it, &claim.limit))),
            );
            cursor = page_info.next;
            if cursor.is_none() || state.budgets.contains_key(key) {
                break;
            }
        }
    }
    let mut cursor = None;
    loop {
        let Pauses { pauses, page_info } = client.get("/v1/pauses", &query("", cursor)).await?;
        for pause in pauses {
            let mut own = requests().filter(|request| request.provider == pause.provider);
            let key = own.find_map(|request| {
                let scope =
                    request.pause_scopes.iter().find(|scope| scope.as_str() == pause.scope)?;
                Some(request.partition.pause(scope.clone()))
            });
            state.pauses.extend(key.map(|key| {
                (
                    key,
                    pause
                        .remaining_seconds
                        .filter(|_| pause.cause != PauseCause::Exhausted)
                        .map(span),
                )
            }));
        }
        cursor = page_info.next;
        if cursor.is_none() {
            return Ok(state);
        }
    }
}

fn live_budget(budget: &Budget, limit: &Limit) -> LiveBudget {
    // A caller spends its reserve first.
    let callers = budget
        .recent
        .iter()
        .filter(|_| matches!(limit.kind, Kind::Quota(_)))
        .flat_map(|it| &it.callers);
    let reserved = callers.map(|it| (ReserveId::of(&it.caller), it.spent));
    let reserved = reserved.map(|(id, spent)| (id, spent.min(limit.reserve_of(id).as_f64())));
    let by_provider = budget.observed_remaining.map_or(0.0, |left| budget.capacity - left);
    let is_learned = !matches!(budget.origin, AmountOrigin::Typed | AmountOrigin::Open);
    LiveBudget {
        used: budget.used.max(if budget.origin == AmountOrigin::Open { 0.0 } else { by_provider }),
        reserved: reserved.filter(|(_, spent)| *spent > 0.0).collect(),
        reset: span(budget.reset_seconds),
        learned: is_learned.then(|| (budget.capacity, budget.window_seconds.map(span))),
    }
}

fn span(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

fn query(words: &str, cursor: Option<String>) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query
        .extend_pairs([("q", words), ("limit", "1000")])
        .extend_pairs(cursor.map(|it| ("cursor", it)))
        .finish()
}
