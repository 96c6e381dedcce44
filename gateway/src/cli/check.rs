use std::path::PathBuf;

use super::PolicyFile;
use crate::policy;

#[derive(clap::Args)]
pub struct Args {
    /// The policy; the same as --config
    file: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFile,
    /// Print the policy with its presets merged in; variables stay as written
    #[arg(long)]
    merged: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let path = args.file.as_deref().unwrap_or(args.policy.path());
    let policy = policy::load(path)?;
    for warning in &policy.warnings {
        eprintln!("warning: {warning}");
    }
    if args.merged {
        print!("{}", policy::merged_text(path)?);
        return Ok(());
    }
    let limits: usize = policy.providers.iter().map(|provider| provider.limits.len()).sum();
    println!("{} is valid: {} providers, {limits} limits", path.display(), policy.providers.len());
    Ok(())
}
