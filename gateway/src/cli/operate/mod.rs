//! The commands that talk to a running gateway's admin port.

mod calls;
mod client;
mod incidents;
mod orders;
mod status;

use std::time::Duration;

use super::table::{self, Cell};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a running gateway's budgets, top spenders, queues and pauses
    Status(status::Args),
    /// Stop the calls to a provider, or to one account or scope of it
    Pause(orders::PauseArgs),
    /// End a pause
    Resume(orders::ResumeArgs),
    /// List the throttles that providers sent, newest first
    Incidents(incidents::Args),
    /// Show the backlog of deferred calls, and the calls that need a person
    Calls(calls::Args),
}

/// The command worked, but what it found needs a person.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Attention(String);

impl Attention {
    pub const EXIT_CODE: u8 = 3;
}

pub fn run(command: Command) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match command {
            Command::Status(args) => status::run(args).await,
            Command::Pause(args) => orders::pause(args).await,
            Command::Resume(args) => orders::resume(args).await,
            Command::Incidents(args) => incidents::run(args).await,
            Command::Calls(args) => calls::run(args).await,
        }
    })
}

fn parse_span(text: &str) -> Result<Duration, &'static str> {
    let span = outpace_core::policy::parse_span(text.trim()).filter(|span| !span.is_zero());
    span.ok_or("give a duration such as 30s, 15m or 2h")
}

fn seconds(seconds: f64) -> String {
    table::duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn scope_cell(scope: &str) -> Cell {
    Cell::new(if scope.is_empty() { "(all)" } else { scope })
}

/// A word of the API's, as its JSON spells it.
fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}
