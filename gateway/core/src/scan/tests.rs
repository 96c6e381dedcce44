use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::FieldValue;

fn scan(body: &[u8], headers: &[(&'static str, &str)], path: &str, chunk: usize) -> Scanner {
    let headers =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let mut scanner = Scanner::new(vec![path.parse().unwrap()], &headers.collect()).unwrap();
    body.chunks(chunk).for_each(|chunk| scanner.push(chunk));
    scanner
}

#[track_caller]
fn check(body: impl AsRef<[u8]>, headers: &[(&'static str, &str)], path: &str, expected: &[&str]) {
    for chunk in [1, 7, usize::MAX] {
        let scanner = scan(body.as_ref(), headers, path, chunk);
        let found = scanner.fields().get(&path.parse().unwrap()).iter().map(|value| match value {
            FieldValue::Text(text) => text.clone(),
            other => format!("{other:?}"),
        });
        assert_eq!(found.collect::<Vec<_>>(), expected, "in chunks of {chunk}");
    }
}

fn gzip(body: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn fields_are_found_by_their_whole_path() {
    let body =
        r#"{"type":"top","errors":[{"type":"A\u0021"},{"a":{"type":"no"},"type":5}],"n":null}"#;
    check(body, &[], "errors[].type", &["A!", "5"]);
    check(body, &[], "errors[1].type", &["5"]);
    check(body, &[], "errors", &["Array { length: 2 }"]);
    check(body, &[], "n", &[]);
    check(r#"[{"errorCode":"X"}]"#, &[], "[0].errorCode", &["X"]);
    check(r#"{"a":"say \"b\": 1","b":2,"b":3}"#, &[], "b", &["3"]);
}

#[test]
fn a_key_given_twice_hides_all_that_was_under_the_first() {
    check(r#"{"a":{"b":1},"a":{"c":2}}"#, &[], "a.b", &[]);
    check(r#"{"a":[1,2],"a":[3]}"#, &[], "a[1]", &[]);
    check(r#"{"a":{"b":1},"a":{"b":2},"c":{"a":3}}"#, &[], "a.b", &["2"]);
}

#[test]
fn a_document_that_is_cut_off_gives_nothing() {
    check(r#"{"usage":{"tokens":12},"data":[1,"#, &[], "usage.tokens", &[]);
}

#[test]
fn the_last_event_that_has_a_field_gives_it() {
    let events = "event: a\r\ndata: {\"in\":3,\r\ndata: \"out\":1}\r\n\r\n: {\"out\":7}\n\n\
                  data: {\"broken\n\ndata:{\"out\":9}\n\ndata: {\"out\":null}\n\ndata: [DONE]\n\n";
    let headers = [("content-type", "text/event-stream; charset=utf-8")];
    check(events, &headers, "in", &["3"]);
    check(events, &headers, "out", &["9"]);
    check("{\"n\":1}\n{\"n\":2}\n{}\n", &[], "n", &["2"]);
}

#[test]
fn every_encoding_is_read() {
    let body = br#"{"usage":{"tokens":12}}"#;
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate.write_all(body).unwrap();
    let mut brotli = brotli::CompressorWriter::new(Vec::new(), 64, 5, 20);
    brotli.write_all(body).unwrap();
    for (encoding, encoded) in [
        ("GZIP", gzip(body)),
        ("deflate", deflate.finish().unwrap()),
        ("br", brotli.into_inner()),
        ("zstd", zstd::encode_all(&body[..], 1).unwrap()),
    ] {
        check(encoded, &[("content-encoding", encoding)], "usage.tokens", &["12"]);
    }
}

#[test]
fn a_field_after_a_huge_string_or_deep_nesting_is_found() {
    let (long, deep) = ("x".repeat(100_000), "[".repeat(10_000) + &"]".repeat(10_000));
    check(format!(r#"{{"a":"{long}","b":{deep},"n":1}}"#), &[], "n", &["1"]);
}

#[test]
fn a_body_that_expands_without_end_is_given_up() {
    let bomb = gzip(&vec![b' '; 1 << 20]).repeat(MAX_DECOMPRESSED / (1 << 20) + 1);
    assert!(scan(&bomb, &[("content-encoding", "gzip")], "n", usize::MAX).failed());
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn any_string_comes_back_whatever_stands_around_it(before in ".*", text in ".*") {
        let body = json!({ "a": [before, { "b": before }], "b": text, "c": before }).to_string();
        check(body, &[], "b", &[&text]);
    }

    #[test]
    fn junk_in_one_event_does_not_spoil_the_next(junk in r#"[\[\]{}",:\\ a1]{0,80}"#) {
        let events = format!("data: {junk}\n\ndata: {{\"n\":4}}\n\n");
        check(events, &[("content-type", "text/event-stream")], "n", &["4"]);
    }
}
