//! `outpace status`.

use std::fmt::{self, Display};
use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use serde::Serialize;

use super::client::{Client, Filter, Target};
use super::{Attention, parse_span, scope_cell, seconds, word};
use crate::admin::api::{
    Budget, BudgetState, Budgets, Cause, Pause, Pauses, Queue, Queues, Spender, Spenders, Status,
};
use crate::cli::table::{Cell, Table, Tone, amount, harmless, percent, print, print_json};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const TOP_SPENDERS: usize = 10;
/// `--check` looks at this many of the fullest budgets, whatever is shown.
const CHECKED: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// Rows to a table, the fullest budgets first
    #[arg(long, default_value = "30", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// Show it again and again, until interrupted
    #[arg(long, short)]
    watch: bool,
    /// How often, with --watch
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = parse_span, requires = "watch")]
    every: Duration,
    /// Exit with 3 if a budget is spent or running out, a scope is paused, a reload failed or the
    /// store is lost
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    budgets: Vec<Budget>,
    spenders: Vec<Spender>,
    queues: Vec<Queue>,
    pauses: Vec<Pause>,
    totals: Totals,
}

/// Of each list, with the rows that were left out.
#[derive(Serialize)]
struct Totals {
    budgets: usize,
    queues: usize,
    pauses: usize,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.target.client()?;
    let mut report = Report::read(&client, &args).await?;
    if args.watch {
        return watch(&client, &args, report).await;
    }
    if args.json {
        print_json(&report)?
    } else {
        print(&report)?
    }
    if !args.check {
        return Ok(());
    }
    if report.totals.budgets > report.budgets.len() && report.status.store_trouble.is_none() {
        let query = args.filter.query(CHECKED, &[("order", Some("fullest"))]);
        report.budgets = client.get::<Budgets>("/v1/budgets", &query).await?.budgets;
    }
    report.trouble().map_or(Ok(()), |trouble| Err(Attention(trouble.into()).into()))
}

/// Outlasts a restart of the gateway.
async fn watch(client: &Client, args: &Args, first: Report) -> anyhow::Result<()> {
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
        report = Report::read(client, args).await;
    }
}

impl Report {
    async fn read(client: &Client, args: &Args) -> anyhow::Result<Report> {
        let status: Status = client.get("/v1/status", "").await?;
        let limit = usize::from(args.limit);
        let query = args.filter.query(limit, &[("order", Some("fullest"))]);
        let Queues { queues, rest: queued } = client.get("/v1/queues", &query).await?;
        let top = args.filter.query(limit.min(TOP_SPENDERS), &[]);
        let Spenders { spenders, .. } = client.get("/v1/spenders", &top).await?;
        let (budgets, all_budgets) = match client.get("/v1/budgets", &query).await {
            Ok(Budgets { budgets, rest }) => (budgets, rest.total),
            // The report says why, and shows what this node knows by itself.
            Err(_) if status.store_trouble.is_some() => Default::default(),
            Err(error) => return Err(error),
        };
        let (pauses, all_pauses) = match client.get("/v1/pauses", &query).await {
            Ok(Pauses { pauses, rest }) => (pauses, rest.total),
            Err(_) if status.store_trouble.is_some() => Default::default(),
            Err(error) => return Err(error),
        };
        let totals = Totals { budgets: all_budgets, queues: queued.total, pauses: all_pauses };
        Ok(Report { status, budgets, spenders, queues, pauses, totals })
    }

    fn trouble(&self) -> Option<&'static str> {
        let any = |state| self.budgets.iter().any(|budget| budget.state == state);
        let troubles = [
            (self.status.store_trouble.is_some(), "the store cannot be used"),
            (self.status.reload_failed, "the policy on disk is not in force"),
            (self.pauses.iter().any(|pause| pause.cause != Cause::Recovering), "a scope is paused"),
            (any(BudgetState::Spent), "a budget is spent"),
            (any(BudgetState::RunningOut), "a budget runs out before it resets"),
        ];
        troubles.into_iter().find(|(holds, _)| *holds).map(|(_, trouble)| trouble)
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { status, budgets, spenders, queues, pauses, totals } = self;
        let in_flight: usize = status.providers.iter().map(|load| load.in_flight).sum();
        let waiting: usize = status.providers.iter().map(|load| load.waiting).sum();
        let node = harmless(&format!("{}, policy {}", status.version, status.policy_revision));
        writeln!(f, "Outpace {node}: {in_flight} in flight, {waiting} waiting")?;
        let alarms = [
            status.store_trouble.as_ref().map(|why| format!("The store cannot be used: {why}")),
            status.reload_failed.then(|| "The policy on disk is not in force; see the log.".into()),
            status.draining.then(|| "This node is draining.".into()),
        ];
        for alarm in alarms.into_iter().flatten() {
            writeln!(f, "{}", Cell::new(alarm).tone(Tone::Bad))?;
        }
        for (title, table, shown, total) in [
            ("Pauses", pause_table(pauses), pauses.len(), totals.pauses),
            ("Budgets", budget_table(budgets), budgets.len(), totals.budgets),
            ("Top spenders", spender_table(spenders), spenders.len(), spenders.len()),
            ("Queues", queue_table(queues), queues.len(), totals.queues),
        ] {
            match shown {
                0 if status.store_trouble.is_some() && matches!(title, "Pauses" | "Budgets") => {
                    writeln!(f, "\n{title}: not known without the store")?
                }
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

fn budget_table(budgets: &[Budget]) -> Table {
    let mut table = Table::new([
        "PROVIDER", "SCOPE", "LIMIT", "WHOSE", "USED", "OF", "UNIT", "LEFT", "THEY SAY", "RESETS",
        "OUTLOOK",
    ]);
    for budget in budgets {
        let note = if budget.enforce { "" } else { " (not enforced)" };
        let outlook = match (budget.state, budget.runs_out_seconds) {
            (BudgetState::Spent, _) => {
                Cell::new(format!("spent{}", most_by(budget))).tone(Tone::Bad)
            }
            (BudgetState::AtLimit, _) => Cell::new("at its limit"),
            (BudgetState::RunningOut, Some(lasts)) => {
                Cell::new(format!("runs out in {}{}", seconds(lasts), most_by(budget)))
                    .tone(Tone::Warning)
            }
            _ => Cell::new("ok").tone(Tone::Good),
        };
        let reset = Some(budget.reset_seconds).filter(|reset| *reset > 0.0);
        table.row([
            Cell::new(&budget.provider),
            scope_cell(&budget.scope),
            Cell::new(format!("{}{note}", budget.limit)),
            Cell::new(if budget.own_budget { "ours" } else { "provider's" }),
            Cell::number(amount(budget.used)),
            Cell::number(amount(budget.capacity)),
            Cell::new(
                budget.window_seconds.map_or("at once".into(), |window| {
                    format!("{}/{}", budget.unit, seconds(window))
                }),
            ),
            Cell::number(amount(budget.remaining)),
            Cell::number(budget.observed_remaining.map_or("-".into(), amount)),
            Cell::number(reset.map_or("-".into(), seconds)),
            outlook,
        ]);
    }
    table
}

/// The top spenders of all budgets together may leave out the one of a budget in trouble.
fn most_by(budget: &Budget) -> String {
    let top = budget.recent.as_ref().and_then(|recent| recent.callers.first());
    top.map(|top| format!(" (most by {})", top.caller)).unwrap_or_default()
}

fn spender_table(spenders: &[Spender]) -> Table {
    let mut table = Table::new([
        "CALLER",
        "PROVIDER",
        "SCOPE",
        "LIMIT",
        "SPENT",
        "UNIT",
        "SHARE",
        "PER MINUTE",
    ]);
    for Spender { provider, limit, scope, unit, spend, share } in spenders {
        table.row([
            Cell::new(&spend.caller),
            Cell::new(provider),
            scope_cell(scope),
            Cell::new(limit),
            Cell::number(amount(spend.spent)),
            Cell::new(unit),
            Cell::number(percent(*share)),
            Cell::number(amount(spend.pace_per_second * 60.0)),
        ]);
    }
    table
}

fn queue_table(queues: &[Queue]) -> Table {
    let mut table = Table::new(["PROVIDER", "ACCOUNT", "CALLER", "CALLS", "OLDEST", "WAITS FOR"]);
    for queue in queues {
        let causes =
            queue.paused.then(|| "a pause".to_owned()).into_iter().chain(queue.limits.clone());
        table.row([
            Cell::new(&queue.provider),
            Cell::new(&queue.account),
            Cell::new(&queue.caller),
            Cell::number(amount(queue.size as f64)),
            Cell::number(seconds(queue.oldest_seconds)),
            Cell::new(causes.reduce(|all, one| all + ", " + &one).unwrap_or("its turn".into())),
        ]);
    }
    table
}

pub fn pause_table(pauses: &[Pause]) -> Table {
    let mut table = Table::new(["PROVIDER", "SCOPE", "CAUSE", "ENDS", "REASON"]);
    for pause in pauses {
        let (tone, otherwise) = match pause.cause {
            Cause::Recovering => (Tone::Good, "after a probe"),
            _ => (Tone::Warning, "when resumed"),
        };
        let ends = pause.remaining_seconds.map(|left| format!("in {}", seconds(left)));
        table.row([
            Cell::new(&pause.provider),
            scope_cell(&pause.scope),
            Cell::new(word(pause.cause)).tone(tone),
            Cell::new(ends.as_deref().unwrap_or(otherwise)),
            Cell::new(pause.reason.as_deref().unwrap_or_default()),
        ]);
    }
    table
}
