//! What the fuzz targets share.

use std::path::Path;
use std::sync::LazyLock;

use http::{HeaderMap, HeaderName, HeaderValue};

use outpace_core::model::{Fields, JsonPath, Origin, SecretKeys, Time};
use outpace_core::policy::{self, BodySummary, Call, Policy, Request};
use outpace_core::scan;

/// Tue, 05 Jan 2027 11:00:00 GMT.
pub const NOW: Time = Time::from_micros(1_799_146_800_000_000);

/// A policy that reads from every part of a request and a reply.
pub static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let file =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fuzz/seeds/policy/everything.yaml");
    policy::load(Path::new(file)).unwrap_or_else(|error| panic!("{error}"))
});

/// A first line, headers, an empty line and a body. It is parsed more loosely than HTTP, so that
/// few of the fuzzer's inputs are wasted.
pub struct Message<'a> {
    pub line: &'a str,
    pub headers: HeaderMap,
    pub body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn read(input: &'a [u8]) -> Option<Message<'a>> {
        let end = input.windows(2).position(|pair| pair == b"\n\n").unwrap_or(input.len());
        let mut lines = input[..end].split(|byte| *byte == b'\n');
        let line = str::from_utf8(lines.next()?).ok()?;
        let header = |line: &[u8]| {
            let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
            let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
            Some((HeaderName::from_bytes(name).ok()?, value))
        };
        let body = input.get(end + 2..).unwrap_or_default();
        Some(Message { line, headers: lines.filter_map(header).collect(), body })
    }

    pub fn fields(&self, paths: Vec<JsonPath>) -> Fields {
        let Some(mut scanner) = scan::Scanner::new(paths, &self.headers) else {
            return Fields::default();
        };
        scanner.push(self.body);
        scanner.fields().clone()
    }

    /// What `policy` makes of a request whose first line is `METHOD HOST TARGET`.
    pub fn call(&self, policy: &Policy) -> Option<Call> {
        let (method, rest) = self.line.split_once(' ')?;
        let (host, target) = rest.split_once(' ')?;
        let (method, origin) = (method.parse().ok()?, Origin::parse(host, true)?);
        let name = self.headers.get("egress-caller").and_then(|name| name.to_str().ok());
        let caller = policy.caller(name.map(|name| (name, "")))?;
        let routed =
            policy.provider_for(&origin.host, origin.port, &caller)?.provider.route(Request {
                method: &method,
                origin: &origin,
                path: target.split('?').next()?,
                query: target.split_once('?').map(|(_, query)| query),
                headers: &self.headers,
                caller: &caller,
                priority: caller.priority,
            });
        let fields = self.fields(routed.all_body_fields());
        let body = BodySummary {
            size: self.body.len() as u64,
            text_size: None,
            fields,
            whole: self.body.to_vec(),
        };
        let call = routed.call(&body, &SecretKeys::new(b"fuzz")).ok()?;
        policy::fits(&call.budget_request).is_ok().then_some(call)
    }
}
