//! `outpace preset`: lists the built-in presets, or prints one.

use outpace_core::policy;
use serde_json::json;

use super::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The preset to print; without it, all are listed
    name: Option<String>,
    /// Print JSON: the list of names, or one preset's `name` and `yaml`
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (text, json) = match args.name {
        None => {
            let names: Vec<_> = policy::preset_names().collect();
            (names.join("\n") + "\n", json!(names))
        }
        Some(name) => {
            let yaml = policy::preset_text(&name).map_err(anyhow::Error::msg)?;
            (yaml.to_owned(), json!({ "name": name.trim().to_lowercase(), "yaml": yaml }))
        }
    };
    if args.json { print_json(&json) } else { print(text) }
}
