//! Policies go in as text and calls as lines, and what the policy says comes out as text.

mod accounts;
mod costs;
mod limits;
mod matching;
mod mistakes;
mod preset_amounts;
mod presets;
mod reading;
mod shipped;
mod sources;
mod suggesting;
mod unused;

use std::path::{Path, PathBuf};

use http::{HeaderMap, HeaderName};

use super::load::from_text;
use super::*;
use crate::model::{FieldValue, Fields, JsonPath, Origin, Priority, Refusal, SecretKeys};

const SECRET: &str = "s3cr3t-value";

const PRESETS: [(&str, &str); 1] = [(
    "shop",
    "
base_url: https://api.shop.example
account: { header: X-Token }
cost: { points: 2 }
routes:
  search: { match: GET /search }
limits:
  second: { rate: 10, per: 1s, spread: true }
  searches: { rate: 30, per: 1m, routes: [search] }
  daily: { unit: points, per: day }
throttle:
  pause: [account, route]
  rules: [{ name: theirs, status: 403, wait: [{ reset: daily }, 5s] }]
",
)];

fn environment(name: &str) -> Option<String> {
    match name {
        "UNSET" => None,
        "NUMBER" => Some("25".into()),
        "SECRET" => Some(format!("{SECRET}\n")),
        _ => Some(format!("value-of-{name}")),
    }
}

fn try_policy(text: &str) -> Result<Policy, PolicyError> {
    from_text(Path::new("p.yaml"), text, &environment, &PRESETS, None)
}

#[track_caller]
fn policy(text: &str) -> Policy {
    try_policy(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// A policy whose provider `p`, on the host `api.example`, also has the keys in `body`, which
/// begins on line 4.
fn with_provider(body: &str) -> String {
    let body = body.trim().replace('\n', "\n    ");
    format!("providers:\n  p:\n    hosts: [api.example]\n    {body}\n")
}

fn keys() -> SecretKeys {
    SecretKeys::new(b"test")
}

fn hash(value: &str) -> String {
    keys().keyed_hash(value.as_bytes()).into()
}

/// Reads `path=text` and `path=[length]`, separated by spaces.
fn fields<'a>(text: &str, asked: impl IntoIterator<Item = &'a JsonPath>) -> Fields {
    let mut fields = Fields::default();
    for path in asked {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        let values =
            pairs.filter(|(key, _)| key.parse().as_ref() == Ok(path)).map(|(_, value)| match value
                .strip_prefix('[')
                .and_then(|length| length.strip_suffix(']'))
            {
                Some(length) => FieldValue::Array { length: length.parse().unwrap() },
                None => FieldValue::Text(value.into()),
            });
        fields.set(path, values.collect());
    }
    fields
}

/// `request` is `METHOD [host]/path?query`, then any of ` | Name: value`, ` | as CALLER`,
/// ` | size BYTES` and ` | json FIELDS`. The body is read only as far as the policy asks.
fn call(policy: &Policy, request: &str) -> Result<Call, Refusal> {
    let mut parts = request.split(" | ");
    let (method, url) = parts.next().unwrap().split_once(' ').unwrap();
    let (host, target) = url.split_at(url.find('/').unwrap());
    let origin = Origin::parse(if host.is_empty() { "api.example" } else { host }, true).unwrap();
    let (mut headers, mut caller, mut size, mut json) = (HeaderMap::new(), "", 0, "");
    for part in parts {
        match part.split_once(' ').unwrap() {
            ("as", name) => caller = name,
            ("size", bytes) => size = bytes.parse().unwrap(),
            ("json", text) => json = text,
            (name, value) => {
                let name: HeaderName = name.trim_end_matches(':').parse().unwrap();
                headers.append(name, value.parse().unwrap());
            }
        }
    }
    let caller = policy.caller_named(caller).unwrap();
    let provider = policy.provider_for(&origin.host, origin.port, &caller).unwrap().provider;
    let method = method.parse().unwrap();
    let routed = provider.route(Request {
        method: &method,
        origin: &origin,
        path: target.split('?').next().unwrap(),
        query: target.split_once('?').map(|(_, query)| query),
        headers: &headers,
        caller: &caller,
        priority: caller.priority,
    });
    let size = if routed.needs_body_size() { size } else { 0 };
    let body =
        BodySummary { size, fields: fields(json, &routed.body_fields()), ..BodySummary::default() };
    let call = routed.call(&body, &keys())?;
    fits(&call.budget_request).map(|()| call)
}

/// Each request must give the text beside it: what `show` makes of its call, or its refusal.
#[track_caller]
fn check(policy_text: &str, show: impl Fn(&Call) -> String, cases: &[(&str, &str)]) {
    let policy = policy(policy_text);
    for (request, expected) in cases {
        let said = call(&policy, request).map_or_else(|no| no.reason.name().into(), |c| show(&c));
        assert_eq!(said, *expected, "{request}");
    }
}

/// `limit[scope] cost/capacity` for each claim.
fn claims(call: &Call) -> String {
    let claims = call.budget_request.claims.iter().map(|claim| {
        format!("{}[{}] {}/{}", claim.limit.name, claim.key.scope, claim.cost, claim.limit.capacity)
    });
    claims.collect::<Vec<_>>().join("; ")
}

#[test]
fn a_caller_needs_its_own_password() {
    let policy = policy("callers: { a: { password: '007', priority: low }, b: { password: pb } }");
    let caller = policy.caller(Some(("a", "007"))).unwrap();
    assert_eq!((caller.priority, caller.top_priority), (Priority::Low, Priority::Low));
    for wrong in [("a", "7"), ("a", ""), ("a", "pb"), ("c", "007"), ("", "")] {
        assert!(policy.caller(Some(wrong)).is_none(), "{wrong:?}");
    }
    assert!(policy.caller(None).is_none() && policy.caller_named("c").is_none());
}

#[test]
fn without_callers_a_name_is_a_bounded_label() {
    let policy = policy("providers: {}");
    let label = |name: &str| policy.caller(Some((name, "any"))).unwrap().name.text;
    assert_eq!(policy.caller(None).unwrap().name.text, "anonymous");
    assert_eq!(label("orders"), "orders");
    assert!(!label("a\r\nb").contains('\n'));
    let (long, longer) = (label(&"é".repeat(500)), label(&"é".repeat(501)));
    assert!(long.len() <= 64 && long != longer);
    assert_eq!(policy.caller_named(&long).unwrap().name.text, long);
}
