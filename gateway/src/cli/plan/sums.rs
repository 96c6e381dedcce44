//! A demand's use of each limit in the long run, by arithmetic. This is what judges a month.

use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::Arc;

use super::tally::{self, Budget};
use outpace_core::model::{Amount, Claim, Kind, Limit, Period, ReserveId, Time};
use outpace_core::policy::{DAY, Demand, Step, Task};

/// Forgives the rounding of a demand that is exactly at its limit.
pub const FULL: f64 = 1.0 + 1e-9;

const MEAN_MONTH_DAYS: f64 = 365.25 / 12.0;

/// Which of a quota's periods is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Reckoning {
    Busiest,
    Mean,
}

pub struct Use {
    pub limit: Arc<Limit>,
    /// In one window, or in flight.
    pub demand: f64,
    /// What is left to those calls by others' reserves and by headroom.
    pub available: f64,
}

/// What holds one task back.
pub struct Pace<'a> {
    /// The enforced limit that is fullest among those it needs.
    pub binding: Option<(&'a Budget, &'a Use)>,
    /// How busy its workers are, where 1 is always.
    pub workers: f64,
    /// Calls a minute.
    pub backlog_growth: f64,
    /// No run can take fewer seconds.
    pub least_run: f64,
}

impl Use {
    pub fn share(&self) -> f64 {
        self.demand / self.available.max(Amount::LEAST.as_f64())
    }
}

pub fn uses(demand: &Demand, start: Time, reckoning: Reckoning) -> BTreeMap<Budget, Use> {
    let mut claims: BTreeMap<Budget, Vec<(&Claim, f64)>> = BTreeMap::new();
    for task in &demand.tasks {
        for (step, claim) in claims_of(task) {
            let used = per_run(step, claim) * runs_in_window(task, &claim.limit, start, reckoning);
            claims
                .entry(tally::budget(&step.budget_request, claim))
                .or_default()
                .push((claim, used));
        }
    }
    let tightest = claims.into_iter().filter_map(|(budget, claims)| {
        let mut headrooms: Vec<_> = claims.iter().map(|(claim, _)| claim.headroom).collect();
        headrooms.sort();
        headrooms.dedup();
        let levels = headrooms.into_iter().filter_map(|headroom| beyond(headroom, &claims));
        Some((budget, levels.max_by(|one, other| one.share().total_cmp(&other.share()))?))
    });
    tightest.collect()
}

pub fn fullest<'a>(
    uses: impl Iterator<Item = (&'a Budget, &'a Use)>,
) -> Option<(&'a Budget, &'a Use)> {
    let enforced = uses.filter(|(_, used)| used.limit.enforce && used.demand > 0.0);
    enforced.max_by(|(_, one), (_, other)| one.share().total_cmp(&other.share()))
}

pub fn pace<'a>(
    task: &Task,
    uses: &'a BTreeMap<Budget, Use>,
    mean: &BTreeMap<Budget, Use>,
) -> Pace<'a> {
    let mut needs: BTreeMap<Budget, (&Claim, f64)> = BTreeMap::new();
    for (step, claim) in claims_of(task).filter(|(_, claim)| claim.limit.enforce) {
        let need = needs.entry(tally::budget(&step.budget_request, claim)).or_insert((claim, 0.0));
        need.1 += per_run(step, claim);
    }
    let binding = fullest(needs.keys().filter_map(|budget| uses.get_key_value(budget)));
    let workers = task.busy() / task.period() / task.workers as f64;
    let steady = fullest(needs.keys().filter_map(|budget| mean.get_key_value(budget)));
    let load = steady.map_or(0.0, |(_, used)| used.share()).max(workers).max(1.0);
    let per_minute = task.every.map_or(0.0, |every| task.calls_per_run() * 60.0 / every);
    let held = needs.values().map(|(claim, amount)| {
        let windows = amount / claim.limit.capacity.max(Amount::LEAST).as_f64();
        // A whole limit can go at once, and a quota may start afresh straight after.
        let at_once = match claim.limit.kind {
            Kind::Concurrency | Kind::Rate { spread: true, .. } => 0.0,
            Kind::Rate { .. } | Kind::Bucket { .. } => 1.0,
            Kind::Quota(_) => 2.0,
        };
        (windows - at_once) * claim.limit.window().map_or(1.0, |window| window.as_secs_f64())
    });
    Pace {
        binding,
        workers,
        backlog_growth: per_minute * (1.0 - 1.0 / load),
        least_run: held.fold(task.unhindered(), f64::max),
    }
}

fn claims_of(task: &Task) -> impl Iterator<Item = (&Step, &Claim)> {
    task.steps
        .iter()
        .flat_map(|step| step.budget_request.claims.iter().map(move |claim| (step, claim)))
}

fn per_run(step: &Step, claim: &Claim) -> f64 {
    step.calls * tally::usage(&claim.limit, claim.cost, step.duration)
}

fn runs_in_window(task: &Task, limit: &Limit, start: Time, reckoning: Reckoning) -> f64 {
    let is_busiest = reckoning == Reckoning::Busiest;
    let window = match &limit.kind {
        Kind::Quota(calendar) if matches!(calendar.period, Period::Month(_)) => {
            // A single run has a date, and may use each month that it reaches into.
            if task.every.is_none() {
                let within = task.within.unwrap_or(DAY);
                let ends =
                    successors(Some(start + task.after), |at| Some(calendar.end_of((*at).into())));
                let months = ends.take_while(|at| *at < start + task.after + within).count();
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

/// The use by those calls that must leave at least `headroom`.
fn beyond(headroom: Amount, claims: &[(&Claim, f64)]) -> Option<Use> {
    let limit = claims.first()?.0.limit.clone();
    let mut lanes: BTreeMap<ReserveId, f64> = BTreeMap::new();
    for (claim, used) in claims.iter().filter(|(claim, _)| claim.headroom >= headroom) {
        *lanes.entry(claim.reserve_id).or_default() += used;
    }
    let reserves = || lanes.iter().map(|(lane, used)| (limit.reserve_of(*lane).as_f64(), *used));
    // Once anyone needs the shared part, another's unspent reserve is of no use to it.
    let shares = reserves().any(|(reserve, used)| used > reserve);
    let reserved =
        reserves().map(|(reserve, used)| if shares { reserve.min(used) } else { reserve });
    let available = reserved.sum::<f64>() + (limit.shared() - headroom).at_least_zero().as_f64();
    Some(Use { demand: lanes.values().sum(), available, limit })
}
