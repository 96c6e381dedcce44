//! Turns a file into the raw types: parses its YAML, fills in variables, merges presets, and
//! deserializes the result.

mod deserialize;
mod extras;
mod file;
mod node;
mod preset_limits;
mod presets;
mod print;
mod secrets;
mod spaces;
mod variables;
mod yaml;

pub use extras::hosts_of;
pub use file::text_of;
pub use node::{Content, Node};
pub use presets::{BUILT_IN, Presets, merge, preset_text, whole_preset};
pub use print::print;
pub use secrets::{
    add_aws_variables, hide_credentials, replace_missing_secrets, replace_written_secrets,
};
pub use variables::{Environment, Variables};
pub use yaml::parse;
