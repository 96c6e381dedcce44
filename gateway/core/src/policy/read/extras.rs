//! A preset's `extras`: hosts, values, routes and limits that give way to the policy's own.
//!
//! A policy must keep its meaning when its preset grows. So whatever a preset gains goes under
//! `extras`, and is left out wherever the policy has something of its own in that place.

use super::node::{Content, Node};
use super::preset_limits::kind;
use crate::policy::hosts::HostPattern;
use crate::policy::routes::RoutePattern;

/// The values and routes that `extras` define, by whether each was added.
#[derive(Default)]
pub struct ExtraNames {
    added: Vec<String>,
    left_out: Vec<String>,
}

/// Moves the preset's `extras` among its other keys. `taken` are the hosts that the policy names.
pub fn add(preset: &mut Node, own: &Node, taken: &[HostPattern]) {
    let Some(extras) = preset.remove("extras") else { return };
    let section = |key| extras.get(key).map_or(&[][..], Node::entries);
    if own.get("hosts").or(own.get("base_url")).is_none() {
        let is_free = |host: &&Node| {
            let host = host.text().and_then(HostPattern::parse);
            host.is_some_and(|host| !taken.iter().any(|other| other.includes(&host)))
        };
        let hosts = extras.get("hosts").map_or(&[][..], Node::items);
        extend(preset, "hosts", hosts.iter().filter(is_free));
    }

    let mut names = ExtraNames::default();
    let own_patterns = patterns_of(own);
    for (name, value) in section("values") {
        let is_captured = own_patterns.iter().flat_map(RoutePattern::captures).any(|it| it == name);
        let is_free = !is_captured && !has(own, "values", name);
        names.note(name, is_free);
        if is_free {
            *preset.entry("values").entry(name) = value.clone();
        }
    }
    for (name, route) in section("routes") {
        add_route(preset, own, &own_patterns, (name, route), &mut names);
    }
    for (name, limit) in section("limits") {
        let own = own.get("limits").and_then(|limits| limits.get(name));
        // An amount with no window changes the preset's limit, and cannot be one of the policy's own.
        let is_whole = |own: &Node| {
            own.is_set("per") || own.is_set("concurrency") || has(preset, "limits", name)
        };
        let is_replaced = own.is_some_and(|own| kind(own).is_some() && is_whole(own));
        if !is_replaced && !mentions(limit, &names.left_out) {
            let known = preset.entry("limits").entry(name);
            limit.entries().iter().for_each(|(key, node)| *known.entry(key) = node.clone());
        }
    }

    // A rule that pauses by an extra value comes before a plainer one, which then takes its place.
    let has_own_pause = has(own, "throttle", "pause");
    let is_kept = |rule: &&Node| {
        !(mentions(rule, &names.left_out) || (has_own_pause && mentions(rule, &names.added)))
    };
    if let Some(rules) = preset.get_mut("throttle").and_then(|it| it.get_mut("rules")) {
        rules.value = Content::List(rules.items().iter().filter(is_kept).cloned().collect());
    }
}

/// The hosts that a provider's keys name.
pub fn hosts_of(provider: &Node) -> impl Iterator<Item = HostPattern> {
    let listed = provider.get("hosts").into_iter().flat_map(Node::items).filter_map(Node::text);
    let url = provider.get("base_url").and_then(Node::text);
    let base = url.and_then(|url| url.split('/').nth(2));
    listed.chain(base).filter_map(|host| HostPattern::parse(host.trim()))
}

/// Leaves out each pattern that would take a call from a route of the policy's own.
fn add_route(
    preset: &mut Node,
    own: &Node,
    own_patterns: &[RoutePattern],
    (name, route): (&str, &Node),
    names: &mut ExtraNames,
) {
    let is_free = |text: &&Node| {
        let pattern = text.text().and_then(|text| RoutePattern::parse(text).ok());
        pattern.is_some_and(|new| own_patterns.iter().all(|own| !new.takes_calls_from(own)))
    };
    let patterns = route.get("match").map_or(&[][..], Node::items).iter().filter(is_free);
    if !has(preset, "routes", name) {
        let is_replaced = own.get("routes").and_then(|it| it.get(name)?.get("match")).is_some();
        let is_added = patterns.clone().next().is_some() && !is_replaced;
        names.note(name, is_added);
        if !is_added {
            return;
        }
        *preset.entry("routes").entry(name) = route.clone();
        preset.entry("routes").entry(name).remove("match");
    }
    extend(preset.entry("routes").entry(name), "match", patterns);
}

impl ExtraNames {
    fn note(&mut self, name: &str, is_added: bool) {
        (if is_added { &mut self.added } else { &mut self.left_out }).push(name.into());
    }
}

fn patterns_of(provider: &Node) -> Vec<RoutePattern> {
    let routes = provider.get("routes").into_iter().flat_map(Node::entries);
    let texts = routes.filter_map(|(_, route)| route.get("match")).flat_map(Node::items);
    texts.filter_map(|text| RoutePattern::parse(text.text()?.trim()).ok()).collect()
}

/// Whether a limit or a rule refers to one of `names`.
fn mentions(owner: &Node, names: &[String]) -> bool {
    let routes = owner.get("routes").into_iter().flat_map(Node::items).filter_map(Node::text);
    scope_names(owner).chain(routes).any(|name| names.iter().any(|it| it == name))
}

/// The scope names that a limit or a rule uses.
pub fn scope_names(owner: &Node) -> impl Iterator<Item = &str> {
    let lists = ["by", "pause"].into_iter().filter_map(|key| owner.get(key)).flat_map(Node::items);
    let only = owner.get("only").into_iter().flat_map(Node::entries);
    lists.filter_map(Node::text).chain(only.map(|(name, _)| name.as_str()))
}

fn has(provider: &Node, section: &str, name: &str) -> bool {
    provider.get(section).is_some_and(|section| section.is_set(name))
}

fn extend<'a>(owner: &mut Node, key: &str, more: impl Iterator<Item = &'a Node>) {
    let mut items = owner.get(key).map_or(&[][..], Node::items).to_vec();
    items.extend(more.cloned());
    if !items.is_empty() {
        owner.entry(key).value = Content::List(items);
    }
}
