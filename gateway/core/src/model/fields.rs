//! Paths into a JSON or form body, and the values found there.

use std::str::FromStr;

use serde_json::Value;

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
    /// `*`: every member.
    AnyKey,
    /// A field of a form. It is the whole of its path.
    Form(Name),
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
    /// The whole document.
    pub const ROOT: &'static JsonPath = &JsonPath(Vec::new());

    pub fn form(name: &str) -> JsonPath {
        JsonPath(vec![PathStep::Form(name.into())])
    }

    /// This path in each item of an array that is the whole document.
    pub fn in_each_item(&self) -> JsonPath {
        JsonPath([&[PathStep::Each], &self.0[..]].concat())
    }

    pub fn steps(&self) -> &[PathStep] {
        &self.0
    }

    pub fn form_name(&self) -> Option<&str> {
        if let [PathStep::Form(name)] = &self.0[..] { Some(name) } else { None }
    }

    /// The scalars at this path in a document that is at hand whole, such as a header's value.
    pub fn texts_in(&self, document: &str) -> Vec<String> {
        if let Some(wanted) = self.form_name() {
            let pairs = form_urlencoded::parse(document.as_bytes());
            return pairs.filter(|(name, _)| name == wanted).map(|(_, it)| it.into()).collect();
        }
        let root = serde_json::from_str::<Value>(document).ok();
        let found = self.0.iter().fold(Vec::from_iter(&root), |values, step| {
            values.into_iter().flat_map(|value| step.follow(value)).collect()
        });
        let text = |value: &Value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
            _ => None,
        };
        found.into_iter().filter_map(text).collect()
    }
}

impl PathStep {
    fn follow<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        match (self, value) {
            (PathStep::Key(key), _) => Vec::from_iter(value.get(key.as_str())),
            (PathStep::Index(index), _) => Vec::from_iter(value.get(index)),
            (PathStep::Each, Value::Array(items)) => items.iter().collect(),
            (PathStep::AnyKey, Value::Object(members)) => members.values().collect(),
            _ => Vec::new(),
        }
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
            match key {
                "" => {}
                "*" => steps.push(PathStep::AnyKey),
                key => steps.push(PathStep::Key(key.into())),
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
