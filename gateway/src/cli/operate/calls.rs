//! `outpace calls`: lists, cancels and dismisses deferred calls.

use anyhow::ensure;

use super::client::{FilterArgs, GatewayArgs};
use super::common::NeedsAttention;
use crate::admin::api::{
    Backlog, Calls, CancelRequest, DeferredCall, DismissRequest, Dismissed, json_name,
};
use crate::cli::output::{BAD, Cell, Table, print, print_json, seconds};

const PAGE_SIZE: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// List the calls in this state, such as waiting, in place of those that need a person
    #[arg(long, value_name = "STATE")]
    state: Option<String>,
    /// List at most this many calls, oldest first
    #[arg(long, default_value = "30", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Exit with 3 if a call needs a person
    #[arg(long)]
    check: bool,
    /// Cancel a waiting call
    #[arg(long, value_name = "REFERENCE", group = "action", conflicts_with_all = LIST_FLAGS)]
    cancel: Option<String>,
    /// Take a call off the list of those that need a person
    #[arg(long, value_name = "REFERENCE", group = "action", conflicts_with_all = LIST_FLAGS)]
    dismiss: Option<String>,
    /// Take all of a provider's calls off that list
    #[arg(long, value_name = "PROVIDER", group = "action", conflicts_with_all = LIST_FLAGS)]
    dismiss_all: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

const LIST_FLAGS: [&str; 5] = ["words", "provider", "state", "limit", "check"];

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.gateway.client()?;
    if let Some(reference) = args.cancel {
        let call: DeferredCall =
            client.post("/v1/calls/cancel", &CancelRequest { reference }).await?;
        let message = format!("Cancelled {}.\n", Cell::new(&call.reference));
        return if args.json { print_json(&call) } else { print(message) };
    }
    if args.dismiss.is_some() || args.dismiss_all.is_some() {
        let request = DismissRequest { reference: args.dismiss, provider: args.dismiss_all };
        let done: Dismissed = client.post("/v1/calls/dismiss", &request).await?;
        let message = format!("Calls dismissed: {}.\n", done.dismissed);
        return if args.json { print_json(&done) } else { print(message) };
    }

    let mut all = Calls { backlogs: Vec::new(), calls: Vec::new(), next: None };
    loop {
        let more = [("state", args.state.as_deref()), ("cursor", all.next.as_deref())];
        let query = args.filter.query(PAGE_SIZE.min(args.limit as usize - all.calls.len()), &more);
        let Calls { backlogs, calls, next } = client.get("/v1/calls", &query).await?;
        all.calls.extend(calls);
        (all.backlogs, all.next) = (backlogs, next);
        if all.next.is_none() || all.calls.len() >= args.limit as usize {
            break;
        }
    }
    match args.json {
        true => print_json(&all)?,
        false => print(report(&all, args.state.is_some()))?,
    }
    let needs_person = all.backlogs.iter().any(|backlog| backlog.review > 0)
        || all.calls.iter().any(|call| call.review);
    ensure!(!(args.check && needs_person), NeedsAttention("deferred calls need a person"));
    Ok(())
}

fn report(all: &Calls, by_state: bool) -> String {
    let mut parts = Vec::new();
    if !all.backlogs.is_empty() {
        parts.push(backlog_table(&all.backlogs));
    }
    parts.push(match (all.calls.is_empty(), by_state) {
        (false, _) => call_table(&all.calls),
        (true, true) => "No deferred call is in that state.\n".into(),
        (true, false) => "No deferred call needs a person.\n".into(),
    });
    parts.extend(all.next.as_ref().map(|_| "There are more; raise --limit.\n".into()));
    parts.join("\n")
}

fn backlog_table(backlogs: &[Backlog]) -> String {
    let if_waiting = |row: &Backlog, text| if row.waiting > 0 { text } else { "-".to_owned() };
    let drains_in = |row: &Backlog| row.drain_seconds.map_or("unknown".into(), seconds);
    Table::of(backlogs)
        .text("PROVIDER", |row| &row.provider)
        .number("WAITING", |row| row.waiting)
        .number("RUNNING", |row| row.running)
        .number("OLDEST", |row| if_waiting(row, seconds(row.oldest_seconds)))
        .number("DRAINS IN", |row| if_waiting(row, drains_in(row)))
        .number("DONE", |row| row.done)
        .number("EXPIRED", |row| row.expired)
        .column("NEED A PERSON", |row| Cell::number(row.review).style_if(row.review > 0, BAD))
        .render()
}

fn call_table(calls: &[DeferredCall]) -> String {
    Table::of(calls)
        .text("REFERENCE", |call| &call.reference)
        .text("SUBMITTED", |call| format!("{:.0}", call.submitted_at))
        .text("PROVIDER", |call| &call.provider)
        .text("ACCOUNT", |call| &call.account)
        .text("CALLER", |call| &call.caller)
        .text("CALL", |call| call.route.as_ref().unwrap_or(&call.method))
        .column("STATE", |call| Cell::new(json_name(call.state)).style_if(call.review, BAD))
        .number("ATTEMPTS", |call| call.attempts)
        .text("WHY", |call| &call.detail)
        .render()
}
