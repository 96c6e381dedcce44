//! Finds and clears the counts that providers have stated, for when one is out of date.

use outpace_core::budget::Meter;
use outpace_core::model::{Amount, ClockReading, Kind, Limit, Name, Scope};
use outpace_core::policy::{ANY, Policy, Provider};
use outpace_store::StoreResult;

use super::api::LimitAndScopes;
use crate::proxy::Gateway;

/// A budget for which the provider has stated a count.
pub struct Count {
    pub limit: Name,
    pub scope: Scope,
    /// It leaves next to nothing, and less than the gateway's own count does.
    pub is_spent: bool,
}

/// The counts of `within` and of every scope inside it, in order of limit.
pub async fn find(
    gateway: &Gateway,
    provider: &Provider,
    within: &Scope,
) -> StoreResult<Vec<Count>> {
    let mut counts = Vec::new();
    for limit in provider.limits.iter().filter(|it| it.observe.is_some() || it.learns_pools()) {
        counts.extend(find_in_limit(gateway, provider, limit, within).await?);
    }
    Ok(counts)
}

/// `counts` must be in order of limit.
pub async fn clear(gateway: &Gateway, provider: &Provider, counts: &[Count]) -> StoreResult<()> {
    for counts in counts.chunk_by(|one, other| one.limit == other.limit) {
        let scopes: Vec<_> =
            counts.iter().map(|count| provider.stored_scope(&count.scope)).collect();
        let (partition, limit) = (&provider.partition, &provider.stored_limit(&counts[0].limit));
        gateway.admission.clear_provider_counts(partition, limit, &scopes).await?;
    }
    Ok(())
}

/// How many scopes each limit has among `counts`, which must be in order of limit.
pub fn by_limit(counts: &[Count]) -> Vec<LimitAndScopes> {
    let by_limit = counts.chunk_by(|one, other| one.limit == other.limit);
    by_limit
        .map(|all| LimitAndScopes { limit: all[0].limit.to_string(), scopes: all.len() })
        .collect()
}

/// Clears the counts of the budgets that have a higher amount than under `old`. An amount is usually
/// raised because more has been bought, which a count from before does not show.
pub async fn clear_where_raised(gateway: &Gateway, old: &Policy) -> StoreResult<()> {
    for provider in &gateway.policy().providers {
        let Some(before) = old.provider(&provider.name) else { continue };
        for limit in provider.limits.iter().filter(|limit| limit.observe.is_some()) {
            if amounts(provider, &limit.name) == amounts(before, &limit.name) {
                continue;
            }
            let mut counts = find_in_limit(gateway, provider, limit, &Scope::PROVIDER).await?;
            counts.retain(|Count { limit, scope, .. }| {
                let amount = |of: &Provider| of.limit_for(limit, scope).map(|it| it.capacity);
                amount(provider) > amount(before)
            });
            clear(gateway, provider, &counts).await?;
        }
    }
    Ok(())
}

/// The amounts of a limit and of its overrides, sorted.
fn amounts(provider: &Provider, name: &str) -> Vec<Amount> {
    let variants = provider.every_limit().filter(|limit| limit.name == name);
    let mut amounts: Vec<_> = variants.map(|limit| limit.capacity).collect();
    amounts.sort_unstable();
    amounts
}

async fn find_in_limit(
    gateway: &Gateway,
    provider: &Provider,
    declared: &Limit,
    within: &Scope,
) -> StoreResult<Vec<Count>> {
    let (store, name, mut counts) = (gateway.admission.store(), &declared.name, Vec::new());
    let mut visit = |scope: &Scope, meter: &Meter| {
        if !(meter.has_provider_count() && scope.is_within(within)) {
            return;
        }
        let learned = gateway.limit_for(provider, name, scope);
        let limit = learned.as_deref().unwrap_or(declared);
        let (mut meter, now) = (meter.clone(), gateway.clock.reading_at(store.now()));
        meter.advance(limit, now);
        if meter.has_provider_count() {
            let is_spent = is_spent(meter, limit, now);
            counts.push(Count { limit: name.clone(), scope: scope.clone(), is_spent });
        }
    };
    // Reading every meter is slow, and needless unless the limit's scopes have more names.
    let by = provider.unspent_scope(name, ANY);
    let has_more_names = by.pairs().count() > within.pairs().count() || declared.learns_pools();
    let has_narrower = *within != Scope::OVERFLOW && has_more_names;
    let only = (!has_narrower).then_some(std::slice::from_ref(within));
    gateway.meters(provider, name, only, &mut visit).await?;
    Ok(counts)
}

/// See [`Count::is_spent`]. Next to nothing is under one unit, or under a hundredth of the limit.
fn is_spent(mut meter: Meter, limit: &Limit, now: ClockReading) -> bool {
    let left = |meter: &Meter| {
        let reading = meter.reading(limit, now);
        let ours = limit.capacity - reading.used;
        let theirs = reading.observed.filter(|_| !matches!(limit.kind, Kind::Bucket { .. }));
        theirs.map_or(ours, |(theirs, _)| theirs.min(ours))
    };
    let with_count = left(&meter);
    meter.clear_provider_count();
    with_count
        < left(&meter).min(Amount::ONE.max(Amount::from_micros(limit.capacity.micros() / 100)))
}
