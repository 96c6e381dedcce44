//! Carries the bytes of a request's target that `http::Uri` refuses, such as `"` in a query, or text
//! that is not UTF-8. Clients send them and providers accept them.
//!
//! Inside the gateway each such byte is a character of Unicode's private use area. It is turned back
//! into the byte when the request is written, so the provider gets the very target that the caller
//! sent. Percent-encoding could not be undone, and would break a signature over the target.

use std::borrow::Cow;

use bytes::{BufMut, BytesMut};
use percent_encoding::percent_encode_byte;

/// The byte `b` is carried as the character `FIRST + b`.
const FIRST: u32 = 0xF700;

/// `None` if the target needs no change. A byte that some server could take for the end of the target
/// is never escaped, so a request that has one is still refused.
pub fn escape(target: &[u8]) -> Option<String> {
    let query = target.iter().position(|byte| *byte == b'?').unwrap_or(target.len());
    let keeps_text =
        target.is_ascii() || str::from_utf8(target).is_ok_and(|text| !is_escaped(text));
    let needs_escape = |(index, byte): (usize, &u8)| match byte {
        0 | b'\t'..=b'\r' | 0x1c..=b' ' => false,
        1..b' ' | 0x7f | b'<' | b'>' => true,
        b'`' => index < query,
        b'"' => index > query,
        0x80.. => !keeps_text,
        _ => false,
    };
    if !target.iter().enumerate().any(needs_escape) {
        return None;
    }
    let mut escaped = Vec::new();
    for (index, byte) in target.iter().enumerate() {
        match needs_escape((index, byte)) {
            true => {
                let character = char::from_u32(FIRST + u32::from(*byte))?;
                escaped.extend(character.encode_utf8(&mut [0; 4]).bytes());
            }
            false => escaped.push(*byte),
        }
    }
    String::from_utf8(escaped).ok()
}

pub fn is_escaped(target: &str) -> bool {
    !target.is_ascii() && target.chars().any(|character| byte_of(character).is_some())
}

/// The target as the policy is to read it. `"` and `%22` are one value to a provider.
pub fn percent_encoded(target: &str) -> Cow<'_, str> {
    if !is_escaped(target) {
        return target.into();
    }
    let mut encoded = String::new();
    for character in target.chars() {
        match byte_of(character) {
            Some(byte) => encoded.push_str(percent_encode_byte(byte)),
            None => encoded.push(character),
        }
    }
    encoded.into()
}

/// Puts the caller's bytes back into the first line of an HTTP/1.1 head.
pub fn restore_request_line(head: &mut BytesMut) {
    let line = head.split_to(head.iter().position(|byte| *byte == b'\r').unwrap_or(head.len()));
    let mut restored = BytesMut::new();
    for character in String::from_utf8_lossy(&line).chars() {
        match byte_of(character) {
            Some(byte) => restored.put_u8(byte),
            None => restored.put_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    restored.put_slice(head);
    *head = restored;
}

fn byte_of(character: char) -> Option<u8> {
    u32::from(character).checked_sub(FIRST)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use http::uri::PathAndQuery;
    use outpace_core::testing::seeded;
    use percent_encoding::percent_decode;
    use proptest::prelude::*;

    use super::*;

    const ENDS_A_TARGET: &[u8] = b"\0\t\n\x0b\x0c\r\x1c\x1d\x1e\x1f ";

    fn target() -> impl Strategy<Value = Vec<u8>> {
        let byte = any::<u8>().prop_map(|byte| vec![byte]);
        // The last two are what an escaped space and an escaped line feed would look like.
        let text = prop::sample::select(vec!["?", "a", "é", "\"", "`", "\u{f720}", "\u{f70a}"]);
        let piece = prop_oneof![byte, text.prop_map(Vec::from)];
        prop::collection::vec(piece, 0..8).prop_map(|pieces| {
            let bytes = pieces.concat().into_iter().filter(|byte| !b"#%".contains(byte));
            [b'/'].into_iter().chain(bytes).collect()
        })
    }

    #[test]
    fn a_target_is_restored_exactly_or_is_refused_for_a_byte_that_could_end_it() {
        proptest!(seeded(5000), |(target in target())| {
            let carried = escape(&target).map_or(target.clone(), String::into_bytes);
            let parsed = PathAndQuery::try_from(&carried[..]);
            prop_assert_eq!(parsed.is_ok(), !target.iter().any(|byte| ENDS_A_TARGET.contains(byte)));

            if let Ok(parsed) = parsed {
                let rest = "\r\nX-Kept: \u{f722}\r\n\r\n".as_bytes();
                let mut head = BytesMut::from(&[&carried, rest].concat()[..]);
                restore_request_line(&mut head);
                prop_assert_eq!(&head[..], [&target, rest].concat());
                let for_policy = percent_encoded(parsed.as_str());
                prop_assert_eq!(percent_decode(for_policy.as_bytes()).collect::<Vec<_>>(), target);
            }
        });
    }
}
