//! A regular expression that picks a part out of a value.

use regex_lite::{Regex, RegexBuilder};

/// A search takes time in proportion to both of these, and callers choose the text.
const MAX_COMPILED_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
pub struct Capture(Regex);

impl Capture {
    /// The error says what is wrong with `pattern`.
    pub fn new(pattern: &str) -> Result<Capture, String> {
        let regex = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
        let regex = regex.map_err(|why| format!("it is no usable regular expression: {why}"))?;
        match regex.captures_len() - 1 {
            1 => Ok(Capture(regex)),
            count => Err(format!(
                "it has {count} captures and needs exactly one; write `(...)` around the value, \
                 and `(?:...)` for any other group"
            )),
        }
    }

    /// What the first match in `text` captures.
    pub fn of<'a>(&self, text: &'a str) -> Option<&'a str> {
        let text = Some(text).filter(|text| text.len() <= MAX_TEXT_BYTES)?;
        Some(self.0.captures(text)?.get(1)?.as_str())
    }
}

impl PartialEq for Capture {
    fn eq(&self, other: &Capture) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}
