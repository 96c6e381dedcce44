//! This node's part of each limit while Redis is down.
//!
//! Every node divides what it knows by the same number of nodes, and none knows of less spend than
//! there was. So the parts never add up to more than the limit.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{self, Correction, Meter, PauseState, RequestBudgets};
use outpace_core::model::{
    Amount, BudgetKey, BudgetRequest, Claim, Kind, Limit, Name, PauseKey, ReserveId, Scope, Time,
};

use super::call::RedisCall;
use super::job::{Job, Then};
use super::leases::Leases;
use super::replica::Replica;
use crate::redis::limit_spec::{self, LimitSpec};
use crate::redis::wire::{Granted, Operation};
use crate::{CurrentLimits, short_window};

pub struct Share {
    /// When Redis failed.
    pub since: Time,
    node: Name,
    others: HashSet<Name>,
    /// Each limit is divided by this.
    divisor: u32,
    /// From when the other nodes leave this one its share of short windows. See [`super::silent`].
    left_from: Time,
    parts: HashMap<BudgetKey, SharePart>,
    /// How many `parts` each limit has, under the key of the limit's overflow.
    scope_counts: HashMap<BudgetKey, usize>,
}

struct SharePart {
    whole: Arc<Limit>,
    /// Starts with this node's part of what was spent before the failure.
    meter: Meter,
    /// The spend that has not been written back.
    unwritten: Option<Meter>,
}

struct ShareBudgets<'a> {
    /// With the divided limits.
    request: &'a BudgetRequest,
    parts: &'a mut HashMap<BudgetKey, SharePart>,
    /// One for each claim, but used only for concurrency limits, which are counted from leases.
    slots: Vec<Meter>,
    pauses: &'a mut HashMap<PauseKey, PauseState>,
}

impl Share {
    pub fn new(since: Time, node: Name, others: HashSet<Name>) -> Share {
        Share {
            since,
            node,
            others,
            divisor: 1,
            left_from: since,
            parts: HashMap::new(),
            scope_counts: HashMap::new(),
        }
    }

    /// Comes after each failure. If a heartbeat has been sent since the last one, the others may have used
    /// the whole of each short window again. What this node had spent was written back before that.
    pub fn begin(&mut self, divisor: u32, left_from: Time) {
        self.divisor = self.divisor.max(divisor);
        if left_from > self.left_from {
            self.left_from = left_from;
            self.parts.retain(|_, part| short_window(&part.whole).is_none());
        }
    }

    /// Gives the grant, or else what blocks the call. The error names a limit whose part is too
    /// small for the call ever to fit, though the whole is not.
    pub fn take(
        &mut self,
        (replica, leases): (&mut Replica, &Leases),
        whole: &BudgetRequest,
        spend: bool,
        now: Time,
    ) -> Result<Result<Granted, budget::Availability>, Name> {
        let (mut request, mut slots) = (whole.clone(), Vec::new());
        for (claim, undivided) in request.claims.iter_mut().zip(&whole.claims) {
            *claim = self.claim(undivided, self.key(replica, undivided, whole.max_scopes));
            let mut held = Meter::default();
            if claim.limit.kind == Kind::Concurrency {
                let capacity = self.concurrency_share(replica, &claim.key, &undivided.limit);
                let limit = Limit { capacity, reserves: Vec::new(), ..(*claim.limit).clone() };
                (claim.limit, claim.reserve_id) = (Arc::new(limit), ReserveId::SHARED);
                held.advance(&claim.limit, now.into());
                held.charge(claim, leases.held(&claim.key), Time::NEVER, now);
            } else {
                self.part(replica, claim, &undivided.limit, whole.margin, now);
            }
            slots.push(held);
            let can_fit = |claim: &Claim| claim.cost <= claim.ceiling();
            if claim.limit.enforce && !can_fit(claim) && can_fit(undivided) {
                return Err(claim.limit.name.clone());
            }
        }
        let gap = whole.steady_gap().map(|gap| gap.saturating_mul(self.nodes()));
        let (request, parts, pauses) = (&request, &mut self.parts, &mut replica.pauses);
        let budgets = &mut ShareBudgets { request, parts, slots, pauses };
        let (availability, taken) = budget::take_all(request, budgets, gap, spend, now.into());
        let Some(taken) = taken else { return Ok(Err(availability)) };

        for (claim, charge) in request.claims.iter().zip(&taken.charges) {
            let Claim { key, limit, reserve_id, .. } = claim;
            let part = self.parts.get_mut(key).filter(|_| limit.kind != Kind::Concurrency);
            let Some(unwritten) = part.map(|part| part.unwritten(limit, now)) else { continue };
            unwritten.put(limit, (charge.end, *reserve_id, charge.reserved), now);
            unwritten.put(limit, (charge.end, ReserveId::SHARED, charge.shared), now);
        }
        let scopes = request.claims.iter().map(|claim| claim.key.scope.clone()).collect();
        Ok(Ok(Granted { at: now, availability, taken, scopes }))
    }

    /// Corrects the call's claim at `index`, which is not on a concurrency limit. With `own`, this
    /// share admitted the call and has not yet written it back. Of any other call only a debt counts.
    pub fn revise(
        &mut self,
        (replica, limits): (&Replica, &CurrentLimits),
        (call, index, correction): (&RedisCall, usize, &Correction),
        own: bool,
        now: Time,
    ) {
        if !own && correction.debt.is_none() {
            return;
        }
        let only_debt = Correction { debt: correction.debt, ..Correction::of(correction.from) };
        let (correction, admitted) =
            (if own { correction } else { &only_debt }, &call.request.claims[index]);
        let key = call.key(index);
        let known = || self.parts.get(&key).map(|part| part.whole.clone());
        let whole =
            limits.of(&admitted.key).or_else(known).unwrap_or_else(|| admitted.limit.clone());
        if whole.kind == Kind::Concurrency {
            return;
        }
        let current = self.claim(&admitted.under(&whole), key);
        let part = self.part(replica, &current, &whole, call.request.margin, now);
        part.meter.revise(admitted, &current.limit, correction, now.into());
        part.unwritten(&current.limit, now).revise(
            admitted,
            &current.limit,
            correction,
            now.into(),
        );
    }

    /// Counts each part under its old limit up to now, and under its new one from now on.
    pub fn change_limits(&mut self, limits: &CurrentLimits, now: Time) {
        let nodes = self.nodes();
        for (key, part) in &mut self.parts {
            let Some(new) = limits.of(key) else { continue };
            part.advance(&divide(&part.whole, nodes), now);
            part.advance(&divide(&new, nodes), now);
            part.whole = new;
        }
    }

    /// Adds the jobs that give Redis all the spend that it has not been given.
    pub fn write_back(&mut self, round: u64, now: Time, jobs: &mut Vec<Job>) {
        let (nodes, round) = (self.nodes(), Some(round));
        for (key, part) in &mut self.parts {
            let Some(mut spent) = part.unwritten.take() else { continue };
            if let Kind::Bucket { .. } = part.whole.kind {
                // Redis has refilled older spend meanwhile, so it needs all that this part lacks.
                spent = part.meter.clone();
            }
            spent.advance(&divide(&part.whole, nodes), now.into());
            let (scope, entries) = (&key.scope, spent.spend(now));
            if !entries.is_empty() {
                let limit = &LimitSpec::new(&key.limit, &part.whole);
                let operation =
                    Operation::WriteBack { limit, scope, entries, known_at: None, round };
                jobs.push(Job::new(&key.partition, &operation, Then::ResendIfLost));
            }
        }
    }

    /// Drops the parts that are empty.
    pub fn sweep(&mut self, now: Time) {
        let nodes = self.nodes();
        self.scope_counts.clear();
        self.parts.retain(|key, part| {
            let limit = divide(&part.whole, nodes);
            part.meter.advance(&limit, now.into());
            let in_use = part.meter.idle_at(&limit, now) > now;
            *self.scope_counts.entry(overflow_of(key)).or_default() += usize::from(in_use);
            in_use
        });
    }

    fn nodes(&self) -> u32 {
        self.divisor
    }

    /// The claim on this node's part of its limit, counted under `key`.
    fn claim(&self, whole: &Claim, key: BudgetKey) -> Claim {
        let limit = Arc::new(divide(&whole.limit, self.nodes()));
        Claim { limit, key, headroom: part_of(whole.headroom, self.nodes()), ..*whole }
    }

    /// Where to count the claim. A new scope goes to the overflow once that is in use at all, since
    /// the scope may have been spending from it.
    fn key(&self, replica: &Replica, claim: &Claim, max_scopes: usize) -> BudgetKey {
        let has = |key| self.parts.contains_key(key) || replica.meters.contains_key(key);
        let overflow = overflow_of(&claim.key);
        let full = self.scope_counts.get(&overflow).is_some_and(|count| *count >= max_scopes);
        let overflows = !claim.listed && !has(&claim.key) && (full || has(&overflow));
        if overflows { overflow } else { claim.key.clone() }
    }

    /// The concurrency slots that this node may use without the store: an equal part. A node that
    /// held more when the store failed keeps that, since nobody can tell when its calls end, and
    /// the others divide the rest.
    fn concurrency_share(&self, replica: &Replica, key: &BudgetKey, limit: &Limit) -> Amount {
        let Share { node, others, .. } = self;
        let last = replica.meters.get(key).map(|copy| &copy.last);
        let mut holders = last.map(|last| last.holders.clone()).unwrap_or_default();
        let mut left = limit.capacity - limit_spec::slack(limit).unwrap_or_default();
        let gone = holders.extract_if(.., |(holder, _)| holder != node && !others.contains(holder));
        left -= gone.map(|(_, held)| held).sum();
        holders.sort_by_key(|(_, held)| std::cmp::Reverse(*held));
        let mut parts = i64::from(self.nodes());
        for (holder, held) in holders {
            if held.micros() <= left.micros() / parts {
                break;
            } else if holder == node {
                return held.min(limit.capacity);
            }
            (left, parts) = (left - held, parts - 1);
        }
        Amount::from_micros(left.micros() / parts).at_least_zero()
    }

    /// The part for a divided claim, advanced to `now`. `margin` is the provider's.
    fn part(
        &mut self,
        replica: &Replica,
        claim: &Claim,
        whole: &Arc<Limit>,
        margin: Duration,
        now: Time,
    ) -> &mut SharePart {
        let counted = short_window(whole).map_or(self.since, |_| self.left_from) + margin;
        let part = self.parts.entry(claim.key.clone()).or_insert_with(|| {
            *self.scope_counts.entry(overflow_of(&claim.key)).or_default() += 1;
            let meter = replica.meter(&claim.key, whole, &claim.limit, counted);
            SharePart { whole: whole.clone(), meter, unwritten: None }
        });
        part.whole = whole.clone();
        part.advance(&claim.limit, now);
        part
    }
}

impl SharePart {
    fn advance(&mut self, limit: &Limit, now: Time) {
        for meter in self.unwritten.iter_mut().chain([&mut self.meter]) {
            meter.advance(limit, now.into());
        }
    }

    fn unwritten(&mut self, limit: &Limit, now: Time) -> &mut Meter {
        let unwritten = self.unwritten.get_or_insert_default();
        unwritten.advance(limit, now.into());
        unwritten
    }
}

impl RequestBudgets for ShareBudgets<'_> {
    fn meter(&mut self, index: usize) -> &mut Meter {
        let claim = &self.request.claims[index];
        let part = self.parts.get_mut(&claim.key).filter(|_| claim.limit.kind != Kind::Concurrency);
        part.map_or(&mut self.slots[index], |part| &mut part.meter)
    }

    fn pause(&mut self, scope: &Scope) -> Option<&mut PauseState> {
        self.pauses.get_mut(&self.request.partition.pause(scope.clone()))
    }
}

fn overflow_of(key: &BudgetKey) -> BudgetKey {
    key.partition.budget(&key.limit, Scope::OVERFLOW)
}

/// One node's part of a limit. It ignores the provider's own count, which is for all nodes.
fn divide(whole: &Limit, nodes: u32) -> Limit {
    let capacity = part_of(whole.capacity, nodes).max(Amount::LEAST);
    let pace = whole.pace.map(|pace| part_of(pace, nodes).max(Amount::LEAST));
    let mut part = Limit { capacity, pace, observe: None, ..whole.clone() };
    part.reserves.iter_mut().for_each(|(_, reserve)| *reserve = part_of(*reserve, nodes));
    if let Kind::Bucket { per, .. } = &mut part.kind {
        *per = per.saturating_mul(nodes);
    }
    part
}

fn part_of(amount: Amount, nodes: u32) -> Amount {
    Amount::from_micros(amount.micros() / i64::from(nodes))
}
