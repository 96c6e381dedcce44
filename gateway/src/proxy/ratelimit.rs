//! The fields that tell a caller where it stands.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use outpace_core::budget::{Availability, LimitStatus};
use outpace_core::model::{BudgetRequest, Claim, Kind, Unit};
use outpace_core::policy::Call;

use super::added_fields::AddedFields;
use crate::telemetry::CallRecord;

/// A header's name in lower case, and in the case in which the gateway sends it.
struct Field(HeaderName, &'static str);

static POLICY: Field = Field(HeaderName::from_static("ratelimit-policy"), "RateLimit-Policy");
static STATE: Field = Field(HeaderName::from_static("ratelimit"), "RateLimit");
static EARLIER_DRAFT: [Field; 3] = [
    Field(HeaderName::from_static("ratelimit-limit"), "RateLimit-Limit"),
    Field(HeaderName::from_static("ratelimit-remaining"), "RateLimit-Remaining"),
    Field(HeaderName::from_static("ratelimit-reset"), "RateLimit-Reset"),
];
static X_PREFIXED: [Field; 3] = [
    Field(HeaderName::from_static("x-ratelimit-limit"), "X-RateLimit-Limit"),
    Field(HeaderName::from_static("x-ratelimit-remaining"), "X-RateLimit-Remaining"),
    Field(HeaderName::from_static("x-ratelimit-reset"), "X-RateLimit-Reset"),
];

/// `request` is the call's, with the amounts that have been learned. `present` is the reply's own
/// headers.
pub fn add(
    added: &mut AddedFields,
    present: &HeaderMap,
    (call, request): (&Call, &BudgetRequest),
    availability: &Availability,
    record: &CallRecord,
) {
    if call.provider.is_watched() {
        return;
    }
    // A pause's scope may be users' text, so only the word before it is given.
    match (record.waited.as_millis(), record.held_by.split(':').next().unwrap_or_default()) {
        (0, _) => added.add("Server-Timing", "queue;dur=0"),
        (millis, "") => added.add("Server-Timing", format_args!("queue;dur={millis}")),
        (millis, cause) => {
            added.add("Server-Timing", format_args!("queue;dur={millis};desc=\"{cause}\""))
        }
    }
    let limits = || {
        let all = request.claims.iter().zip(&availability.limits);
        all.filter(|(claim, _)| claim.limit.enforce && !claim.limit.is_open())
    };
    let Some((nearest, status)) = limits().max_by_key(|(claim, status)| urgency(claim, status))
    else {
        return;
    };
    let (mut policy, mut state) = (String::with_capacity(64), String::with_capacity(64));
    for (claim, status) in limits() {
        let _ = write_members(&mut policy, &mut state, claim, status);
    }
    for (Field(name, written), ours) in [(&POLICY, policy), (&STATE, state)] {
        if is_named_list(present, name) {
            added.add(written, ours);
        }
    }
    let numbers = [
        nearest.limit.amount().floor(),
        nearest.limit.amount_left(status.remaining).floor(),
        whole_seconds(status.reset),
    ];
    for fields in [Some(&EARLIER_DRAFT), call.provider.x_ratelimit.then_some(&X_PREFIXED)]
        .into_iter()
        .flatten()
    {
        if !fields.iter().any(|Field(name, _)| present.contains_key(name)) {
            for (Field(_, written), number) in fields.iter().zip(numbers) {
                added.add(written, number);
            }
        }
    }
}

/// Rounded up.
pub fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add((span.subsec_nanos() > 0).into())
}

/// Greatest for the limit that is nearest to running out. A concurrency slot can come back at any
/// moment, so such a limit ranks first only when the call is waiting for it.
fn urgency(claim: &Claim, status: &LimitStatus) -> impl Ord {
    let calls_left =
        claim.limit.amount_left(status.remaining).micros() / claim.cost.micros().max(1);
    let timed = claim.limit.kind != Kind::Concurrency;
    (status.wait, timed, Reverse(calls_left), status.reset)
}

/// The policy allows only names and units that need no escaping.
fn write_members(
    policy: &mut String,
    state: &mut String,
    claim: &Claim,
    status: &LimitStatus,
) -> std::fmt::Result {
    let limit = &claim.limit;
    let comma = if policy.is_empty() { "" } else { ", " };
    write!(policy, "{comma}\"{}\";q={}", limit.name, limit.amount().floor())?;
    write!(state, "{comma}\"{}\";r={}", limit.name, limit.amount_left(status.remaining).floor())?;
    let Some(window) = limit.window() else {
        return write!(policy, ";qu=\"concurrent-requests\"");
    };
    write!(policy, ";w={}", whole_seconds(window).max(1))?;
    if limit.unit != Unit::Requests {
        write!(policy, ";outpace-unit=\"{}\"", limit.unit.name())?;
    }
    write!(state, ";t={}", whole_seconds(status.reset))
}

/// Whether the provider's own field, if it sent one, has the present draft's syntax. Earlier drafts
/// had another, which a member of ours would make unreadable.
fn is_named_list(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.get_all(name).iter().all(|line| {
        let named = |member: &sfv::ListEntry| {
            matches!(member, sfv::ListEntry::Item(item) if item.bare_item.as_string().is_some())
        };
        sfv::Parser::new(line.as_bytes()).parse::<sfv::List>().is_ok_and(|list| list.iter().all(named))
    })
}
