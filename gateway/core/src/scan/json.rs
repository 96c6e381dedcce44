//! A JSON reader that keeps only the values it was asked for. Parsers from crates hold each
//! string whole, and replies carry strings of many megabytes. It does not validate.

use std::borrow::Cow;

use memchr::memchr2;

use super::words::TokenCounter;
use crate::model::{FieldValue, Fields, JsonPath, Name, PathStep};

/// A longer string is cut off here.
pub const MAX_TOKEN: usize = 4096;
pub const MAX_VALUES_PER_PATH: usize = 64;
/// Containers deeper than this are counted, not looked into.
const MAX_DEPTH: usize = 32;

#[derive(Default)]
pub struct JsonReader {
    /// Each wanted path, with its values so far in the current document.
    wanted: Vec<(JsonPath, Vec<FieldValue>)>,
    pub fields: Fields,
    /// Paths whose last value is kept as soon as it has passed, also in the items of an array that is
    /// the whole body. Some providers stream such an array in place of events.
    pub counts: Vec<JsonPath>,
    /// Paths, matched in the same way, whose texts go to `generated`.
    pub texts: Vec<JsonPath>,
    pub generated: TokenCounter,
    containers: Vec<Container>,
    /// How many containers are open beyond `MAX_DEPTH`.
    too_deep: usize,
    state: TokenState,
    token: Vec<u8>,
    /// The whole length of the token, of all that was pushed, and of the strings that were files.
    token_length: u64,
    length: u64,
    files_length: u64,
}

enum Container {
    Object { key: Option<Name> },
    Array { length: usize },
}

#[derive(Clone, Copy, Default, PartialEq)]
enum TokenState {
    #[default]
    Between,
    String,
    Escape,
    Literal,
}

impl JsonReader {
    pub fn new(paths: Vec<JsonPath>) -> JsonReader {
        let wanted = paths.into_iter().map(|path| (path, Vec::new())).collect();
        JsonReader { wanted, ..JsonReader::default() }
    }

    pub fn is_in_array(&self) -> bool {
        matches!(self.containers.first(), Some(Container::Array { .. }))
    }

    pub fn text_size(&self) -> u64 {
        self.length - self.files_length
    }

    /// Discards the current document, if it has not ended.
    pub fn discard_document(&mut self) {
        self.containers.clear();
        self.wanted.iter_mut().for_each(|(_, values)| values.clear());
        (self.too_deep, self.state) = (0, TokenState::Between);
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        self.length += bytes.len() as u64;
        while let Some(byte) = self.keep_plain_text(&mut bytes) {
            match (self.state, byte) {
                (TokenState::String, b'"') => self.end_string(),
                (TokenState::String, b'\\') => self.keep(byte, TokenState::Escape),
                (TokenState::String | TokenState::Escape, _) => self.keep(byte, TokenState::String),
                (_, b'{' | b'[' | b'}' | b']' | b',' | b':' | b'"' | ..=b' ') => {
                    if self.state == TokenState::Literal {
                        self.end_literal();
                    }
                    self.punctuation(byte);
                }
                (TokenState::Between, _) => {
                    self.token.clear();
                    self.keep(byte, TokenState::Literal);
                }
                (TokenState::Literal, _) => self.keep(byte, TokenState::Literal),
            }
        }
    }

    /// Inside a string, keeps all up to the next quote or escape in one step. Returns the byte after that.
    fn keep_plain_text(&mut self, bytes: &mut &[u8]) -> Option<u8> {
        if self.state == TokenState::String {
            let (text, rest) = bytes.split_at(memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()));
            self.token.extend_from_slice(&text[..text.len().min(MAX_TOKEN - self.token.len())]);
            self.token_length += text.len() as u64;
            *bytes = rest;
        }
        bytes.split_off_first().copied()
    }

    fn keep(&mut self, byte: u8, state: TokenState) {
        if self.token.len() < MAX_TOKEN {
            self.token.push(byte);
        }
        self.token_length += 1;
        self.state = state;
    }

    fn punctuation(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.token.clear();
                (self.state, self.token_length) = (TokenState::String, 0);
            }
            b'{' | b'[' if self.containers.len() == MAX_DEPTH => self.too_deep += 1,
            b'}' | b']' if self.too_deep > 0 => self.too_deep -= 1,
            b'{' => self.containers.push(Container::Object { key: None }),
            b'[' => self.containers.push(Container::Array { length: 0 }),
            b'}' | b']' => match self.containers.pop() {
                Some(Container::Object { .. }) => self.end_value(|_| Some(FieldValue::Object)),
                Some(Container::Array { length }) => {
                    self.end_value(|_| Some(FieldValue::Array { length }));
                }
                None => {}
            },
            _ => {}
        }
    }

    fn end_string(&mut self) {
        self.state = TokenState::Between;
        match self.containers.last_mut() {
            Some(Container::Object { key: key @ None }) => {
                *key = Some(unescape(&self.token).into());
                self.forget_earlier_key();
            }
            parent => {
                if self.token.len() == MAX_TOKEN && is_file(parent.as_deref(), &self.token) {
                    self.files_length += self.token_length;
                }
                if self.is_among(&self.texts).is_some() {
                    let before = self.generated.tokens;
                    self.generated.push(&unescape(&self.token));
                    // Only the start of a long text is kept, and the rest is taken to be like it.
                    let rest = self.token_length as f64 / self.token.len().max(1) as f64 - 1.0;
                    self.generated.tokens += (self.generated.tokens - before) * rest.max(0.0);
                }
                self.end_value(|token| Some(FieldValue::Text(unescape(token).into_owned())));
            }
        }
    }

    /// If an object has a key twice, servers use the last value. So this discards what was found
    /// under the earlier one.
    fn forget_earlier_key(&mut self) {
        for (path, values) in self.wanted.iter_mut().filter(|(_, found)| !found.is_empty()) {
            let has_many =
                path.steps().iter().any(|it| matches!(it, PathStep::Each | PathStep::AnyKey));
            if !has_many && passes_through(path, &self.containers) {
                values.clear();
            }
        }
    }

    fn end_literal(&mut self) {
        self.state = TokenState::Between;
        let text = |token: &[u8]| FieldValue::Text(String::from_utf8_lossy(token).into_owned());
        if let Some(index) = self.is_among(&self.counts).filter(|_| self.token != b"null") {
            self.fields.set(&self.counts[index], vec![text(&self.token)]);
        }
        self.end_value(|token| (token != b"null").then(|| text(token)));
    }

    /// The index of the path that leads to the present value, from the top or from an item of a top array.
    fn is_among(&self, paths: &[JsonPath]) -> Option<usize> {
        let inner = match &self.containers[..] {
            [Container::Array { .. }, inner @ ..] | inner => inner,
        };
        paths.iter().position(|path| self.too_deep == 0 && leads_to(path, inner))
    }

    fn end_value(&mut self, value: impl Fn(&[u8]) -> Option<FieldValue>) {
        for (path, values) in &mut self.wanted {
            if self.too_deep == 0 && leads_to(path, &self.containers) {
                if values.len() == MAX_VALUES_PER_PATH {
                    values.pop();
                }
                values.extend(value(&self.token));
            }
        }
        match self.containers.last_mut() {
            Some(Container::Object { key }) => *key = None,
            Some(Container::Array { length }) => *length += 1,
            None => {
                let found = self.wanted.iter_mut().filter(|(_, values)| !values.is_empty());
                for (path, values) in found {
                    self.fields.set(path, std::mem::take(values));
                }
            }
        }
    }
}

/// Whether a long string is a `data:` URL in Base64, or bare Base64 under a key that ends in `data`.
fn is_file(parent: Option<&Container>, start: &[u8]) -> bool {
    let is_url =
        start.starts_with(b"data:") && start.windows(8).take(256).any(|it| it == b";base64,");
    let is_data =
        matches!(parent, Some(Container::Object { key: Some(key) }) if key.ends_with("data"));
    is_url
        || (is_data && start.iter().all(|it| it.is_ascii_alphanumeric() || b"+/-_\\".contains(it)))
}

fn leads_to(path: &JsonPath, containers: &[Container]) -> bool {
    path.steps().len() == containers.len() && passes_through(path, containers)
}

fn passes_through(path: &JsonPath, containers: &[Container]) -> bool {
    path.steps().len() >= containers.len()
        && path.steps().iter().zip(containers).all(|pair| match pair {
            (PathStep::Key(wanted), Container::Object { key }) => key.as_deref() == Some(wanted),
            (PathStep::Index(wanted), Container::Array { length }) => wanted == length,
            (PathStep::Each, Container::Array { .. })
            | (PathStep::AnyKey, Container::Object { .. }) => true,
            _ => false,
        })
}

/// A string that was cut off inside an escape stays as it was written.
fn unescape(token: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(token);
    let unescaped = text.contains('\\').then(|| serde_json::from_str(&format!("\"{text}\"")).ok());
    unescaped.flatten().map_or(text, Cow::Owned)
}
