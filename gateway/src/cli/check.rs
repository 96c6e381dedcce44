use std::path::PathBuf;

use anyhow::anyhow;
use serde_json::json;

use super::{PolicyFile, sheet, table};
use crate::dial::root_bundle;
use crate::entry::Authority;
use outpace_core::policy::{self, Server};
use outpace_store::redis::Address;

#[derive(clap::Args)]
pub struct Args {
    /// The policy; the same as --config
    file: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFile,
    /// Print the policy with its presets merged in; variables stay as written
    #[arg(long)]
    merged: bool,
    /// Accept passwords, keys and tokens whose variables are not set here, and read no certificates
    #[arg(long)]
    without_secrets: bool,
    /// Print the limits sheet, or the mistake, as JSON
    #[arg(long, conflicts_with = "merged")]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let path = args.file.as_deref().unwrap_or(args.policy.path());
    let loaded = match args.without_secrets {
        true => policy::load_without_secrets(path).map(|(policy, _)| policy),
        false => policy::load(path),
    };
    if let (true, Err(error)) = (args.json, &loaded) {
        let error =
            json!({ "file": path.to_string_lossy(), "line": error.line, "cause": error.cause });
        table::print_if_read(format!("{:#}\n", json!({ "valid": false, "error": error })))?;
    }
    let policy = loaded?;
    let today = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).date();
    let mut warnings = policy.warnings.clone();
    warnings.extend(sheet::stale_reviews(&policy, today));
    if !args.without_secrets {
        let said = |fault| format!("the gateway would not start here: {fault:#}");
        warnings.extend(unusable_files(&policy.server).map(said));
    }
    for warning in &warnings {
        eprintln!("warning: {}", table::harmless(warning));
    }
    if args.merged {
        return Ok(table::print(policy::merged_text(path)?)?);
    }
    if args.json {
        return Ok(table::print_json(&json!({
            "valid": true,
            "revision": policy.revision,
            "warnings": warnings,
            "limits": sheet::json(&policy),
        }))?);
    }
    let limits: usize = policy.providers.iter().map(|provider| provider.limits.len()).sum();
    let (sheet, providers) = (sheet::text(&policy, today), policy.providers.len());
    let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (providers, limits) = (count(providers, "provider"), count(limits, "limit"));
    let verdict = format!("{} is valid: {providers}, {limits}", path.display());
    Ok(table::print(format!("{sheet}{verdict}\n"))?)
}

/// Of those that only a start reads.
fn unusable_files(server: &Server) -> impl Iterator<Item = anyhow::Error> {
    let folder = &server.state_dir;
    let faults = [
        server.upstream_ca.as_deref().and_then(|path| root_bundle(Some(path)).err()),
        server.ca.as_ref().and_then(|ca| Authority::load(&ca.cert, &ca.key).err()),
        match &server.store {
            Some(store) => Address::new(store).err(),
            None => folder.is_file().then(|| anyhow!("state_dir {} is a file", folder.display())),
        },
    ];
    faults.into_iter().flatten()
}
