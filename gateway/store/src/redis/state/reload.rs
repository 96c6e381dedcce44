//! Keeps the calls and meters from before a reload under the limits that are in force.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::Correction;
use outpace_core::model::{BudgetKey, BudgetRequest, Claim, Limit, Time};

use super::call::RedisCall;
use super::job::{Job, Then};
use super::take::with_boundaries;
use crate::CurrentLimits;
use crate::redis::wire::{self, Operation};

/// Puts each of the request's claims under the limit that is in force.
pub fn update_claims(request: &mut Arc<BudgetRequest>, limits: &CurrentLimits) {
    for index in 0..request.claims.len() {
        if let Some(claim) = updated(&request.claims[index], limits) {
            Arc::make_mut(request).claims[index] = claim;
        }
    }
}

/// For a correction that adds spend, if its call is from before a reload. Redis then needs the limit
/// in force to work out when that spend ends, and runs the job within `timeout`.
pub fn current_claim<'a>(
    limits: &CurrentLimits,
    (call, index, correction): (&'a RedisCall, usize, &Correction),
    timeout: Duration,
    now: Time,
) -> Option<wire::Claim<'a>> {
    let counted = correction.counted_by.or(correction.debt.map(|_| now))?;
    let current = updated(&call.request.claims[index], limits)?;
    let span = (now - timeout, counted.max(now) + timeout);
    Some(with_boundaries(&current, &call.scopes[index], span))
}

pub fn change_limit(key: &BudgetKey, limit: Arc<Limit>, timeout: Duration, now: Time) -> Job {
    let claim = Claim::new(key.clone(), limit);
    let claim = with_boundaries(&claim, &key.scope, (now - timeout, now + timeout));
    Job::new(&key.partition, &Operation::ChangeLimit { claim }, Then::Nothing)
}

/// `None` if the claim has the limit that is in force, or if the policy no longer has one.
fn updated(claim: &Claim, limits: &CurrentLimits) -> Option<Claim> {
    let current = limits.of(&claim.key).filter(|current| !Arc::ptr_eq(current, &claim.limit))?;
    Some(claim.under(&current))
}
