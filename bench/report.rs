//! A benchmark's figures, held against their targets.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::support::project_path;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    benchmark: &'static str,
    /// The folder of Cargo's profile: `release`, `quick` or `debug`.
    build: String,
    cores: usize,
    started: jiff::Timestamp,
    figures: Vec<Figure>,
    #[serde(skip)]
    case: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    Under(f64),
    Exactly(f64),
}

#[derive(Serialize)]
struct Figure {
    case: String,
    name: String,
    value: f64,
    unit: &'static str,
    target: Option<Target>,
    met: bool,
}

impl Report {
    pub fn new(benchmark: &'static str) -> Report {
        let build = Path::new(env!("CARGO_BIN_EXE_outpace")).parent().and_then(Path::file_name);
        Report {
            version: FORMAT_VERSION,
            benchmark,
            build: build.unwrap_or_default().display().to_string(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            started: jiff::Timestamp::now(),
            figures: Vec::new(),
            case: String::new(),
        }
    }

    /// Starts a case, to which the figures that follow belong.
    pub fn case(&mut self, name: &str) {
        eprintln!("{}: {name}", self.benchmark);
        self.case = name.to_owned();
    }

    /// A figure that must meet its target.
    pub fn check(&mut self, name: &str, value: f64, unit: &'static str, target: Target) {
        self.add(name, value, unit, Some(target));
    }

    /// A figure that only informs.
    pub fn note(&mut self, name: &str, value: f64, unit: &'static str) {
        self.add(name, value, unit, None);
    }

    pub fn missed(&self) -> usize {
        self.figures.iter().filter(|figure| !figure.met).count()
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let dir = project_path("target/bench");
        std::fs::create_dir_all(&dir)?;
        let file = dir.join(self.benchmark).with_extension("json");
        Ok(std::fs::write(file, serde_json::to_string_pretty(self)? + "\n")?)
    }

    pub fn print(&self) {
        let Report { benchmark, build, cores, .. } = self;
        println!("\n{benchmark} ({build} build, {cores} cores; target/bench/{benchmark}.json)");
        for case in self.figures.chunk_by(|one, next| one.case == next.case) {
            println!("  {}", case[0].case);
            for Figure { name, value, unit, target, met, .. } in case {
                let value = (value * 100.0).round() / 100.0;
                let verdict = if *met { "met" } else { "MISSED" };
                let verdict = target.map(|target| format!("{:16} {verdict}", target.to_string()));
                let line =
                    format!("    {name:36}{value:>12} {unit:6} {}", verdict.unwrap_or_default());
                println!("{}", line.trim_end());
            }
        }
    }

    fn add(&mut self, name: &str, value: f64, unit: &'static str, target: Option<Target>) {
        let met = match target {
            Some(Target::AtLeast(bound)) => value >= bound,
            Some(Target::Under(bound)) => value < bound,
            Some(Target::Exactly(bound)) => value == bound,
            None => true,
        };
        let (case, name) = (self.case.clone(), name.to_owned());
        self.figures.push(Figure { case, name, value, unit, target, met });
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::AtLeast(bound) => write!(out, "at least {bound}"),
            Target::Under(bound) => write!(out, "under {bound}"),
            Target::Exactly(bound) => write!(out, "exactly {bound}"),
        }
    }
}
