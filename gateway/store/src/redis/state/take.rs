//! Prepares a take for Redis.

use std::sync::Arc;

use outpace_core::budget::{LimitStatus, Wait};
use outpace_core::model::{self, Amount, BudgetRequest, Kind, Limit, Scope, Time};
use smallvec::SmallVec;

use super::State;
use super::call::RedisCall;
use crate::redis::wire::{Claim, Intent, Take};
use crate::short_window;

impl State {
    /// No node knows what was in a short window when Redis failed, so it counts as full
    /// from then. Returns the status of each claim that this still blocks.
    pub(super) fn full_windows(
        &self,
        request: &BudgetRequest,
        now: Time,
    ) -> Vec<(usize, LimitStatus)> {
        let full = request.claims.iter().enumerate().filter_map(|(index, claim)| {
            let reset = self.lost_at? + request.margin + short_window(&claim.limit)? - now;
            let wait = Some(Wait::AtLeast(reset));
            let status = LimitStatus { remaining: Amount::ZERO, reset, wait, observed: false };
            (claim.limit.enforce && !reset.is_zero()).then_some((index, status))
        });
        full.collect()
    }

    /// Redis will run the take within the timeout, or not at all.
    pub(super) fn prepare_take<'a>(
        &self,
        call: &'a RedisCall,
        intent: Intent,
        now: Time,
    ) -> Take<'a> {
        let (request, timeout) = (&call.request, self.timeout);
        let max_wait = if let Intent::Take { max_wait } = intent { max_wait } else { None };
        let claims = request.claims.iter().map(|claim| {
            // The call works out its charge's ends from its own claim, so only a limit of the same shape
            // can stand in for it. For any other shape, Redis answers with the meter's limit.
            let current =
                self.limits.for_claim(claim).filter(|it| it.shape() == claim.limit.shape());
            let newer = current.as_ref().filter(|current| !Arc::ptr_eq(current, &claim.limit));
            let newer = newer.map(|newer| claim.under(newer));
            let span = (now - timeout, now + timeout + request.counted_within);
            let mut sent = with_boundaries(newer.as_ref().unwrap_or(claim), &claim.key.scope, span);
            sent.keep_shape = current.is_none() || self.members.disputes(&claim.key);
            if !sent.boundaries.is_empty() && self.nodes.has_lapsed_node(now) {
                sent.period_start = period_start(&claim.limit, now - timeout);
            }
            sent
        });
        Take {
            claims: claims.collect(),
            pause_scopes: &request.pause_scopes,
            gap: request.steady_gap().map(Into::into),
            reach: request.counted_within.into(),
            max_scopes: request.max_scopes,
            spends: intent != Intent::Peek,
            max_wait: max_wait.map(Into::into),
        }
    }
}

/// When the quota's period that has `time` in it began.
fn period_start(limit: &Limit, time: Time) -> Time {
    let earlier = time - 2 * limit.window().unwrap_or_default();
    boundaries(limit, earlier, time).into_iter().rfind(|it| *it <= time).unwrap_or_default()
}

/// The claim as Redis needs it to work out ends for calls that are counted between `from` and `to`.
pub fn with_boundaries<'a>(
    claim: &model::Claim,
    scope: &'a Scope,
    (from, to): (Time, Time),
) -> Claim<'a> {
    let mut sent = Claim::new(claim, scope);
    sent.boundaries = boundaries(&claim.limit, from, to);
    sent
}

/// A quota's boundaries after `from`, up to the first after `to`.
fn boundaries(limit: &Limit, from: Time, to: Time) -> SmallVec<[Time; 2]> {
    let Kind::Quota(calendar) = &limit.kind else { return SmallVec::new() };
    let after = |time: Time| calendar.end_of(time.into());
    let next = |last: &Time| (*last <= to && *last < Time::NEVER).then(|| after(*last));
    std::iter::successors(Some(after(from)), next).collect()
}
