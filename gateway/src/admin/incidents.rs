use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::Incidents;
use super::paging::Listing;
use super::{Params, Problem, Shared, off_thread};
use outpace_core::model::Incident;

/// Under a filter, one request looks through this many.
const SEARCHED: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub struct Flagged {
    /// Only those that are flagged for review, or only those that are not.
    review: Option<bool>,
}

pub async fn list(
    State(admin): Shared,
    Params(listing): Params<Listing>,
    Params(Flagged { review }): Params<Flagged>,
) -> Result<Json<Incidents>, Problem> {
    off_thread(admin, async move |admin| {
        let (filter, limit) = (listing.filter(&admin.gateway.policy())?, listing.limit());
        let searched = if filter.is_empty() && review.is_none() { limit } else { SEARCHED };
        let store = admin.gateway.admission.store();
        let mut found = store.incidents(listing.cursor.as_deref(), searched + 1).await?.into_iter();
        let (mut incidents, mut last) = (Vec::new(), None);
        for incident in found.by_ref().take(searched) {
            last = Some(incident.id.clone());
            let Incident { provider, account, caller, route, decided, .. } = &incident;
            let account = format!("account={account}");
            let names = [&account, caller, &decided.scope, route.as_deref().unwrap_or_default()];
            if filter.passes(provider, &names) && review.is_none_or(|is| is == decided.review) {
                incidents.push(incident);
            }
            if incidents.len() == limit {
                break;
            }
        }
        Ok(Json(Incidents { incidents, next: found.next().and(last) }))
    })
    .await
}
