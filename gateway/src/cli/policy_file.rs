//! The `--config` flag, which several commands share.

use std::path::{Path, PathBuf};

const DEFAULT_POLICIES: [&str; 2] = ["outpace.yaml", "config/outpace.yaml"];

#[derive(clap::Args)]
pub struct PolicyFile {
    /// The policy file [default: outpace.yaml, else config/outpace.yaml]
    #[arg(long, short, env = "OUTPACE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl PolicyFile {
    pub fn path(&self) -> &Path {
        let present = || DEFAULT_POLICIES.into_iter().map(Path::new).find(|path| path.exists());
        self.config.as_deref().or_else(present).unwrap_or(Path::new(DEFAULT_POLICIES[0]))
    }
}
