//! What the commands for a running gateway share, besides their client.

use std::time::Duration;

#[derive(clap::Args)]
pub struct FormatArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Print CSV that is safe to open in a spreadsheet
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
}

/// The command worked, but what it found needs a person.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NeedsAttention(pub &'static str);

impl NeedsAttention {
    pub const EXIT_CODE: u8 = 3;
}

pub fn parse_span(text: &str) -> Result<Duration, &'static str> {
    let span = outpace_core::policy::parse_span(text.trim()).filter(|span| !span.is_zero());
    span.ok_or("give a duration such as 30s, 15m or 2h")
}

pub fn scope_or_all(scope: &str) -> &str {
    if scope.is_empty() { "(all)" } else { scope }
}
