//! `outpace pause` and `outpace resume`.

use std::time::Duration;

use anyhow::ensure;

use super::client::GatewayArgs;
use super::common::{NeedsAttention, parse_span, scope_or_all};
use super::scope_args::ScopeArgs;
use crate::admin::api::{
    LimitAndScopes, Pause, PauseRequest, PausedBy, ResumeRequest, ScopePauses, json_name,
};
use crate::cli::output::{Cell, GOOD, Table, WARNING, escape_controls, print, print_json, seconds};

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    scope_args: ScopeArgs,
    /// The reason, which is logged and shown to whoever finds the pause
    #[arg(long, short)]
    reason: String,
    /// How long the pause lasts, such as 30m [default: until it is resumed]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_span)]
    span: Option<Duration>,
    #[command(flatten)]
    gateway: GatewayArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Exits with 3 if another pause still holds the scope's calls.")]
pub struct ResumeArgs {
    #[command(flatten)]
    scope_args: ScopeArgs,
    /// The reason, which is logged
    #[arg(long, short)]
    reason: Option<String>,
    /// Also end a wait that the provider asked for, and forget what it last said was left
    #[arg(long)]
    force: bool,
    /// If both an operator and the provider have paused the scope, end only this one's pause [default: both]
    #[arg(long, value_name = "WHOSE", ignore_case = true)]
    only: Option<PausedBy>,
    #[command(flatten)]
    gateway: GatewayArgs,
}

pub async fn pause(args: PauseArgs) -> anyhow::Result<()> {
    let (client, scope_args) = (args.gateway.client()?, args.scope_args);
    let request = PauseRequest {
        provider: scope_args.provider.clone(),
        scope: scope_args.scope()?,
        key: scope_args.key()?,
        reason: args.reason,
        seconds: args.span.map(|span| span.as_secs_f64()),
    };
    show(&scope_args, "Paused", &client.post("/v1/pauses", &request).await?)
}

pub async fn resume(args: ResumeArgs) -> anyhow::Result<()> {
    let (client, scope_args) = (args.gateway.client()?, args.scope_args);
    let request = ResumeRequest {
        provider: scope_args.provider.clone(),
        scope: scope_args.scope()?,
        key: scope_args.key()?,
        reason: args.reason,
        force: args.force,
        only: args.only,
    };
    let reply: ScopePauses = client.post("/v1/pauses/resume", &request).await?;
    show(&scope_args, "Resumed", &reply)?;
    let is_paused = reply.pauses.iter().any(Pause::stops_calls);
    ensure!(!is_paused, NeedsAttention("another pause still holds its calls"));
    Ok(())
}

fn show(args: &ScopeArgs, verb: &str, reply: &ScopePauses) -> anyhow::Result<()> {
    if args.json {
        return print_json(reply);
    }
    let whose = escape_controls(&format!("{} {}", reply.provider, reply.scope));
    print(format!("{verb} {}.\n", whose.trim_end()))?;
    for LimitAndScopes { limit, scopes } in &reply.cleared {
        let many = if *scopes > 1 { format!(" in {scopes} scopes") } else { String::new() };
        print(format!("Cleared the provider's count of {}{many}.\n", escape_controls(limit)))?;
    }
    if !reply.pauses.is_empty() {
        print(format!("\n{}", pause_table(&reply.pauses)))?;
    }
    Ok(())
}

pub fn pause_table(pauses: &[Pause]) -> String {
    let style = |pause: &Pause| if pause.stops_calls() { WARNING } else { GOOD };
    Table::of(pauses)
        .text("PROVIDER", |pause| &pause.provider)
        .text("SCOPE", |pause| scope_or_all(&pause.scope))
        .column("CAUSE", |pause| match pause.watched {
            true => Cell::new(format!("{} (only watched)", json_name(pause.cause))),
            false => Cell::new(json_name(pause.cause)).style(style(pause)),
        })
        .text("ENDS", |pause| match pause.remaining_seconds {
            Some(left) => format!("in {}", seconds(left)),
            None if pause.stops_calls() => "when resumed".into(),
            None => "after a probe".into(),
        })
        .text("REASON", |pause| pause.reason.as_deref().unwrap_or_default())
        .render()
}
