//! `outpace status`: a running gateway's outages, pauses, budgets, top spenders and queues.

use crate::admin::api::LimitKind;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use serde::Serialize;

use outpace_core::model::AmountOrigin;

use super::client::{AdminClient, FilterArgs, GatewayArgs};
use super::common::{NeedsAttention, parse_span, scope_or_all};
use super::pauses::pause_table;
use crate::admin::api::{
    Budget, BudgetState, Budgets, Outage, Pause, Pauses, Queue, Queues, Spender, Spenders, Status,
    Watched,
};
use crate::cli::output::{self, BAD, Cell, GOOD, Table, WARNING, amount, counted, print, seconds};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const TOP_SPENDERS: usize = 10;
/// `--check` looks at this many of the fullest budgets, whatever is shown.
const CHECKED_BUDGETS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Show at most this many rows in each table. The fullest budgets come first
    #[arg(long, default_value = "30", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// Keep showing the status, until you press Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// How often --watch shows it
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = parse_span, requires = "watch")]
    every: Duration,
    /// Exit with 3 if a budget is spent or running out, a scope is paused, a provider is down, a
    /// reload failed or the store is lost
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

#[derive(Serialize)]
struct StatusReport {
    #[serde(flatten)]
    status: Status,
    budgets: Vec<Budget>,
    spenders: Vec<Spender>,
    queues: Vec<Queue>,
    pauses: Vec<Pause>,
    totals: Totals,
}

/// The full length of each list, including the rows that `--limit` left out.
#[derive(Serialize)]
struct Totals {
    budgets: usize,
    queues: usize,
    pauses: usize,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.gateway.client()?;
    let mut report = StatusReport::read(&client, &args).await?;
    if args.watch {
        return watch(&client, &args, report).await;
    }
    if args.json { output::print_json(&report) } else { print(&report) }?;
    if !args.check {
        return Ok(());
    }
    if report.totals.budgets > report.budgets.len() && report.status.store_trouble.is_none() {
        let query = args.filter.query(CHECKED_BUDGETS, &[("order", Some("fullest"))]);
        report.budgets = client.get::<Budgets>("/v1/budgets", &query).await?.budgets;
    }
    report.trouble().map_or(Ok(()), |trouble| Err(NeedsAttention(trouble).into()))
}

/// An error is printed and does not end the loop, so this outlasts a restart of the gateway.
async fn watch(client: &AdminClient, args: &Args, first: StatusReport) -> anyhow::Result<()> {
    let mut report = Ok(first);
    loop {
        if !args.json && stdout().is_terminal() {
            write!(stdout(), "{CLEAR_SCREEN}").and_then(|()| stdout().flush())?;
        }
        match report {
            Ok(report) if args.json => print(serde_json::to_string(&report)? + "\n")?,
            Ok(report) => print(format!("{report}\n"))?,
            Err(error) => eprintln!("error: {error:#}"),
        }
        tokio::time::sleep(args.every).await;
        report = StatusReport::read(client, args).await;
    }
}

impl StatusReport {
    async fn read(client: &AdminClient, args: &Args) -> anyhow::Result<StatusReport> {
        let mut status: Status = client.get("/v1/status", "").await?;
        let limit = usize::from(args.limit);
        status.outages.retain(|outage| args.filter.matches(&outage.provider, &outage.host));
        status.outages.truncate(limit);
        let query = args.filter.query(limit, &[("order", Some("fullest"))]);
        let Queues { queues, page_info: queued } = client.get("/v1/queues", &query).await?;
        let top = args.filter.query(limit.min(TOP_SPENDERS), &[]);
        let spenders = match client.get("/v1/spenders", &top).await {
            Ok(Spenders { spenders, .. }) => spenders,
            Err(_) if status.store_trouble.is_some() => Vec::new(),
            Err(error) => return Err(error),
        };
        let (budgets, all_budgets) = match client.get("/v1/budgets", &query).await {
            Ok(Budgets { budgets, page_info }) => (budgets, page_info.total),
            // Without the store, the report still shows what this node knows, and says why the rest
            // is missing.
            Err(_) if status.store_trouble.is_some() => (Vec::new(), 0),
            Err(error) => return Err(error),
        };
        let (pauses, all_pauses) = match client.get("/v1/pauses", &query).await {
            Ok(Pauses { pauses, page_info }) => (pauses, page_info.total),
            Err(_) if status.store_trouble.is_some() => (Vec::new(), 0),
            Err(error) => return Err(error),
        };
        let totals = Totals { budgets: all_budgets, queues: queued.total, pauses: all_pauses };
        Ok(StatusReport { status, budgets, spenders, queues, pauses, totals })
    }

    fn trouble(&self) -> Option<&'static str> {
        let any = |state| self.budgets.iter().any(|budget| budget.state == state);
        let troubles = [
            (self.status.store_trouble.is_some(), "the store cannot be used"),
            (self.status.reload_failed, "the policy on disk is not in force"),
            (!self.status.outages.is_empty(), "a provider is down"),
            (self.pauses.iter().any(|it| it.stops_calls() && !it.watched), "a scope is paused"),
            (any(BudgetState::Spent), "a budget is spent"),
            (any(BudgetState::RunningOut), "a budget runs out before it resets"),
        ];
        troubles.into_iter().find(|(holds, _)| *holds).map(|(_, trouble)| trouble)
    }
}

impl Display for StatusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StatusReport { status, budgets, spenders, queues, pauses, totals } = self;
        let in_flight: usize = status.providers.iter().map(|load| load.in_flight).sum();
        let waiting: usize = status.providers.iter().map(|load| load.waiting).sum();
        let node = format!("{}, policy {}", status.version, status.policy_revision);
        let node = output::escape_controls(&node);
        let deferred: u64 = status.providers.iter().filter_map(|load| load.deferred_waiting).sum();
        let deferred = (deferred > 0)
            .then(|| format!(", {} waiting", counted(deferred as f64, "deferred calls")));
        writeln!(
            f,
            "Outpace {node}: {in_flight} in flight, {waiting} waiting{}",
            deferred.unwrap_or_default()
        )?;
        let alarms = [
            status.store_trouble.as_ref().map(|why| format!("The store cannot be used: {why}")),
            status.store_warning.clone(),
            status.reload_failed.then(|| {
                "The policy on disk is not in force, so the last good one still applies. \
                 The gateway's log says why."
                    .into()
            }),
            status.draining.then(|| {
                "This node is draining: it is finishing its calls, and will then stop.".into()
            }),
        ];
        let more = (1..status.hosts_down).contains(&status.outages.len());
        let more = more.then(|| format!("{} hosts are down in all.", status.hosts_down));
        let outages = status.outages.iter().map(outage_line).chain(more);
        for alarm in alarms.into_iter().flatten().chain(outages) {
            writeln!(f, "{}", Cell::new(alarm).style(BAD))?;
        }
        for load in &status.providers {
            if load.accounts_keep_changing {
                let line = format!(
                    "Nearly every call to {} makes a new account, so limits by account stop nothing. Check its `account`.",
                    load.name
                );
                writeln!(f, "{}", Cell::new(line).style(WARNING))?;
            }
            if let Some(watched) = &load.watched {
                writeln!(f, "{}", Cell::new(watched_line(&load.name, watched)).style(WARNING))?;
            }
        }
        for (title, table, shown, total) in [
            ("Pauses", pause_table(pauses), pauses.len(), totals.pauses),
            ("Budgets", budget_table(budgets), budgets.len(), totals.budgets),
            ("Top spenders", spender_table(spenders), spenders.len(), spenders.len()),
            ("Queues", queue_table(queues), queues.len(), totals.queues),
        ] {
            let is_unknown = status.store_trouble.is_some() && title != "Queues";
            match shown {
                0 if is_unknown => writeln!(f, "\n{title}: not known without the store")?,
                0 => writeln!(f, "\n{title}: none")?,
                _ if shown < total => {
                    write!(f, "\n{title}: {shown} of {}\n{table}", amount(total as f64))?
                }
                _ => write!(f, "\n{title}\n{table}")?,
            }
        }
        Ok(())
    }
}

fn outage_line(outage: &Outage) -> String {
    let Outage { provider, host, last_failure, .. } = outage;
    let age = seconds(outage.seconds);
    format!(
        "Outage: {provider} at {host} has been down for {age} ({last_failure}). Calls get 503 provider_down."
    )
}

fn watched_line(provider: &str, watched: &Watched) -> String {
    let count = |by_reason: &BTreeMap<String, u64>, what: &str| {
        let total = amount(by_reason.values().sum::<u64>() as f64);
        let each =
            by_reason.iter().map(|(reason, calls)| format!("{reason}: {}", amount(*calls as f64)));
        let each = each.reduce(|all, one| all + ", " + &one).map(|each| format!(" ({each})"));
        format!("{total} would have {what}{}", each.unwrap_or_default())
    };
    format!(
        "{provider} is only watched: no call is held back. Of {}, {} and {}.",
        counted(watched.calls as f64, "calls"),
        count(&watched.would_have_waited, "waited"),
        count(&watched.would_have_refused, "been refused"),
    )
}

fn budget_table(budgets: &[Budget]) -> String {
    let if_known = |it: &Budget, figure| {
        if it.origin == AmountOrigin::Open { "-".into() } else { amount(figure) }
    };
    Table::of(budgets)
        .text("PROVIDER", |it| &it.provider)
        .text("SCOPE", |it| scope_or_all(&it.scope))
        .text("LIMIT", |it| it.limit.clone() + output::enforcement_note(it.enforce))
        .text("WHOSE", |it| if it.own_budget { "ours" } else { "provider's" })
        .number("USED", |it| amount(it.used))
        .number("OF", |it| if_known(it, it.capacity))
        .text("UNIT", |it| match it.window_seconds {
            // Months differ in length, and `30d` would read as a sliding window.
            Some(window) if matches!(it.kind, LimitKind::Quota) && window > 27.0 * 86_400.0 => {
                format!("{}/month", it.unit)
            }
            Some(window) => format!("{}/{}", it.unit, seconds(window)),
            None => "at once".into(),
        })
        .text("ORIGIN", |it| it.origin.name())
        .number("LEFT", |it| if_known(it, it.remaining))
        .number("THEY SAY", |it| it.observed_remaining.map_or("-".into(), amount))
        .number("RESETS", |it| {
            if it.reset_seconds > 0.0 { seconds(it.reset_seconds) } else { "-".into() }
        })
        .column("OUTLOOK", forecast_cell)
        .render()
}

/// Names the top spender of a budget that is in trouble. The table of top spenders ranks all
/// budgets together, so it may leave that caller out.
fn forecast_cell(budget: &Budget) -> Cell {
    let top = budget.recent.as_ref().and_then(|recent| recent.callers.first());
    let most_by = top.map(|top| format!(" (most by {})", top.caller)).unwrap_or_default();
    let by_their_count = budget.observed_remaining.is_some_and(|left| left < budget.remaining);
    match (budget.state, budget.runs_out_seconds) {
        _ if budget.origin == AmountOrigin::Open && !budget.paused => {
            Cell::new("open: no amount is known")
        }
        (BudgetState::Spent, _) if by_their_count => {
            let probe = budget.probe_seconds.map(|wait| format!(", probe in {}", seconds(wait)));
            let probe = probe.unwrap_or_default();
            Cell::new(format!("spent by the provider's count{probe}{most_by}")).style(BAD)
        }
        (BudgetState::Spent, _) => Cell::new(format!("spent{most_by}")).style(BAD),
        _ if budget.paused => Cell::new("paused").style(WARNING),
        (BudgetState::AtLimit, _) => Cell::new("at its limit"),
        (BudgetState::RunningOut, Some(lasts)) => {
            Cell::new(format!("runs out in {}{most_by}", seconds(lasts))).style(WARNING)
        }
        _ if budget.too_early => Cell::new("too early to tell"),
        _ => Cell::new("ok").style(GOOD),
    }
}

fn spender_table(spenders: &[Spender]) -> String {
    Table::of(spenders)
        .text("CALLER", |it| &it.spend.caller)
        .text("PROVIDER", |it| &it.provider)
        .text("SCOPE", |it| scope_or_all(&it.scope))
        .text("LIMIT", |it| &it.limit)
        .number("SPENT", |it| amount(it.spend.spent))
        .text("UNIT", |it| &it.unit)
        .number("SHARE", |it| output::percent(it.share))
        .number("PER MINUTE", |it| amount(it.spend.pace_per_second * 60.0))
        .render()
}

fn queue_table(queues: &[Queue]) -> String {
    Table::of(queues)
        .text("PROVIDER", |it| &it.provider)
        .text("ACCOUNT", |it| &it.account)
        .text("CALLER", |it| &it.caller)
        .number("CALLS", |it| amount(it.size as f64))
        .number("OLDEST", |it| seconds(it.oldest_seconds))
        .text("WAITS FOR", |it| {
            let causes = it.paused.then(|| "a pause".into()).into_iter().chain(it.limits.clone());
            causes.reduce(|all, one| all + ", " + &one).unwrap_or("its turn".into())
        })
        .render()
}
