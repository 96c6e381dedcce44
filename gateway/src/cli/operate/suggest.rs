//! `outpace suggest`: prints a policy that enforces what a running gateway has seen.

use outpace_core::policy::Suggestion;

use super::client::GatewayArgs;
use crate::cli::output::{escape_controls, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON: the policy, the limits that were found, and the hosts that it does not list
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let suggestion: Suggestion = args.gateway.client()?.get("/v1/suggestion", "").await?;
    if args.json {
        return print_json(&suggestion);
    }
    print(suggestion.policy.lines().map(|line| escape_controls(line) + "\n").collect::<String>())
}
