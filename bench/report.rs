//! A benchmark's figures, held against their targets.

use std::fmt;
use std::path::Path;

use outpace_testkit::project_path;
use serde::Serialize;

use crate::publish;

const FORMAT_VERSION: u32 = 1;
/// How often a figure that varies is taken.
pub const ROUNDS: usize = 5;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub benchmark: &'static str,
    /// The folder of Cargo's profile: `dist`, `release` or `debug`.
    build: String,
    cores: usize,
    started: jiff::Timestamp,
    pub figures: Vec<Figure>,
    /// The name of the figure to draw.
    #[serde(skip)]
    pub plotted: Option<&'static str>,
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
pub struct Figure {
    pub case: String,
    pub name: String,
    pub value: f64,
    /// The least and the greatest, where `value` is a median.
    pub spread: Option<[f64; 2]>,
    pub unit: &'static str,
    pub target: Option<Target>,
    pub met: bool,
}

impl Report {
    pub fn new(benchmark: &'static str) -> Report {
        let binary = outpace_testkit::outpace_path();
        let build = Path::new(&binary).parent().and_then(Path::file_name);
        Report {
            version: FORMAT_VERSION,
            benchmark,
            build: build.unwrap_or_default().display().to_string(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            started: jiff::Timestamp::now(),
            figures: Vec::new(),
            plotted: None,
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
        self.rounds(name, &[value], unit, Some(target));
    }

    /// A figure that only informs.
    pub fn note(&mut self, name: &str, value: f64, unit: &'static str) {
        self.rounds(name, &[value], unit, None);
    }

    /// The median of `values`, with their spread. An exact target must be met by every one.
    pub fn rounds(
        &mut self,
        name: &str,
        values: &[f64],
        unit: &'static str,
        target: Option<Target>,
    ) {
        let value = median(values);
        let met = match target {
            Some(Target::AtLeast(bound)) => value >= bound,
            Some(Target::Under(bound)) => value < bound,
            Some(Target::Exactly(bound)) => values.iter().all(|value| *value == bound),
            None => true,
        };
        let spread = [f64::min, f64::max].map(|pick| values.iter().copied().fold(value, pick));
        let spread = (values.len() > 1).then_some(spread);
        let (case, name) = (self.case.clone(), name.to_owned());
        self.figures.push(Figure { case, name, value, spread, unit, target, met });
    }

    pub fn plot(&mut self, figure: &'static str) {
        self.plotted = Some(figure);
    }

    pub fn missed(&self) -> usize {
        self.figures.iter().filter(|figure| !figure.met).count()
    }

    /// As JSON, as a table and as a plot.
    pub fn save(&self) -> anyhow::Result<()> {
        let dir = project_path("target/bench");
        std::fs::create_dir_all(&dir)?;
        let write =
            |ending, text| std::fs::write(dir.join(self.benchmark).with_extension(ending), text);
        write("json", serde_json::to_string_pretty(self)? + "\n")?;
        write("md", publish::table(self))?;
        Ok(publish::plot(self).map_or(Ok(()), |(_, svg)| write("svg", svg))?)
    }

    pub fn print(&self) {
        let Report { benchmark, build, cores, .. } = self;
        println!("\n{benchmark} ({build} build, {cores} cores; target/bench/{benchmark}.json)");
        for case in self.figures.chunk_by(|one, next| one.case == next.case) {
            println!("  {}", case[0].case);
            for figure in case {
                let verdict = if figure.met { "met" } else { "MISSED" };
                let verdict =
                    figure.target.map(|target| format!("{:16} {verdict}", target.to_string()));
                let (name, result) = (&figure.name, figure.to_string());
                println!(
                    "{}",
                    format!("    {name:40}{result:28}{}", verdict.unwrap_or_default()).trim_end()
                );
            }
        }
    }
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// To three significant digits, but with all of its whole part.
pub fn short(value: f64) -> f64 {
    let scale = [1000.0, 100.0, 10.0].into_iter().find(|scale| value.abs() * scale < 1000.0);
    (value * scale.unwrap_or(1.0)).round() / scale.unwrap_or(1.0)
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let space = if matches!(self.unit, "" | "%" | "×") { "" } else { " " };
        write!(out, "{}{space}{}", short(self.value), self.unit)?;
        match self.spread.map(|spread| spread.map(short)) {
            Some([low, high]) if low != high => write!(out, " ({low} to {high})"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::AtLeast(bound) => write!(out, "at least {}", short(*bound)),
            Target::Under(bound) => write!(out, "under {}", short(*bound)),
            Target::Exactly(bound) => write!(out, "exactly {bound}"),
        }
    }
}
