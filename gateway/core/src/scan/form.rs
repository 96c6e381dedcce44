//! Reads the fields of a form body, `a=1&b=2`, as it passes.

use super::json::{MAX_TOKEN, MAX_VALUES_PER_PATH};
use crate::model::{FieldValue, Fields, JsonPath};

pub struct FormReader {
    /// Each wanted field, with its values in the pairs that have ended.
    wanted: Vec<(JsonPath, Vec<FieldValue>)>,
    pair: Vec<u8>,
}

impl FormReader {
    pub fn new(paths: Vec<JsonPath>) -> FormReader {
        let wanted = paths.into_iter().map(|path| (path, Vec::new())).collect();
        FormReader { wanted, pair: Vec::new() }
    }

    /// Nothing marks the end of the last pair, so `fields` gets it as it stands after each push.
    pub fn push(&mut self, bytes: &[u8], fields: &mut Fields) {
        for (index, piece) in bytes.split(|byte| *byte == b'&').enumerate() {
            if index > 0 {
                for (path, values) in &mut self.wanted {
                    let has_room = values.len() < MAX_VALUES_PER_PATH;
                    values.extend(value_of(path, &self.pair).filter(|_| has_room));
                }
                self.pair.clear();
            }
            self.pair.extend(piece.iter().take(MAX_TOKEN - self.pair.len()));
        }
        for (path, ended) in &self.wanted {
            fields.set(path, ended.iter().cloned().chain(value_of(path, &self.pair)).collect());
        }
    }
}

fn value_of(path: &JsonPath, pair: &[u8]) -> Option<FieldValue> {
    let (name, value) = form_urlencoded::parse(pair).next()?;
    (path.form_name()? == name).then(|| FieldValue::Text(value.into_owned()))
}
