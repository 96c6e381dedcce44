//! The limits sheet that `check` prints: every limit, whose it is, and when it was last reviewed.

use jiff::ToSpan;
use jiff::civil::Date;
use serde_json::{Value, json};

use super::table::{self, Cell, Table, Tone};
use outpace_core::model::{Kind, Limit, Period, Scope};
use outpace_core::policy::{Policy, Provider, SheetEntry};

pub fn stale_reviews(policy: &Policy, today: Date) -> impl Iterator<Item = String> {
    policy.providers.iter().filter(move |provider| is_stale(provider, today)).map(|provider| {
        let (name, date) = (&provider.name, provider.docs.reviewed.unwrap_or_default());
        format!(
            "the limits of {name} were reviewed on {date}, over a year ago; \
             compare them with the provider's, then set docs.reviewed"
        )
    })
}

pub fn text(policy: &Policy, today: Date) -> String {
    let sheets = policy.providers.iter().map(|provider| {
        let source = provider.docs.url.as_deref().unwrap_or("no source");
        let reviewed = match provider.docs.reviewed {
            Some(date) if is_stale(provider, today) => {
                Cell::new(format!("reviewed {date}")).tone(Tone::Warning)
            }
            Some(date) => Cell::new(format!("reviewed {date}")),
            None => Cell::new("no review date"),
        };
        let name = Cell::new(&provider.name).tone(Tone::Strong);
        format!("{name} ({}, {reviewed})\n{}\n", Cell::new(source), limits(provider))
    });
    sheets.collect()
}

pub fn json(policy: &Policy) -> Value {
    let entries = policy.providers.iter().flat_map(|provider| {
        provider.sheet().map(move |entry| {
            let variants = entry.variants.iter().map(|(scope, limit)| {
                let mut variant = limit_json(limit);
                variant["scope"] = json!(scope);
                variant
            });
            let mut row = limit_json(&entry.limit);
            row["overrides"] = variants.collect();
            row["provider"] = json!(provider.name);
            row["by"] = json!(entry.by);
            row["routes"] = json!((!entry.general).then_some(&entry.routes));
            row["except_routes"] = json!(entry.general.then_some(&entry.routes));
            row["source"] = json!(provider.docs.url);
            row["reviewed"] = json!(provider.docs.reviewed);
            row
        })
    });
    entries.collect()
}

pub fn limit_json(limit: &Limit) -> Value {
    let kind = match limit.kind {
        Kind::Rate { .. } => "rate",
        Kind::Bucket { .. } => "bucket",
        Kind::Quota(_) => "quota",
        Kind::Concurrency => "concurrency",
    };
    json!({
        "limit": limit.name,
        "kind": kind,
        "capacity": limit.capacity.as_f64(),
        "unit": limit.unit.name(),
        "window_seconds": limit.window().map(|window| window.as_secs_f64()),
        "reset": reset(limit),
        "own_budget": limit.own_budget,
        "enforce": limit.enforce,
    })
}

/// As in `12,000 points a day`.
pub fn allowance(limit: &Limit) -> String {
    format!("{} {} {}", table::amount(limit.capacity.as_f64()), limit.unit.name(), window(limit))
}

pub fn scope(scope: &Scope) -> &str {
    if *scope == Scope::PROVIDER { "provider" } else { scope.as_str() }
}

pub fn window(limit: &Limit) -> String {
    match &limit.kind {
        Kind::Rate { window, .. } => format!("in {}", table::duration(*window)),
        Kind::Bucket { .. } => {
            format!("in {}", table::duration(limit.window().unwrap_or_default()))
        }
        Kind::Quota(calendar) if calendar.period == Period::Hour => "an hour".into(),
        Kind::Quota(calendar) => format!("a {}", calendar.period.name()),
        Kind::Concurrency => "at once".into(),
    }
}

fn reset(limit: &Limit) -> String {
    match &limit.kind {
        Kind::Rate { spread: false, .. } => "sliding".into(),
        Kind::Rate { spread: true, .. } => "sliding, spread".into(),
        Kind::Bucket { refill, per } => {
            format!("refills {} in {}", table::amount(refill.as_f64()), table::duration(*per))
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

fn limits(provider: &Provider) -> Table {
    if provider.limits.is_empty() {
        let mut none = Table::plain();
        none.row([Cell::new("no limits")]);
        return none;
    }
    let mut table =
        Table::new(["LIMIT", "AMOUNT", "UNIT", "WINDOW", "RESET", "SCOPE", "ROUTES", "WHOSE"]);
    for entry in provider.sheet() {
        let by = if entry.by.is_empty() { "provider".into() } else { entry.by.join(", ") };
        let variants = entry.variants.iter().map(|(scope, limit)| (scope.to_string(), limit));
        for (scope, limit) in [(by, &entry.limit)].into_iter().chain(variants) {
            let whose = if limit.own_budget { "ours" } else { "provider's" };
            table.row([
                Cell::new(&limit.name),
                Cell::number(table::amount(limit.capacity.as_f64())),
                Cell::new(limit.unit.name()),
                Cell::new(window(limit)),
                Cell::new(reset(limit)),
                Cell::new(scope),
                Cell::new(routes(&entry)),
                Cell::new(format!("{whose}{}", if limit.enforce { "" } else { ", not enforced" })),
            ]);
        }
    }
    table
}

fn routes(entry: &SheetEntry) -> String {
    let names = entry.routes.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    match (entry.general, entry.routes.is_empty()) {
        (true, true) => "all".into(),
        (true, false) => format!("all but {names}"),
        (false, true) => "none".into(),
        (false, false) => names,
    }
}

fn is_stale(provider: &Provider, today: Date) -> bool {
    provider.docs.reviewed.is_some_and(|date| date.saturating_add(1.year()) < today)
}
