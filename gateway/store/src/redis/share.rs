//! This node's part of each limit while the store is away.
//!
//! Every node divides what it knows by the same number of nodes, and none knows of less spend than
//! there was. So the parts never add up to more than the limit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::State;
use super::known::{Known, MeterKey};
use super::pump::{Job, Then};
use super::reservation::Leases;
use super::wire::{Step, Terms};
use crate::StoreError;
use outpace_core::budget::{Availability, Charge, Correction, Meter, Recovery};
use outpace_core::model::{
    Amount, BudgetRequest, Claim, Kind, Limit, Name, Partition, ReserveId, Scope, Time,
};

pub struct Share {
    /// When the store failed.
    pub since: Time,
    nodes: i64,
    others: HashSet<Name>,
    /// By provider and limit.
    parts: HashMap<(Partition, Name), HashMap<Scope, Part>>,
}

struct Part {
    whole: Arc<Limit>,
    /// With a part of what was spent before.
    meter: Meter,
    /// What has not been written back.
    unwritten: Option<Meter>,
}

/// A call that the share has room for.
pub struct Taken {
    pub holds: SmallVec<[Charge; 2]>,
    pub scopes: SmallVec<[Scope; 2]>,
    pub passes: Vec<(usize, Recovery)>,
}

impl Share {
    pub fn new(since: Time, others: HashSet<Name>) -> Share {
        Share { since, nodes: others.len() as i64 + 1, others, parts: HashMap::new() }
    }

    pub fn sweep(&mut self, now: Time) {
        let nodes = self.nodes;
        for parts in self.parts.values_mut() {
            parts.retain(|_, part| {
                let limit = divide(&part.whole, nodes);
                part.meter.advance(&limit, now.into());
                part.meter.idle_at(&limit, now) > now
            });
        }
    }

    /// With `own`, the call was admitted on this share and is not yet written back. Of any other
    /// call only a debt counts.
    pub fn revise(
        &mut self,
        known: &Known,
        (request, at, scope): (&BudgetRequest, usize, &Scope),
        change: &Correction,
        own: bool,
        now: Time,
    ) {
        let claim = self.claim(&request.claims[at]);
        if claim.limit.kind == Kind::Concurrency || !(own || change.debt.is_some()) {
            return;
        }
        let change = Correction { to: if own { change.to } else { change.from }, ..*change };
        let part = self.part(known, request, (at, scope), &claim.limit, now);
        part.meter.revise(&claim, &change, now);
        let unwritten = part.unwritten.get_or_insert_default();
        unwritten.advance(&claim.limit, now.into());
        unwritten.revise(&claim, &change, now);
    }

    pub fn write_back(&mut self, round: u64, now: Time) -> Vec<Job> {
        let mut jobs = Vec::new();
        for ((provider, _), parts) in &mut self.parts {
            for (scope, part) in parts {
                let Some(mut spent) = part.unwritten.take() else { continue };
                let limit = divide(&part.whole, self.nodes);
                if let Kind::Bucket { .. } = limit.kind {
                    // The store will take the refill to have gone to older spend.
                    spent = part.meter.clone();
                }
                spent.advance(&limit, now.into());
                let (limit, entries, round) =
                    (&Terms::of(&part.whole), spent.spend(now), Some(round));
                if !entries.is_empty() {
                    let step = Step::WriteBack { limit, scope, entries, known_at: None, round };
                    jobs.push(Job::new(provider, &step, Then::Keep));
                }
            }
        }
        jobs
    }

    fn claim(&self, whole: &Claim) -> Claim {
        let limit = Arc::new(divide(&whole.limit, self.nodes));
        Claim { limit, headroom: part_of(whole.headroom, self.nodes), ..whole.clone() }
    }

    fn scope(&self, known: &Known, request: &BudgetRequest, claim: &Claim) -> Scope {
        let (provider, limit) = (request.partition.clone(), claim.limit.name.clone());
        let parts = self.parts.get(&(provider.clone(), limit.clone()));
        let has = |scope: &Scope| {
            parts.is_some_and(|parts| parts.contains_key(scope))
                || known.meters.contains_key(&(provider.clone(), limit.clone(), scope.clone()))
        };
        let full = parts.is_some_and(|parts| parts.len() >= request.max_scopes);
        let overflows = !claim.listed && !has(&claim.key.scope) && (full || has(&Scope::OVERFLOW));
        if overflows { Scope::OVERFLOW } else { claim.key.scope.clone() }
    }

    fn part(
        &mut self,
        known: &Known,
        request: &BudgetRequest,
        (at, scope): (usize, &Scope),
        limit: &Limit,
        now: Time,
    ) -> &mut Part {
        let whole = &request.claims[at].limit;
        let parts = self.parts.entry((request.partition.clone(), whole.name.clone())).or_default();
        let part = parts.entry(scope.clone()).or_insert_with(|| {
            let key = (request.partition.clone(), whole.name.clone(), scope.clone());
            let meter = known.meter(&key, whole, limit, self.since + request.margin);
            Part { whole: whole.clone(), meter, unwritten: None }
        });
        part.whole = whole.clone();
        part.meter.advance(limit, now.into());
        part
    }

    fn slots(
        &self,
        (known, leases): (&Known, &Leases),
        (key, node): (&MeterKey, &Name),
        claim: &mut Claim,
        whole: &Limit,
        now: Time,
    ) -> Meter {
        let capacity = known.slots(key, whole, node, &self.others);
        claim.limit = Arc::new(Limit { capacity, reserves: Vec::new(), ..(*claim.limit).clone() });
        claim.reserve_id = ReserveId::SHARED;
        let mut meter = Meter::default();
        meter.advance(&claim.limit, now.into());
        meter.charge(claim, leases.held(key), Time::NEVER, now);
        meter
    }
}

impl State {
    pub fn judge_on_share(
        &mut self,
        request: &BudgetRequest,
        spend: bool,
        now: Time,
    ) -> Result<(Availability, Option<Taken>), StoreError> {
        let down = self.down();
        let State { share, known, leases, roster, .. } = self;
        let share = share.as_mut().filter(|_| known.surveyed.contains(&request.partition));
        let share = share.ok_or_else(|| down.clone())?;

        let (mut availability, mut claims) = (Availability::default(), Vec::new());
        for (at, whole) in request.claims.iter().enumerate() {
            let (mut claim, scope) = (share.claim(whole), share.scope(known, request, whole));
            let (standing, slots) = if whole.limit.kind == Kind::Concurrency {
                let key = (request.partition.clone(), whole.limit.name.clone(), scope.clone());
                let of = (&key, &roster.own.node);
                let meter = share.slots((known, leases), of, &mut claim, &whole.limit, now);
                (meter.standing(&claim, now.into()), Some(meter))
            } else {
                let part = share.part(known, request, (at, &scope), &claim.limit, now);
                (part.meter.standing(&claim, now.into()), None)
            };
            if claim.limit.enforce && claim.cost > claim.ceiling() && whole.cost <= whole.ceiling()
            {
                let limit = &claim.limit.name;
                return Err(StoreError(format!(
                    "{down}, and this node's part of {limit} is too small"
                )));
            }
            availability.limits.push(standing);
            claims.push((claim, scope, slots));
        }
        let gap = request.steady_gap().map(|gap| gap.saturating_mul(share.nodes as u32));
        let key = |scope: &Scope| (request.partition.clone(), scope.clone());
        let gates = || request.pause_scopes.iter().map(key).enumerate();
        availability.pauses = gates()
            .filter_map(|(at, key)| Some((at, known.gates.get(&key)?.stop(gap, now)?)))
            .collect();
        if !spend || !availability.is_clear(request) {
            return Ok((availability, None));
        }

        let admit = |(at, key)| Some((at, known.gates.get_mut(&key)?.admit(gap, now)?));
        let passes = gates().filter_map(admit).collect();
        let mut taken = Taken { holds: SmallVec::new(), scopes: SmallVec::new(), passes };
        for (at, (claim, scope, mut slots)) in claims.into_iter().enumerate() {
            let (meter, unwritten) = match &mut slots {
                Some(slots) => (slots, None),
                None => {
                    let part = share.part(known, request, (at, &scope), &claim.limit, now);
                    (&mut part.meter, Some(part.unwritten.get_or_insert_default()))
                }
            };
            let hold = meter.take(&claim, claim.limit.end_of((now + request.reach).into()), now);
            if let Some(unwritten) = unwritten {
                unwritten.advance(&claim.limit, now.into());
                unwritten.put(&claim.limit, (hold.end, claim.reserve_id, hold.reserved), now);
                unwritten.put(&claim.limit, (hold.end, ReserveId::SHARED, hold.shared), now);
            }
            let standing = &mut availability.limits[at];
            (standing.remaining, standing.reset) = meter.remaining(&claim, now.into());
            taken.holds.push(hold);
            taken.scopes.push(scope);
        }
        Ok((availability, Some(taken)))
    }
}

impl Known {
    /// Steps that put back what the store has lost, if it has lost anything.
    pub fn restore(&self, failed: Time, now: Time) -> Vec<Job> {
        let restore = |(key, picture): (&MeterKey, &super::known::Picture)| {
            let (limit, known_at) = (&picture.last.limit, Some(picture.last.at));
            let whole = limit.laid_over(&Limit::new(&key.1, Kind::Concurrency, Amount::ZERO))?;
            if whole.kind == Kind::Concurrency {
                return None;
            }
            let mut meter = self.meter(key, &whole, &whole, failed + Duration::from_secs(1));
            meter.advance(&whole, now.into());
            let step = Step::WriteBack {
                limit,
                scope: &key.2,
                entries: meter.spend(now),
                known_at,
                round: None,
            };
            Some(Job::new(&key.0, &step, Then::Nothing))
        };
        self.meters.iter().filter_map(restore).collect()
    }
}

/// The provider's own count is for all nodes, so a part does not follow it.
fn divide(whole: &Limit, nodes: i64) -> Limit {
    let mut part =
        Limit { capacity: part_of(whole.capacity, nodes), observe: None, ..whole.clone() };
    part.capacity = part.capacity.max(Amount::LEAST);
    part.reserves.iter_mut().for_each(|(_, reserve)| *reserve = part_of(*reserve, nodes));
    if let Kind::Bucket { per, .. } = &mut part.kind {
        *per = per.saturating_mul(nodes as u32);
    }
    part
}

fn part_of(amount: Amount, nodes: i64) -> Amount {
    Amount::from_micros(amount.micros() / nodes)
}
