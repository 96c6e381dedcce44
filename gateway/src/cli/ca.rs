//! `outpace ca`: a CA for nodes that share a store.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::output::print;
use super::run::make_ca;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write ca.pem and ca.key
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> anyhow::Result<()> {
    let (cert, key) = (folder.join("ca.pem"), folder.join("ca.key"));
    for file in [&cert, &key] {
        let name = file.display();
        ensure!(!file.exists(), "{name} exists, and callers may trust it; remove it first");
    }
    outpace_store::files::make_folder(&folder)
        .with_context(|| format!("cannot make {}", folder.display()))?;
    make_ca(&cert, &key)?;
    let (cert, key) = (cert.display(), key.display());
    print(format!("Wrote {cert} for callers to trust, and its key, {key}.\n"))?;
    print("Give every node both, as server.ca.cert and server.ca.key.\n")
}
