use axum::Json;
use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};

use super::{Problem, Shared};
use crate::model::Incident;

const PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

#[derive(Deserialize)]
pub struct Paging {
    limit: Option<usize>,
    cursor: Option<String>,
}

#[derive(Serialize)]
pub struct Page {
    /// Newest first.
    incidents: Vec<Incident>,
    /// The `cursor` for the next page, if there is one.
    next: Option<String>,
}

pub async fn list(
    State(admin): Shared,
    Query(paging): Query<Paging>,
) -> Result<Json<Page>, Problem> {
    let limit = paging.limit.unwrap_or(PAGE).clamp(1, MAX_PAGE);
    let store = admin.gateway.admission.store();
    let mut incidents = store.incidents(paging.cursor.as_deref(), limit + 1).await?;
    let more = incidents.drain(limit.min(incidents.len())..).count() > 0;
    let next = incidents.last().filter(|_| more).map(|last| last.id.clone());
    Ok(Json(Page { incidents, next }))
}
