//! `outpace forget`.

use super::client::GatewayArgs;
use super::scope_args::ScopeArgs;
use crate::admin::api::{ForgetRequest, Forgotten, LimitAndScopes};
use crate::cli::output::{counted, escape_controls, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope_args: ScopeArgs,
    /// Only this limit [default: all of the provider's]
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    /// Forget what the provider last said was left, in place of the amounts that were learned
    #[arg(long)]
    observed: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn run(Args { scope_args, limit, observed, gateway }: Args) -> anyhow::Result<()> {
    let (provider, scope, key) =
        (scope_args.provider.clone(), scope_args.scope()?, scope_args.key()?);
    let request = ForgetRequest { provider, scope, key, limit, observed };
    let reply: Forgotten = gateway.client()?.post("/v1/learned/forget", &request).await?;
    if scope_args.json {
        return print_json(&reply);
    }
    reply.forgotten.iter().try_for_each(|LimitAndScopes { limit, scopes }| {
        let what = if observed { "the provider's count" } else { "what was learned" };
        print(format!(
            "Forgot {what} of {} in {}.\n",
            escape_controls(limit),
            counted(*scopes as f64, "scopes")
        ))
    })
}
