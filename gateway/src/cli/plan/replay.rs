//! Shows a replay as text and as JSON.

use serde_json::{Value, json};

use crate::cli::output::{BAD, Cell, GOOD, Table, WARNING, amount, seconds};
use crate::planner::{CallerReplay, ImportedLog, Outcomes, Replay};

const MAX_ROWS: usize = 30;

/// Returns the table and the conclusion.
pub fn text(log: &ImportedLog, Replay { callers, waited, refused, .. }: &Replay) -> [String; 2] {
    let change = |shown: fn(&Outcomes) -> String| {
        move |row: &CallerReplay| format!("{} → {}", shown(&row.logged), shown(&row.replayed))
    };
    let table = Table::of(callers.iter().take(MAX_ROWS))
        .text("PROVIDER", |row| &row.provider)
        .text("ACCOUNT", |row| &row.account)
        .text("CALLER", |row| &row.caller)
        .number("CALLS", |row| amount(row.calls as f64))
        .number("WAITED", change(|it| amount(it.waited as f64)))
        .number("LONGEST WAIT", change(|it| seconds(it.longest_wait_seconds)))
        .number("REFUSED", change(|it| amount(it.refused as f64)))
        .text("REFUSED BY", refused_by);
    let mut table = format!("As logged → under this policy\n{}", table.render());
    if callers.len() > MAX_ROWS {
        table += &format!("and {} more, which --json lists\n", callers.len() - MAX_ROWS);
    }

    let left_out = log.left_out.iter().map(|(outcome, calls)| format!("{calls} {outcome}"));
    let left_out = match left_out.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => none,
        some => format!("Left out, since no limit decided them: {}.\n", Cell::new(some)),
    };
    let (unrefused, doubt) = match log.may_miss_limits {
        true => (
            WARNING,
            "Not every limit could be tried, so these counts may be wrong: see the warnings.\n",
        ),
        false => (GOOD, ""),
    };
    let style = if *refused == 0 { unrefused } else { BAD };
    let [all, waited, refused] =
        [log.calls.len() as u64, *waited, *refused].map(|n| amount(n as f64));
    let totals = format!("Of {all} calls, {waited} would wait and {refused} would be refused.");
    [table, left_out + doubt + &Cell::new(totals).style(style).line()]
}

/// The limits that had no room or, if a refusal named none, the reasons.
fn refused_by(row: &CallerReplay) -> String {
    let causes: Vec<&str> = match row.limits.is_empty() {
        true => row.reasons.keys().copied().collect(),
        false => row.limits.keys().map(AsRef::as_ref).collect(),
    };
    causes.join(", ")
}

pub fn json(log: &ImportedLog, replay: &Replay) -> Value {
    json!({
        "fits": replay.refused == 0,
        "calls": log.calls.len(),
        "waited": replay.waited,
        "refused": replay.refused,
        "left_out": log.left_out,
        "warnings": log.warnings,
        "callers": replay.callers,
    })
}
