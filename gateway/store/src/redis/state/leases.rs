//! The leases on the concurrency slots that this node's calls hold.

use std::collections::HashMap;
use std::time::Duration;

use outpace_core::budget::Charge;
use outpace_core::model::{Amount, BudgetKey, Claim, Name, Time};

use super::call::RedisCall;
use super::job::{Job, Then};
use crate::redis::wire::{self, Operation};

pub const RENEW_AFTER: Duration = Duration::from_secs(3);

/// By budget, and by the name of the call's lease.
#[derive(Default)]
pub struct Leases(HashMap<BudgetKey, HashMap<Name, Lease>>);

struct Lease {
    claim: Claim,
    charge: Charge,
    renewed: Time,
}

impl Leases {
    pub fn start(&mut self, call: &RedisCall, charges: &[Charge], now: Time) {
        for index in call.concurrency_claims() {
            let (claim, charge) = (call.request.claims[index].clone(), charges[index]);
            let leases = self.0.entry(call.key(index)).or_default();
            leases.insert(call.lease.clone(), Lease { claim, charge, renewed: now });
        }
    }

    /// Sets what the claim at `index` holds. With no charge, or an empty one, its lease ends.
    pub fn set(&mut self, call: &RedisCall, index: usize, charge: Option<Charge>) {
        let key = call.key(index);
        let Some(leases) = self.0.get_mut(&key) else { return };
        match (leases.get_mut(&call.lease), charge) {
            (Some(lease), Some(charge)) if charge.amount() > Amount::ZERO => lease.charge = charge,
            _ => drop(leases.remove(&call.lease)),
        }
        if leases.is_empty() {
            self.0.remove(&key);
        }
    }

    pub fn held(&self, key: &BudgetKey) -> Amount {
        let leases = self.0.get(key).into_iter().flat_map(HashMap::values);
        leases.map(|lease| lease.charge.amount()).sum()
    }

    /// Adds a job for each lease that was last renewed at least `age` ago.
    pub fn renew(&mut self, age: Duration, now: Time, jobs: &mut Vec<Job>) {
        for (key, leases) in &mut self.0 {
            for (name, lease) in leases.iter_mut().filter(|(_, lease)| now - lease.renewed >= age) {
                lease.renewed = now;
                let claim = wire::Claim::new(&lease.claim, &key.scope);
                let operation = Operation::Renew { claim, charge: lease.charge, lease: name };
                jobs.push(Job::new(&key.partition, &operation, Then::Nothing));
            }
        }
    }
}
