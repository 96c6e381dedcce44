//! `outpace plan`: whether a demand fits, or how a log's calls would fare under other limits.
//!
//! `sums` judges the long run by arithmetic. `rehearsal` and `replay` send calls through `model`,
//! the real admission on a virtual clock, and `plot` draws what it tallied.

mod log;
mod model;
mod plot;
mod rehearsal;
mod replay;
mod report;
mod sums;
mod tally;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use serde_json::Value;

use self::plot::Plot;
use super::{PolicyFile, table};
use outpace_core::model::Time;
use outpace_core::policy::{self, Demand, Policy};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the calls do not fit, and with 2 on bad input.")]
pub struct Args {
    /// A YAML file of tasks
    #[arg(required_unless_present = "replay")]
    demand: Option<PathBuf>,
    /// Replay this access log in place of a demand; - is standard input
    #[arg(long, value_name = "LOG", conflicts_with_all = ["demand", "start", "max_calls"])]
    replay: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFile,
    /// When the planned day begins, as in 2027-01-04T08:00Z [default: the next midnight in UTC]
    #[arg(long, value_name = "TIME")]
    start: Option<jiff::Timestamp>,
    /// Stop simulating after this many calls, and judge the rest by arithmetic
    #[arg(long, value_name = "N", default_value_t = 500_000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    max_calls: u64,
    /// Also write the plot to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A plan or a replay, in each of its forms.
struct Answer {
    fits: bool,
    tables: String,
    verdict: String,
    json: Value,
    plot: Plot,
}

/// Returns whether the calls fit.
pub fn run(args: Args) -> anyhow::Result<bool> {
    let (policy, _) = policy::load_without_secrets(args.policy.path())?;
    let answer = match (&args.replay, &args.demand) {
        (Some(log), _) => replay::run(log, &policy)?,
        (None, demand) => args.plan(demand.as_ref().context("name a demand file")?, &policy)?,
    };
    if let Some(file) = &args.svg {
        std::fs::write(file, answer.plot.svg())
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    table::print_if_read(match args.json {
        true => format!("{:#}\n", rounded(answer.json)),
        false => format!("{}\n{}{}", answer.tables, answer.plot.text(), answer.verdict),
    })?;
    Ok(answer.fits)
}

impl Args {
    fn plan(&self, file: &Path, policy: &Policy) -> anyhow::Result<Answer> {
        let demand = Rc::new(Demand::load(file, policy)?);
        for warning in &demand.warnings {
            eprintln!("warning: {}", table::harmless(warning));
        }
        let tomorrow = || {
            jiff::Timestamp::from_second((jiff::Timestamp::now().as_second() / 86_400 + 1) * 86_400)
        };
        let start = Time::from(self.start.map_or_else(tomorrow, Ok)?);
        let rehearse = |outage| rehearsal::run(demand.clone(), start, outage, self.max_calls);
        let usual = rehearse(None)?;
        let interrupted = demand.outage.map(|outage| rehearse(Some(outage))).transpose()?;
        Ok(report::answer(&demand, &usual, interrupted.as_ref()))
    }
}

/// To six decimals, and whole numbers without any.
fn rounded(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(rounded).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, one)| (key, rounded(one))).collect(),
        Value::Number(number) => match number.as_f64().map(|exact| (exact * 1e6).round() / 1e6) {
            Some(near) if near.fract() == 0.0 && near.abs() < 1e18 => (near as i64).into(),
            near => near.into(),
        },
        other => other,
    }
}
