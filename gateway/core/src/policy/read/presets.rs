//! Merges each provider's own keys into its preset. A node without a line came from the preset.

use std::collections::HashMap;

use super::node::{Content, Node};
use super::preset_limits::{self, is_open, kind};
use super::{extras, yaml};
use crate::policy::error::{At, Checked, Mistake};
use crate::policy::hosts::HostPattern;
use crate::policy::names::SCOPE_NAMES;

/// Each preset's name and YAML text.
pub type Presets<'a> = &'a [(&'a str, &'a str)];

pub const BUILT_IN: Presets<'static> = include!(concat!(env!("OUT_DIR"), "/presets.rs"));

pub fn merge(policy: &mut Node, presets: Presets<'_>) -> Checked<()> {
    let mut parsed = HashMap::new();
    let own_hosts: Vec<_> =
        entries_of(policy, "providers").iter().flat_map(|(_, it)| extras::hosts_of(it)).collect();
    let shared_limits = policy.get("limits").cloned().unwrap_or_default();
    for (name, provider) in entries_of(policy, "providers") {
        let Some(wanted) = provider.get("preset").and_then(Node::text) else { continue };
        if !parsed.contains_key(wanted) {
            let preset = parse(wanted, presets).at("preset").at(&name).at("providers")?;
            parsed.insert(wanted.to_owned(), preset);
        }
        let preset = parsed[wanted].clone();
        *provider =
            merge_provider(preset, provider.clone(), &own_hosts).at(&name).at("providers")?;
        drop_dangling_references(provider, (name, &shared_limits));
    }
    Ok(())
}

pub fn preset_text<'a>(wanted: &str, presets: Presets<'a>) -> Checked<&'a str> {
    let letters = |name: &str| name.replace(['-', '_', ' '], "").to_lowercase();
    let found = presets.iter().find(|(name, _)| letters(name) == letters(wanted.trim()));
    let unknown = || Mistake::unknown("preset", wanted, presets.iter().map(|(name, _)| *name));
    Ok(found.ok_or_else(unknown)?.1)
}

/// A built-in preset with all its extras.
pub fn whole_preset(name: &str) -> Option<Node> {
    let mut preset = parse(name, BUILT_IN).ok()?;
    extras::add(&mut preset, &Node::default(), &[]);
    Some(preset)
}

fn parse(wanted: &str, presets: Presets<'_>) -> Checked<Node> {
    let mut preset = yaml::parse(preset_text(wanted, presets)?)
        .map_err(|mistake| Mistake::new(format!("the preset is broken: {mistake}")))?;
    forget_lines(&mut preset);
    Ok(preset)
}

fn forget_lines(node: &mut Node) {
    node.line = None;
    match &mut node.value {
        Content::List(items) => items.iter_mut().for_each(forget_lines),
        Content::Map(entries) => entries.iter_mut().for_each(|(_, child)| forget_lines(child)),
        Content::Null | Content::Text(_) => {}
    }
}

fn merge_provider(mut preset: Node, mut own: Node, own_hosts: &[HostPattern]) -> Checked<Node> {
    own.remove("preset");
    let extra_limits =
        preset.get("extras").and_then(|it| it.get("limits")).cloned().unwrap_or_default();
    extras::add(&mut preset, &own, own_hosts);
    if own.get("hosts").is_some() {
        preset.remove("base_url");
    } else if own.is_set("base_url") && own.is_set("credential") {
        // A credential for another base URL, such as one tenant's, must not go to the preset's hosts.
        preset.remove("hosts");
    }
    for section in ["limits", "routes"] {
        check_removals(preset.get(section), own.get(section)).at(section)?;
    }
    preset_limits::fit(&mut preset, &own)?;
    if let (Some(first), Some(then)) = (rules_of(&mut own), rules_of(&mut preset))
        && !first.is_null()
    {
        first.value = Content::List([first.items(), then.items()].concat());
    }
    merge_into(&mut preset, own);
    if let Some(mut limits) = preset.get("limits").cloned() {
        // A preset gives no amount for a limit that replies do not state and that depends on the
        // customer's plan. Such a limit is off until the policy gives one.
        let is_on = |name: &str, limit: &Node| {
            let is_optional = is_open(limit) || extra_limits.is_set(name);
            kind(limit).is_some() && !(is_optional && is_stranded(limit, &preset))
        };
        limits.retain(|name, limit| limit.line.is_some() || is_on(name, limit));
        preset
            .get_mut("limits")
            .into_iter()
            .for_each(|all| all.value = std::mem::take(&mut limits.value));
    }
    if !preset.is_set("account")
        && let Some(accounts) = preset.get_mut("accounts")
    {
        accounts.retain(|_, account| account.line.is_some());
    }

    Ok(preset)
}

/// Refuses a `null` that removes nothing from the preset, since its name is probably misspelt.
fn check_removals(preset: Option<&Node>, own: Option<&Node>) -> Checked<()> {
    for (name, node) in own.map_or(&[][..], Node::entries) {
        if node.is_null() && preset.and_then(|preset| preset.get(name)).is_none() {
            let known = preset.into_iter().flat_map(Node::entries).map(|(name, _)| name.as_str());
            return Err(Mistake::unknown("name to remove", name, known)).at(name);
        }
    }
    Ok(())
}

/// Merges maps key by key. A `null` removes a key, and any other value replaces the preset's.
fn merge_into(base: &mut Node, own: Node) {
    base.line = own.line;
    let entries = match (&base.value, own.value) {
        (Content::Map(_), Content::Map(entries)) => entries,
        (_, value) => return base.value = value,
    };
    // New keys are added last, so that each look-up goes through the preset's few keys only.
    let mut new = Vec::new();
    for (key, node) in entries {
        match base.get_mut(&key) {
            Some(_) if node.is_null() => drop(base.remove(&key)),
            Some(inherited) => merge_into(inherited, node),
            None => new.push((key, node)),
        }
    }
    if let Content::Map(entries) = &mut base.value {
        entries.extend(new);
    }
}

/// Removes the preset's costs, plans and waits that refer to a limit which is off, and its rules that
/// refer to a route or a value which is gone. They would otherwise be reported as the user's mistakes.
fn drop_dangling_references(provider: &mut Node, (name, shared_limits): (&str, &Node)) {
    let limits = provider.get("limits").cloned().unwrap_or_default();
    let counted = |unit: &str| {
        let covers = |limit: &Node| {
            limit
                .get("providers")
                .is_none_or(|all| all.items().iter().any(|it| it.text() == Some(name)))
        };
        let shared = shared_limits.entries().iter().filter(|(_, limit)| covers(limit));
        let mut units = limits
            .entries()
            .iter()
            .chain(shared)
            .filter_map(|(_, limit)| limit.get("unit")?.text());
        units.any(|known| known.eq_ignore_ascii_case(unit))
    };
    let drop_costs = |owner: &mut Node| {
        if let Some(costs) = owner.get_mut("cost") {
            costs.retain(|unit, cost| cost.line.is_some() || counted(unit));
        }
    };
    drop_costs(provider);
    entries_of(provider, "routes").iter_mut().for_each(|(_, route)| drop_costs(route));

    for (_, account) in entries_of(provider, "accounts") {
        if let Some(plans) = account.get_mut("limits") {
            plans.retain(|name, plan| plan.line.is_some() || limits.get(name).is_some());
        }
    }

    let is_kept = |rule: &&Node| rule.line.is_some() || !is_stranded(rule, provider);
    let rules =
        provider.get("throttle").and_then(|it| it.get("rules")).map_or(&[][..], Node::items);
    let kept: Vec<_> = rules.iter().filter(is_kept).cloned().collect();
    if let Some(rules) = rules_of(provider).filter(|rules| rules.items().len() > kept.len()) {
        rules.value = Content::List(kept);
    }
    let lost = |wait: &Node| {
        let limit = wait.get("reset").and_then(Node::text);
        wait.line.is_none() && limit.is_some_and(|name| limits.get(name).is_none())
    };
    for rule in rules_of(provider).into_iter().flat_map(Node::items_mut) {
        if let Some(waits) = rule.get_mut("wait") {
            let kept = waits.items().iter().filter(|wait| !lost(wait));
            waits.value = Content::List(kept.cloned().collect());
        }
    }
}

/// Whether the policy has removed a route, a value or a capture that a limit or a rule names.
fn is_stranded(owner: &Node, provider: &Node) -> bool {
    let mut routes = owner.get("routes").into_iter().flat_map(Node::items).filter_map(Node::text);
    let has = |section, name| provider.get(section).is_some_and(|it| it.is_set(name));
    let is_captured = |name: &str| {
        let routes = provider.get("routes").into_iter().flat_map(Node::entries);
        let patterns = routes.filter_map(|(_, route)| route.get("match")).flat_map(Node::items);
        patterns.filter_map(Node::text).any(|pattern| pattern.contains(&format!("{{{name}}}")))
    };
    routes.any(|name| !has("routes", name))
        || extras::scope_names(owner)
            .any(|it| !(SCOPE_NAMES.contains(&it) || has("values", it) || is_captured(it)))
}

fn entries_of<'a>(node: &'a mut Node, key: &str) -> &'a mut [(String, Node)] {
    node.get_mut(key).map(Node::entries_mut).unwrap_or_default()
}

fn rules_of(provider: &mut Node) -> Option<&mut Node> {
    provider.get_mut("throttle")?.get_mut("rules")
}
