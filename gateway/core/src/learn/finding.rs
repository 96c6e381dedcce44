//! Sums up what all the scopes of one limit have learned, for `outpace suggest`.

use std::sync::Arc;

use super::learned::Learned;
use super::pools::POOL;
use crate::model::{AmountOrigin, Kind, Limit, Scope};

#[derive(Default)]
pub struct Finding {
    /// The scopes whose amount was stated or inferred.
    scopes: Vec<(Scope, Arc<Limit>)>,
    pub throttled: f64,
    pub accepted: f64,
    /// The provider counts some calls in pools of their own, which are left out.
    pub has_other_pools: bool,
    pub is_window_known: bool,
}

/// Of the scopes that have the commonest kind of limit, those that are allowed least, most and in between.
pub struct Spread<'a> {
    pub least: &'a (Scope, Arc<Limit>),
    pub median: &'a Limit,
    pub most: &'a (Scope, Arc<Limit>),
    pub scopes: usize,
    /// The scopes that have a cap where these have a rate, or the other way round.
    pub unlike: usize,
}

impl Finding {
    /// `limit` is the one that applies in `scope`.
    pub fn add(&mut self, scope: Scope, limit: Arc<Limit>, learned: &Learned) {
        if limit.learns_pools() && scope.pairs().any(|(name, _)| name == POOL) {
            self.has_other_pools = true;
            return;
        }
        if let Some(estimator) = &learned.estimator {
            self.throttled += estimator.throttled;
            self.accepted += estimator.accepted;
        }
        // A limit also counts as stated if only its window or its refill is, with the policy's amount.
        let is_stated =
            limit.origin == AmountOrigin::Stated && learned.stated.amount == Some(limit.capacity);
        if is_stated || limit.origin == AmountOrigin::Inferred {
            self.is_window_known |= learned.stated.window().is_some();
            self.scopes.push((scope, limit));
        }
    }

    /// `None` if no scope has an amount.
    pub fn spread(&self) -> Option<Spread<'_>> {
        let (caps, rates): (Vec<_>, Vec<_>) =
            self.scopes.iter().partition(|(_, limit)| limit.kind == Kind::Concurrency);
        let (mut alike, unlike) =
            if caps.len() > rates.len() { (caps, rates) } else { (rates, caps) };
        let pace = |limit: &Limit| {
            limit.amount().as_f64() / limit.window().map_or(1.0, |it| it.as_secs_f64())
        };
        alike.sort_by(|one, other| {
            pace(&one.1).total_cmp(&pace(&other.1)).then(one.0.cmp(&other.0))
        });
        Some(Spread {
            least: alike.first()?,
            median: &alike[(alike.len() - 1) / 2].1,
            most: alike.last()?,
            scopes: alike.len(),
            unlike: unlike.len(),
        })
    }
}
