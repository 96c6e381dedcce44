//! `outpace incidents`: lists the throttles that providers sent, as a table, JSON or CSV.

use std::time::Duration;

use jiff::Timestamp;
use outpace_core::model::{Decision, Incident, Time};

use super::client::{FilterArgs, GatewayArgs};
use super::common::{FormatArgs, parse_span, scope_or_all};
use crate::admin::api::{Incidents, json_name};
use crate::admin::text::{escape_formulas, write_csv};
use crate::cli::output::{Cell, Table, WARNING, print, print_json, seconds};

const TABLE_ROWS: usize = 30;

type Column = (&'static str, fn(&Incident) -> String);

const CSV_COLUMNS: [Column; 27] = [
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
    ("read_as", |it| json_name(it.observed.read_as)),
    ("wait_seconds", |it| or_blank(&it.observed.wait_seconds)),
    ("date", |it| or_blank(&it.observed.date)),
    ("calls_per_second", |it| it.observed.calls_per_second.to_string()),
    ("in_flight", |it| it.observed.in_flight.to_string()),
    ("queue_oldest_seconds", |it| it.observed.queue_oldest_seconds.to_string()),
    ("rule", |it| or_blank(&it.decided.rule)),
    ("exhausted", |it| it.decided.exhausted.to_string()),
    ("scope", |it| it.decided.scope.clone()),
    ("scope_declared", |it| it.decided.scope_declared.to_string()),
    ("decision", |it| json_name(it.decided.decision)),
    ("review", |it| it.decided.review.to_string()),
    ("resume_at", |it| or_blank(&it.decided.resume_at)),
    ("request_id", |it| or_blank(&it.request_id)),
    ("provider_request_id", |it| or_blank(&it.provider_request_id)),
    ("trace_id", |it| or_blank(&it.trace_id)),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Only the incidents that are flagged for review
    #[arg(long)]
    review: bool,
    /// Only the incidents of the last DURATION, such as 24h
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    since: Option<Duration>,
    /// List at most this many incidents [default: 30 in a table, otherwise all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.gateway.client()?;
    let default_limit = if args.format.json || args.format.csv { usize::MAX } else { TABLE_ROWS };
    let limit = args.limit.map_or(default_limit, |limit| limit as usize);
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
    let has_more = all.drain(limit.min(all.len())..).count() > 0;
    match () {
        () if args.format.json => print_json(&serde_json::json!({ "incidents": all })),
        () if args.format.csv => print(csv(&all)),
        () if all.is_empty() => print("No incidents.\n"),
        () if has_more => print(table(&all) + "There are more; see --limit.\n"),
        () => print(table(&all)),
    }
}

fn table(incidents: &[Incident]) -> String {
    Table::of(incidents)
        .text("RECEIVED", |it| format!("{:.0}", it.received_at))
        .text("PROVIDER", |it| &it.provider)
        .text("SCOPE", |it| scope_or_all(&it.decided.scope))
        .text("CALLER", |it| &it.caller)
        .text("ROUTE", |it| it.route.as_ref().unwrap_or(&it.method))
        .number("STATUS", |it| it.observed.status)
        .text("RETRY-AFTER", |it| it.observed.retry_after.join(" | "))
        .column("READ AS", |it| {
            Cell::new(json_name(it.observed.read_as)).style_if(it.decided.review, WARNING)
        })
        .number("PAUSED", |it| match it.decided.resume_at {
            Some(end) => seconds(end.duration_since(it.received_at).as_secs_f64().max(0.0)),
            None => "held".into(),
        })
        .text("THE CALL", |it| match it.decided.decision {
            Decision::Retry => "sent again",
            Decision::Defer | Decision::Review => "not sent again",
            Decision::Stop => "stopped",
        })
        .render()
}

fn csv(incidents: &[Incident]) -> String {
    let rows = incidents
        .iter()
        .map(|incident| CSV_COLUMNS.map(|(_, read)| escape_formulas(&read(incident))).into());
    write_csv([CSV_COLUMNS.map(|(name, _)| name.to_owned()).into()].into_iter().chain(rows))
}

fn or_blank(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}
