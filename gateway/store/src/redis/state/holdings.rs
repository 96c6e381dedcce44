//! The concurrency slots that this node's calls hold. `lua/slots.lua` is the other side.

use std::collections::BTreeMap;
use std::time::Duration;

use outpace_core::budget::Charge;
use outpace_core::model::{Amount, BudgetKey, Claim, ReserveId, Time};
use smallvec::SmallVec;

use super::call::RedisCall;
use super::job::{Job, Then};
use crate::redis::wire::{self, Operation};

/// A holding that has had no take for this long is renewed with the next heartbeat, so that Redis keeps it.
const RENEW_AFTER: Duration = Duration::from_secs(3);
/// The same, if it takes up slots that another node would otherwise count on. See `lua/allotments.lua`.
const RENEW_OVER_PART_AFTER: Duration = Duration::from_millis(900);

#[derive(Default)]
pub struct Holdings(BTreeMap<BudgetKey, Holding>);

struct Holding {
    claim: Claim,
    held: SmallVec<[(ReserveId, Amount); 1]>,
    renewed: Time,
}

impl Holdings {
    pub fn start(&mut self, call: &RedisCall, charges: &[Charge], now: Time) {
        for index in call.concurrency_claims().filter(|it| charges[*it].amount() > Amount::ZERO) {
            let (claim, charge) = (&call.request.claims[index], charges[index]);
            let new = || Holding { claim: claim.clone(), held: SmallVec::new(), renewed: now };
            let holding = self.0.entry(call.key(index)).or_insert_with(new);
            (holding.renewed, holding.claim.limit) = (now, claim.limit.clone());
            holding.add(claim.reserve_id, charge.reserved);
            holding.add(ReserveId::SHARED, charge.shared);
        }
    }

    /// The call's claim at `index` held `from`, and now holds `to`.
    pub fn change(&mut self, call: &RedisCall, index: usize, from: Charge, to: Charge) {
        let key = call.key(index);
        let Some(holding) = self.0.get_mut(&key) else { return };
        holding.add(call.request.claims[index].reserve_id, to.reserved - from.reserved);
        holding.add(ReserveId::SHARED, to.shared - from.shared);
        if holding.held.is_empty() {
            self.0.remove(&key);
        }
    }

    pub fn held(&self, key: &BudgetKey) -> Amount {
        self.0.get(key).map_or(Amount::ZERO, Holding::total)
    }

    /// Adds a job for each holding that is due while this node has one of `parts`, or with `None` for all.
    pub fn renew(&mut self, parts: Option<u32>, now: Time, jobs: &mut Vec<Job>) {
        let is_due =
            |it: &Holding| parts.is_none_or(|parts| now - it.renewed >= it.renew_after(parts));
        for (key, holding) in self.0.iter_mut().filter(|(_, it)| is_due(it)) {
            holding.renewed = now;
            let claim = wire::Claim::new(&holding.claim, &key.scope);
            let operation = Operation::Hold { claim, held: &holding.held };
            jobs.push(Job::new(&key.partition, &operation, Then::Nothing));
        }
    }
}

impl Holding {
    fn total(&self) -> Amount {
        self.held.iter().map(|(_, amount)| *amount).sum()
    }

    fn renew_after(&self, parts: u32) -> Duration {
        let part = self.claim.limit.capacity.as_f64() / f64::from(parts);
        let is_over_part = parts == 0 || (part >= 1.0 && self.total().as_f64() > part.floor());
        if is_over_part { RENEW_OVER_PART_AFTER } else { RENEW_AFTER }
    }
    fn add(&mut self, reserve_id: ReserveId, amount: Amount) {
        match self.held.iter_mut().find(|(id, _)| *id == reserve_id) {
            Some((_, held)) => *held += amount,
            None => self.held.push((reserve_id, amount)),
        }
        self.held.retain(|(_, held)| *held > Amount::ZERO);
    }
}
