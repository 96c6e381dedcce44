//! How a command names a provider and a scope.

use std::io::{BufRead, IsTerminal, Read, stdin};

use anyhow::{Context, ensure};
use outpace_core::model::Scope;

const MAX_KEY_BYTES: u64 = 32 << 10;

#[derive(clap::Args)]
pub struct ScopeArgs {
    /// The provider's name in the policy. To pause or resume, '*' stands for every provider
    pub provider: String,
    /// Which of its calls, such as account=acme, caller=export or group=search [default: the whole provider]
    scope: Option<String>,
    /// An account: its name in the policy, or the hash or host that `outpace status` shows
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// Read an API key from standard input, and use the account that it belongs to
    #[arg(long, conflicts_with = "account")]
    key_stdin: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl ScopeArgs {
    pub fn scope(&self) -> anyhow::Result<Option<String>> {
        // An unset shell variable gives an empty scope, which must not pause or resume the whole
        // provider.
        let is_blank = self.scope.as_ref().is_some_and(|scope| scope.trim().is_empty());
        ensure!(!is_blank, "the scope is empty; leave it out for the whole provider");
        let account = self.account.as_ref().map(|name| Scope::new([("account", name.trim())]));
        let parts =
            account.map(|account| account.to_string()).into_iter().chain(self.scope.clone());
        Ok(parts.reduce(|account, rest| account + "," + &rest))
    }

    pub fn key(&self) -> anyhow::Result<Option<String>> {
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
        read.context("cannot read an API key from standard input")?;
        let key = text.trim_start_matches('\u{feff}').trim();
        let is_one_line = !key.contains(['\n', '\r']);
        ensure!(is_one_line, "standard input has several lines; give one API key at a time");
        ensure!(!key.contains(": "), "give the key alone, without the name of its header");
        if key.contains(':') {
            eprintln!(
                "warning: this is taken as one key; of a user and a password, give only the secret part"
            );
        }
        Ok(Some(key.to_owned()))
    }
}
