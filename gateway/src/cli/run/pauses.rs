//! A pause is kept under its scope's names and values, so a policy that changes those would lift it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::bail;

use crate::proxy::Gateway;
use outpace_core::budget::PauseState;
use outpace_core::model::{Partition, Scope, Time};
use outpace_core::policy::Policy;

/// A provider's wait that ends within this long holds up no reload: with many accounts there is
/// always one.
const BRIEF: Duration = Duration::from_secs(60);

pub async fn ensure_none_is_lifted(gateway: &Gateway, new: &Policy) -> anyhow::Result<()> {
    let (old, keys) = (gateway.policy(), &gateway.keys);
    for (name, scopes) in lasting(gateway).await {
        let Some((before, after)) = old.provider_in(&name).zip(new.provider_in(&name)) else {
            continue;
        };
        let is_lifted = new.lifts(&old, (before, after), keys);
        if let Some(scope) = scopes.iter().find(|scope| is_lifted(scope)) {
            bail!(
                "no call would have the scope {scope} of {name} any more, which would lift its \
                 pause. The policy comes into force when that pause ends or is resumed"
            );
        }
    }
    Ok(())
}

/// For those that the policy in force has no use for, as after a restart or without their provider.
pub async fn warn_of_lifted(gateway: &Gateway) {
    let policy = gateway.policy();
    for (provider, scopes) in lasting(gateway).await {
        let is_heeded =
            policy.provider_in(&provider).map(|known| policy.heeds(known, &gateway.keys));
        for scope in scopes
            .iter()
            .filter(|scope| is_heeded.as_ref().is_none_or(|is_heeded| !is_heeded(scope)))
        {
            tracing::warn!(%provider, %scope, "a pause stops no call: the policy has no such scope");
        }
    }
}

/// By provider.
async fn lasting(gateway: &Gateway) -> BTreeMap<Partition, BTreeSet<Scope>> {
    let (store, mut paused) = (gateway.admission.store(), BTreeMap::<_, BTreeSet<_>>::new());
    // A store that is away must not hold up the policy.
    let (gates, now) = (store.gates().await.unwrap_or_default(), store.now());
    for (provider, scope, _) in gates.into_iter().filter(|(_, _, gate)| lasts(gate, now)) {
        paused.entry(provider).or_default().insert(scope);
    }
    paused
}

fn lasts(gate: &PauseState, now: Time) -> bool {
    gate.operator.as_ref().is_some_and(|pause| now < pause.until)
        || gate.pause.as_ref().is_some_and(|pause| pause.held || now + BRIEF < pause.until)
}
