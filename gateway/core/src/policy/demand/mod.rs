//! A demand file: the calls that someone means to make, checked against a policy's names.

mod raw;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::check::{at_least_one, supported_version};
use super::error::{At, Checked, Mistake, ensure};
use super::load::{contents, located};
use super::raw::{Count, Either, Named, Number, Span, Text};
use super::read::{self, Node};
use super::{CallDescription, Policy, PolicyError, Provider};
use crate::model::{Amount, BudgetRequest, Claim, Name, Unit};

pub const DAY: Duration = Duration::from_secs(86_400);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
const MAX_CALLS_PER_DAY: f64 = 1e10;
const MAX_AT_ONCE: usize = 100_000;

pub struct Demand {
    /// In order of name.
    pub tasks: Vec<Task>,
    pub outage: Option<Outage>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Outage {
    pub after: Duration,
    pub duration: Duration,
}

pub struct Task {
    pub name: Name,
    /// Seconds from one run to the next; `None` for a task that runs once.
    pub every: Option<f64>,
    pub after: Duration,
    pub within: Option<Duration>,
    pub workers: usize,
    pub steps: Vec<Step>,
}

pub struct Step {
    /// Calls in one run, including the expected retries, so it may have a fraction.
    pub calls: f64,
    pub provider: Arc<Provider>,
    pub budget_request: Arc<BudgetRequest>,
    pub duration: Duration,
    /// The time from the end of one call to the start of the next.
    pub interval: Duration,
    pub workers: Option<usize>,
    pub max_wait: Duration,
}

impl Demand {
    pub fn load(file: &Path, policy: &Policy) -> Result<Demand, PolicyError> {
        let root = read::parse(&contents(file)?.replace("\r\n", "\n"));
        let root = root.map_err(|mistake| located(file, &Node::default(), mistake))?;
        let checked = raw::Demand::deserialize(&root).and_then(|raw| demand(&raw, policy));
        checked.map_err(|mistake| located(file, &root, mistake))
    }
}

impl Task {
    pub fn calls_per_run(&self) -> f64 {
        self.steps.iter().map(|step| step.calls).sum()
    }

    /// How many runs start within `span`, on average.
    pub fn runs_in(&self, span: Duration) -> f64 {
        self.every.map_or(1.0, |every| span.as_secs_f64() / every)
    }

    /// The seconds over which one run's calls are averaged: the time between runs, or for a task
    /// that runs once, `within` but at least a day.
    pub fn period(&self) -> f64 {
        self.every.unwrap_or(self.within.unwrap_or(DAY).max(DAY).as_secs_f64())
    }

    /// How many calls must be in flight at once to keep up with the runs and end each in time.
    pub fn concurrency_needed(&self) -> f64 {
        let within = self.within.map_or(f64::MAX, |within| within.as_secs_f64());
        self.busy_seconds() / within.min(self.period())
    }

    /// The sum of the durations of a run's calls.
    pub fn busy_seconds(&self) -> f64 {
        self.steps.iter().map(|step| step.calls * step.duration.as_secs_f64()).sum()
    }

    /// How many of `step`'s calls may be in flight at once.
    pub fn workers_for(&self, step: &Step) -> usize {
        step.workers.unwrap_or(usize::MAX).min(self.workers)
    }

    /// The seconds that a run would take if no call ever waited.
    pub fn seconds_without_waiting(&self) -> f64 {
        let seconds = self.steps.iter().map(|step| {
            let rounds = (step.calls / self.workers_for(step) as f64).ceil();
            rounds * step.duration.as_secs_f64()
                + (rounds - 1.0).max(0.0) * step.interval.as_secs_f64()
        });
        seconds.sum()
    }

    /// The seconds after which a run is late.
    pub fn deadline(&self) -> f64 {
        let max_wait =
            self.steps.iter().map(|step| step.max_wait.as_secs_f64()).fold(0.0, f64::max);
        match (self.within, self.every) {
            (Some(within), _) => within.as_secs_f64(),
            (None, Some(every)) => self.seconds_without_waiting() + every.max(max_wait),
            (None, None) => DAY.as_secs_f64(),
        }
    }
}

fn demand(raw: &raw::Demand, policy: &Policy) -> Checked<Demand> {
    supported_version(&raw.version)?;
    ensure(!raw.tasks.is_empty(), "there must be a task").at("tasks")?;
    let mut warnings = Vec::new();
    let tasks = raw.tasks.iter().map(|(name, raw)| task(name, raw, policy, &mut warnings).at(name));
    let tasks = tasks.collect::<Checked<_>>().at("tasks")?;
    warnings.dedup();
    let outage = raw.outage.as_ref().map(|outage| match outage {
        Either::Short(duration) => Outage { after: Duration::ZERO, duration: duration.0 },
        Either::Long(long) => {
            Outage { after: Span::or(&long.after, Duration::ZERO), duration: long.duration.0 }
        }
    });
    let in_a_day = outage.is_none_or(|outage| outage.after < DAY && outage.duration <= DAY);
    ensure(in_a_day, "it must start within a day, and last a day at most").at("outage")?;
    Ok(Demand { tasks, outage, warnings })
}

fn task(name: &str, raw: &raw::Task, policy: &Policy, warnings: &mut Vec<String>) -> Checked<Task> {
    let every = match (&raw.every, &raw.rate, &raw.per) {
        (None, None, None) => None,
        (Some(every), None, None) => Some(every.0.as_secs_f64()),
        (None, Some(rate), Some(per)) => Some(per.0.as_secs_f64() / rate.0),
        _ => return Err(Mistake::new("a task has `every`, or `rate` with `per`, or none of them")),
    };
    let possible = |seconds: f64| seconds > 0.0 && seconds <= LONGEST.as_secs_f64();
    ensure(every.is_none_or(possible), "runs must be more than 0s and at most 366d apart")?;
    let within = raw.within.as_ref().map(|within| within.0);
    let in_time = within.is_none_or(|within| possible(within.as_secs_f64()));
    ensure(in_time, "it must be more than 0s and at most 366d").at("within")?;
    let after = Span::or(&raw.after, Duration::ZERO);
    ensure(after < DAY, "the first run must start within a day").at("after")?;

    let one_call = [raw::Step { calls: Some(Count(1)), ..raw::Step::default() }];
    let steps = raw.steps.as_deref().unwrap_or(&one_call);
    ensure(!steps.is_empty(), "there must be a step").at("steps")?;
    let steps = steps.iter().enumerate().map(|(index, own)| {
        let mut warn = |text| warnings.push(format!("{name}: {text}"));
        step(own, raw, policy, &mut warn).map_err(|mistake| match set_by(own, &mistake) {
            true => mistake.at(index).at("steps"),
            false => mistake,
        })
    });
    let steps = steps.collect::<Checked<_>>()?;

    let mut task = Task { name: name.into(), every, after, within, workers: 1, steps };
    let calls = task.calls_per_run() * task.runs_in(DAY).max(1.0);
    let too_many = "the planner takes at most 10 billion calls a day or a run";
    ensure(calls <= MAX_CALLS_PER_DAY, too_many)?;
    let enough = (2.0 * task.concurrency_needed()).ceil() as usize;
    let widest = task.steps.iter().filter_map(|step| step.workers).fold(enough, usize::max);
    task.workers = at_least_one(&raw.workers).at("workers")?.unwrap_or(widest.max(1));
    let overlapping = (task.seconds_without_waiting() / task.period()) as usize;
    let at_once = task.workers.max(overlapping);
    ensure(at_once <= MAX_AT_ONCE, "the planner takes at most 100,000 calls or runs at once")?;
    Ok(task)
}

/// Whether the mistake is in a key that the step sets itself, and not in one that it inherits from
/// its task.
fn set_by(step: &raw::Step, mistake: &Mistake) -> bool {
    match mistake.path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["provider"] => step.provider.is_some(),
        ["route"] => step.route.is_some(),
        ["account"] => step.account.is_some(),
        ["caller"] => step.caller.is_some(),
        ["cost", unit] => step.cost.contains_key(unit),
        ["values", name] => step.values.contains_key(name),
        _ => true,
    }
}

fn step(
    own: &raw::Step,
    task: &raw::Task,
    policy: &Policy,
    warn: &mut impl FnMut(String),
) -> Checked<Step> {
    let either =
        |own: &Option<Text>, task: &Option<Text>| Some(own.as_ref().or(task.as_ref())?.0.clone());
    let provider = either(&own.provider, &task.provider);
    let values = task.values.iter().chain(&own.values);
    let described = CallDescription {
        provider: provider.ok_or_else(|| Mistake::new("it is required")).at("provider")?,
        route: either(&own.route, &task.route),
        account: either(&own.account, &task.account),
        caller: either(&own.caller, &task.caller),
        priority: own.priority.or(task.priority),
        values: values.map(|(name, value)| (name.into(), value.0.clone())).collect(),
    };
    let (call, caller) = policy.describe(&described)?;
    let provider = call.provider.clone();
    for name in described.values.keys() {
        known("value", name, provider.value_names()).at("values")?;
    }
    let units = provider.limits.iter().chain(provider.shared_limits()).map(|limit| &limit.unit);
    let priced: Vec<_> =
        units.filter(|unit| **unit != Unit::Requests).flat_map(Unit::cost_names).collect();
    for unit in task.cost.keys().chain(own.cost.keys()) {
        known("unit of a limit", unit, priced.iter().copied()).at("cost")?;
    }

    let mut budget_request = BudgetRequest::clone(&call.budget_request);
    for (index, claim) in budget_request.claims.iter_mut().enumerate() {
        let unit = claim.limit.unit.name();
        let given = |costs: &Named<Number>| {
            claim.limit.unit.cost_names().find_map(|name| costs.get(name).cloned())
        };
        match given(&own.cost).or(given(&task.cost)) {
            Some(cost) => claim.cost = Amount::from_f64(cost.0),
            None if call.is_metered(index) => warn(format!(
                "the cost in {unit} depends on the call, and is taken as {}; set `cost`",
                claim.cost
            )),
            None => {}
        }
    }
    let duration = own.duration.as_ref().or(task.duration.as_ref());
    let timed = |claim: &Claim| claim.limit.unit == Unit::Seconds || claim.limit.window().is_none();
    if duration.is_none() && budget_request.claims.iter().any(timed) {
        warn("without `duration`, limits on concurrency and time are not judged".into());
    }
    let retries = own.retries.as_ref().or(task.retries.as_ref()).map_or(0.0, |share| share.0);
    let one_by_one = own.page_size.is_some() || own.interval.is_some();
    Ok(Step {
        calls: calls(own)? as f64 * (1.0 + retries),
        budget_request: Arc::new(budget_request),
        duration: duration.map_or(Duration::ZERO, |duration| duration.0),
        interval: Span::or(&own.interval, Duration::ZERO),
        workers: at_least_one(&own.workers).at("workers")?.or(one_by_one.then_some(1)),
        max_wait: caller.max_wait.unwrap_or(provider.max_wait),
        provider,
    })
}

fn calls(step: &raw::Step) -> Checked<usize> {
    let page = at_least_one(&step.page_size).at("page_size")?;
    let batch = at_least_one(&step.batch_size).at("batch_size")?;
    match (&step.calls, &step.records, page, batch) {
        (Some(calls), None, None, None) => Ok(calls.0),
        // Even with no records, it takes one page to learn that there are none.
        (None, Some(records), Some(page), None) => Ok(records.0.div_ceil(page).max(1)),
        (None, Some(records), None, batch) => Ok(records.0.div_ceil(batch.unwrap_or(1))),
        _ => Err(Mistake::new(
            "a step has `calls`, or `records` with at most one of `page_size` and `batch_size`",
        )),
    }
}

fn known<'a>(thing: &str, name: &str, names: impl Iterator<Item = &'a str>) -> Checked<()> {
    let names: Vec<_> = names.collect();
    if names.contains(&name) { Ok(()) } else { Err(Mistake::unknown(thing, name, names).at(name)) }
}
