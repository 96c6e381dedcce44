//! Fits a preset's limits to the policy's own keys for them, before the two are merged.
//!
//! A preset's amount is mostly `auto`. An amount that the policy types in its place is a ceiling, and
//! may be for another window than the provider's, so not all of the preset's keys still apply.

use super::node::{Content, Node};
use crate::model::Unit;
use crate::policy::error::{At, Checked, ensure};
use crate::policy::raw::{KINDS, span};

/// The keys of `observe` that are about the amount.
const AMOUNT_SOURCES: [&str; 4] = ["limit", "window", "refill", "pool"];

pub fn fit(preset: &mut Node, own: &Node) -> Checked<()> {
    let limits = preset.get_mut("limits").map(Node::entries_mut).unwrap_or_default();
    for (name, limit) in limits {
        let keys = own.get("limits").and_then(|limits| limits.get(name));
        keep_priced_unit(limit, keys, own);
        if let Some(keys) = keys {
            fit_limit(limit, keys).at(&*name).at("limits")?;
        }
    }
    Ok(())
}

pub fn kind(limit: &Node) -> Option<&'static str> {
    KINDS.into_iter().find(|kind| limit.is_set(kind))
}

/// Whether the limit is `auto` with no `start`.
pub fn is_open(limit: &Node) -> bool {
    is_auto(limit) && !limit.is_set("start")
}

fn fit_limit(limit: &mut Node, own: &Node) -> Checked<()> {
    let Some(old) = kind(limit) else { return Ok(()) };
    let new = kind(own).unwrap_or(old);
    let is_typed = kind(own).is_some() && !is_auto(own);
    let inherits_any_kind = is_open(limit) || (is_auto(limit) && is_auto(own));
    if new != old && !inherits_any_kind {
        *limit = Node::default();
        return Ok(());
    }
    if !is_auto(limit) {
        return Ok(());
    }
    if new != old {
        limit.remove(old);
        limit.remove("refill");
        stop_observing(limit, if new == "rate" { &["refill"] } else { &["refill", "window"] });
    }
    if is_auto(own) {
        return Ok(());
    }
    // Beside `pool`, the policy's `when` would not shut other replies out.
    if own.get("observe").is_some_and(|observe| observe.is_set("when")) {
        stop_observing(limit, &["pool"]);
    }
    let has_other_window = has_other_window(limit, own);
    if !is_typed {
        let is_unobserved = own.get("observe").is_some_and(Node::is_null);
        let keeps_amount = own.is_set("per") || own.is_set("refill") || is_unobserved;
        if !keeps_amount || !limit.is_set("start") || own.get("start").is_some() {
            let cause =
                "the provider states its amount for another window, so give one of your own";
            return ensure(!has_other_window, cause).at("per");
        }
    }
    if let (Some(start), Some(amount)) = (limit.remove("start"), limit.get_mut(old)) {
        *amount = start;
    }
    // A typed amount covers all the limit's calls, so they are not divided into pools. Then only
    // `when` can tell that a stated amount is this limit's.
    let observes = |key| limit.get("observe").is_some_and(|observe| observe.is_set(key));
    let is_ambiguous = observes("pool") && !observes("when");
    stop_observing(
        limit,
        if has_other_window || is_ambiguous { &AMOUNT_SOURCES } else { &["pool"] },
    );
    Ok(())
}

/// Counts a limit in `tokens`, not `limiter_tokens`, where the policy has priced `tokens` for it or
/// has made it a budget of its own.
fn keep_priced_unit(limit: &mut Node, keys: Option<&Node>, provider: &Node) {
    let Some(unit) = limit.get("unit").and_then(Node::text) else { return };
    let Some(real) = Unit::used_for(unit) else { return };
    let children = |key| provider.get(key).map_or(&[][..], Node::entries).iter().map(|(_, it)| it);
    let prices = |unit| {
        let mut owners = children("routes").chain([provider]);
        owners.any(|owner| owner.get("cost").is_some_and(|costs| costs.get(unit).is_some()))
    };
    let counts = |limit: &Node| {
        limit.get("unit").and_then(Node::text).is_some_and(|it| it.eq_ignore_ascii_case(real))
    };
    let typed = keys.filter(|keys| kind(keys).is_some() && !is_auto(keys));
    let is_priced = prices(real) && (typed.is_some() || !children("limits").any(counts));
    let is_budget = typed.is_some_and(|it| has_other_window(limit, it) || it.is_set("own_budget"));
    if (is_priced || is_budget) && !prices(unit) {
        let real = Content::Text(real.into());
        limit.get_mut("unit").into_iter().for_each(|unit| unit.value = real.clone());
    }
}

fn is_auto(limit: &Node) -> bool {
    let amount = kind(limit).and_then(|kind| limit.get(kind)?.text());
    amount.is_some_and(|amount| amount.trim().eq_ignore_ascii_case("auto"))
}

fn has_other_window(limit: &Node, own: &Node) -> bool {
    let per = |limit: &Node| Some(span(limit.get("per")?.text()?.trim()));
    per(own).is_some_and(|own| Some(own) != per(limit))
}

fn stop_observing(limit: &mut Node, keys: &[&str]) {
    if let Some(observe) = limit.get_mut("observe") {
        observe.retain(|key, _| !keys.contains(&key));
    }
}
