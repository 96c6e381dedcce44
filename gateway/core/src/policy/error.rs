//! What is wrong with a policy, and where.

use std::fmt;
use std::path::PathBuf;

/// Why a policy was refused. Its `Display` gives file, line and cause.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {cause}", file.display(), line.map_or(String::new(), |line| format!(":{line}")))]
pub struct PolicyError {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}

/// One thing that is wrong, and the keys that lead to it from the top of the policy.
///
/// A cause must quote a value whole and between backticks, or not at all. A value that came from a
/// variable may be a secret, and `Variables::conceal` finds it by those backticks.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Mistake {
    pub path: Vec<String>,
    /// Set only by the YAML parser. For later mistakes, the line is found by following `path`.
    pub line: Option<usize>,
    pub cause: String,
    /// It is a warning only if the policy itself has the key, and not its preset.
    pub needs_own_key: bool,
}

pub(super) type Checked<T> = Result<T, Mistake>;

pub(super) trait At {
    /// Says that the mistake lies under `key`.
    fn at(self, key: impl fmt::Display) -> Self;
}

impl Mistake {
    pub fn new(cause: impl Into<String>) -> Mistake {
        Mistake { path: Vec::new(), line: None, cause: cause.into(), needs_own_key: false }
    }

    pub fn on_line(line: usize, cause: impl Into<String>) -> Mistake {
        Mistake { line: Some(line), ..Mistake::new(cause) }
    }

    /// Says that there is no `thing` called `name`. It suggests the nearest of `known`, and lists
    /// them all if none is near.
    pub fn unknown<'a>(
        thing: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Mistake {
        const MAX_LISTED: usize = 24;
        let typed: String = name.to_lowercase().chars().take(100).collect();
        let distance = |known: &str| strsim::osa_distance(&typed, &known.to_lowercase());
        let mut known: Vec<&str> = known.into_iter().collect();
        known.sort_unstable();
        known.dedup();
        let hint = match known.iter().min_by_key(|known| distance(known)) {
            None => "the policy has none".to_owned(),
            Some(nearest) if distance(nearest) <= 2 || known.len() > MAX_LISTED => {
                format!("did you mean `{nearest}`?")
            }
            Some(nearest) => format!("the nearest is `{nearest}` (of {})", known.join(", ")),
        };
        Mistake::new(format!("unknown {thing} `{name}`; {hint}"))
    }
}

impl At for Mistake {
    fn at(mut self, key: impl fmt::Display) -> Mistake {
        self.path.insert(0, key.to_string());
        self
    }
}

impl<T> At for Checked<T> {
    fn at(self, key: impl fmt::Display) -> Checked<T> {
        self.map_err(|mistake| mistake.at(key))
    }
}

impl serde::de::Error for Mistake {
    fn custom<T: fmt::Display>(cause: T) -> Mistake {
        Mistake::new(cause.to_string())
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Mistake {
        Mistake::unknown("setting", key, known.iter().copied())
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Mistake {
        Mistake::unknown("value", word, known.iter().copied())
    }

    fn missing_field(key: &'static str) -> Mistake {
        Mistake::new(format!("`{key}` is required"))
    }
}

pub(super) fn ensure(condition: bool, cause: &str) -> Checked<()> {
    if condition { Ok(()) } else { Err(Mistake::new(cause)) }
}
