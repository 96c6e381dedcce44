//! What is paused, and an operator's orders to pause and resume.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use axum::http::StatusCode;
use percent_encoding::percent_decode_str;

use super::api::{Cause, Ordered, Pause, PauseOrder, Pauses, ResumeOrder};
use super::paging::Listing;
use super::{Body, Params, Problem, Shared, off_thread};
use crate::proxy::Gateway;
use outpace_core::budget::{PauseState, PauseUpdate};
use outpace_core::model::{Name, Partition, Scope, Time};

const MAX_REASON_CHARS: usize = 500;
const MAX_SPAN: Duration = Duration::from_secs(3_660 * 86_400);

pub async fn list(
    State(admin): Shared,
    Params(listing): Params<Listing>,
) -> Result<Json<Pauses>, Problem> {
    off_thread(admin, async move |admin| {
        let filter = listing.filter(&admin.gateway.policy())?;
        let rows = all(&admin.gateway).await?.into_iter().filter(|pause| {
            filter.passes(&pause.provider, &[&pause.scope, pause.reason.as_deref().unwrap_or("")])
        });
        let (pauses, rest) = listing
            .page(rows, |pause| (pause.cause as i64, [&pause.provider, &pause.scope, "", ""]))?;
        Ok(Json(Pauses { pauses, rest }))
    })
    .await
}

pub async fn pause(
    State(admin): Shared,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    Body(order): Body<PauseOrder>,
) -> Result<Json<Ordered>, Problem> {
    off_thread(admin, async move |admin| {
        let PauseOrder { provider, scope, key, reason, seconds } = order;
        let gateway = &admin.gateway;
        let scope = named_scope(gateway, &provider, scope.as_deref(), key.as_deref())?;
        let reason = one_line(&reason)?;
        if reason.is_empty() {
            return Err(Problem::bad("a pause needs a reason, for whoever finds it"));
        }
        let span = seconds.map(|seconds| {
            let span = Duration::try_from_secs_f64(seconds).ok();
            let span = span.filter(|span| !span.is_zero() && *span <= MAX_SPAN);
            span.ok_or_else(|| Problem::bad("a pause lasts more than no time, and at most ten years"))
        });
        let order = PauseUpdate::Pause { span: span.transpose()?, reason: reason.clone() };
        gateway.admission.update_pause(&Partition::new(&provider), &scope, order).await?;
        tracing::warn!(provider, %scope, reason, seconds, from = %from.ip(), "paused by an operator");
        ordered(gateway, provider, &scope).await
    })
    .await
}

pub async fn resume(
    State(admin): Shared,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    Body(order): Body<ResumeOrder>,
) -> Result<Json<Ordered>, Problem> {
    off_thread(admin, async move |admin| {
        let ResumeOrder { provider, scope, key, reason, force } = order;
        let (gateway, reason) = (&admin.gateway, one_line(&reason.unwrap_or_default())?);
        let mut pauses = all(gateway).await?;
        pauses.retain(|pause| pause.provider == provider && pause.cause != Cause::Recovering);
        // What is listed can be resumed, even if the policy could no longer pause it.
        let text = scope.as_deref().unwrap_or_default();
        let scope = match key.is_none() && pauses.iter().any(|pause| pause.scope == text) {
            true => Scope::from_stored(text),
            false => named_scope(gateway, &provider, scope.as_deref(), key.as_deref())?,
        };
        let own = pauses.iter().filter(|pause| pause.scope == scope.as_str());
        match own.min_by_key(|pause| pause.cause) {
            None => return Err(not_paused(&pauses)),
            Some(pause) if pause.cause > Cause::Held && !force => {
                let seconds = pause.remaining_seconds.unwrap_or_default().ceil();
                let detail = format!(
                    "the provider asked for this wait, which has {seconds} s to go; \
                     ending it early takes `force`"
                );
                return Err(Problem(StatusCode::CONFLICT, detail));
            }
            Some(_) => {}
        }
        if force {
            // Deferred calls keep the wait that they were given. Other pauses still hold them.
            gateway.deferred.shelf.hasten(&provider.as_str().into(), gateway.deferred.now()).await?;
        }
        gateway.admission.update_pause(&Partition::new(&provider), &scope, PauseUpdate::Resume { force }).await?;
        tracing::warn!(provider, %scope, reason, force, from = %from.ip(), "resumed by an operator");
        ordered(gateway, provider, &scope).await
    })
    .await
}

pub async fn all(gateway: &Gateway) -> Result<Vec<Pause>, Problem> {
    let store = gateway.admission.store();
    let (gates, now) = (store.gates().await?, store.now());
    Ok(gates
        .iter()
        .flat_map(|(provider, scope, gate)| pauses(provider.as_str(), scope, gate, now))
        .collect())
}

fn pauses(
    provider: &str,
    scope: &Scope,
    gate: &PauseState,
    now: Time,
) -> impl Iterator<Item = Pause> {
    let pause = |cause, since: Option<Time>, until: Time| Pause {
        provider: provider.into(),
        scope: scope.to_string(),
        cause,
        reason: None,
        since: since.map(Time::timestamp),
        remaining_seconds: (until < Time::NEVER).then(|| (until - now).as_secs_f64()),
    };
    let operators = gate.operator.as_ref().filter(|own| now < own.until).map(|own| Pause {
        reason: Some(own.reason.clone()),
        ..pause(Cause::Operator, Some(own.since), own.until)
    });
    let providers = match (&gate.pause, &gate.ramp) {
        (Some(own), _) if own.held => Some(pause(Cause::Held, Some(own.since), Time::NEVER)),
        (Some(own), _) if now < own.until => {
            let cause = if own.exhausted { Cause::Exhausted } else { Cause::Throttled };
            Some(pause(cause, Some(own.since), own.until))
        }
        (Some(own), _) => (operators.is_none() && gate.stop(None, now).is_some())
            .then(|| pause(Cause::Recovering, Some(own.since), Time::NEVER)),
        (None, Some(ramp)) if now < ramp.until => Some(pause(Cause::Recovering, None, ramp.until)),
        (None, _) => None,
    };
    operators.into_iter().chain(providers)
}

async fn ordered(
    gateway: &Gateway,
    provider: String,
    scope: &Scope,
) -> Result<Json<Ordered>, Problem> {
    let contains = |wider: Scope| wider.pairs().all(|pair| scope.pairs().any(|own| own == pair));
    let mut pauses = all(gateway).await?;
    pauses.retain(|pause| pause.provider == provider && contains(Scope::from_stored(&pause.scope)));
    Ok(Json(Ordered { provider, scope: scope.to_string(), pauses }))
}

fn not_paused(others: &[Pause]) -> Problem {
    const SHOWN: usize = 5;
    let more = if others.len() > SHOWN { "; and more" } else { "" };
    let scopes = others.iter().take(SHOWN).map(|pause| match pause.scope.as_str() {
        "" => "the whole provider",
        scope => scope,
    });
    let detail = match scopes.collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => "nothing of this provider's is paused".into(),
        some => format!("that scope has no pause of its own, but these have: {some}{more}"),
    };
    Problem(StatusCode::NOT_FOUND, detail)
}

fn named_scope(
    gateway: &Gateway,
    provider: &str,
    text: Option<&str>,
    key: Option<&str>,
) -> Result<Scope, Problem> {
    let policy = gateway.policy();
    let provider = super::provider(&policy, provider)?;
    let mut pairs: Vec<(Name, Name)> = Vec::new();
    for part in text.into_iter().filter(|text| !text.is_empty()).flat_map(|text| text.split(',')) {
        let malformed = || Problem::bad("a scope is written as in `account=acme,route=search`");
        let (name, value) = part.split_once('=').ok_or_else(malformed)?;
        let mut known = provider.pause_scopes.iter().flatten();
        let name = known.find(|known| known.eq_ignore_ascii_case(name.trim()));
        let value = percent_decode_str(value.trim()).decode_utf8_lossy();
        pairs.push((name.cloned().unwrap_or_default(), value.into()));
    }
    if let Some(key) = key {
        if key.trim().is_empty() || pairs.iter().any(|(name, _)| name == "account") {
            return Err(Problem::bad(
                "name the account once: in the scope, or by a key that is not empty",
            ));
        }
        let account = provider.account_of_key(key, &gateway.keys).map_err(Problem::bad)?;
        pairs.push(("account".into(), account));
    }
    policy.pause_scope(provider, pairs).map_err(Problem::bad)
}

fn one_line(reason: &str) -> Result<String, Problem> {
    if reason.chars().count() > MAX_REASON_CHARS {
        return Err(Problem::bad(format!("a reason has at most {MAX_REASON_CHARS} characters")));
    }
    Ok(reason.replace(char::is_control, " ").trim().to_owned())
}
