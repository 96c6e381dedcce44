//! The list of queues: who waits, and for what.

use outpace_admission::Waiting;
use outpace_core::policy::Provider;

use super::api::{Queue, Queues};
use super::paging::{ListQuery, NoOptions};
use super::problem::Result;
use super::state::Admin;

pub async fn list(admin: &Admin, query: ListQuery, _: NoOptions) -> Result<Queues> {
    let (policy, admission) = (admin.gateway.policy(), &admin.gateway.admission);
    let filter = query.filter(&policy)?;
    let rows = policy.providers.iter().flat_map(|provider| {
        admission
            .waiting(&provider.partition)
            .into_iter()
            .map(|waiting| (account(provider, &waiting), waiting))
    });
    let rows = rows.filter_map(|(account, waiting)| {
        let matched = filter.value("account", &account) | filter.caller(&waiting.first.caller);
        Some((filter.rank(&waiting.first.provider, matched)?, account, waiting))
    });
    let (page, page_info) = query.page(rows, |(rank, account, Waiting { first, count, .. })| {
        (rank - *count as i64, [&first.provider, account, &first.caller, ""])
    })?;
    let mut queues = Vec::new();
    for (_, account, Waiting { first, count, oldest }) in page {
        // Without the store, the size and the age are still worth showing.
        let availability = admission.peek(&first).await.unwrap_or_default();
        let claims = first.claims.iter().zip(&availability.limits);
        let full = claims.filter(|(claim, status)| claim.limit.enforce && status.wait.is_some());
        queues.push(Queue {
            provider: first.provider.to_string(),
            account,
            caller: first.caller.to_string(),
            size: count,
            oldest_seconds: oldest.as_secs_f64(),
            limits: full.map(|(claim, _)| claim.limit.name.to_string()).collect(),
            paused: !availability.pauses.is_empty(),
        });
    }
    Ok(Queues { queues, page_info })
}

pub fn account(provider: &Provider, waiting: &Waiting) -> String {
    let stored = waiting.first.account_scope().and_then(|scope| scope.account());
    provider.shown_account(&stored.unwrap_or_default()).into()
}
