//! `outpace init`: writes the starter policy.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, bail};
use outpace_core::policy::STARTER;

use super::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it; an existing file is never replaced
    #[arg(default_value = "outpace.yaml")]
    file: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let name = args.file.display().to_string();
    match File::create_new(&args.file).and_then(|mut file| file.write_all(STARTER.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} already exists; name another file, or remove it first")
        }
        written => written.with_context(|| format!("cannot write {name}"))?,
    }
    print(format!("Wrote {name}. Describe your providers in it, then start the gateway:\n\n"))?;
    print(format!("    outpace run --config {}\n", shlex::try_quote(&name)?))
}
