//! Reserves and headroom. Mirrored by `lua/usage.lua` in the Redis store.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::{Amount, Claim, ReserveId};

/// How much of a limit is in use, in each reserve and in the shared part.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage(SmallVec<[(ReserveId, Amount); 1]>);

impl Usage {
    pub fn total(&self) -> Amount {
        self.0.iter().map(|(_, amount)| *amount).sum()
    }

    pub fn of(&self, reserve_id: ReserveId) -> Amount {
        let found = self.by_reserve().find(|(known, _)| *known == reserve_id);
        found.map_or(Amount::ZERO, |(_, amount)| amount)
    }

    pub fn by_reserve(&self) -> impl Iterator<Item = (ReserveId, Amount)> {
        self.0.iter().copied()
    }

    pub fn add(&mut self, reserve_id: ReserveId, amount: Amount) {
        match self.0.iter_mut().find(|(known, _)| *known == reserve_id) {
            Some((_, used)) => *used += amount,
            None => self.0.push((reserve_id, amount)),
        }
    }

    pub fn remove(&mut self, reserve_id: ReserveId, amount: Amount) {
        self.add(reserve_id, Amount::ZERO - amount);
        self.0.retain(|(_, used)| *used > Amount::ZERO);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lowers each amount to what `most` has for the same reserve.
    pub fn limit_to(&mut self, most: &Usage) {
        self.0.retain(|(reserve_id, used)| {
            *used = most.of(*reserve_id).min(*used);
            *used > Amount::ZERO
        });
    }

    /// What `claim` may take: its own unspent reserve, then whatever is neither another's
    /// reserve nor headroom. `ceiling` is what the provider says is left.
    pub fn available(&self, claim: &Claim, ceiling: Option<Amount>) -> Amount {
        let limit = &claim.limit;
        let free = (limit.capacity - self.total()).min(ceiling.unwrap_or(Amount::MAX));
        let promised =
            limit.reserves.iter().map(|(reserve_id, _)| self.unspent(claim, *reserve_id)).sum();
        let shared = (free - promised - claim.headroom).at_least_zero();
        free.min(self.unspent(claim, claim.reserve_id) + shared)
    }

    /// The part of `amount` that comes out of the caller's reserve, which it spends first.
    pub fn reserved_part(&self, claim: &Claim, amount: Amount) -> Amount {
        if claim.reserve_id != ReserveId::SHARED && claim.limit.shared() == Amount::ZERO {
            return amount;
        }
        amount.min(self.unspent(claim, claim.reserve_id))
    }

    fn unspent(&self, claim: &Claim, reserve_id: ReserveId) -> Amount {
        (claim.limit.reserve_of(reserve_id) - self.of(reserve_id)).at_least_zero()
    }
}
