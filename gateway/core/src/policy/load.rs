//! Loads a policy from its file. Also gives the starter policy, the presets and the JSON Schema.

use std::io;
use std::path::Path;

use serde::Deserialize;

use super::error::{Checked, Mistake, ensure};
use super::names::short_hash;
use super::read::{self, Environment, Node, Presets, Variables};
use super::{Policy, PolicyError, check, raw};

/// A commented policy that runs as it is.
pub const STARTER: &str = include_str!("../../../../config/outpace.yaml");

pub fn load(file: &Path) -> Result<Policy, PolicyError> {
    from_text(file, &contents(file)?, &environment, read::BUILT_IN, None)
}

/// Loads a policy for a command that serves no calls. A password, key or token whose variable is
/// not set gets a placeholder. Also returns where that happened, such as `server.secret`.
pub fn load_without_secrets(file: &Path) -> Result<(Policy, Vec<String>), PolicyError> {
    let mut unset = Vec::new();
    let policy = from_text(file, &contents(file)?, &environment, read::BUILT_IN, Some(&mut unset))?;
    Ok((policy, unset))
}

/// A test's policy, which may use the built-in presets.
#[cfg(any(test, feature = "testing"))]
pub fn load_text(text: &str) -> Result<Policy, PolicyError> {
    from_text(Path::new("outpace.yaml"), text, &|_| None, read::BUILT_IN, None)
}

/// The policy in `file` with its presets merged in, its variables left as they are written, and any
/// credential that is written out hidden.
pub fn merged_text(file: &Path) -> Result<String, PolicyError> {
    merged(file, &contents(file)?, read::BUILT_IN)
}

pub fn preset_names() -> impl Iterator<Item = &'static str> {
    read::BUILT_IN.iter().map(|(name, _)| *name)
}

/// A preset's YAML, or a sentence that names the nearest preset.
pub fn preset_text(name: &str) -> Result<&'static str, String> {
    read::preset_text(name, read::BUILT_IN).map_err(|mistake| mistake.cause)
}

/// Whether `word` is a preset's name with a slip of the keyboard or two.
pub fn is_like_preset(word: &str) -> bool {
    preset_names().any(|name| strsim::osa_distance(&word.to_lowercase(), name) <= 2)
}

/// The JSON Schema of a policy, for editors.
pub fn schema() -> String {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    format!("{:#}\n", generator.into_root_schema_for::<raw::Policy>().as_value())
}

/// With `unset`, a secret that cannot be filled in gets a placeholder, and its key is noted there.
pub(super) fn from_text(
    file: &Path,
    text: &str,
    environment: Environment<'_>,
    presets: Presets<'_>,
    mut unset: Option<&mut Vec<String>>,
) -> Result<Policy, PolicyError> {
    let text = text.replace("\r\n", "\n");
    let absolute = std::path::absolute(file).map_err(|error| unreadable(file, &error))?;
    let folder = absolute.parent().unwrap_or(&absolute);
    let mut variables = Variables::new(folder, environment);
    let mut root = Node::default();
    let mut build = || -> Checked<_> {
        root = read::parse(&text)?;
        // An empty file is most likely one that is being rewritten. Loading it would lift every
        // limit.
        ensure(
            !root.is_null(),
            "the policy is empty; write at least `providers: {}`, or run `outpace init`",
        )?;
        read::add_aws_variables(&mut root, environment);
        if let Some(unset) = &mut unset {
            **unset = read::replace_missing_secrets(&mut root, &mut variables);
        }
        variables.fill(&mut root)?;
        read::merge(&mut root, presets)?;
        check::policy(raw::Policy::deserialize(&root)?, folder)
    };
    let built = build();
    let locate = |mistake: Mistake| {
        located(file, &root, Mistake { cause: variables.conceal(&mistake.cause), ..mistake })
    };
    let (mut policy, suspects) = built.map_err(locate)?;
    let suspects = suspects.into_iter().filter(|it| !it.needs_own_key || root.is_written(&it.path));
    policy.warnings = suspects.map(|warning| locate(warning).to_string()).collect();
    policy.revision = short_hash(&text);
    (policy.text, policy.variable_values) = (text, variables.values);
    policy.files.extend(variables.files);
    policy.files.sort();
    policy.files.dedup();
    policy.files.insert(0, absolute.clone());
    Ok(policy)
}

pub(super) fn merged(file: &Path, text: &str, presets: Presets<'_>) -> Result<String, PolicyError> {
    let mut root = read::parse(text).map_err(|mistake| located(file, &Node::default(), mistake))?;
    read::merge(&mut root, presets).map_err(|mistake| located(file, &root, mistake))?;
    read::hide_credentials(&mut root);
    Ok(read::print(&root) + "\n")
}

/// Adds the file and the line to a mistake.
pub(super) fn located(file: &Path, root: &Node, mistake: Mistake) -> PolicyError {
    let Mistake { path, line, cause, .. } = mistake;
    let cause = if path.is_empty() { cause } else { format!("{}: {cause}", path.join(".")) };
    PolicyError { file: file.to_owned(), line: line.or_else(|| root.line_of(&path)), cause }
}

pub(super) fn contents(file: &Path) -> Result<String, PolicyError> {
    read::text_of(file).map_err(|error| unreadable(file, &error))
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn unreadable(file: &Path, error: &io::Error) -> PolicyError {
    PolicyError { file: file.to_owned(), line: None, cause: format!("cannot read it: {error}") }
}
