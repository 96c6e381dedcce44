//! Fills in `${NAME}` and `${file:PATH}`, and turns `$$` into `$`.

use std::path::{Path, PathBuf};

use super::file::text_of;
use super::node::{Content, Node};
use crate::policy::error::{At, Checked, Mistake};

const MAX_FILLED_BYTES: usize = 16 << 20;

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct Variables<'a> {
    /// Every file that was read.
    pub files: Vec<PathBuf>,
    /// The value of every variable that was filled in.
    pub values: Vec<String>,
    folder: &'a Path,
    environment: Environment<'a>,
    /// Each value that held a variable: as filled in, and as written.
    filled: Vec<(String, String)>,
    filled_bytes: usize,
}

impl<'a> Variables<'a> {
    pub fn new(folder: &'a Path, environment: Environment<'a>) -> Variables<'a> {
        Variables {
            files: Vec::new(),
            values: Vec::new(),
            folder,
            environment,
            filled: Vec::new(),
            filled_bytes: 0,
        }
    }

    pub fn fill(&mut self, node: &mut Node) -> Checked<()> {
        match &mut node.value {
            Content::Text(text) if text.contains('$') => {
                let filled = self.expand(text)?;
                let written = std::mem::replace(text, filled);
                if written.contains("${") {
                    self.filled.push((text.clone(), written));
                }
                Ok(())
            }
            Content::List(items) => {
                items.iter_mut().enumerate().try_for_each(|(index, item)| self.fill(item).at(index))
            }
            Content::Map(entries) => {
                entries.iter_mut().try_for_each(|(key, child)| self.fill(child).at(key))
            }
            Content::Null | Content::Text(_) => Ok(()),
        }
    }

    /// Keeps secrets out of an error: each quoted value in `cause` that came from a variable is put
    /// back as it was written.
    pub fn conceal(&self, cause: &str) -> String {
        self.filled.iter().fold(cause.to_owned(), |cause, (filled, written)| {
            let written = format!("`{written}`");
            cause
                .replace(&format!("`{filled}`"), &written)
                .replace(&format!("`{}`", filled.trim()), &written)
        })
    }

    fn expand(&mut self, mut rest: &str) -> Checked<String> {
        let mut text = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            text.push_str(before);
            if let Some(opened) = after.strip_prefix('{') {
                let unclosed = || Mistake::new("${ is never closed; write $$ for a dollar sign");
                let (name, after) = opened.split_once('}').ok_or_else(unclosed)?;
                let value = self.value_of(name.trim())?;
                self.filled_bytes += value.len();
                if self.filled_bytes > MAX_FILLED_BYTES {
                    let most = MAX_FILLED_BYTES >> 20;
                    return Err(Mistake::new(format!("the variables come to over {most} MiB")));
                }
                text.push_str(&value);
                self.values.push(value);
                rest = after;
            } else {
                text.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        Ok(text + rest)
    }

    fn value_of(&mut self, name: &str) -> Checked<String> {
        if let Some(path) = name.strip_prefix("file:") {
            let file = self.folder.join(path.trim());
            let failed = |error| Mistake::new(format!("cannot read {}: {error}", file.display()));
            let text = text_of(&file).map_err(failed)?;
            self.files.push(file);
            return Ok(text.trim_end_matches(['\r', '\n']).to_owned());
        }
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(Mistake::new("a variable is written ${NAME} or ${file:PATH}"));
        }
        let unset = || {
            Mistake::new(format!(
                "the environment variable {name} is not set; a running gateway sees a new \
                     variable only after a restart"
            ))
        };
        (self.environment)(name).ok_or_else(unset)
    }
}
