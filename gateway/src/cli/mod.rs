//! The command line.

mod ca;
mod check;
mod demo;
mod endpoint;
mod env;
mod explain;
mod fetch;
mod files;
mod init;
mod operate;
mod output;
mod plan;
mod policy_file;
mod preset;
mod run;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use outpace_core::policy;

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
    /// Write a starter policy with comments, for the presets that you name
    Init(init::Args),
    /// Print the variables that send a shell's HTTP clients through the gateway
    Env(env::Args),
    /// Try the gateway: overload a mock API on this machine, without the gateway and with it
    Demo(demo::Args),
    /// Make a CA, for several nodes to share or to replace the present one
    Ca(ca::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Preset(args) => preset::run(args),
        Command::Operate(command) => operate::run(command),
        Command::Explain(args) => return yes_or_no(explain::run(args)),
        Command::Plan(args) => return yes_or_no(plan::run(args)),
        Command::Completions { shell } => completions(shell),
        Command::Schema => output::print(policy::schema()),
        Command::Init(args) => init::run(args),
        Command::Env(args) => env::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Ca(args) => ca::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<operate::NeedsAttention>() => {
            eprintln!("{error}");
            ExitCode::from(operate::NeedsAttention::EXIT_CODE)
        }
        Err(error) => {
            // `eprintln!` would panic if the error is a full disk and standard error goes to that
            // disk.
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// The exit code of a command that answers a question: 0 for yes, 1 for no, and 2 for an error.
fn yes_or_no(result: anyhow::Result<bool>) -> ExitCode {
    result.map(|yes| ExitCode::from(u8::from(!yes))).unwrap_or_else(|error| {
        eprintln!("error: {}", output::escape_controls(&format!("{error:#}")));
        ExitCode::from(2)
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_BIN_NAME"), &mut script);
    output::print(String::from_utf8(script)?)
}
