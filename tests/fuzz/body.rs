//! A body, scanned for the JSON path on the first line.

#![no_main]

use outpace_core::model::{FieldValue, JsonPath, PathStep};
use outpace_core::scan::Scanner;
use parsers::Message;
use serde_json::Value as Json;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(message) = Message::read(input) else { return };
    let Ok(path) = message.line.parse::<JsonPath>() else { return };
    let scan = |piece: usize| {
        let mut scanner = Scanner::new(vec![path.clone()], &message.headers)?;
        message.body.chunks(piece).for_each(|piece| scanner.push(piece));
        (!scanner.failed()).then(|| scanner.fields().get(&path).to_vec())
    };
    let (Some(found), Some(in_pieces)) = (scan(usize::MAX), scan(1 + input.len() % 7)) else {
        return;
    };
    assert_eq!(found, in_pieces);

    // Compare with serde_json, if the body is within the scanner's bounds and the path has one value.
    let plain = message.headers.is_empty() && message.body.len() <= 4096;
    if plain
        && path.steps().len() < 32
        && path.steps().iter().all(|step| matches!(step, PathStep::Key(_) | PathStep::Index(_)))
        && let Ok(document) = serde_json::from_slice::<Json>(message.body)
    {
        let expected = path.steps().iter().try_fold(&document, |value, step| match step {
            PathStep::Key(key) => value.get(key.as_str()),
            PathStep::Index(index) => value.get(index),
            _ => None,
        });
        assert!(agree(&found, expected), "{found:?} is not {expected:?}");
    }
});

fn agree(found: &[FieldValue], expected: Option<&Json>) -> bool {
    match (found, expected) {
        ([], None | Some(Json::Null)) | ([FieldValue::Object], Some(Json::Object(_))) => true,
        ([FieldValue::Array { length }], Some(Json::Array(items))) => *length == items.len(),
        ([FieldValue::Text(text)], Some(Json::String(string))) => text == string,
        ([FieldValue::Text(text)], Some(other)) => {
            text.parse::<Json>().is_ok_and(|it| it == *other)
        }
        _ => false,
    }
}
