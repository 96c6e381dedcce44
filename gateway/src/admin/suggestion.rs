//! A policy that enforces what this node has seen.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use outpace_core::learn::Finding;
use outpace_core::model::Limit;
use outpace_core::policy::{Provider, Suggestion};

use super::problem::{Problem, Result};
use super::state::{AdminState, off_thread};

pub async fn show(State(admin): AdminState) -> Result<Json<Suggestion>> {
    off_thread(admin, async |admin| {
        let (gateway, policy) = (&admin.gateway, admin.gateway.policy());

        let finding = |provider: &Provider, limit: &Limit| {
            let mut finding = Finding::default();
            for (scope, learner) in gateway.learners(provider, &limit.name) {
                let Some(declared) = provider.limit_for(&limit.name, &scope) else { continue };
                let mut learner = learner.lock();
                finding.add(scope, learner.limit(declared), learner.learned());
            }
            finding
        };
        let failed = || {
            Problem(StatusCode::INTERNAL_SERVER_ERROR, "the system gave no random numbers".into())
        };
        policy.suggest(finding, gateway.unmatched.busiest()).map(Json).ok_or_else(failed)
    })
    .await
}
