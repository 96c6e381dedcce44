//! Whether a demand fits, judged from its long-run load and its simulated first day.

use std::rc::Rc;

use outpace_core::model::{Refusal, Time};
use outpace_core::policy::{self, Demand, Task};

use super::day::{SimulatedDay, TaskTimes, simulate_day};
use super::live::LiveState;
use super::load::{self, BudgetLoad, FULL, Loads, QuotaPeriod, TaskLoad};

pub struct Plan<'a> {
    /// The load on each budget. A quota's is that of its busiest period.
    pub loads: Loads,
    pub tasks: Vec<TaskPlan<'a>>,
    pub day: SimulatedDay,
    /// The same day with the demand's outage, if it has one. It has no say in whether the demand
    /// fits.
    pub outage_day: Option<SimulatedDay>,
}

pub struct TaskPlan<'a> {
    pub task: &'a Task,
    pub load: TaskLoad,
    pub times: TaskTimes,
    pub times_with_outage: Option<TaskTimes>,
}

/// A reason why a task does not fit.
pub enum TaskProblem {
    /// One of its calls costs more than a limit could ever give it.
    NeverAdmitted(Refusal),
    TooFewWorkers,
    BacklogGrows,
    Late,
}

/// Plans a demand whose first day begins at `start`. A simulation stops after `max_calls`.
pub fn plan<'a>(
    demand: &'a Rc<Demand>,
    (start, live): (Time, &LiveState),
    max_calls: u64,
) -> std::io::Result<Plan<'a>> {
    let simulate = |outage| simulate_day((demand.clone(), live), start, outage, max_calls);
    let day = simulate(None)?;
    let outage_day = demand.outage.map(|outage| simulate(Some(outage))).transpose()?;
    let mut loads = load::budget_loads(demand, start, QuotaPeriod::Busiest);
    load::allow_for_spend(&mut loads, demand, live);
    let mean_loads = load::budget_loads(demand, start, QuotaPeriod::Mean);
    let tasks = demand.tasks.iter().enumerate().map(|(index, task)| TaskPlan {
        task,
        load: load::task_load(task, &loads, &mean_loads),
        times: day.tasks[index],
        times_with_outage: outage_day.as_ref().map(|day| day.tasks[index]),
    });
    Ok(Plan { tasks: tasks.collect(), loads, day, outage_day })
}

impl Plan<'_> {
    pub fn fits(&self) -> bool {
        self.overloads().count() == 0 && self.tasks.iter().all(|task| task.problems().is_empty())
    }

    /// The enforced budgets that are asked for more than they have.
    pub fn overloads(&self) -> impl Iterator<Item = &BudgetLoad> {
        self.loads.values().filter(|load| load.limit.enforce && load.share() > FULL)
    }

    /// The fullest enforced budget.
    pub fn binding(&self) -> Option<&BudgetLoad> {
        load::fullest(self.loads.values())
    }
}

impl TaskPlan<'_> {
    /// The seconds of the longest run, and whether that is only a lower bound because the run did
    /// not end in the simulation.
    pub fn longest_run(&self) -> (f64, bool) {
        let TaskTimes { longest_run, unfinished, .. } = self.times;
        let longest = longest_run.max(unfinished).unwrap_or_default().as_secs_f64();
        match longest_run.is_none() || unfinished > longest_run {
            true => (longest.max(self.load.min_run_seconds), true),
            false => (longest, false),
        }
    }

    pub fn problems(&self) -> Vec<TaskProblem> {
        let mut requests = self.task.steps.iter().map(|step| &step.budget_request);
        if let Some(refusal) = requests.find_map(|request| policy::fits(request).err()) {
            return vec![TaskProblem::NeverAdmitted(refusal)];
        }
        let workers = (self.load.worker_share > FULL).then_some(TaskProblem::TooFewWorkers);
        let growth = (self.load.backlog_growth > 1e-6).then_some(TaskProblem::BacklogGrows);
        let late = (self.longest_run().0 > self.task.deadline()).then_some(TaskProblem::Late);
        // A growing backlog makes runs late sooner or later, so only the cause is reported.
        workers.into_iter().chain(growth.or(late)).collect()
    }
}
