//! A demand's use of each budget in the long run, by arithmetic. A simulated day cannot judge a
//! monthly quota, so this does.

use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::Arc;

use outpace_core::model::{Amount, BudgetKey, Claim, Kind, Limit, Period, ReserveId, Time};
use outpace_core::policy::{DAY, Demand, Task};

use super::live::LiveState;
use super::timeline::usage;

/// A share above this is over its limit. The excess over 1 allows for rounding in a demand that is
/// exactly at its limit.
pub const FULL: f64 = 1.0 + 1e-9;

const MEAN_MONTH_DAYS: f64 = 365.25 / 12.0;

pub type Loads = BTreeMap<BudgetKey, BudgetLoad>;

/// Whether a quota is judged on its busiest period, such as a month of 31 days, or on a mean one.
#[derive(Clone, Copy, PartialEq)]
pub enum QuotaPeriod {
    Busiest,
    Mean,
}

/// What a demand asks of one budget.
#[derive(Clone)]
pub struct BudgetLoad {
    pub key: BudgetKey,
    pub limit: Arc<Limit>,
    /// Units in one window. For concurrency, calls in flight.
    pub demand: f64,
    /// What those calls may use: the capacity, less headroom and other callers' reserves.
    pub available: f64,
}

/// What holds one task back.
pub struct TaskLoad {
    /// The fullest enforced budget that the task needs.
    pub binding: Option<BudgetLoad>,
    /// The share of the time that its workers are busy. Above 1, there are too few.
    pub worker_share: f64,
    /// By how many calls a minute its backlog grows.
    pub backlog_growth: f64,
    /// The limits and the workers allow no run to be shorter than this.
    pub min_run_seconds: f64,
}

impl BudgetLoad {
    pub fn share(&self) -> f64 {
        self.demand / self.available.max(Amount::LEAST.as_f64())
    }
}

/// The load on each budget that the demand needs.
pub fn budget_loads(demand: &Demand, start: Time, period: QuotaPeriod) -> Loads {
    let mut demands: BTreeMap<&BudgetKey, Vec<(&Claim, f64)>> = BTreeMap::new();
    for task in &demand.tasks {
        for (claim, per_run) in usage_per_run(task) {
            let used = per_run * runs_in_window(task, &claim.limit, start, period);
            demands.entry(&claim.key).or_default().push((claim, used));
        }
    }
    // Calls that must leave more headroom have less available. Each amount of headroom therefore
    // gives a load of its own, and the budget's load is the highest of those.
    let highest = demands.into_iter().filter_map(|(key, claims)| {
        let by_headroom = BTreeMap::from_iter(claims.iter().map(|(it, _)| (it.headroom, *it)));
        let loads = by_headroom.values().map(|claim| load_at_headroom(claim, &claims));
        Some((key.clone(), loads.max_by(|one, other| one.share().total_cmp(&other.share()))?))
    });
    highest.collect()
}

/// Where the rest of a quota's present period is fuller than a whole one, makes that the quota's load.
/// A task that runs once is left out if its `within` lets it wait for the next period.
pub fn allow_for_spend(loads: &mut Loads, demand: &Demand, live: &LiveState) {
    for load in loads.values_mut().filter(|load| matches!(load.limit.kind, Kind::Quota(_))) {
        let Some(spent) = live.budgets.get(&load.key).filter(|it| it.used > 0.0) else { continue };
        let before_reset =
            demand.tasks.iter().filter(|task| task.after < spent.reset).map(|task| {
                let left = spent.reset - task.after;
                let runs = match task.every {
                    Some(every) => (left.as_secs_f64() / every).ceil(),
                    None => f64::from(task.within.is_none_or(|within| within <= left)),
                };
                runs * usage_per_run(task)
                    .filter(|(it, _)| it.key == load.key)
                    .map(|(_, used)| used)
                    .sum::<f64>()
            });
        let rest = BudgetLoad {
            demand: before_reset.sum(),
            available: (load.available - spent.used_for(&load.key, demand)).max(0.0),
            ..load.clone()
        };
        if rest.share() > load.share() {
            *load = rest;
        }
    }
}

/// The highest load among enforced limits that have any demand.
pub fn fullest<'a>(loads: impl Iterator<Item = &'a BudgetLoad>) -> Option<&'a BudgetLoad> {
    let enforced = loads.filter(|load| load.limit.enforce && load.demand > 0.0);
    enforced.max_by(|one, other| one.share().total_cmp(&other.share()))
}

/// `busiest` and `mean` are the whole demand's loads, for each [`QuotaPeriod`].
pub fn task_load(task: &Task, busiest: &Loads, mean: &Loads) -> TaskLoad {
    let mut needs: BTreeMap<&BudgetKey, (&Claim, f64)> = BTreeMap::new();
    for (claim, per_run) in usage_per_run(task).filter(|(claim, _)| claim.limit.enforce) {
        needs.entry(&claim.key).or_insert((claim, 0.0)).1 += per_run;
    }
    let binding = fullest(needs.keys().filter_map(|key| busiest.get(key))).cloned();
    let worker_share = task.busy_seconds() / task.period() / task.workers as f64;
    let steady = fullest(needs.keys().filter_map(|key| mean.get(key)));
    let load = steady.map_or(0.0, BudgetLoad::share).max(worker_share).max(1.0);
    let per_minute = task.every.map_or(0.0, |every| task.calls_per_run() * 60.0 / every);
    let run_times = needs.values().map(|(claim, amount)| {
        let windows = amount / claim.limit.capacity.max(Amount::LEAST).as_f64();
        // A run need not wait for its first window, since a whole limit can be spent at once. Under
        // a quota it may get a second for free, if a new period begins just after.
        let free_windows = match claim.limit.kind {
            Kind::Concurrency | Kind::Rate { spread: true, .. } => 0.0,
            Kind::Rate { .. } | Kind::Bucket { .. } => 1.0,
            Kind::Quota(_) => 2.0,
        };
        (windows - free_windows) * claim.limit.window().map_or(1.0, |window| window.as_secs_f64())
    });
    TaskLoad {
        binding,
        worker_share,
        backlog_growth: per_minute * (1.0 - 1.0 / load),
        min_run_seconds: run_times.fold(task.seconds_without_waiting(), f64::max),
    }
}

/// Each claim of each step, with what that step's calls use of its limit in one run.
fn usage_per_run(task: &Task) -> impl Iterator<Item = (&Claim, f64)> {
    task.steps.iter().flat_map(|step| {
        let claims = step.budget_request.claims.iter();
        claims.map(|claim| (claim, step.calls * usage(&claim.limit, claim.cost, step.duration)))
    })
}

/// How many of the task's runs count against one window of `limit`.
fn runs_in_window(task: &Task, limit: &Limit, start: Time, period: QuotaPeriod) -> f64 {
    let is_busiest = period == QuotaPeriod::Busiest;
    let window = match &limit.kind {
        Kind::Quota(calendar) if matches!(calendar.period, Period::Month(_)) => {
            // A task that runs once is spread over each month that its `within` reaches into.
            if task.every.is_none() {
                let within = task.within.unwrap_or(DAY);
                let ends = successors(Some(start + task.after), |time| {
                    Some(calendar.end_of((*time).into()))
                });
                let months = ends.take_while(|time| *time < start + task.after + within).count();
                return 1.0 / months.max(1) as f64;
            }
            Some(DAY.mul_f64(if is_busiest { 31.0 } else { MEAN_MONTH_DAYS }))
        }
        _ => limit.window(),
    };
    let runs = window.map_or(1.0, |window| window.as_secs_f64()) / task.period();
    match (task.every, &limit.kind) {
        (None, _) => runs.min(1.0),
        (Some(_), Kind::Quota(_)) if is_busiest && runs > 1.0 => (runs - 1e-6).ceil(),
        (Some(_), _) => runs,
    }
}

/// The load from those of `claims` that must leave at least as much headroom as `claim` must.
fn load_at_headroom(claim: &Claim, claims: &[(&Claim, f64)]) -> BudgetLoad {
    let limit = claim.limit.clone();
    let mut demands: BTreeMap<ReserveId, f64> = BTreeMap::new();
    for (other, used) in claims.iter().filter(|(other, _)| other.headroom >= claim.headroom) {
        *demands.entry(other.reserve_id).or_default() += used;
    }
    let reserves = || demands.iter().map(|(id, used)| (limit.reserve_of(*id).as_f64(), *used));
    // A caller that needs the shared part cannot use another caller's unspent reserve. So if there
    // is such a caller, each reserve counts as available only as far as its owner uses it.
    let needs_shared = reserves().any(|(reserve, used)| used > reserve);
    let reserved = reserves().map(|(all, used)| if needs_shared { all.min(used) } else { all });
    let shared = claim.ceiling() - limit.reserve_of(claim.reserve_id);
    let available = reserved.sum::<f64>() + shared.as_f64();
    BudgetLoad { key: claim.key.clone(), demand: demands.values().sum(), available, limit }
}
