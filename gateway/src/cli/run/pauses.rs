//! Keeps a change of policy from ending a pause by accident.
//!
//! A pause is stored under the names and values of its scope. If a new policy changes those, no
//! call matches the pause any more, which lifts it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::bail;
use outpace_core::budget::PauseState;
use outpace_core::model::{Partition, Scope, Time};
use outpace_core::policy::Policy;

use crate::proxy::Gateway;

/// A provider's pause that ends within this long does not hold up a reload. With many accounts, one
/// of them nearly always has such a pause.
const SHORT_PAUSE: Duration = Duration::from_secs(60);

pub async fn ensure_none_is_lifted(gateway: &Gateway, new: &Policy) -> anyhow::Result<()> {
    let (old, keys) = (gateway.policy(), &gateway.keys);
    for (name, scopes) in long_pauses(gateway).await {
        let Some((before, after)) = old.provider_in(&name).zip(new.provider_in(&name)) else {
            continue;
        };
        let is_lifted = new.pause_is_lifted(&old, (before, after), keys);
        if let Some(scope) = scopes.iter().find(|scope| is_lifted(scope)) {
            bail!(
                "no call would have the scope {scope} of {name} any more, which would lift its \
                 pause; `was` keeps it for a renamed account. The policy comes into force when that pause ends or is resumed"
            );
        }
    }
    Ok(())
}

/// Warns of each pause that no call can match under the policy in force. That happens after a
/// restart with another policy, or when a provider is removed.
pub async fn warn_of_ineffective(gateway: &Gateway) {
    let policy = gateway.policy();
    for (provider, scopes) in long_pauses(gateway).await {
        if policy.provider_in(&provider).is_some_and(|known| known.is_watched()) {
            tracing::warn!(%provider, scopes = scopes.len(), "pauses stop no call: the provider is only watched");
            continue;
        }
        let is_effective =
            policy.provider_in(&provider).map(|known| policy.pause_applies(known, &gateway.keys));
        let stops_calls = |scope| is_effective.as_ref().is_some_and(|check| check(scope));
        for scope in scopes.iter().filter(|scope| !stops_calls(scope)) {
            tracing::warn!(%provider, %scope, "a pause stops no call: the policy has no such scope");
        }
    }
}

/// The scopes of each partition that have an operator's pause, a held one, or one that outlasts
/// `SHORT_PAUSE`.
async fn long_pauses(gateway: &Gateway) -> BTreeMap<Partition, BTreeSet<Scope>> {
    let (store, mut paused) = (gateway.admission.store(), BTreeMap::<_, BTreeSet<_>>::new());
    // An unreachable store must not hold up the reload.
    let (states, now) = (store.pauses().await.unwrap_or_default(), store.now());
    for (key, _) in states.into_iter().filter(|(_, state)| is_long(state, now)) {
        paused.entry(key.partition).or_default().insert(key.scope);
    }
    paused
}

fn is_long(state: &PauseState, now: Time) -> bool {
    state.operator.as_ref().is_some_and(|pause| now < pause.until)
        || state.pause.as_ref().is_some_and(|pause| pause.held || now + SHORT_PAUSE < pause.until)
}
