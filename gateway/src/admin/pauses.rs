//! The list of pauses, and an operator's requests to pause and resume.

use std::net::IpAddr;
use std::time::Duration;

use axum::http::StatusCode;
use outpace_core::budget::{Ends, PauseState, PauseUpdate};
use outpace_core::model::{Name, PauseKey, Scope, Time};
use outpace_core::policy::Policy;

use super::api::{Pause, PauseCause, PauseRequest, PausedBy, Pauses, ResumeRequest, ScopePauses};
use super::counts;
use super::paging::{ListQuery, NoOptions};
use super::problem::{Problem, Result};
use super::related::Related;
use super::requested::{EVERY_PROVIDER, requested_scope, requested_scopes};
use super::state::Admin;
use crate::proxy::Gateway;

const MAX_REASON_CHARS: usize = 500;
const MAX_PAUSE: Duration = Duration::from_secs(3_660 * 86_400);

pub async fn list(admin: &Admin, query: ListQuery, _: NoOptions) -> Result<Pauses> {
    let filter = query.filter(&admin.gateway.policy())?;
    let related = Related::find(admin, &filter).await;
    let rows = all(&admin.gateway).await?.into_iter().filter_map(|pause| {
        let (scope, reason) =
            (Scope::from_stored(&pause.scope), pause.reason.as_deref().unwrap_or(""));
        let matched =
            filter.scope(&scope) | filter.text(reason) | related.pause(&pause.provider, &scope);
        Some((filter.rank(&pause.provider, matched)? + pause.cause as i64, pause))
    });
    let (page, page_info) =
        query.page(rows, |(rank, pause)| (*rank, [&pause.provider, &pause.scope, "", ""]))?;
    admin.ensure_known(page_info.total == 0)?;
    Ok(Pauses { pauses: page.into_iter().map(|(_, pause)| pause).collect(), page_info })
}

pub async fn pause(admin: &Admin, from: IpAddr, request: PauseRequest) -> Result<ScopePauses> {
    let PauseRequest { provider, scope, key, reason, seconds } = request;
    let gateway = &admin.gateway;
    let scopes = requested_scopes(gateway, &provider, scope.as_deref(), key.as_deref())?;
    // Whoever pauses a provider in an emergency must not be left to think that its calls have stopped.
    if gateway.policy().provider(&provider).is_some_and(|it| it.is_watched()) {
        let detail = format!(
            "{provider} is only watched, so a pause would stop no call; give it `mode: enforce` first"
        );
        return Err(Problem(StatusCode::CONFLICT, detail));
    }
    let reason = clean_reason(&reason)?;
    if reason.is_empty() {
        return Err(Problem::bad("a pause needs a reason, for whoever finds it"));
    }
    let span = seconds.map(|seconds| {
        let span = Duration::try_from_secs_f64(seconds).ok();
        let span = span.filter(|span| !span.is_zero() && *span <= MAX_PAUSE);
        span.ok_or_else(|| {
            Problem::bad("a pause must last more than 0 seconds, and at most ten years")
        })
    });
    let update = PauseUpdate::Pause { span: span.transpose()?, reason: reason.clone() };
    for (provider, scope) in &scopes {
        gateway
            .admission
            .update_pause(&pause_key(&gateway.policy(), provider, scope), update.clone())
            .await?;
        tracing::warn!(provider = provider.as_str(), %scope, reason, seconds, %from, "paused by an operator");
    }
    scope_pauses(gateway, provider, &scopes[0].1).await
}

/// Ends the operator's pause of a scope at every provider. A provider's own wait is only ever ended by name.
async fn resume_everywhere(
    admin: &Admin,
    from: IpAddr,
    request: ResumeRequest,
    reason: &str,
) -> Result<ScopePauses> {
    let gateway = &admin.gateway;
    if request.force || request.only == Some(PausedBy::Provider) {
        return Err(Problem::bad("to end a wait that a provider asked for, name that provider"));
    }
    let mut scopes = requested_scopes(
        gateway,
        EVERY_PROVIDER,
        request.scope.as_deref(),
        request.key.as_deref(),
    )?;
    let pauses = all(gateway).await?;
    scopes.retain(|(provider, scope)| {
        pauses.iter().any(|it| {
            it.cause == PauseCause::Operator
                && it.provider == *provider
                && it.scope == scope.as_str()
        })
    });
    let none = || {
        Problem(StatusCode::NOT_FOUND, "no operator has paused that scope at any provider".into())
    };
    let (_, first) = scopes.first().ok_or_else(none)?;
    for (provider, scope) in &scopes {
        let update = PauseUpdate::Resume { force: false, ends: Ends::Operators };
        gateway
            .admission
            .update_pause(&pause_key(&gateway.policy(), provider, scope), update)
            .await?;
        tracing::warn!(provider = provider.as_str(), %scope, reason, %from, "resumed by an operator");
    }
    scope_pauses(gateway, request.provider, first).await
}

pub async fn resume(admin: &Admin, from: IpAddr, request: ResumeRequest) -> Result<ScopePauses> {
    let (gateway, reason) =
        (&admin.gateway, clean_reason(request.reason.as_deref().unwrap_or_default())?);
    if request.provider == EVERY_PROVIDER {
        return resume_everywhere(admin, from, request, &reason).await;
    }
    let ResumeRequest { provider, scope, key, force, only, .. } = request;
    let (ends, force) = match only {
        None => (Ends::Both, force),
        Some(PausedBy::Operator) => (Ends::Operators, false),
        Some(PausedBy::Provider) => (Ends::Providers, force),
    };
    let mut pauses = all(gateway).await?;
    pauses.retain(|pause| pause.provider == provider && pause.stops_calls());
    let policy = gateway.policy();
    let find_counts = async |scope: &Scope| match policy.provider(&provider) {
        Some(provider) => counts::find(gateway, provider, scope).await,
        None => Ok(Vec::new()),
    };
    // A scope that is listed with a pause or a count can be resumed under that spelling, even if the
    // policy cannot pause such a scope.
    let listed = Scope::from_stored(scope.as_deref().unwrap_or_default());
    let is_paused = key.is_none() && pauses.iter().any(|pause| pause.scope == listed.as_str());
    let scope = match requested_scope(gateway, &provider, scope.as_deref(), key.as_deref()) {
        _ if is_paused => listed,
        Ok(scope) => scope,
        Err(problem) => {
            let has_count = find_counts(&listed).await?.iter().any(|count| count.scope == listed);
            (key.is_none() && has_count).then_some(listed).ok_or(problem)?
        }
    };
    let mut counts = find_counts(&scope).await?;
    let has_counts = !counts.is_empty();
    counts.retain(|count| ends != Ends::Operators && (force || count.is_spent));
    let own = pauses.iter().filter(|pause| pause.scope == scope.as_str());
    let is_meant = |pause: &&Pause| {
        only.is_none_or(|by| (by == PausedBy::Operator) == (pause.cause == PauseCause::Operator))
    };
    let pause = own.filter(is_meant).min_by_key(|pause| pause.cause);
    if pause.is_none() && counts.is_empty() && only.is_some() {
        return Err(Problem(StatusCode::NOT_FOUND, "that pause has already ended".into()));
    }
    if pause.is_none() && counts.is_empty() {
        return Err(not_paused(&pauses, has_counts));
    }
    if let Some(pause) = pause.filter(|pause| pause.cause > PauseCause::Held && !force) {
        let seconds = pause.remaining_seconds.unwrap_or_default().ceil();
        let detail = format!(
            "the provider asked for this wait, which has {seconds} s to go; \
             ending it early takes `force`"
        );
        return Err(Problem(StatusCode::CONFLICT, detail));
    }
    if force {
        // Each throttled deferred call has stored the time before which it may not be sent, so
        // clear those times too. Any other pause still stops those calls.
        admin
            .deferred
            .calls
            .make_eligible(&policy.partition_of(&provider).as_str().into(), admin.deferred.now())
            .await?;
    }
    if let Some(provider) = policy.provider(&provider) {
        counts::clear(gateway, provider, &counts).await?;
    }
    // Even without a pause, this is what wakes the deferred calls of other nodes.
    let pause_key = pause_key(&policy, &provider, &scope);
    gateway.admission.update_pause(&pause_key, PauseUpdate::Resume { force, ends }).await?;
    let counts_cleared = counts.len();
    tracing::warn!(provider, %scope, reason, force, counts_cleared, %from, "resumed by an operator");
    let cleared = counts::by_limit(&counts);
    Ok(ScopePauses { cleared, ..scope_pauses(gateway, provider, &scope).await? })
}

pub async fn all(gateway: &Gateway) -> Result<Vec<Pause>> {
    let store = gateway.admission.store();
    let (states, now) = (store.pauses().await?, store.now());
    let policy = gateway.policy();
    let rows = states.iter().flat_map(|(key, state)| {
        let provider = policy.provider_in(&key.partition);
        let scope = provider.map_or_else(|| key.scope.clone(), |it| it.shown_scope(&key.scope));
        let names = (policy.shown_provider(key.partition.as_str()), scope);
        pauses_of(names, state, provider.is_some_and(|it| it.is_watched()), now)
    });
    Ok(rows.collect())
}

pub fn pause_key(policy: &Policy, provider: &str, scope: &Scope) -> PauseKey {
    let stored =
        policy.provider(provider).map_or_else(|| scope.clone(), |it| it.stored_scope(scope));
    policy.partition_of(provider).pause(stored)
}

/// A scope's rows in the list: the operator's pause and the provider's, if it has them.
fn pauses_of(
    (provider, scope): (Name, Scope),
    state: &PauseState,
    watched: bool,
    now: Time,
) -> impl Iterator<Item = Pause> {
    let pause = |cause, since: Option<Time>, until: Time| Pause {
        provider: provider.to_string(),
        scope: scope.to_string(),
        cause,
        reason: None,
        since: since.map(Time::timestamp),
        remaining_seconds: (until < Time::NEVER).then(|| (until - now).as_secs_f64()),
        watched,
    };
    let operators = state.operator.as_ref().filter(|own| now < own.until).map(|own| Pause {
        reason: Some(own.reason.clone()),
        ..pause(PauseCause::Operator, Some(own.since), own.until)
    });
    let providers = match (&state.pause, &state.ramp) {
        (Some(own), _) if own.held => Some(pause(PauseCause::Held, Some(own.since), Time::NEVER)),
        (Some(own), _) if now < own.until => {
            let cause = if own.exhausted { PauseCause::Exhausted } else { PauseCause::Throttled };
            Some(pause(cause, Some(own.since), own.until))
        }
        (Some(own), _) => (operators.is_none() && state.block(None, now).is_some())
            .then(|| pause(PauseCause::Recovering, Some(own.since), Time::NEVER)),
        (None, Some(ramp)) if now < ramp.until => {
            Some(pause(PauseCause::Recovering, None, ramp.until))
        }
        (None, _) => None,
    };
    operators.into_iter().chain(providers)
}

/// The pauses of `scope`, and of each scope that contains it.
async fn scope_pauses(gateway: &Gateway, provider: String, scope: &Scope) -> Result<ScopePauses> {
    let mut pauses = all(gateway).await?;
    pauses.retain(|pause| {
        (pause.provider == provider || provider == EVERY_PROVIDER)
            && scope.is_within(&Scope::from_stored(&pause.scope))
    });
    Ok(ScopePauses { provider, scope: scope.to_string(), pauses, cleared: Vec::new() })
}

fn not_paused(others: &[Pause], has_counts: bool) -> Problem {
    const SHOWN: usize = 5;
    let more = if others.len() > SHOWN { "; and more" } else { "" };
    let scopes = others.iter().take(SHOWN).map(|pause| match pause.scope.as_str() {
        "" => "the whole provider",
        scope => scope,
    });
    let mut detail: String = match scopes.collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => "nothing of this provider's is paused".into(),
        some => format!("that scope has no pause of its own, but these have: {some}{more}"),
    };
    if has_counts {
        detail += ". The provider's counts there are not used up; clearing them takes `force`";
    }
    Problem(StatusCode::NOT_FOUND, detail)
}

fn clean_reason(reason: &str) -> Result<String> {
    if reason.chars().count() > MAX_REASON_CHARS {
        return Err(Problem::bad(format!("a reason has at most {MAX_REASON_CHARS} characters")));
    }
    Ok(reason.replace(char::is_control, " ").trim().to_owned())
}
