//! The fields that tell a caller where it stands.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use pingora::http::ResponseHeader;

use outpace_core::budget::{Availability, LimitStatus};
use outpace_core::model::{Claim, Kind, Unit};
use outpace_core::policy::Call;

/// A field's name for looking it up, and as it is written.
struct Field(HeaderName, &'static str);

static POLICY: Field = Field(HeaderName::from_static("ratelimit-policy"), "RateLimit-Policy");
static STATE: Field = Field(HeaderName::from_static("ratelimit"), "RateLimit");
static OLDER: [Field; 3] = [
    Field(HeaderName::from_static("ratelimit-limit"), "RateLimit-Limit"),
    Field(HeaderName::from_static("ratelimit-remaining"), "RateLimit-Remaining"),
    Field(HeaderName::from_static("ratelimit-reset"), "RateLimit-Reset"),
];
static COPIES: [Field; 3] = [
    Field(HeaderName::from_static("x-ratelimit-limit"), "X-RateLimit-Limit"),
    Field(HeaderName::from_static("x-ratelimit-remaining"), "X-RateLimit-Remaining"),
    Field(HeaderName::from_static("x-ratelimit-reset"), "X-RateLimit-Reset"),
];

pub fn add(head: &mut ResponseHeader, call: &Call, availability: &Availability, waited: Duration) {
    let _ = match waited.as_millis() {
        0 => head.append_header("Server-Timing", HeaderValue::from_static("queue;dur=0")),
        millis => head.append_header("Server-Timing", format!("queue;dur={millis}")),
    };
    let limits = || {
        let all = call.budget_request.claims.iter().zip(&availability.limits);
        all.filter(|(claim, _)| claim.limit.enforce)
    };
    let Some((nearest, standing)) =
        limits().max_by_key(|(claim, standing)| urgency(claim, standing))
    else {
        return;
    };
    let (mut policy, mut state) = (String::with_capacity(64), String::with_capacity(64));
    for (claim, standing) in limits() {
        let _ = write_members(&mut policy, &mut state, claim, standing);
    }
    for (Field(name, written), ours) in [(&POLICY, policy), (&STATE, state)] {
        if is_named_list(&head.headers, name) {
            let _ = head.append_header(*written, ours);
        }
    }
    let numbers =
        [nearest.limit.capacity.floor(), standing.remaining.floor(), whole_seconds(standing.reset)];
    for fields in [Some(&OLDER), call.provider.x_ratelimit.then_some(&COPIES)].into_iter().flatten()
    {
        if !fields.iter().any(|Field(name, _)| head.headers.contains_key(name)) {
            for (Field(_, written), number) in fields.iter().zip(numbers) {
                let _ = head.append_header(*written, HeaderValue::from(number));
            }
        }
    }
}

/// Rounded up.
pub fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add((span.subsec_nanos() > 0).into())
}

/// Sorts the limit nearest to running out last. Slots come back at any moment, so they count only
/// when they are what holds the call up.
fn urgency(claim: &Claim, standing: &LimitStatus) -> impl Ord {
    let calls_left = standing.remaining.micros() / claim.cost.micros().max(1);
    let timed = claim.limit.kind != Kind::Concurrency;
    (standing.wait, timed, Reverse(calls_left), standing.reset)
}

/// The policy allows only names and units that need no escaping.
fn write_members(
    policy: &mut String,
    state: &mut String,
    claim: &Claim,
    standing: &LimitStatus,
) -> std::fmt::Result {
    let limit = &claim.limit;
    let comma = if policy.is_empty() { "" } else { ", " };
    write!(policy, "{comma}\"{}\";q={}", limit.name, limit.capacity.floor())?;
    write!(state, "{comma}\"{}\";r={}", limit.name, standing.remaining.floor())?;
    let Some(window) = limit.window() else {
        return write!(policy, ";qu=\"concurrent-requests\"");
    };
    write!(policy, ";w={}", whole_seconds(window).max(1))?;
    if limit.unit != Unit::Requests {
        write!(policy, ";outpace-unit=\"{}\"", limit.unit.name())?;
    }
    write!(state, ";t={}", whole_seconds(standing.reset))
}

/// Earlier drafts gave these fields another syntax, which an appended member would spoil.
fn is_named_list(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.get_all(name).iter().all(|line| {
        let named = |member: &sfv::ListEntry| {
            matches!(member, sfv::ListEntry::Item(item) if item.bare_item.as_string().is_some())
        };
        sfv::Parser::new(line.as_bytes()).parse::<sfv::List>().is_ok_and(|list| list.iter().all(named))
    })
}
