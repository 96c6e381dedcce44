//! Checks the top-level `limits`, and gives each provider those that cover it.

use std::collections::HashSet;

use compact_str::format_compact;

use super::common::{each, known, non_empty};
use super::limit;
use super::scopes::ScopeBuilder;
use crate::model::{Name, Unit};
use crate::policy::Provider;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::limits::ScopedLimit;
use crate::policy::prices::USD;
use crate::policy::raw;
use crate::policy::scopes::Reader;

/// Takes the top-level limits out of `raw`, as the keys of a provider that has nothing else. A limit whose
/// name a provider also has gets `all.` before it, since headers and refusals list both kinds together.
pub fn take(raw: &mut raw::Policy) -> Checked<raw::Provider> {
    let mut limits = raw::Named::new();
    for (name, mut limit) in std::mem::take(&mut raw.limits) {
        limit.providers = Some(covered(&limit, raw).at(&name).at("limits")?.into());
        limit.stored_as = Some(name.as_str().into());
        let is_taken = raw.providers.values().any(|provider| provider.limits.contains_key(&name));
        limits.insert(if is_taken { format!("all.{name}") } else { name }, limit);
    }
    Ok(raw::Provider { limits, ..raw::Provider::default() })
}

fn covered(limit: &raw::Limit, raw: &raw::Policy) -> Checked<Vec<raw::Text>> {
    let stated =
        "this limit is your own, so no provider states it; type its amount, with no `observe`";
    ensure(limit.observe.is_none(), stated).at("observe")?;
    let unit =
        limit.unit.as_ref().map_or(Ok(Unit::Requests), |it| limit::unit(&it.0)).at("unit")?;
    let prices_unit = |provider: &raw::Provider| {
        let mut costs = provider
            .routes
            .values()
            .flat_map(|route| route.cost.keys())
            .chain(provider.cost.keys());
        !matches!(unit, Unit::Named(_))
            || (unit.name() == USD && provider.prices.is_some())
            || costs.any(|it| it.eq_ignore_ascii_case(unit.name()))
    };
    let unpriced = |whose: &str| {
        Mistake::new(format!("{whose} `cost` in `{}`, or `prices` for usd", unit.name()))
    };
    let names = match non_empty(&limit.providers).at("providers")? {
        None => raw
            .providers
            .iter()
            .filter(|(_, it)| prices_unit(it))
            .map(|(name, _)| name.into())
            .collect(),
        Some(names) => each(names, |name| {
            let name = known("provider", &name.0, &raw.providers)?;
            prices_unit(&raw.providers[name.as_str()])
                .then_some(name)
                .ok_or_else(|| unpriced("this provider has no"))
        })
        .at("providers")?,
    };
    if names.is_empty() && matches!(unit, Unit::Named(_)) {
        return Err(unpriced("no provider has a").at("unit"));
    }
    let routes: HashSet<_> = names
        .iter()
        .flat_map(|name: &Name| raw.providers[name.as_str()].routes.keys().map(String::as_str))
        .collect();
    for (key, listed) in [
        ("routes", limit.routes.as_deref().unwrap_or_default()),
        ("except_routes", &limit.except_routes),
    ] {
        if let Some(unknown) = listed.iter().find(|name| !routes.contains(name.0.as_str())) {
            return Err(Mistake::unknown("route", &unknown.0, routes).at(key));
        }
    }
    Ok(names.into_iter().map(raw::Text).collect())
}

/// The limits of `shared` that cover `provider`, reading that provider's dimensions.
pub fn covering(
    provider: &str,
    (shared, raw): (&Provider, &raw::Provider),
    scopes: &mut ScopeBuilder<'_>,
) -> Vec<ScopedLimit> {
    let covers = |limit: &raw::Limit| {
        limit.providers.iter().flat_map(|it| it.iter()).any(|name| name.0 == provider)
    };
    let limits =
        shared.scoped_limits.iter().zip(raw.limits.values()).filter(|(_, raw)| covers(raw));
    let mut limits: Vec<_> = limits.map(|(limit, _)| limit.clone()).collect();
    for limit in &mut limits {
        let mut move_to = |index: &mut usize, values: &mut dyn Iterator<Item = Name>| {
            *index = scopes.shared_dimension(&shared.dimensions[*index].name, provider);
            // A value may well be another provider's. One that is this provider's must now be shown.
            values.for_each(|value| drop(scopes.wanted(*index, &value)));
        };
        limit.by.0.iter_mut().for_each(|(_, index)| move_to(index, &mut [].into_iter()));
        for (index, wanted) in &mut limit.only {
            move_to(index, &mut wanted.iter().map(|it| it.text.clone()));
        }
        for ((_, index), wanted) in limit.wildcards.iter_mut().flat_map(|(selector, _)| selector) {
            move_to(index, &mut [wanted.text.clone()].into_iter());
        }
        for (names, variants) in &mut limit.variants {
            for (name, index) in &mut names.0 {
                let values =
                    variants.keys().flat_map(|scope| scope.pairs().filter(|(own, _)| own == name));
                move_to(index, &mut values.map(|(_, value)| value.into()));
            }
        }
    }
    limits
}

/// Refuses a scope name that no provider has, and a provider, account or route that none is.
pub fn check_names<'a>(
    shared: &Provider,
    providers: impl Iterator<Item = &'a Provider> + Clone,
) -> Checked<()> {
    for dimension in &shared.dimensions {
        let (name, hidden) = (&dimension.name, format_compact!("*{}", dimension.name));
        let own = providers.clone().filter_map(|it| it.dimension(&hidden).or(it.dimension(name)));
        let own = || {
            own.clone().filter(|it| name == "provider" || !matches!(it.reader, Reader::Constant(_)))
        };
        if own().next().is_none() && providers.clone().next().is_some() {
            let known = providers
                .clone()
                .flat_map(|it| &it.dimensions)
                .map(|it| it.name.as_str())
                .filter(|it| !it.starts_with('*'));
            return Err(Mistake::unknown(
                "scope name",
                name,
                known.chain(["provider", "caller", "group"]),
            ));
        }
        if matches!(name.as_str(), "provider" | "route" | "account") {
            let is_open = own().any(|it| it.accounts().is_some_and(|accounts| accounts.show));
            let is_known = |value: &&Name| {
                is_open
                    || ["none", "default"].contains(&value.as_str())
                    || own().any(|it| it.listed.contains(*value))
            };
            if let Some(unknown) = dimension.listed.iter().find(|it| !is_known(it)) {
                return Err(Mistake::unknown(
                    name,
                    unknown,
                    own().flat_map(|it| &it.listed).map(Name::as_str),
                ));
            }
        }
    }
    Ok(())
}
