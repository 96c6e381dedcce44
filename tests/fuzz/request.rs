//! A caller's request, matched against a policy.

#![no_main]

use outpace_core::model::{Amount, Origin};
use outpace_core::policy::escapes_root;
use parsers::{Message, POLICY};
use percent_encoding::percent_decode;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(request) = Message::read(input) else { return };
    for word in request.line.split(' ') {
        if let Some(origin) = Origin::parse(word, true) {
            assert_eq!(Origin::parse(&origin.authority(), true), Some(origin));
        }
        let once: Vec<u8> = percent_decode(word.as_bytes()).collect();
        let twice: Vec<u8> = percent_decode(&once).collect();
        assert!(escapes_root(word) || ![word.as_bytes(), &once, &twice].into_iter().any(climbs));
    }
    let Some(call) = request.call(&POLICY) else { return };
    for label in call.values().map(|(_, value)| value).chain([call.account.text.clone()]) {
        assert!(label.len() <= 64 && !label.contains(char::is_control), "{label:?}");
    }
    assert!(call.budget_request.claims.iter().all(|claim| claim.cost >= Amount::ZERO));
});

/// Whether `path` goes above its root on a server that only resolves `.` and `..`.
fn climbs(path: &[u8]) -> bool {
    let depth = path.split(|byte| *byte == b'/').try_fold(0_u32, |depth, segment| match segment {
        b".." => depth.checked_sub(1),
        b"" | b"." => Some(depth),
        _ => Some(depth + 1),
    });
    depth.is_none()
}
