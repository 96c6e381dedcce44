//! The list of throttles that providers sent.

use outpace_core::model::Incident;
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
    let found = store.incidents(query.cursor.as_deref(), searched + 1).await?;
    let matches = |Incident { provider, account, caller, route, decided, .. }: &Incident| {
        let account = format!("account={account}");
        let names = [&account, caller, &decided.scope, route.as_deref().unwrap_or_default()];
        filter.matches(provider, &names) && review.is_none_or(|wanted| wanted == decided.review)
    };
    let (incidents, next) = query.search(found, searched, |incident| incident.id.clone(), matches);
    Ok(Incidents { incidents, next })
}
