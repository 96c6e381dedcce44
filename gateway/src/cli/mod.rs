//! The command line.

mod ca;
mod check;
mod demo;
mod endpoint;
mod env;
mod explain;
mod fetch;
mod init;
mod operate;
mod plan;
mod preset;
mod run;
mod sheet;
mod table;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use outpace_core::policy::{self, Policy};

const DEFAULT_POLICIES: [&str; 2] = ["outpace.yaml", "config/outpace.yaml"];

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Run(run::Args),
    /// Check a policy without starting anything
    Check(check::Args),
    /// List the built-in presets, or print one
    Preset(preset::Args),
    #[command(flatten)]
    Operate(operate::Command),
    /// Show the provider, account, route, cost, limits and cache rule that a call would meet
    Explain(explain::Args),
    /// Say whether a demand fits a policy's limits, or replay an access log against them
    Plan(plan::Args),
    /// Print the JSON Schema of a policy, for editors
    Schema,
    /// Write a commented starter policy
    Init(init::Args),
    /// Print the variables that send a shell's HTTP clients through the gateway
    Env(env::Args),
    /// Overload a mock API on this machine, directly and then through the gateway
    Demo(demo::Args),
    /// Make a CA for nodes that share a store
    Ca(ca::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub struct PolicyFile {
    /// The policy [default: outpace.yaml, else config/outpace.yaml]
    #[arg(long, short, env = "OUTPACE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Preset(args) => preset::run(args),
        Command::Operate(command) => operate::run(command),
        Command::Explain(args) => return answer(explain::run(args)),
        Command::Plan(args) => return answer(plan::run(args)),
        Command::Completions { shell } => completions(shell),
        Command::Schema => table::print(policy::schema()).map_err(Into::into),
        Command::Init(args) => init::run(args),
        Command::Env(args) => env::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Ca(args) => ca::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<operate::Attention>() => {
            eprintln!("{error}");
            ExitCode::from(operate::Attention::EXIT_CODE)
        }
        Err(error) => {
            // `eprintln!` would panic if the error is a full disk, and the log is on it.
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// For a command that answers yes or no, so that 1 can only mean no.
fn answer(result: anyhow::Result<bool>) -> ExitCode {
    result.map(|yes| ExitCode::from(u8::from(!yes))).unwrap_or_else(|error| {
        eprintln!("error: {}", table::harmless(&format!("{error:#}")));
        ExitCode::from(2)
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_BIN_NAME"), &mut script);
    Ok(table::print(String::from_utf8(script)?)?)
}

impl PolicyFile {
    pub fn path(&self) -> &Path {
        let present = || DEFAULT_POLICIES.into_iter().map(Path::new).find(|path| path.exists());
        self.config.as_deref().or_else(present).unwrap_or(Path::new(DEFAULT_POLICIES[0]))
    }

    pub fn load(&self) -> anyhow::Result<Policy> {
        Ok(policy::load(self.path())?)
    }
}
