//! How commands describe a limit, a scope and a breaker.

use outpace_core::breaker::{BreakerRule, Trigger};
use outpace_core::model::Partition;
use outpace_core::model::{BudgetKey, Kind, Limit, Period, Scope};
use serde_json::{Value, json};

use super::numbers::{amount, counted, duration};
use crate::admin::api::LimitKind;

/// What `check` and `explain` say of a provider under `mode: watch`.
pub const ONLY_WATCHED: &str =
    "only watched: calls are counted, but no limit or pause holds them back";

pub fn limit_json(limit: &Limit) -> Value {
    json!({
        "limit": limit.name,
        "kind": LimitKind::of(limit),
        "capacity": limit.capacity.as_f64(),
        "origin": limit.origin,
        "unit": limit.unit.name(),
        "window_seconds": limit.window().map(|window| window.as_secs_f64()),
        "reset": reset_text(limit),
        "own_budget": limit.own_budget,
        "enforce": limit.enforce,
    })
}

/// What a limit allows, as in `12,000 points a day`.
pub fn allowance(limit: &Limit) -> String {
    if limit.is_open() {
        return format!("{}, amount not yet known", limit.unit.name());
    }
    format!("{} {}", counted(limit.capacity.as_f64(), limit.unit.name()), window_text(limit))
}

/// A figure that follows from the limit's amount, or a dash if that is not known.
pub fn amount_under(limit: &Limit, figure: f64) -> String {
    if limit.is_open() { "-".into() } else { amount(figure) }
}

/// Goes after a limit's name or amount. It is empty for an enforced limit.
pub fn enforcement_note(enforce: bool) -> &'static str {
    if enforce { "" } else { " (not enforced)" }
}

/// As in `crm/daily (account=acme)`.
pub fn budget_name(key: &BudgetKey) -> String {
    format!(
        "{}/{} ({})",
        owner_name(key),
        key.limit.trim_start_matches('*'),
        scope_name(&key.scope)
    )
}

/// The budget's provider, or a star for a top-level limit.
pub fn owner_name(key: &BudgetKey) -> &str {
    if key.partition == Partition::SHARED {
        Partition::SHARED_OWNER
    } else {
        key.partition.as_str()
    }
}

pub fn scope_name(scope: &Scope) -> &str {
    if *scope == Scope::PROVIDER { "provider" } else { scope.as_str() }
}

pub fn window_text(limit: &Limit) -> String {
    match &limit.kind {
        _ if limit.is_added_and_open() => "-".into(),
        Kind::Rate { .. } | Kind::Bucket { .. } => {
            format!("in {}", duration(limit.window().unwrap_or_default()))
        }
        Kind::Quota(calendar) if calendar.period == Period::Hour => "an hour".into(),
        Kind::Quota(calendar) => format!("a {}", calendar.period.name()),
        Kind::Concurrency => "at once".into(),
    }
}

pub fn reset_text(limit: &Limit) -> String {
    match limit.auto.as_ref().filter(|_| limit.is_open()).map_or(&limit.kind, |auto| &auto.kind) {
        _ if limit.is_added_and_open() => "as it is found".into(),
        Kind::Bucket { .. } if limit.is_open() => "refills".into(),
        Kind::Rate { spread: false, .. } => "sliding".into(),
        Kind::Rate { spread: true, .. } => "sliding, spread".into(),
        Kind::Bucket { refill, per } => {
            format!("refills {} in {}", amount(refill.as_f64()), duration(*per))
        }
        Kind::Quota(calendar) => {
            let zone = calendar.zone.iana_name().unwrap_or("UTC");
            match calendar.period {
                Period::Minute | Period::Hour => format!("on the {}", calendar.period.name()),
                Period::Day => format!("00:00 {zone}"),
                Period::Week(day) => format!("{day:?} 00:00 {zone}"),
                Period::Month(day) => format!("day {day}, 00:00 {zone}"),
            }
        }
        Kind::Concurrency => "as calls end".into(),
    }
}

/// Such as `after 5 failures in a row (connect, timeout, 5xx)`.
pub fn breaker_text(rule: &BreakerRule) -> String {
    let failures = if rule.after == 1 { "failure" } else { "failures in a row" };
    format!("after {} {failures} ({})", rule.after, trigger_names(rule).join(", "))
}

pub fn breaker_json(rule: &BreakerRule) -> Value {
    json!({ "after": rule.after, "on": trigger_names(rule) })
}

fn trigger_names(rule: &BreakerRule) -> Vec<String> {
    let names = rule.on.iter().map(|trigger| match trigger {
        Trigger::Connect => "connect".into(),
        Trigger::Timeout => "timeout".into(),
        Trigger::Statuses(range) => match (*range.start(), *range.end()) {
            (500, 599) => "5xx".into(),
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        },
    });
    names.collect()
}
