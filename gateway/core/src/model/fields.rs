//! Paths into a JSON body, and the values found there.

use std::str::FromStr;

use super::Name;

/// A path into a JSON document: `usage.total_tokens`, `errors[].type`, `[0].errorCode`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JsonPath(Vec<PathStep>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathStep {
    Key(Name),
    Index(usize),
    /// `[]`: every element.
    Each,
}

/// The value found at a [`JsonPath`]. A `null` counts as absent.
#[derive(Clone, Debug, PartialEq)]
pub enum FieldValue {
    /// A string, or a number or boolean as it was written.
    Text(String),
    Array {
        length: usize,
    },
    Object,
}

/// The values that a body held at the paths that were asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields(Vec<(JsonPath, Vec<FieldValue>)>);

impl JsonPath {
    pub fn steps(&self) -> &[PathStep] {
        &self.0
    }
}

impl FromStr for JsonPath {
    type Err = String;

    fn from_str(text: &str) -> Result<JsonPath, String> {
        let invalid = || format!("`{text}` is no JSON path; write it like `errors[].type`");
        let mut steps = Vec::new();
        for part in text.trim().trim_start_matches("$.").split('.') {
            let mut pieces = part.split('[');
            let key = pieces.next().unwrap_or_default();
            if part.is_empty() || key.contains(']') {
                return Err(invalid());
            }
            if !key.is_empty() {
                steps.push(PathStep::Key(key.into()));
            }
            for piece in pieces {
                steps.push(match piece.strip_suffix(']').ok_or_else(invalid)? {
                    "" | "*" => PathStep::Each,
                    index => PathStep::Index(index.parse().map_err(|_| invalid())?),
                });
            }
        }
        Ok(JsonPath(steps))
    }
}

impl FieldValue {
    pub fn text(&self) -> Option<&str> {
        match self {
            FieldValue::Text(text) => Some(text),
            FieldValue::Array { .. } | FieldValue::Object => None,
        }
    }
}

impl Fields {
    pub const NONE: &'static Fields = &Fields(Vec::new());

    pub fn get(&self, path: &JsonPath) -> &[FieldValue] {
        self.0.iter().find(|(known, _)| known == path).map_or(&[], |(_, values)| values)
    }

    /// Replaces what an earlier event of a stream gave for `path`.
    pub fn set(&mut self, path: &JsonPath, values: Vec<FieldValue>) {
        self.0.retain(|(known, _)| known != path);
        self.0.push((path.clone(), values));
    }
}
