//! The commands that talk to a running gateway's admin port.

mod calls;
mod client;
mod common;
mod forget;
mod incidents;
mod live;
mod pauses;
mod scope_args;
mod status;
mod suggest;
mod usage;

pub use self::client::GatewayArgs;
pub use self::common::{NeedsAttention, parse_span};
pub use self::live::live_state;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a running gateway's budgets, top spenders, queues and pauses
    Status(status::Args),
    /// Report calls and what they used, by team, customer, model or time
    Usage(usage::Args),
    /// Stop the calls to a provider, or those of one account, caller or group
    Pause(pauses::PauseArgs),
    /// End a pause, or forget that a provider said nothing is left
    Resume(pauses::ResumeArgs),
    /// Forget the limits that were learned for a provider, or for one scope of it
    Forget(forget::Args),
    /// List the throttles that providers sent, newest first
    Incidents(incidents::Args),
    /// Show the backlog of deferred calls, and the calls that need a person
    Calls(calls::Args),
    /// Print a policy with the limits that a running gateway has found, and other hosts to add
    Suggest(suggest::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match command {
            Command::Status(args) => status::run(args).await,
            Command::Usage(args) => usage::run(args).await,
            Command::Pause(args) => pauses::pause(args).await,
            Command::Resume(args) => pauses::resume(args).await,
            Command::Forget(args) => forget::run(args).await,
            Command::Incidents(args) => incidents::run(args).await,
            Command::Calls(args) => calls::run(args).await,
            Command::Suggest(args) => suggest::run(args).await,
        }
    })
}
