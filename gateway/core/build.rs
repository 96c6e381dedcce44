//! Builds every file of `config/presets/` into the binary, as a table of names and texts.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const PRESETS: &str = "../../config/presets";

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join(PRESETS);
    println!("cargo::rerun-if-changed={PRESETS}");
    let mut rows = Vec::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".yaml") {
            let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/{PRESETS}/{file}")"#);
            rows.push(format!("({name:?}, include_str!({path}))"));
        }
    }
    rows.sort();
    let table = PathBuf::from(env::var("OUT_DIR")?).join("presets.rs");
    Ok(fs::write(table, format!("&[{}]", rows.join(", ")))?)
}
