//! `outpace usage`: calls and what they used, as a table, JSON or CSV.

use super::client::GatewayArgs;
use super::common::FormatArgs;
use crate::admin::usage::{Figures, Usage, UsageRow};
use crate::cli::output::{Table, amount, print, print_json, seconds};

#[derive(clap::Args)]
#[command(
    after_help = "For example: outpace usage --since 2026-11 --until 2026-12 --by group,model --order usd"
)]
pub struct Args {
    /// Only calls with this value, such as group=search; give a name twice for either of two values
    #[arg(value_name = "NAME=VALUE")]
    filters: Vec<String>,
    /// Where the report starts: a duration such as 7d, a month such as 2026-11, a date or a time [default: 30d]
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Where the report ends, in the same forms. That moment itself is left out [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// What to group the rows by: provider, account, caller, group, route, any shown value, and one of hour, day and month [default: provider]
    #[arg(long, value_name = "NAME,...")]
    by: Vec<String>,
    /// The time zone of hours, days, months and dates, such as Europe/Madrid [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// What to sort by: a name in --by, or else calls, wait_seconds or a unit, greatest first. Put a minus first to reverse the order
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    order: Option<String>,
    /// At most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<String>,
    /// Only the rows of this provider
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let by = (!args.by.is_empty()).then(|| args.by.join(","));
    let options = [
        ("since", &args.since),
        ("until", &args.until),
        ("by", &by),
        ("timezone", &args.timezone),
        ("order", &args.order),
        ("limit", &args.limit),
        ("provider", &args.provider),
    ];
    let given = options.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
    let pairs = given.chain(args.filters.iter().map(|filter| ("filter", filter)));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    let usage: Usage = args.gateway.client()?.get("/v1/usage", &query).await?;
    match () {
        () if args.format.json => print_json(&usage),
        () if args.format.csv => print(usage.csv()),
        () if usage.usage.is_empty() => print("No calls.\n"),
        () => print(table(&usage) + &notes(&usage.total)),
    }
}

fn table(usage: &Usage) -> String {
    let names = |row: &UsageRow| {
        usage
            .by
            .iter()
            .map(|name| {
                Some(row.names[name].clone()).filter(|it| !it.is_empty()).unwrap_or("-".into())
            })
            .collect()
    };
    let mut rows: Vec<(Vec<String>, _)> =
        usage.usage.iter().map(|row| (names(row), &row.figures)).collect();
    rows.extend((!usage.by.is_empty()).then(|| (vec!["Total".into()], &usage.total)));
    let mut table = Table::of(&rows);
    for (index, name) in usage.by.iter().enumerate() {
        table = table
            .text(&name.to_uppercase(), |(names, _)| names.get(index).map_or("", String::as_str));
    }
    table = table.number("CALLS", |(_, it)| amount(it.calls as f64));
    // Money needs its cents however large it is, and its fractions of a cent while it is small.
    let text = |unit: &str, total: f64, figure: Option<&f64>| match (unit, figure.unwrap_or(&0.0)) {
        ("usd", figure) if total < 0.1 => format!("{figure:.5}"),
        ("usd", figure) if total < 100.0 => format!("{figure:.4}"),
        ("usd", figure) => format!("{figure:.2}"),
        (_, figure) => amount(*figure),
    };
    for (unit, total) in &usage.total.units {
        table =
            table.number(&unit.to_uppercase(), |(_, it)| text(unit, *total, it.units.get(unit)));
    }
    if let Some(total) = usage.total.saved.get("usd") {
        table = table.number("SAVED USD", |(_, it)| text("usd", *total, it.saved.get("usd")));
    }
    table.number("WAITED", |(_, it)| seconds(it.wait_seconds)).render()
}

fn notes(total: &Figures) -> String {
    let notes = [
        (total.estimated_calls, "Calls whose figures are partly estimated"),
        (total.unpriced_calls, "Calls to a model without a price"),
    ];
    let notes = notes.iter().filter(|(calls, _)| *calls > 0);
    let saved = total.saved.iter().filter(|(unit, _)| *unit != "usd");
    let saved: Vec<_> = saved.map(|(unit, sum)| format!("{} {unit}", amount(*sum))).collect();
    notes
        .map(|(calls, what)| format!("{what}: {calls}\n"))
        .chain((!saved.is_empty()).then(|| format!("Saved by the cache: {}\n", saved.join(", "))))
        .collect()
}
