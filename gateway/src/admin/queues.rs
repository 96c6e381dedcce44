//! Who waits, and for what.

use axum::Json;
use axum::extract::State;

use super::api::{Queue, Queues};
use super::paging::Listing;
use super::{Params, Problem, Shared, off_thread};
use outpace_admission::Waiting;

pub async fn list(
    State(admin): Shared,
    Params(listing): Params<Listing>,
) -> Result<Json<Queues>, Problem> {
    off_thread(admin, async move |admin| {
        let (policy, admission) = (admin.gateway.policy(), &admin.gateway.admission);
        let filter = listing.filter(&policy)?;
        let rows =
            policy.providers.iter().flat_map(|provider| admission.waiting(&provider.partition));
        let rows = rows.map(|waiting| (account(&waiting), waiting));
        let rows = rows.filter(|(account, Waiting { first, .. })| {
            filter.passes(&first.provider, &[&format!("account={account}"), &first.caller])
        });
        let (page, rest) = listing.page(rows, |(account, Waiting { first, count, .. })| {
            (-(*count as i64), [&first.provider, account, &first.caller, ""])
        })?;
        let mut queues = Vec::new();
        for (account, Waiting { first, count, oldest }) in page {
            // Without the store, the size and the age are still worth showing.
            let availability = admission.peek(&first).await.unwrap_or_default();
            let claims = first.claims.iter().zip(&availability.limits);
            let full = claims.filter(|(claim, has)| claim.limit.enforce && has.wait.is_some());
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
        Ok(Json(Queues { queues, rest }))
    })
    .await
}

pub fn account(waiting: &Waiting) -> String {
    waiting.first.account_scope().and_then(|scope| scope.account()).unwrap_or_default().into()
}
