use std::path::PathBuf;

use super::PolicyFile;
use crate::policy;

#[derive(clap::Args)]
pub struct Args {
    /// The policy; the same as --config
    file: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFile,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let path = args.file.as_deref().unwrap_or(args.policy.path());
    let policy = policy::load(path)?;
    for warning in &policy.warnings {
        eprintln!("warning: {warning}");
    }
    let limits: usize = policy.providers.iter().map(|provider| provider.limits.len()).sum();
    println!("{} is valid: {} providers, {limits} limits", path.display(), policy.providers.len());
    Ok(())
}
