//! YAML, read as a policy and as a demand.

#![no_main]

use std::path::Path;

use outpace_core::model::Kind;
use outpace_core::policy::{self, Demand};
use parsers::{Message, NOW, POLICY};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // `${file:...}` would read whichever file the fuzzer names.
    if !text.contains("file:") {
        check(text);
    }
});

fn check(text: &str) {
    let demand = |file: &Path| Demand::load(file, &POLICY).map_err(|error| error.to_string());
    drop(from_file(text, demand));
    let Ok(policy) = from_file(text, policy::load) else { return };

    for limit in policy.providers.iter().flat_map(|provider| &provider.limits) {
        let is_bucket = matches!(limit.kind, Kind::Bucket { .. });
        assert!(is_bucket || limit.end_of(NOW.into()) > NOW, "{} counts nothing", limit.name);
    }
    for seed in [&include_bytes!("seeds/request/chat")[..], include_bytes!("seeds/request/jwt")] {
        Message::read(seed).and_then(|request| request.call(&policy));
    }
    if !text.contains('\r') {
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let same = from_file(&from_windows, policy::load).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(same.revision, policy.revision);
    }
}

fn from_file<T>(text: &str, read: impl Fn(&Path) -> T) -> T {
    let name = format!("input-{}.yaml", std::process::id());
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    std::fs::write(&file, text).expect("a writable folder");
    let result = read(&file);
    std::fs::remove_file(file).expect("a writable folder");
    result
}
