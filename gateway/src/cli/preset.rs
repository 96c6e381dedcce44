//! `outpace preset`: lists the built-in presets, or prints one.

use crate::policy;

#[derive(clap::Args)]
pub struct Args {
    /// The preset to print; without it, all are listed
    name: Option<String>,
    /// Print JSON: the list of names, or one preset's `name` and `yaml`
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Some(name) = args.name else {
        let names: Vec<_> = policy::preset_names().collect();
        println!("{}", if args.json { serde_json::to_string(&names)? } else { names.join("\n") });
        return Ok(());
    };
    let yaml = policy::preset_text(&name).map_err(anyhow::Error::msg)?;
    if args.json {
        println!("{}", serde_json::json!({ "name": name.trim().to_lowercase(), "yaml": yaml }));
    } else {
        print!("{yaml}");
    }
    Ok(())
}
