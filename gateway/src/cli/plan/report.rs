//! The verdict on a demand, from the sums and the rehearsal, as tables and as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::Answer;
use super::plot::Plot;
use super::rehearsal::{Rehearsal, Timing};
use super::sums::{self, FULL, Pace, Reckoning, Use};
use super::tally::Budget;
use crate::cli::sheet;
use crate::cli::table::{self, Cell, Table, Tone, amount, percent};
use outpace_core::policy::{self, DAY, Demand, Task};

/// All that is known of one task.
struct Finding<'a> {
    task: &'a Task,
    pace: Pace<'a>,
    timing: &'a Timing,
    after_outage: Option<&'a Timing>,
}

pub fn answer(demand: &Demand, usual: &Rehearsal, interrupted: Option<&Rehearsal>) -> Answer {
    let [uses, mean] = [Reckoning::Busiest, Reckoning::Mean]
        .map(|reckoning| sums::uses(demand, usual.start, reckoning));
    let findings = demand.tasks.iter().zip(&usual.timings).enumerate();
    let findings = findings.map(|(index, (task, timing))| Finding {
        task,
        pace: sums::pace(task, &uses, &mean),
        timing,
        after_outage: interrupted.and_then(|rehearsal| rehearsal.timings.get(index)),
    });
    let findings: Vec<_> = findings.collect();
    let over = uses.iter().filter(|(_, used)| used.limit.enforce && used.share() > FULL);
    let mut problems: Vec<_> = over.map(|(budget, used)| excess(budget, used)).collect();
    problems.extend(findings.iter().flat_map(Finding::problems));
    let mut notes: Vec<_> = findings.iter().flat_map(Finding::notes).collect();
    if usual.cut_short {
        let (calls, length) = (amount(usual.calls as f64), table::duration(usual.length));
        notes.push(format!(
            "Only the first {length} ({calls} calls) was simulated, and the rest is judged by \
             arithmetic; --max-calls simulates more."
        ));
    }

    let binding = sums::fullest(uses.iter());
    let mut verdict: String = notes.iter().map(|note| format!("{}\n", Cell::new(note))).collect();
    if let Some((budget, used)) = binding {
        let line =
            format!("The limit that binds is {}, at {}.", name(budget), percent(used.share()));
        verdict += &format!("{}\n", Cell::new(line));
    }
    verdict.extend(problems.iter().map(|problem| format!("{}\n", Cell::new(problem))));
    let last = match problems.is_empty() {
        true => Cell::new("The demand fits.").tone(Tone::Good),
        false => Cell::new("The demand does not fit.").tone(Tone::Bad),
    };
    let tasks = findings.iter().map(|finding| (finding.task.name.to_string(), finding.json()));
    let shown = interrupted.unwrap_or(usual);
    Answer {
        fits: problems.is_empty(),
        tables: format!("{}\n{}", task_table(&findings), limit_table(&uses)),
        verdict: format!("{verdict}{last}\n"),
        json: json!({
            "fits": problems.is_empty(),
            "problems": problems,
            "notes": notes,
            "warnings": demand.warnings,
            "tasks": tasks.collect::<Value>(),
            "limits": uses.iter().map(limit_json).collect::<Value>(),
            "binding": binding.map(limit_json),
            "simulated": {
                "start": usual.start.timestamp(),
                "seconds": usual.length.as_secs_f64(),
                "calls": usual.calls,
                "complete": !usual.cut_short,
            },
        }),
        plot: Plot::new(&shown.tally, shown.start, shown.length),
    }
}

impl Finding<'_> {
    /// The longest run in seconds, and whether that is only the least that it can be.
    fn run(&self) -> (f64, bool) {
        let Timing { longest_run, unfinished, .. } = *self.timing;
        let longest = longest_run.max(unfinished).unwrap_or_default().as_secs_f64();
        match longest_run.is_none() || unfinished > longest_run {
            true => (longest.max(self.pace.least_run), true),
            false => (longest, false),
        }
    }

    fn run_text(&self) -> String {
        let (run, at_least) = self.run();
        format!("{}{}", if at_least { "at least " } else { "" }, seconds(run))
    }

    fn calls_in(&self, span: Duration) -> f64 {
        self.task.calls_per_run() * self.task.runs_in(span)
    }

    fn problems(&self) -> Vec<String> {
        let Finding { task, pace, .. } = self;
        let name = &task.name;
        if let Some(refusal) =
            task.steps.iter().find_map(|step| policy::fits(&step.budget_request).err())
        {
            return vec![format!("{name} can never go. {}", refusal.detail)];
        }
        let mut problems = Vec::new();
        if pace.workers > FULL {
            let (needed, workers) = (amount(pace.workers * task.workers as f64), task.workers);
            problems
                .push(format!("{name} needs {needed} calls in flight; `workers` is {workers}."));
        }
        if pace.backlog_growth > 1e-6 {
            let growth = amount(pace.backlog_growth);
            problems.push(format!("The backlog of {name} grows by {growth} calls a minute."));
        } else if self.run().0 > task.deadline() {
            let (run, deadline) = (self.run_text(), seconds(task.deadline()));
            problems.push(format!("A run of {name} takes {run}, and must end within {deadline}."));
        }
        problems
    }

    fn notes(&self) -> Vec<String> {
        let (name, mut notes) = (&self.task.name, Vec::new());
        if self.timing.over_max_wait > 0 {
            let calls = amount(self.timing.over_max_wait as f64);
            let longest = table::duration(self.timing.longest_wait);
            notes.push(format!(
                "{name} waits past max_wait for {calls} of its calls, up to {longest}: it must \
                 retry those after a 429."
            ));
        }
        notes.extend(self.after_outage.map(|timing| match (timing.interrupted, timing.drained) {
            (false, _) => format!("No simulated call of {name} meets the outage."),
            (true, Some(time)) => {
                format!("{name} catches up {} after the outage.", table::duration(time))
            }
            (true, None) => format!("{name} has not caught up on the outage when the plot ends."),
        }));
        notes
    }

    fn json(&self) -> Value {
        let Finding { task, pace, timing, after_outage } = self;
        let (run, at_least) = self.run();
        let drained = after_outage.and_then(|timing| match timing.interrupted {
            true => timing.drained,
            false => timing.longest_run.map(|_| Duration::ZERO),
        });
        json!({
            "calls_per_run": task.calls_per_run(),
            "calls_per_day": self.calls_in(DAY),
            "calls_per_30_days": self.calls_in(DAY * 30),
            "concurrency_needed": task.concurrency_needed(),
            "workers": task.workers,
            "run_seconds": run,
            "run_is_lower_bound": at_least,
            "longest_wait_seconds": timing.longest_wait.as_secs_f64(),
            "calls_over_max_wait": timing.over_max_wait,
            "backlog_growth_per_minute": pace.backlog_growth,
            "drain_seconds": drained.map(|time| time.as_secs_f64()),
            "binding": pace.binding.map(limit_json),
        })
    }
}

fn task_table(findings: &[Finding<'_>]) -> Table {
    let mut table = Table::new([
        "TASK",
        "CALLS/RUN",
        "/DAY",
        "/30 DAYS",
        "IN FLIGHT",
        "WORKERS",
        "LONGEST RUN",
    ]);
    for finding @ Finding { task, .. } in findings {
        let (day, month) = (finding.calls_in(DAY), finding.calls_in(DAY * 30));
        let in_flight = (task.concurrency_needed() * 100.0).ceil() / 100.0;
        let figures = [task.calls_per_run(), day, month, in_flight, task.workers as f64];
        let figures = figures.map(amount).into_iter().chain([finding.run_text()]);
        table.row([Cell::new(&task.name)].into_iter().chain(figures.map(Cell::number)));
    }
    table
}

fn limit_table(uses: &BTreeMap<Budget, Use>) -> Table {
    let mut table = Table::new(["LIMIT", "SCOPE", "DEMAND", "AVAILABLE", "OF", "USE"]);
    for ((provider, limit, scope), used) in uses {
        let tone = match used.share() {
            ..0.8 => Tone::Good,
            ..=FULL => Tone::Warning,
            _ => Tone::Bad,
        };
        let unenforced = if used.limit.enforce { "" } else { " (not enforced)" };
        table.row([
            Cell::new(format!("{provider}/{limit}")),
            Cell::new(sheet::scope(scope)),
            Cell::number(amount((used.demand * 1e4).round() / 1e4)),
            Cell::number(amount(used.available)),
            Cell::new(sheet::allowance(&used.limit) + unenforced),
            Cell::number(percent((used.share() * 1e8).round() / 1e8)).tone(tone),
        ]);
    }
    table
}

fn limit_json(((provider, _, scope), used): (&Budget, &Use)) -> Value {
    let mut limit = sheet::limit_json(&used.limit);
    limit["provider"] = json!(provider);
    limit["scope"] = json!(scope);
    limit["demand"] = json!(used.demand);
    limit["available"] = json!(used.available);
    limit["use"] = json!(used.share());
    limit
}

fn excess(budget: &Budget, Use { limit, demand, available }: &Use) -> String {
    let (unit, window) = (limit.unit.name(), sheet::window(limit));
    let (demand, available) = (amount(*demand), amount(*available));
    format!("{} is asked for {demand} {unit} {window}, and has {available}.", name(budget))
}

pub fn name((provider, limit, scope): &Budget) -> String {
    format!("{provider}/{limit} ({})", sheet::scope(scope))
}

fn seconds(seconds: f64) -> String {
    table::duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
