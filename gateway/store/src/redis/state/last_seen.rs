//! What Redis last told this node of each budget, from which a cache hit gets its RateLimit fields.

use std::collections::HashMap;
use std::time::Duration;

use outpace_core::budget::{Availability, LimitStatus};
use outpace_core::model::{Amount, BudgetKey, BudgetRequest, Claim, Kind, ReserveId, Time};

use super::holdings::Holdings;
use super::replica::Replica;
use crate::redis::limit_spec;

/// By budget, reserve and headroom: what was left, and until when no more comes.
#[derive(Default)]
pub struct LastSeen(HashMap<(BudgetKey, ReserveId, Amount), (Amount, Time)>);

impl LastSeen {
    pub fn note(&mut self, request: &BudgetRequest, availability: &Availability, now: Time) {
        let all = request.claims.iter().zip(&availability.limits);
        for (claim, status) in all.filter(|(_, status)| !status.reset.is_zero()) {
            self.0.insert(key(claim), (status.remaining, now + status.reset));
        }
    }

    /// Whether this node has lately taken from the budget, with no reserve and no headroom.
    pub fn has(&self, key: BudgetKey) -> bool {
        self.0.contains_key(&(key, ReserveId::SHARED, Amount::ZERO))
    }

    pub fn sweep(&mut self, now: Time) {
        self.0.retain(|_, (_, until)| *until > now);
    }

    /// Of other nodes' later spend, this has only what their notices show.
    pub fn estimate(
        &self,
        claim: &Claim,
        (replica, holdings): (&Replica, &Holdings),
        now: Time,
    ) -> LimitStatus {
        let limit = &claim.limit;
        let by_notices = replica.estimate(&claim.key, limit, now).map(|mut meter| {
            meter.advance(limit, now.into());
            let (remaining, reset) = meter.remaining(claim, now.into());
            // The estimate counts as spent all that may have been spent without a notice.
            let slack = limit_spec::slack(limit).filter(|_| remaining > Amount::ZERO);
            ((remaining + slack.unwrap_or_default()).min(claim.ceiling()), reset)
        });
        let seen = self.0.get(&key(claim)).filter(|(_, until)| *until > now);
        let seen = seen.map(|(remaining, until)| (*remaining, *until - now));
        let unspent = match limit.kind {
            Kind::Concurrency => {
                ((claim.ceiling() - holdings.held(&claim.key)).at_least_zero(), Duration::ZERO)
            }
            Kind::Quota(_) => (claim.ceiling(), limit.end_of(now.into()) - now),
            _ => (claim.ceiling(), Duration::ZERO),
        };
        let all = seen.into_iter().chain(by_notices).chain([unspent]);
        let (remaining, reset) = all.min_by_key(|(remaining, _)| *remaining).unwrap_or(unspent);
        LimitStatus { remaining, reset, wait: None, observed: false }
    }
}

fn key(claim: &Claim) -> (BudgetKey, ReserveId, Amount) {
    (claim.key.clone(), claim.reserve_id, claim.headroom)
}
