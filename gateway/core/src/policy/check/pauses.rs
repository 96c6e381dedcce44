//! Warns of a throttle that would pause more calls than share the limit it is about.

use crate::model::{Name, Outcome, Rule, WaitSource};
use crate::policy::Provider;
use crate::policy::error::{At, Mistake};
use crate::policy::limits::ScopedLimit;

pub fn wider_than_their_limits(provider: &Provider) -> Vec<Mistake> {
    let throttling = &provider.throttling;
    let pausing = throttling.rules.iter().filter(|rule| rule.outcome != Outcome::Ignore);
    let mut causes = Vec::from_iter(too_wide(provider, None, &throttling.pause));
    causes.extend(pausing.filter_map(|rule| too_wide(provider, Some(rule), rule.pause.as_ref()?)));
    causes.dedup();
    causes.into_iter().map(|cause| Mistake::new(cause).at("throttle")).collect()
}

/// Without `rule`, `pause` is the provider's default.
fn too_wide(provider: &Provider, rule: Option<&Rule>, pause: &[Name]) -> Option<String> {
    let is_providers =
        |it: &&ScopedLimit| !it.declared.limit.own_budget && !it.declared.limit.is_added_and_open();
    let limits: Vec<_> = provider.scoped_limits.iter().filter(is_providers).collect();
    let is_by = |limit: &ScopedLimit, name: &str| limit.by.0.iter().any(|(it, _)| it == name);
    let has_accounts =
        provider.dimensions.first()?.locations().is_some_and(|it| !it.list.is_empty());
    // A provider knows nothing of our callers, so it cannot throttle one of them alone.
    let divides = |name: &&Name| match name.as_str() {
        "account" => has_accounts && !pause.contains(name),
        "caller" | "group" => false,
        _ => !pause.contains(name),
    };
    let named =
        limits.iter().find(|it| rule.is_some_and(|rule| is_about(rule, &it.declared.limit.name)));
    let (limit, lacking) = match named {
        Some(limit) => (limit, limit.by.0.iter().map(|(name, _)| name).find(divides)?),
        // The limits tell customers apart by something else than the account that is paused.
        None if pause.contains(&"account".into())
            && !limits.iter().any(|it| is_by(it, "account")) =>
        {
            let mut names = limits.first()?.by.0.iter().map(|(name, _)| name).filter(divides);
            let shared = names.find(|name| limits.iter().all(|limit| is_by(limit, name)));
            (limits.first()?, shared.filter(|_| !has_accounts)?)
        }
        None => return None,
    };
    let (who, remedy) = match rule {
        Some(rule) => (
            format!("the rule `{}`", rule.name),
            "its `pause`, or for a preset's rule write one of your own",
        ),
        None => ("a throttle".into(), "`throttle.pause`"),
    };
    Some(format!(
        "{who} pauses [{}], which is wider than the limit `{}`: it stops every `{lacking}`; add that to {remedy}",
        pause.join(", "),
        limit.declared.limit.name,
    ))
}

fn is_about(rule: &Rule, limit: &Name) -> bool {
    rule.name == limit
        || rule.wait.iter().any(|it| matches!(it, WaitSource::Reset(name) if name == limit))
}
