//! Deferred calls: each provider's backlog, the calls that need a person, and orders about them.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Backlog, Calls, CancelOrder, DeferredCall, DismissOrder, Dismissed};
use super::paging::Listing;
use super::{Body, Params, Problem, Shared, drain, off_thread};
use crate::deferred::{self, Cause, REFERENCE_DIGITS, StoredCall, Tally, View};
use crate::proxy::Gateway;
use outpace_core::model::Time;

/// Under a filter, one request looks through this many.
const SEARCHED: usize = 1000;
/// The time to drain is worked out from this many of a provider's largest backlogs.
const SAMPLED: usize = 16;

#[derive(Deserialize, JsonSchema)]
pub struct Which {
    /// List the calls in this state, such as `waiting`, in place of those that need a person.
    state: Option<String>,
}

pub async fn list(
    State(admin): Shared,
    Params(listing): Params<Listing>,
    Params(Which { state }): Params<Which>,
) -> Result<Json<Calls>, Problem> {
    off_thread(admin, async move |admin| {
        let gateway = &admin.gateway;
        let (filter, limit) = (listing.filter(&gateway.policy())?, listing.limit());
        let view = state.as_deref().map_or(Ok(View::Review), view)?;
        let after = listing.cursor.as_deref().map_or(Ok(0), str::parse);
        let after =
            after.map_err(|_| Problem::bad("`cursor` must be the `next` of an earlier page"))?;
        let searched = if filter.is_empty() { limit } else { SEARCHED };

        let (mut backlogs, mut found) = (backlogs(gateway).await?, Vec::new());
        backlogs.retain(|row| listing.provider.as_ref().is_none_or(|only| *only == row.provider));
        for backlog in &backlogs {
            let provider = backlog.provider.as_str().into();
            found.extend(gateway.deferred.shelf.list(&provider, view, after, searched + 1).await?);
        }
        backlogs.retain(|row| filter.passes(&row.provider, &[]));
        found.sort_by_key(|call| call.serial);
        let (mut found, mut calls, mut last) = (found.into_iter(), Vec::new(), None);
        for call in found.by_ref().take(searched) {
            last = Some(call.serial.to_string());
            let (about, account) = (&call.about, format!("account={}", call.about.account));
            let route = about.route.as_deref().unwrap_or_default();
            let names = [&account, &*about.caller, route, &call.reference, &call.cause.reason];
            if filter.passes(&call.backlog.provider, &names) {
                calls.push(shown(call));
            }
            if calls.len() == limit {
                break;
            }
        }
        Ok(Json(Calls { backlogs, calls, next: found.next().and(last) }))
    })
    .await
}

pub async fn cancel(
    State(admin): Shared,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    Body(CancelOrder { reference }): Body<CancelOrder>,
) -> Result<Json<DeferredCall>, Problem> {
    let call = find(&admin.gateway, &reference).await?;
    let call = admin.gateway.deferred.cancel(&call, Cause::BY_OPERATOR).await?;
    let call = call.ok_or_else(no_such_call)?;
    if call.state != deferred::State::Cancelled {
        let detail =
            format!("only a waiting call can be cancelled, and this is {}", call.state.name());
        return Err(Problem(StatusCode::CONFLICT, detail));
    }
    let (reference, from) = (&call.reference, from.ip());
    tracing::warn!(%reference, %from, "a deferred call was cancelled by an operator");
    Ok(Json(shown(call)))
}

pub async fn dismiss(
    State(admin): Shared,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    Body(order): Body<DismissOrder>,
) -> Result<Json<Dismissed>, Problem> {
    let (gateway, shelf) = (&admin.gateway, &admin.gateway.deferred.shelf);
    let (provider, only) = match order {
        DismissOrder { reference: Some(reference), provider: None } => {
            let call = find(gateway, &reference).await?;
            (call.backlog.provider, Some(call.reference))
        }
        DismissOrder { reference: None, provider: Some(provider) } => {
            // Calls outlast their provider's place in the policy.
            if shelf.tallies(0).await?.iter().all(|tally| tally.provider != provider) {
                super::provider(&gateway.policy(), &provider)?;
            }
            (provider.into(), None)
        }
        _ => return Err(Problem::bad("give either `reference` or `provider`")),
    };
    let mut dismissed = 0;
    while let more @ 1.. = shelf.dismiss(&provider, only.as_deref()).await? {
        dismissed += more;
    }
    let (reference, from) = (only.as_deref(), from.ip());
    tracing::info!(%provider, reference, dismissed, %from, "deferred calls were dismissed");
    Ok(Json(Dismissed { dismissed }))
}

/// For each provider that defers calls or has some stored, in order of name.
pub async fn backlogs(gateway: &Arc<Gateway>) -> Result<Vec<Backlog>, Problem> {
    let (policy, mut tallies) = (gateway.policy(), gateway.deferred.shelf.tallies(SAMPLED).await?);
    for provider in policy.providers.iter().filter(|provider| provider.deferral.enabled) {
        if tallies.iter().all(|tally| tally.provider != provider.name) {
            tallies.push(Tally { provider: provider.name.clone(), ..Tally::default() });
        }
    }
    tallies.sort_by(|a, b| a.provider.cmp(&b.provider));
    let mut backlogs = Vec::new();
    for tally in tallies {
        let rules = policy.provider(&tally.provider).map(|provider| &provider.deferral);
        let age = tally.oldest.map(|oldest| gateway.deferred.now() - oldest);
        let [waiting, running, done, failed, expired, superseded, cancelled, unknown] =
            tally.by_state;
        backlogs.push(Backlog {
            provider: tally.provider.to_string(),
            waiting,
            running,
            done,
            failed,
            expired,
            superseded,
            cancelled,
            unknown,
            review: tally.review,
            oldest_seconds: age.unwrap_or_default().as_secs_f64(),
            drain_seconds: drain::seconds(gateway, &tally).await,
            size_bytes: tally.bytes,
            max_calls: rules.map(|rules| rules.max_calls),
            max_size_bytes: rules.map(|rules| rules.max_size),
        });
    }
    Ok(backlogs)
}

/// Takes a call's whole id too.
async fn find(gateway: &Gateway, reference: &str) -> Result<StoredCall, Problem> {
    let text = reference.trim().to_ascii_lowercase();
    let reference = text.get(..REFERENCE_DIGITS).ok_or_else(no_such_call)?;
    gateway.deferred.shelf.find(reference).await?.ok_or_else(no_such_call)
}

fn view(state: &str) -> Result<View, Problem> {
    deferred::State::named(state.trim()).map(View::State).ok_or_else(|| {
        let states = deferred::State::ALL.map(deferred::State::name).join(", ");
        Problem::bad(format!("a call's state is one of {states}"))
    })
}

fn shown(call: StoredCall) -> DeferredCall {
    DeferredCall {
        reference: call.reference.into(),
        provider: call.backlog.provider.into(),
        account: call.about.account.into(),
        caller: call.about.caller.into(),
        method: call.about.method.into(),
        route: call.about.route,
        state: call.state,
        detail: call.cause.explained().into(),
        reason: call.cause.reason.into(),
        attempts: call.attempts,
        status: call.status,
        review: call.review,
        submitted_at: call.submitted.timestamp(),
        deadline: call.deadline.timestamp(),
        ended_at: call.ended.map(Time::timestamp),
    }
}

fn no_such_call() -> Problem {
    Problem(StatusCode::NOT_FOUND, "there is no such deferred call, or it is no longer kept".into())
}
