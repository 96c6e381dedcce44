//! `outpace forget`.

use super::client::GatewayArgs;
use super::scope_args::ScopeArgs;
use crate::admin::api::{ForgetRequest, Forgotten, LimitAndScopes};
use crate::cli::output::{escape_controls, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope_args: ScopeArgs,
    /// Only this limit [default: all of the provider's]
    #[arg(long, value_name = "NAME")]
    limit: Option<String>,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn run(Args { scope_args, limit, gateway }: Args) -> anyhow::Result<()> {
    let (provider, scope, key) =
        (scope_args.provider.clone(), scope_args.scope()?, scope_args.key()?);
    let request = ForgetRequest { provider, scope, key, limit };
    let reply: Forgotten = gateway.client()?.post("/v1/learned/forget", &request).await?;
    if scope_args.json {
        return print_json(&reply);
    }
    reply.forgotten.iter().try_for_each(|LimitAndScopes { limit, scopes }| {
        let scopes = if *scopes == 1 { "1 scope".into() } else { format!("{scopes} scopes") };
        print(format!("Forgot what was learned of {} in {scopes}.\n", escape_controls(limit)))
    })
}
