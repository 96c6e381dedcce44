//! Checks callers' `allow`.

use std::collections::HashMap;

use super::common::{each, known};
use super::scopes::ScopeBuilder;
use crate::model::{Name, Pattern};
use crate::policy::allow::Allowed;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw;
use crate::policy::routes::{RoutePattern, RouteTree};

pub fn providers_are_known(raw: &raw::Policy) -> Checked<()> {
    for (name, caller) in &raw.callers {
        for provider in caller.allow.iter().flat_map(raw::Named::keys) {
            known("provider", provider, &raw.providers)
                .at(provider)
                .at("allow")
                .at(name)
                .at("callers")?;
        }
    }
    Ok(())
}

/// What each caller may call at one provider. A mistake's path starts at the top of the policy.
pub fn at_provider(
    provider: &str,
    callers: &raw::Named<raw::Caller>,
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<HashMap<Name, Allowed>> {
    let mut all = HashMap::new();
    for (name, caller) in callers {
        let Some(rules) = caller.allow.as_ref().and_then(|allow| allow.get(provider)) else {
            continue;
        };
        let mut allowed = Allowed::default();
        for (key, texts) in rules {
            add_rule(&mut allowed, key, texts, scopes)
                .at(key)
                .at(provider)
                .at("allow")
                .at(name)
                .at("callers")?;
        }
        all.insert(name.into(), allowed);
    }
    Ok(all)
}

fn add_rule(
    allowed: &mut Allowed,
    key: &str,
    texts: &[raw::Text],
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<()> {
    ensure(!texts.is_empty(), "the list is empty; to allow nothing, leave the provider out")?;
    if !key.eq_ignore_ascii_case("match") {
        let patterns = texts.iter().map(|text| Pattern::with_case(&text.0)).collect();
        allowed.values.push((scopes.dimension(key)?, patterns));
        return Ok(());
    }
    let tree = allowed.patterns.insert(RouteTree::default());
    each(texts, |raw::Text(text)| {
        let pattern =
            RoutePattern::parse(text).map_err(|why| Mistake::new(format!("`{text}`: {why}")))?;
        tree.insert(&pattern, 0).map_err(|_| {
            Mistake::new("an earlier pattern has the same path and method; remove one of them")
        })
    })
    .map(drop)
}
