//! The list of throttles that providers sent.

use outpace_core::model::{Incident, Scope};
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::Incidents;
use super::paging::ListQuery;
use super::problem::Result;
use super::state::Admin;

#[derive(Deserialize, JsonSchema)]
pub struct IncidentOptions {
    /// Only those that are flagged for review, or only those that are not.
    review: Option<bool>,
}

pub async fn list(admin: &Admin, query: ListQuery, options: IncidentOptions) -> Result<Incidents> {
    let (filter, review) = (query.filter(&admin.gateway.policy())?, options.review);
    let searched = query.rows_to_search(!filter.is_empty() || review.is_some());
    let store = admin.gateway.admission.store();
    let matches = |Incident { provider, account, caller, route, decided, .. }: &Incident| {
        let matched = filter.value("account", account)
            | filter.caller(caller)
            | filter.scope(&Scope::from_stored(&decided.scope))
            | filter.text(route.as_deref().unwrap_or_default());
        filter.rank(provider, matched).is_some()
            && review.is_none_or(|wanted| wanted == decided.review)
    };
    // The number of incidents is bounded, so the search can go on until it finds one.
    let mut cursor = query.cursor.clone();
    loop {
        let found = store.incidents(cursor.as_deref(), searched + 1).await?;
        let (incidents, next) =
            query.search(found, searched, |incident| incident.id.clone(), matches);
        if !incidents.is_empty() || next.is_none() {
            return Ok(Incidents { incidents, next });
        }
        cursor = next;
    }
}
