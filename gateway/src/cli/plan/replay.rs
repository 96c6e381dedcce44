//! Sends an access log's calls through the model, to show who would have waited or been refused.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::Answer;
use super::log::{Log, Logged};
use super::model::{self, Model};
use super::plot::Plot;
use crate::cli::table::{self, Cell, Table, Tone, amount};
use outpace_core::model::{Amount, BudgetRequest, Name, Reason};
use outpace_core::policy::Policy;

/// A shorter wait in a log is only the time that admission itself took.
const NOTICEABLE: Duration = Duration::from_millis(10);
const MOST_ROWS: usize = 30;

/// A provider, an account and a caller.
type Who = [Name; 3];

#[derive(Default)]
struct Row {
    calls: u64,
    logged: Fate,
    replayed: Fate,
    reasons: BTreeMap<&'static str, u64>,
}

#[derive(Default, serde::Serialize)]
struct Fate {
    waited: u64,
    refused: u64,
    longest_wait_seconds: f64,
}

pub fn run(file: &Path, policy: &Policy) -> anyhow::Result<Answer> {
    let log = Rc::new(Log::read(file, policy)?);
    for warning in &log.warnings {
        eprintln!("warning: {}", table::harmless(warning));
    }
    let rows = Rc::new(RefCell::new(BTreeMap::<Who, Row>::new()));
    let start = log.calls.first().map(|call| call.arrived).unwrap_or_default();
    let plot = model::simulate(start, async |model| {
        let mut going = JoinSet::new();
        for (index, logged) in log.calls.iter().enumerate() {
            model.sleep_until(logged.arrived - start).await;
            let (model, log, rows) = (model.clone(), log.clone(), rows.clone());
            going.spawn_local(async move {
                let logged = &log.calls[index];
                let (waited, refusal) = replay(&model, &log, logged).await;
                let call = &log.kinds[logged.kind].call;
                let who = [&call.provider.name, &call.account.text, &call.budget_request.caller];
                rows.borrow_mut()
                    .entry(who.map(Name::clone))
                    .or_default()
                    .add(logged, waited, refusal);
            });
            while going.try_join_next().is_some() {}
        }
        going.join_all().await;
        Plot::new(&model.tally.borrow(), start, model.elapsed())
    })?;
    Ok(answer(&log, rows.take(), plot))
}

async fn replay(model: &Model, log: &Log, logged: &Logged) -> (Duration, Option<Reason>) {
    let call = &log.kinds[logged.kind].call;
    let mut budget_request = BudgetRequest::clone(&call.budget_request);
    budget_request
        .claims
        .iter_mut()
        .zip(&logged.costs)
        .for_each(|(claim, cost)| claim.cost = cost.0);
    let settled: Vec<Amount> = logged.costs.iter().map(|cost| cost.1).collect();
    let (budget_request, mut waited) = (Arc::new(budget_request), Duration::ZERO);
    for _ in 0..logged.attempts.max(1) {
        let (began, max_wait) = (model.elapsed(), logged.max_wait.saturating_sub(waited));
        model.waiting(1);
        let admitted = model.admit(&budget_request, max_wait, call.provider.max_queue).await;
        model.waiting(-1);
        waited += model.elapsed() - began;
        match admitted {
            Ok(permit) => {
                model
                    .send(permit, (&call.provider, &budget_request), logged.duration, &settled)
                    .await
            }
            Err(reason) => return (waited, Some(reason)),
        }
    }
    (waited, None)
}

fn answer(log: &Log, rows: BTreeMap<Who, Row>, plot: Plot) -> Answer {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(_, row)| std::cmp::Reverse((row.replayed.refused, row.replayed.waited)));
    let total = |count: fn(&Row) -> u64| rows.iter().map(|(_, row)| count(row)).sum::<u64>();
    let (refused, waited) = (total(|row| row.replayed.refused), total(|row| row.replayed.waited));

    let mut table =
        Table::new(["PROVIDER", "ACCOUNT", "CALLER", "CALLS", "WAITED", "LONGEST WAIT", "REFUSED"]);
    for (who, Row { calls, logged, replayed, .. }) in rows.iter().take(MOST_ROWS) {
        let change =
            |shown: fn(&Fate) -> String| format!("{} → {}", shown(logged), shown(replayed));
        let figures = [
            amount(*calls as f64),
            change(|fate| amount(fate.waited as f64)),
            change(|fate| table::duration(Duration::from_secs_f64(fate.longest_wait_seconds))),
            change(|fate| amount(fate.refused as f64)),
        ];
        table.row(who.iter().map(Cell::new).chain(figures.map(Cell::number)));
    }
    let mut tables = format!("As logged → under this policy\n{table}");
    if rows.len() > MOST_ROWS {
        tables += &format!("and {} more, which --json lists\n", rows.len() - MOST_ROWS);
    }
    let left_out = log.left_out.iter().map(|(outcome, calls)| format!("{calls} {outcome}"));
    let mut verdict = match left_out.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => none,
        some => format!("Left out, since no limit decided them: {}.\n", Cell::new(some)),
    };
    let [all, waiting, refusals] =
        [log.calls.len() as u64, waited, refused].map(|n| amount(n as f64));
    let last = format!("Of {all} calls, {waiting} would wait and {refusals} would be refused.");
    verdict +=
        &format!("{}\n", Cell::new(last).tone(if refused == 0 { Tone::Good } else { Tone::Bad }));

    let callers = rows.iter().map(|([provider, account, caller], row)| {
        json!({
            "provider": provider,
            "account": account,
            "caller": caller,
            "calls": row.calls,
            "logged": row.logged,
            "replayed": row.replayed,
            "reasons": row.reasons,
        })
    });
    let json = json!({
        "fits": refused == 0,
        "calls": log.calls.len(),
        "waited": waited,
        "refused": refused,
        "left_out": log.left_out,
        "warnings": log.warnings,
        "callers": callers.collect::<Value>(),
    });
    Answer { fits: refused == 0, tables, verdict, json, plot }
}

impl Row {
    fn add(&mut self, logged: &Logged, waited: Duration, refusal: Option<Reason>) {
        self.calls += 1;
        self.logged.add(logged.waited, logged.refused);
        self.replayed.add(waited, refusal.is_some());
        if let Some(reason) = refusal {
            *self.reasons.entry(reason.name()).or_default() += 1;
        }
    }
}

impl Fate {
    fn add(&mut self, waited: Duration, refused: bool) {
        self.refused += u64::from(refused);
        if waited >= NOTICEABLE {
            self.waited += u64::from(!refused);
            self.longest_wait_seconds = self.longest_wait_seconds.max(waited.as_secs_f64());
        }
    }
}
