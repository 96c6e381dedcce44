//! `outpace init`: writes the starter policy.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use outpace_core::policy::{self, STARTER};

use super::output::{escape_controls, print};

/// The starter's example provider lies between these.
const EXAMPLE: [&str; 2] = ["  # Put an API of your own here.", "\n  # This finds the limits"];

#[derive(clap::Args)]
pub struct Args {
    /// Presets to start with, and the file to write, which is never replaced [default: outpace.yaml]
    #[arg(value_name = "PRESET|FILE")]
    words: Vec<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (presets, file) = args.presets_and_file()?;
    let (name, text) = (file.display().to_string(), starter(&presets)?);
    match File::create_new(file).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} already exists; name another file, or remove it first")
        }
        written => written.with_context(|| format!("cannot write {name}"))?,
    }
    print(format!("Wrote {name}. Start the gateway, and send your calls through it:\n\n"))?;
    print(format!("    outpace run --config {}\n\n", shlex::try_quote(&name)?))?;
    print(
        "`outpace suggest` then shows the limits that it has found, and the hosts that it could add.\n",
    )
}

impl Args {
    fn presets_and_file(&self) -> anyhow::Result<(Vec<&'static str>, &Path)> {
        let (mut presets, mut files) = (Vec::new(), Vec::new());
        for word in &self.words {
            let text = word.to_string_lossy();
            if let Some(preset) = policy::preset_names().find(|it| it.eq_ignore_ascii_case(&text)) {
                presets.extend((!presets.contains(&preset)).then_some(preset));
                continue;
            }
            let is_bare = !text.contains(['.', '/', std::path::MAIN_SEPARATOR]);
            if is_bare && let Err(unknown) = policy::preset_text(&text) {
                if self.words.len() > 1 || policy::is_like_preset(&text) {
                    bail!(escape_controls(
                        &format!("{unknown}. For a file of that name, write ./{text}")
                            .replace("?.", "?")
                    ));
                }
                eprintln!(
                    "note: `{}` is no preset, so it is taken as the file's name",
                    escape_controls(&text)
                );
            }
            files.push(word.as_path());
        }
        ensure!(files.len() <= 1, "name one file at most");
        Ok((presets, files.pop().unwrap_or(Path::new("outpace.yaml"))))
    }
}

fn starter(presets: &[&str]) -> anyhow::Result<String> {
    if presets.is_empty() {
        return Ok(STARTER.into());
    }
    let [from, to] = EXAMPLE.map(|mark| STARTER.find(mark).context("the starter has no example"));
    let mut text = STARTER[..from?].to_owned();
    text += "  # `outpace preset NAME` shows what a preset holds. `learn` finds any limit that it lacks.\n";
    text.extend(
        presets.iter().map(|name| format!("  {name}: {{ preset: {name}, learn: true }}\n")),
    );
    Ok(text + &STARTER[to?..])
}
