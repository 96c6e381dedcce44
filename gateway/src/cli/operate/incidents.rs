//! `outpace incidents`.

use std::time::Duration;

use jiff::Timestamp;

use super::client::{Filter, Target};
use super::{parse_span, scope_cell, seconds, word};
use crate::admin::api::Incidents;
use crate::cli::table::{Cell, Table, Tone, harmless, print, print_json};
use outpace_core::model::{Incident, Time};

const TABLE_ROWS: usize = 30;

type Column = (&'static str, fn(&Incident) -> String);

const COLUMNS: [Column; 24] = [
    ("id", |it| it.id.clone()),
    ("received_at", |it| it.received_at.to_string()),
    ("policy_revision", |it| it.policy_revision.clone()),
    ("provider", |it| it.provider.clone()),
    ("account", |it| it.account.clone()),
    ("caller", |it| it.caller.clone()),
    ("method", |it| it.method.clone()),
    ("route", |it| or_blank(&it.route)),
    ("query", |it| it.query.join(" ")),
    ("status", |it| it.observed.status.to_string()),
    ("retry_after", |it| it.observed.retry_after.join(" | ")),
    ("read_as", |it| word(it.observed.read_as)),
    ("wait_seconds", |it| or_blank(&it.observed.wait_seconds)),
    ("date", |it| or_blank(&it.observed.date)),
    ("calls_per_second", |it| it.observed.calls_per_second.to_string()),
    ("in_flight", |it| it.observed.in_flight.to_string()),
    ("queue_oldest_seconds", |it| it.observed.queue_oldest_seconds.to_string()),
    ("rule", |it| or_blank(&it.decided.rule)),
    ("exhausted", |it| it.decided.exhausted.to_string()),
    ("scope", |it| it.decided.scope.clone()),
    ("scope_declared", |it| it.decided.scope_declared.to_string()),
    ("decision", |it| word(it.decided.decision)),
    ("review", |it| it.decided.review.to_string()),
    ("resume_at", |it| or_blank(&it.decided.resume_at)),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// Only those that are flagged for review
    #[arg(long)]
    review: bool,
    /// Only those of the last DURATION, such as 24h
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    since: Option<Duration>,
    /// At most this many [default: 30 in a table, otherwise all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV in which no cell can be taken for a formula
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.target.client()?;
    let usual = if args.json || args.csv { usize::MAX } else { TABLE_ROWS };
    let limit = args.limit.map_or(usual, |limit| limit as usize);
    let earliest = args.since.map_or(Time::ZERO, |span| Time::from(Timestamp::now()) - span);
    let is_wanted = |incident: &Incident| incident.received_at >= earliest.timestamp();
    let (mut all, mut cursor) = (Vec::new(), None);
    loop {
        let more = [("review", args.review.then_some("true")), ("cursor", cursor.as_deref())];
        let query = args.filter.query(limit.saturating_add(1) - all.len(), &more);
        let Incidents { incidents, next } = client.get("/v1/incidents", &query).await?;
        all.extend(incidents);
        if next.is_none() || all.len() > limit || !all.last().is_none_or(is_wanted) {
            break;
        }
        cursor = next;
    }
    all.retain(is_wanted);
    let is_cut = all.drain(limit.min(all.len())..).count() > 0;
    match () {
        () if args.json => print_json(&serde_json::json!({ "incidents": all }))?,
        () if args.csv => print(csv(&all)?)?,
        () if all.is_empty() => print("No incidents.\n")?,
        () if is_cut => print(format!("{}There are more; see --limit.\n", table(&all)))?,
        () => print(table(&all))?,
    }
    Ok(())
}

fn table(incidents: &[Incident]) -> Table {
    let mut table = Table::new([
        "RECEIVED",
        "PROVIDER",
        "SCOPE",
        "CALLER",
        "ROUTE",
        "STATUS",
        "RETRY-AFTER",
        "READ AS",
        "PAUSED",
        "DECISION",
    ]);
    for Incident { received_at, provider, caller, method, route, observed, decided, .. } in
        incidents
    {
        let paused = decided.resume_at.map(|at| at.duration_since(*received_at).as_secs_f64());
        let read_as = Cell::new(word(observed.read_as));
        table.row([
            Cell::new(format!("{received_at:.0}")),
            Cell::new(provider),
            scope_cell(&decided.scope),
            Cell::new(caller),
            Cell::new(route.as_ref().unwrap_or(method)),
            Cell::number(observed.status),
            Cell::new(observed.retry_after.join(" | ")),
            if decided.review { read_as.tone(Tone::Warning) } else { read_as },
            Cell::number(paused.map_or("held".into(), |span| seconds(span.max(0.0)))),
            Cell::new(word(decided.decision)),
        ]);
    }
    table
}

fn csv(incidents: &[Incident]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS.map(|(name, _)| name))?;
    for incident in incidents {
        writer.write_record(COLUMNS.map(|(_, read)| inert(&read(incident))))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts an apostrophe before whatever would start a formula. Where a spreadsheet is set to split
/// at semicolons, a cell can also begin after one.
fn inert(text: &str) -> String {
    let guard = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    harmless(text).split_inclusive(';').map(guard).collect()
}

fn or_blank(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_starts_a_formula() {
        let cells = ["=1+1", " +1", "-5", "@A1", "\t=1", "a;=1", "a=b", "30"].map(inert);
        assert_eq!(cells, ["'=1+1", "' +1", "'-5", "'@A1", "\\t=1", "a;'=1", "a=b", "30"]);
    }
}
