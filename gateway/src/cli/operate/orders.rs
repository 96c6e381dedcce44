//! `outpace pause` and `outpace resume`.

use std::io::{BufRead, IsTerminal, Read, stdin};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::client::Target;
use super::status::pause_table;
use super::{Attention, parse_span};
use crate::admin::api::{Cause, Ordered, PauseOrder, ResumeOrder};
use crate::cli::table::{harmless, print, print_json};
use outpace_core::model::Scope;

const MAX_KEY_BYTES: u64 = 32 << 10;

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    which: Which,
    /// Why, for the log and for whoever finds the pause
    #[arg(long, short)]
    reason: String,
    /// How long, such as 30m [default: until it is resumed]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_span)]
    span: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
#[command(after_help = "Exits with 3 if another pause still holds the scope's calls.")]
pub struct ResumeArgs {
    #[command(flatten)]
    which: Which,
    /// Why, for the log
    #[arg(long, short)]
    reason: Option<String>,
    /// Also end the wait that the provider asked for
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Which {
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
    let (client, which) = (args.target.client()?, args.which);
    let order = PauseOrder {
        provider: which.provider.clone(),
        scope: which.scope()?,
        key: which.key()?,
        reason: args.reason,
        seconds: args.span.map(|span| span.as_secs_f64()),
    };
    which.show("Paused", &client.post("/v1/pauses", &order).await?)
}

pub async fn resume(args: ResumeArgs) -> anyhow::Result<()> {
    let (client, which) = (args.target.client()?, args.which);
    let order = ResumeOrder {
        provider: which.provider.clone(),
        scope: which.scope()?,
        key: which.key()?,
        reason: args.reason,
        force: args.force,
    };
    let ordered: Ordered = client.post("/v1/pauses/resume", &order).await?;
    which.show("Resumed", &ordered)?;
    if ordered.pauses.iter().any(|pause| pause.cause != Cause::Recovering) {
        return Err(Attention("another pause still holds its calls".into()).into());
    }
    Ok(())
}

impl Which {
    fn scope(&self) -> anyhow::Result<Option<String>> {
        // An unset shell variable must not widen the order to the whole provider.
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
        // Whoever types a key ends it with Enter.
        let read = match stdin().is_terminal() {
            true => input.read_line(&mut text),
            false => input.read_to_string(&mut text),
        };
        read.context("cannot read a key from standard input")?;
        let key = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            !key.contains(['\n', '\r']),
            "standard input has several lines; give one key at a time"
        );
        ensure!(!key.contains(": "), "give the key alone, without the name of its header");
        if key.contains(':') {
            eprintln!(
                "warning: this is taken as one key; of a user and a password, give only the secret part"
            );
        }
        Ok(Some(key.to_owned()))
    }

    fn show(&self, done: &str, ordered: &Ordered) -> anyhow::Result<()> {
        if self.json {
            return Ok(print_json(ordered)?);
        }
        let whose = harmless(&format!("{} {}", ordered.provider, ordered.scope));
        print(format!("{done} {}.\n", whose.trim_end()))?;
        if !ordered.pauses.is_empty() {
            print(format!("\n{}", pause_table(&ordered.pauses)))?;
        }
        Ok(())
    }
}
