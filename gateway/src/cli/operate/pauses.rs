//! `outpace pause` and `outpace resume`.

use std::io::{BufRead, IsTerminal, Read, stdin};
use std::time::Duration;

use anyhow::{Context, ensure};
use outpace_core::model::Scope;

use super::client::GatewayArgs;
use super::common::{NeedsAttention, parse_span, scope_or_all};
use crate::admin::api::{
    ClearedCounts, Pause, PauseRequest, ResumeRequest, ScopePauses, json_name,
};
use crate::cli::output::{Cell, GOOD, Table, WARNING, escape_controls, print, print_json, seconds};

const MAX_KEY_BYTES: u64 = 32 << 10;

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    scope_args: ScopeArgs,
    /// Why, for the log and for whoever finds the pause
    #[arg(long, short)]
    reason: String,
    /// How long, such as 30m [default: until it is resumed]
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
    /// Why, for the log
    #[arg(long, short)]
    reason: Option<String>,
    /// Also end the wait that the provider asked for, and clear its counts that are not used up
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    gateway: GatewayArgs,
}

#[derive(clap::Args)]
struct ScopeArgs {
    provider: String,
    /// As `outpace status` shows it, such as account=acme [default: the whole provider]
    scope: Option<String>,
    /// An account: its name in the policy, or the hash or host that `outpace status` shows
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// The account of the API key on standard input
    #[arg(long, conflicts_with = "account")]
    key_stdin: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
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
    scope_args.show("Paused", &client.post("/v1/pauses", &request).await?)
}

pub async fn resume(args: ResumeArgs) -> anyhow::Result<()> {
    let (client, scope_args) = (args.gateway.client()?, args.scope_args);
    let request = ResumeRequest {
        provider: scope_args.provider.clone(),
        scope: scope_args.scope()?,
        key: scope_args.key()?,
        reason: args.reason,
        force: args.force,
    };
    let reply: ScopePauses = client.post("/v1/pauses/resume", &request).await?;
    scope_args.show("Resumed", &reply)?;
    let is_paused = reply.pauses.iter().any(Pause::stops_calls);
    ensure!(!is_paused, NeedsAttention("another pause still holds its calls"));
    Ok(())
}

impl ScopeArgs {
    fn scope(&self) -> anyhow::Result<Option<String>> {
        // An unset shell variable gives an empty scope, which must not pause or resume the whole
        // provider.
        let is_blank = self.scope.as_ref().is_some_and(|scope| scope.trim().is_empty());
        ensure!(!is_blank, "the scope is empty; leave it out for the whole provider");
        let account = self.account.as_ref().map(|name| Scope::new([("account", name.trim())]));
        let parts =
            account.map(|account| account.to_string()).into_iter().chain(self.scope.clone());
        Ok(parts.reduce(|account, rest| account + "," + &rest))
    }

    fn key(&self) -> anyhow::Result<Option<String>> {
        if !self.key_stdin {
            return Ok(None);
        }
        let mut input = stdin().lock().take(MAX_KEY_BYTES);
        let mut text = String::new();
        // On a terminal, Enter ends the key. From a pipe, read everything, to notice a second line.
        let read = match stdin().is_terminal() {
            true => input.read_line(&mut text),
            false => input.read_to_string(&mut text),
        };
        read.context("cannot read a key from standard input")?;
        let key = text.trim_start_matches('\u{feff}').trim();
        let is_one_line = !key.contains(['\n', '\r']);
        ensure!(is_one_line, "standard input has several lines; give one key at a time");
        ensure!(!key.contains(": "), "give the key alone, without the name of its header");
        if key.contains(':') {
            eprintln!(
                "warning: this is taken as one key; of a user and a password, give only the secret part"
            );
        }
        Ok(Some(key.to_owned()))
    }

    fn show(&self, verb: &str, reply: &ScopePauses) -> anyhow::Result<()> {
        if self.json {
            return print_json(reply);
        }
        let whose = escape_controls(&format!("{} {}", reply.provider, reply.scope));
        print(format!("{verb} {}.\n", whose.trim_end()))?;
        for ClearedCounts { limit, scopes } in &reply.cleared {
            let many = if *scopes > 1 { format!(" in {scopes} scopes") } else { String::new() };
            print(format!("Cleared the provider's count of {}{many}.\n", escape_controls(limit)))?;
        }
        if !reply.pauses.is_empty() {
            print(format!("\n{}", pause_table(&reply.pauses)))?;
        }
        Ok(())
    }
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
