use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::{Amount, Claim, ReserveId};

/// How much of a limit is in use, by lane.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage(SmallVec<[(ReserveId, Amount); 1]>);

impl Usage {
    pub fn total(&self) -> Amount {
        self.0.iter().map(|(_, amount)| *amount).sum()
    }

    pub fn of(&self, lane: ReserveId) -> Amount {
        self.lanes().find(|(known, _)| *known == lane).map_or(Amount::ZERO, |(_, amount)| amount)
    }

    pub fn lanes(&self) -> impl Iterator<Item = (ReserveId, Amount)> {
        self.0.iter().copied()
    }

    pub fn add(&mut self, lane: ReserveId, amount: Amount) {
        match self.0.iter_mut().find(|(known, _)| *known == lane) {
            Some((_, used)) => *used += amount,
            None => self.0.push((lane, amount)),
        }
    }

    pub fn remove(&mut self, lane: ReserveId, amount: Amount) {
        self.add(lane, Amount::ZERO - amount);
        self.0.retain(|(_, used)| *used > Amount::ZERO);
    }

    /// What `claim` may take: its own unspent reserve, then whatever is neither another's
    /// reserve nor headroom. `ceiling` is what the provider says is left.
    pub fn room(&self, claim: &Claim, ceiling: Option<Amount>) -> Amount {
        let limit = &claim.limit;
        let free = (limit.capacity - self.total()).min(ceiling.unwrap_or(Amount::MAX));
        let promised = limit.reserves.iter().map(|(lane, _)| self.unspent(claim, *lane)).sum();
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

    fn unspent(&self, claim: &Claim, lane: ReserveId) -> Amount {
        (claim.limit.reserve_of(lane) - self.of(lane)).at_least_zero()
    }
}
