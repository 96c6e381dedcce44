//! `outpace calls`.

use anyhow::ensure;

use super::client::{Filter, Target};
use super::{Attention, seconds, word};
use crate::admin::api::{Backlog, Calls, CancelOrder, DeferredCall, DismissOrder, Dismissed};
use crate::cli::table::{Cell, Table, Tone, print, print_json};

const PAGE: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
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
    #[arg(long, value_name = "REFERENCE", group = "order", conflicts_with_all = LISTING)]
    cancel: Option<String>,
    /// Take a call off the list of those that need a person
    #[arg(long, value_name = "REFERENCE", group = "order", conflicts_with_all = LISTING)]
    dismiss: Option<String>,
    /// Take all of a provider's calls off that list
    #[arg(long, value_name = "PROVIDER", group = "order", conflicts_with_all = LISTING)]
    dismiss_all: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

const LISTING: [&str; 5] = ["words", "provider", "state", "limit", "check"];

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.target.client()?;
    if let Some(reference) = args.cancel {
        let call: DeferredCall =
            client.post("/v1/calls/cancel", &CancelOrder { reference }).await?;
        let said = format!("Cancelled {}.\n", Cell::new(&call.reference));
        return Ok(if args.json { print_json(&call) } else { print(said) }?);
    }
    if args.dismiss.is_some() || args.dismiss_all.is_some() {
        let order = DismissOrder { reference: args.dismiss, provider: args.dismiss_all };
        let done: Dismissed = client.post("/v1/calls/dismiss", &order).await?;
        let said = format!("Calls dismissed: {}.\n", done.dismissed);
        return Ok(if args.json { print_json(&done) } else { print(said) }?);
    }

    let mut all = Calls { backlogs: Vec::new(), calls: Vec::new(), next: None };
    loop {
        let more = [("state", args.state.as_deref()), ("cursor", all.next.as_deref())];
        let query = args.filter.query(PAGE.min(args.limit as usize - all.calls.len()), &more);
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
    ensure!(!(args.check && needs_person), Attention("deferred calls need a person".into()));
    Ok(())
}

fn report(all: &Calls, by_state: bool) -> String {
    let mut parts = Vec::new();
    if !all.backlogs.is_empty() {
        parts.push(backlogs(&all.backlogs).to_string());
    }
    parts.push(match (all.calls.is_empty(), by_state) {
        (false, _) => calls(&all.calls).to_string(),
        (true, true) => "No deferred call is in that state.\n".into(),
        (true, false) => "No deferred call needs a person.\n".into(),
    });
    parts.extend(all.next.as_ref().map(|_| "There are more; raise --limit.\n".into()));
    parts.join("\n")
}

fn backlogs(rows: &[Backlog]) -> Table {
    let mut table = Table::new([
        "PROVIDER",
        "WAITING",
        "RUNNING",
        "OLDEST",
        "DRAINS IN",
        "DONE",
        "EXPIRED",
        "NEED A PERSON",
    ]);
    for row in rows {
        let if_waiting = |text: String| Cell::number(if row.waiting > 0 { &text } else { "-" });
        let review = Cell::number(row.review);
        table.row([
            Cell::new(&row.provider),
            Cell::number(row.waiting),
            Cell::number(row.running),
            if_waiting(seconds(row.oldest_seconds)),
            if_waiting(row.drain_seconds.map_or("unknown".into(), seconds)),
            Cell::number(row.done),
            Cell::number(row.expired),
            if row.review > 0 { review.tone(Tone::Bad) } else { review },
        ]);
    }
    table
}

fn calls(rows: &[DeferredCall]) -> Table {
    let mut table = Table::new([
        "REFERENCE",
        "SUBMITTED",
        "PROVIDER",
        "ACCOUNT",
        "CALLER",
        "CALL",
        "STATE",
        "ATTEMPTS",
        "WHY",
    ]);
    for call in rows {
        let state = Cell::new(word(call.state));
        table.row([
            Cell::new(&call.reference),
            Cell::new(format!("{:.0}", call.submitted_at)),
            Cell::new(&call.provider),
            Cell::new(&call.account),
            Cell::new(&call.caller),
            Cell::new(call.route.as_ref().unwrap_or(&call.method)),
            if call.review { state.tone(Tone::Bad) } else { state },
            Cell::number(call.attempts),
            Cell::new(&call.detail),
        ]);
    }
    table
}
