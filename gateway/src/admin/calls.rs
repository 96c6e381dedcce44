//! Deferred calls: listing them with each provider's backlog, and cancelling and dismissing them.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use axum::http::StatusCode;
use outpace_core::model::{Scope, Time};
use outpace_core::policy::Policy;
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{Backlog, Calls, CancelRequest, DeferredCall, DismissRequest, Dismissed};

use super::paging::{ListQuery, bad_cursor};
use super::problem::{Problem, Result, find_provider};
use super::related::Related;
use super::state::Admin;
use crate::deferred::{
    self, Cause, Deferred, ListFilter, ProviderTotals, REFERENCE_DIGITS, SAMPLED_BACKLOGS,
    StoredCall,
};

#[derive(Deserialize, JsonSchema)]
pub struct ListOptions {
    /// List the calls in this state, such as `waiting`, in place of those that need a person.
    state: Option<String>,
}

pub async fn list(admin: &Admin, query: ListQuery, options: ListOptions) -> Result<Calls> {
    let gateway = &admin.gateway;
    let policy = gateway.policy();
    let filter = query.filter(&policy)?;
    let wanted = options.state.as_deref().map_or(Ok(ListFilter::Review), list_filter)?;
    let after = query.cursor.as_deref().map_or(Ok(0), str::parse).map_err(|_| bad_cursor())?;
    let searched = query.rows_to_search(!filter.is_empty());

    let (mut backlogs, mut found) = (backlogs(admin).await?, Vec::new());
    backlogs.retain(|row| query.provider.as_ref().is_none_or(|only| *only == row.provider));
    for backlog in &backlogs {
        let provider = policy.partition_of(&backlog.provider).as_str().into();
        found.extend(admin.deferred.calls.list(&provider, wanted, after, searched + 1).await?);
    }

    found.sort_by_key(|call| call.serial);
    let found: Vec<_> = found.into_iter().map(|call| as_shown(&policy, call)).collect();
    let matches = |call: &StoredCall| {
        let about = &call.about;
        let texts =
            [about.route.as_deref().unwrap_or_default(), &call.reference, &call.cause.reason];
        let named = filter.value("account", &about.account) | filter.caller(&about.caller);
        let matched = texts.into_iter().fold(named, |all, text| all | filter.text(text));
        filter.rank(&call.backlog.provider, matched).is_some()
    };
    let related = Related::find(admin, &filter).await;
    backlogs.retain(|row| {
        filter.rank(&row.provider, related.applying(&row.provider, &Scope::PROVIDER)).is_some()
            || found.iter().any(|call| call.backlog.provider == row.provider && matches(call))
    });
    let (calls, next) = query.search(found, searched, |call| call.serial.to_string(), matches);
    Ok(Calls { backlogs, calls: calls.into_iter().map(to_api).collect(), next })
}

pub async fn cancel(
    admin: Arc<Admin>,
    from: IpAddr,
    request: CancelRequest,
) -> Result<DeferredCall> {
    let call = find(&admin.deferred, &request.reference).await?;
    let call = admin.deferred.cancel(&call, Cause::BY_OPERATOR).await?;
    let call = call.ok_or_else(no_such_call)?;
    if call.state != deferred::State::Cancelled {
        let detail =
            format!("only a waiting call can be cancelled, and this is {}", call.state.name());
        return Err(Problem(StatusCode::CONFLICT, detail));
    }
    tracing::warn!(reference = %call.reference, %from, "a deferred call was cancelled by an operator");
    Ok(to_api(as_shown(&admin.gateway.policy(), call)))
}

pub async fn dismiss(
    admin: Arc<Admin>,
    from: IpAddr,
    request: DismissRequest,
) -> Result<Dismissed> {
    let (gateway, store) = (&admin.gateway, &admin.deferred.calls);
    let (provider, only) = match request {
        DismissRequest { reference: Some(reference), provider: None } => {
            let call = find(&admin.deferred, &reference).await?;
            (call.backlog.provider, Some(call.reference))
        }
        DismissRequest { reference: None, provider: Some(provider) } => {
            // A provider that has left the policy may still have stored calls.
            let stored = gateway.policy().partition_of(&provider);
            if store.totals(0).await?.iter().all(|totals| totals.provider != stored.as_str()) {
                find_provider(&gateway.policy(), &provider)?;
            }
            (stored.as_str().into(), None)
        }
        _ => return Err(Problem::bad("give either `reference` or `provider`")),
    };
    let mut dismissed = 0;
    while let more @ 1.. = store.dismiss(&provider, only.as_deref()).await? {
        dismissed += more;
    }
    let reference = only.as_deref();
    tracing::info!(%provider, reference, dismissed, %from, "deferred calls were dismissed");
    Ok(Dismissed { dismissed })
}

/// One row for each provider that defers calls or has some stored, in order of name.
pub async fn backlogs(admin: &Admin) -> Result<Vec<Backlog>> {
    let policy = admin.gateway.policy();
    let mut all_totals = admin.deferred.calls.totals(SAMPLED_BACKLOGS).await?;
    all_totals
        .iter_mut()
        .for_each(|totals| totals.provider = policy.shown_provider(&totals.provider));
    let stored: HashSet<_> = all_totals.iter().map(|totals| totals.provider.clone()).collect();
    for provider in policy.providers.iter().filter(|provider| provider.deferral.enabled) {
        if !stored.contains(&provider.name) {
            let provider = provider.name.clone();
            all_totals.push(ProviderTotals { provider, ..ProviderTotals::default() });
        }
    }
    all_totals.sort_by(|a, b| a.provider.cmp(&b.provider));
    let mut backlogs = Vec::new();
    for totals in all_totals {
        let rules = policy.provider(&totals.provider).map(|provider| &provider.deferral);
        let age = totals.oldest.map(|oldest| admin.deferred.now() - oldest);
        let [waiting, running, done, failed, expired, superseded, cancelled, unknown] =
            totals.by_state;
        backlogs.push(Backlog {
            provider: totals.provider.to_string(),
            waiting,
            running,
            done,
            failed,
            expired,
            superseded,
            cancelled,
            unknown,
            by_state: totals.by_state,
            review: totals.review,
            oldest_seconds: age.unwrap_or_default().as_secs_f64(),
            drain_seconds: Box::pin(admin.deferred.seconds_to_send(&admin.gateway, &totals)).await,
            held: totals.held,
            size_bytes: totals.bytes,
            max_calls: rules.map(|rules| rules.max_calls),
            max_size_bytes: rules.map(|rules| rules.max_size),
        });
    }
    Ok(backlogs)
}

/// Accepts a call's whole id too, since that begins with its reference.
async fn find(deferred: &Deferred, reference: &str) -> Result<StoredCall> {
    let text = reference.trim().to_ascii_lowercase();
    let reference = text.get(..REFERENCE_DIGITS).ok_or_else(no_such_call)?;
    deferred.calls.find(reference).await?.ok_or_else(no_such_call)
}

fn list_filter(state: &str) -> Result<ListFilter> {
    deferred::State::named(state.trim()).map(ListFilter::State).ok_or_else(|| {
        let states = deferred::State::ALL.map(deferred::State::name).join(", ");
        Problem::bad(format!("a call's state is one of {states}"))
    })
}

/// The call with the present names of its provider and account.
fn as_shown(policy: &Policy, mut call: StoredCall) -> StoredCall {
    call.about.account = policy.shown_account(&call.backlog.provider, &call.about.account);
    call.backlog.provider = policy.shown_provider(&call.backlog.provider);
    call
}

fn to_api(call: StoredCall) -> DeferredCall {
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
