//! An operator's request to forget what has been learned, or a count that a provider stated.

use std::net::IpAddr;

use axum::http::StatusCode;
use outpace_core::budget::{Ends, PauseUpdate};
use outpace_core::model::{Name, Scope};

use super::api::{ForgetRequest, Forgotten, LimitAndScopes};
use super::problem::{Problem, Result, find_provider};
use super::requested::requested_scope;
use super::state::Admin;
use super::{counts, pauses};

pub async fn forget(admin: &Admin, from: IpAddr, request: ForgetRequest) -> Result<Forgotten> {
    if request.observed {
        return forget_counts(admin, from, request).await;
    }
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    let provider = find_provider(&policy, &request.provider)?;
    let limits = provider.limits.iter().filter(|limit| limit.auto.is_some()).map(|it| &it.name);
    let limits: Vec<_> =
        limits.filter(|name| request.limit.as_ref().is_none_or(|it| it == *name)).collect();
    if limits.is_empty() {
        let which = if request.limit.is_some() { "no such limit" } else { "no limit" };
        return Err(Problem::bad(format!("{} has {which} whose amount is learned", provider.name)));
    }
    // A limit may be counted by names that no pause has.
    let listed = Scope::from_stored(request.scope.as_deref().unwrap_or_default());
    let has_listed = |limit: &Name| {
        let scopes = gateway.learners(provider, limit);
        listed.pairs().count() > 0 && scopes.iter().any(|(scope, _)| scope.is_within(&listed))
    };
    let scope = match request.key.is_none() && limits.iter().copied().any(has_listed) {
        true => listed,
        false => requested_scope(
            gateway,
            &request.provider,
            request.scope.as_deref(),
            request.key.as_deref(),
        )?,
    };
    admin.ensure_store_usable()?;
    let forgotten = limits.into_iter().filter_map(|limit| {
        let key = provider.budget_key(limit, &scope);
        let scopes =
            gateway.admission.forget(&key.partition, &key.limit, &key.scope, provider.max_scopes);
        (scopes > 0).then(|| LimitAndScopes { limit: limit.to_string(), scopes })
    });
    let forgotten: Vec<_> = forgotten.collect();
    if forgotten.is_empty() {
        return Err(Problem(StatusCode::NOT_FOUND, "nothing has been learned there".into()));
    }
    tracing::warn!(provider = request.provider, %scope, %from, "learned limits were forgotten by an operator");
    Ok(Forgotten { provider: request.provider, scope: scope.to_string(), forgotten })
}

async fn forget_counts(admin: &Admin, from: IpAddr, request: ForgetRequest) -> Result<Forgotten> {
    let (gateway, policy) = (&admin.gateway, admin.gateway.policy());
    let (provider, text) = (find_provider(&policy, &request.provider)?, request.scope.as_deref());
    // A limit may be counted by names that no pause has.
    let listed = Scope::from_stored(text.unwrap_or_default());
    let scope = match requested_scope(gateway, &provider.name, text, request.key.as_deref()) {
        Err(_) if request.key.is_none() && listed.pairs().count() > 0 => listed,
        scope => scope?,
    };
    let mut counts = counts::find(gateway, provider, &scope).await?;
    counts.retain(|count| request.limit.as_ref().is_none_or(|limit| *limit == count.limit));
    if counts.is_empty() {
        return Err(Problem(
            StatusCode::NOT_FOUND,
            "the provider has stated no count there".into(),
        ));
    }
    counts::clear(gateway, provider, &counts).await?;
    let wake = PauseUpdate::Resume { force: false, ends: Ends::Neither };
    gateway
        .admission
        .update_pause(&pauses::pause_key(&policy, &provider.name, &scope), wake)
        .await?;
    tracing::warn!(provider = request.provider, %scope, %from, "a provider's counts were forgotten by an operator");
    Ok(Forgotten {
        provider: request.provider,
        scope: scope.to_string(),
        forgotten: counts::by_limit(&counts),
    })
}
