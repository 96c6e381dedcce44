//! Shows a demand's plan as text and as JSON.

use std::time::Duration;

use outpace_core::learn::INFERRED;
use outpace_core::policy::{DAY, Task};
use serde_json::{Value, json};

use crate::cli::output::{self, Cell, Table, amount, budget_name, duration, percent, seconds};
use crate::planner::{BudgetLoad, FULL, Plan, TaskPlan, TaskProblem};

/// Returns the tables and the conclusion.
pub fn text(plan: &Plan) -> [String; 2] {
    let binding = plan.binding().map(|load| {
        format!("The limit that binds is {}, at {}.", budget_name(&load.key), percent(load.share()))
    });
    let lines = notes(plan).into_iter().chain(binding).chain(problems(plan));
    let last = match plan.fits() {
        true => Cell::new("The demand fits.").style(output::GOOD),
        false => Cell::new("The demand does not fit.").style(output::BAD),
    };
    let conclusion = lines.map(Cell::new).chain([last]).map(Cell::line).collect();
    [format!("{}\n{}", task_table(plan), limit_table(plan)), conclusion]
}

pub fn json(plan: &Plan, warnings: &[String]) -> Value {
    let tasks = plan.tasks.iter().map(|it| (it.task.name.to_string(), task_json(it)));
    json!({
        "fits": plan.fits(),
        "problems": problems(plan),
        "notes": notes(plan),
        "warnings": warnings,
        "tasks": tasks.collect::<Value>(),
        "limits": plan.loads.values().map(load_json).collect::<Value>(),
        "binding": plan.binding().map(load_json),
        "simulated": {
            "start": plan.day.timeline.start.timestamp(),
            "seconds": plan.day.timeline.length.as_secs_f64(),
            "calls": plan.day.calls,
            "complete": !plan.day.cut_short,
        },
    })
}

fn problems(plan: &Plan) -> Vec<String> {
    let overloads = plan.overloads().map(|BudgetLoad { key, limit, demand, available }| {
        let (name, unit, window) =
            (budget_name(key), limit.unit.name(), output::window_text(limit));
        let (demand, available) = (amount(*demand), amount(*available));
        format!("{name} is asked for {demand} {unit} {window}, and has {available}.")
    });
    overloads.chain(plan.tasks.iter().flat_map(task_problems)).collect()
}

fn task_problems(plan: &TaskPlan) -> Vec<String> {
    let Task { name, workers, .. } = plan.task;
    let describe = |problem| match problem {
        TaskProblem::NeverAdmitted(refusal) => format!("{name} can never go. {}", refusal.detail),
        TaskProblem::TooFewWorkers => {
            let needed = amount(plan.load.worker_share * *workers as f64);
            format!("{name} needs {needed} calls in flight; `workers` is {workers}.")
        }
        TaskProblem::BacklogGrows => {
            let growth = amount(plan.load.backlog_growth);
            format!("The backlog of {name} grows by {growth} calls a minute.")
        }
        TaskProblem::Late => {
            let (run, deadline) = (longest_run(plan), seconds(plan.task.deadline()));
            format!("A run of {name} takes {run}, and must end within {deadline}.")
        }
    };
    plan.problems().into_iter().map(describe).collect()
}

/// What the user should know, though it does not keep the demand from fitting.
fn notes(plan: &Plan) -> Vec<String> {
    let mut notes = Vec::new();
    for TaskPlan { task: Task { name, .. }, times, times_with_outage, .. } in &plan.tasks {
        if times.over_max_wait > 0 {
            let (calls, longest) =
                (amount(times.over_max_wait as f64), duration(times.longest_wait));
            notes.push(format!(
                "{name} waits past max_wait for {calls} of its calls, up to {longest}: it must \
                 retry those after a 429."
            ));
        }
        notes.extend(times_with_outage.map(|times| match (times.interrupted, times.caught_up) {
            (false, _) => format!("No simulated call of {name} meets the outage."),
            (true, Some(time)) => format!("{name} catches up {} after the outage.", duration(time)),
            (true, None) => format!("{name} has not caught up on the outage when the plot ends."),
        }));
    }
    let open =
        plan.loads.values().filter(|load| load.limit.is_open() && load.limit.name != INFERRED);
    notes.extend(open.map(|BudgetLoad { key, limit, .. }| match limit.is_added_and_open() {
        true => format!("What {} learns is not part of this plan. To plan against it, type it as a limit.", key.partition),
        false => format!("{} has no amount until a reply states one, so it is not judged. To plan against it, give it a `start`.", budget_name(key)),
    }));
    if plan.day.cut_short {
        let (calls, length) = (amount(plan.day.calls as f64), duration(plan.day.timeline.length));
        notes.push(format!(
            "Only the first {length} ({calls} calls) was simulated, and the rest is judged by \
             arithmetic; --max-calls simulates more."
        ));
    }
    notes
}

fn task_table(plan: &Plan) -> String {
    Table::of(&plan.tasks)
        .text("TASK", |it| &it.task.name)
        .number("CALLS/RUN", |it| amount(it.task.calls_per_run()))
        .number("/DAY", |it| amount(calls_in(it.task, DAY)))
        .number("/30 DAYS", |it| amount(calls_in(it.task, DAY * 30)))
        .number("IN FLIGHT", |it| amount((it.task.concurrency_needed() * 100.0).ceil() / 100.0))
        .number("WORKERS", |it| amount(it.task.workers as f64))
        .number("LONGEST RUN", longest_run)
        .render()
}

fn limit_table(plan: &Plan) -> String {
    let style = |load: &BudgetLoad| match load.share() {
        ..0.8 => output::GOOD,
        ..=FULL => output::WARNING,
        _ => output::BAD,
    };
    Table::of(plan.loads.values())
        .text("LIMIT", |it| format!("{}/{}", output::owner_name(&it.key), it.limit.name))
        .text("SCOPE", |it| output::scope_name(&it.key.scope))
        .number("DEMAND", |it| amount((it.demand * 1e4).round() / 1e4))
        .number("AVAILABLE", |it| output::amount_under(&it.limit, it.available))
        .text("OF", |it| output::allowance(&it.limit) + output::enforcement_note(it.limit.enforce))
        .text("ORIGIN", |it| it.limit.origin.name())
        .column("USE", |it| {
            Cell::number(percent((it.share() * 1e8).round() / 1e8)).style(style(it))
        })
        .render()
}

fn task_json(plan @ TaskPlan { task, load, times, .. }: &TaskPlan) -> Value {
    let (run, is_lower_bound) = plan.longest_run();
    let caught_up = plan.times_with_outage.and_then(|times| match times.interrupted {
        true => times.caught_up,
        false => times.longest_run.map(|_| Duration::ZERO),
    });
    json!({
        "calls_per_run": task.calls_per_run(),
        "calls_per_day": calls_in(task, DAY),
        "calls_per_30_days": calls_in(task, DAY * 30),
        "concurrency_needed": task.concurrency_needed(),
        "workers": task.workers,
        "run_seconds": run,
        "run_is_lower_bound": is_lower_bound,
        "longest_wait_seconds": times.longest_wait.as_secs_f64(),
        "calls_over_max_wait": times.over_max_wait,
        "backlog_growth_per_minute": load.backlog_growth,
        "drain_seconds": caught_up.map(|time| time.as_secs_f64()),
        "binding": load.binding.as_ref().map(load_json),
    })
}

fn load_json(load: &BudgetLoad) -> Value {
    let mut limit = output::limit_json(&load.limit);
    limit["provider"] = json!(output::owner_name(&load.key));
    limit["scope"] = json!(load.key.scope);
    limit["demand"] = json!(load.demand);
    limit["available"] = json!(load.available);
    limit["use"] = json!(load.share());
    limit
}

fn longest_run(plan: &TaskPlan) -> String {
    let (run, is_lower_bound) = plan.longest_run();
    format!("{}{}", if is_lower_bound { "at least " } else { "" }, seconds(run))
}

fn calls_in(task: &Task, span: Duration) -> f64 {
    task.calls_per_run() * task.runs_in(span)
}
