//! `outpace plan`: the arguments and the output of [`crate::planner`].

mod demand;
mod plot;
mod replay;

use std::fs::File;
use std::io::{BufReader, stdin};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Context;
use jiff::Timestamp;
use outpace_core::policy::{self, Demand, Policy};
use serde_json::Value;

use self::plot::Plot;
use super::operate::{GatewayArgs, live_state};
use super::output::{print_warnings, try_print};
use crate::planner::{self, ImportedLog, LiveState, Timeline};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the calls do not fit, and with 2 on bad input.")]
pub struct Args {
    /// A YAML file of tasks
    #[arg(required_unless_present = "replay")]
    demand: Option<PathBuf>,
    /// Replay this access log in place of a demand; - is standard input
    #[arg(long, value_name = "LOG", conflicts_with_all = ["demand", "start", "max_calls"])]
    replay: Option<PathBuf>,
    /// Plan from now, with a running gateway's spend, learned amounts and pauses
    #[arg(long, conflicts_with_all = ["replay", "start"])]
    live: bool,
    /// When the planned day begins, as in 2027-01-04T08:00Z [default: the next midnight in UTC]
    #[arg(long, value_name = "TIME")]
    start: Option<Timestamp>,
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
    #[command(flatten)]
    gateway: GatewayArgs,
}

/// Returns whether the calls fit.
pub fn run(args: Args) -> anyhow::Result<bool> {
    let (mut policy, _) = policy::load_without_secrets(args.gateway.policy.path())?;
    // Under `mode: watch` every demand would fit.
    policy.enforce_limits();
    match (&args.replay, &args.demand) {
        (Some(log), _) => args.replay(log, &policy),
        (None, demand) => args.plan(demand.as_ref().context("name a demand file")?, &policy),
    }
}

impl Args {
    fn plan(&self, file: &Path, policy: &Policy) -> anyhow::Result<bool> {
        let mut demand = Demand::load(file, policy)?;
        let is_live = self.live || (self.gateway.is_named_by_flag() && self.start.is_none());
        let live = if is_live { live_state(&self.gateway, &demand)? } else { LiveState::default() };
        live.apply_amounts(&mut demand);
        let demand = Rc::new(demand);
        print_warnings(&demand.warnings);
        let midnight = Timestamp::from_second((Timestamp::now().as_second() / 86_400 + 1) * 86_400);
        let start = self.start.or(is_live.then(Timestamp::now)).map_or(midnight, Ok)?;
        let plan = planner::plan(&demand, (start.into(), &live), self.max_calls)?;
        let timeline = &plan.outage_day.as_ref().unwrap_or(&plan.day).timeline;
        self.print(timeline, demand::json(&plan, &demand.warnings), demand::text(&plan))?;
        Ok(plan.fits())
    }

    fn replay(&self, file: &Path, policy: &Policy) -> anyhow::Result<bool> {
        let name = file.display().to_string();
        let open = || File::open(file).with_context(|| format!("cannot read {name}"));
        let log = Rc::new(match name.as_str() {
            "-" => ImportedLog::read(&name, stdin().lock(), policy)?,
            _ => ImportedLog::read(&name, BufReader::new(open()?), policy)?,
        });
        print_warnings(&log.warnings);
        let replay = planner::replay(&log)?;
        self.print(&replay.timeline, replay::json(&log, &replay), replay::text(&log, &replay))?;
        Ok(replay.refused == 0)
    }

    /// `text` is what goes above the plot and what goes below it.
    fn print(&self, timeline: &Timeline, json: Value, text: [String; 2]) -> anyhow::Result<()> {
        let (plot, [tables, conclusion]) = (Plot::new(timeline), text);
        if let Some(file) = &self.svg {
            std::fs::write(file, plot.svg())
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        try_print(match self.json {
            true => format!("{:#}\n", rounded(json)),
            false => format!("{tables}\n{}{conclusion}", plot.text()),
        })?;
        Ok(())
    }
}

/// Rounds each number to six decimals, and writes whole numbers without any.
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
