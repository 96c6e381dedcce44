//! Prepares a take for Redis.

use std::time::Duration;

use outpace_core::budget::{LimitStatus, Wait};
use outpace_core::model::{Amount, BudgetRequest, Kind, Limit, Time};
use smallvec::SmallVec;

use super::call::RedisCall;
use super::members::Members;
use crate::redis::wire::{Claim, Intent, Operation};
use crate::short_window;

/// Redis will run the operation within `timeout` of `now`, or not at all.
pub fn operation<'a>(
    call: &'a RedisCall,
    intent: Intent,
    members: &Members,
    timeout: Duration,
    now: Time,
) -> Operation<'a> {
    let request = &call.request;
    let (lease, max_wait) = match intent {
        Intent::Take { max_wait } => (Some(call.lease.as_str()), max_wait),
        Intent::Peek => (None, None),
    };
    let claims = request.claims.iter().map(|claim| {
        let mut sent = Claim::new(claim, &claim.key.scope);
        sent.keep_shape = members.disputes(&claim.key);
        sent.boundaries =
            boundaries(&claim.limit, now - timeout, now + timeout + request.counted_within);
        sent
    });
    Operation::Take {
        claims: claims.collect(),
        pause_scopes: &request.pause_scopes,
        gap: request.steady_gap().map(Into::into),
        reach: request.counted_within.into(),
        max_scopes: request.max_scopes,
        lease,
        max_wait: max_wait.map(Into::into),
    }
}

/// No node knows what was in a short window when Redis failed at `lost_at`, so it counts as full
/// from then. Returns the status of each claim that this still blocks.
pub fn full_windows(
    request: &BudgetRequest,
    lost_at: Option<Time>,
    now: Time,
) -> Vec<(usize, LimitStatus)> {
    let full = request.claims.iter().enumerate().filter_map(|(index, claim)| {
        let reset = lost_at? + request.margin + short_window(&claim.limit)? - now;
        let wait = Some(Wait::AtLeast(reset));
        let status = LimitStatus { remaining: Amount::ZERO, reset, wait };
        (claim.limit.enforce && !reset.is_zero()).then_some((index, status))
    });
    full.collect()
}

/// A quota's boundaries after `from`, up to the first after `to`.
fn boundaries(limit: &Limit, from: Time, to: Time) -> SmallVec<[Time; 2]> {
    let Kind::Quota(calendar) = &limit.kind else { return SmallVec::new() };
    let after = |time: Time| calendar.end_of(time.into());
    let next = |last: &Time| (*last <= to && *last < Time::NEVER).then(|| after(*last));
    std::iter::successors(Some(after(from)), next).collect()
}
