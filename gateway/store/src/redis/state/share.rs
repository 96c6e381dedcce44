//! This node's part of each limit while Redis is down.
//!
//! The parts of all nodes add up to no more than the limit, and no node knows of less spend than there
//! was. If other nodes still reach Redis, `lua/shares.lua` has them leave this part unspent.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{self, Correction, Meter, PauseState, RequestBudgets};
use outpace_core::model::{
    Amount, BudgetKey, BudgetRequest, Claim, Kind, Limit, Name, PauseKey, ReserveId, Scope, Time,
};

use super::call::RedisCall;
use super::holdings::Holdings;
use super::job::{Job, Then};
use super::presence::Terms;
use super::replica::{Replica, Spend};
use crate::redis::limit_spec::LimitSpec;
use crate::redis::wire::{Granted, Operation, Presence};
use crate::{CurrentLimits, short_window};

/// A node that stops sharing in time has a part this much smaller of any window that is this much longer
/// than that time. All of the part counts as spent if the node never returns.
const LONG_WINDOW_DIVISOR: u32 = 10;

pub struct Share {
    /// When Redis failed.
    pub since: Time,
    node: Name,
    terms: Terms,
    parts: BTreeMap<BudgetKey, SharePart>,
    /// How many `parts` each limit has, under the key of the limit's overflow.
    scope_counts: HashMap<BudgetKey, usize>,
}

/// Why a share admits no such call.
pub enum NoShare {
    /// This node's part of the named limit is too small for the call ever to fit, though the whole is not.
    TooSmall(Name),
    /// The other nodes had not yet made room for this one.
    NotYet,
    Lapsed,
}

struct SharePart {
    whole: Arc<Limit>,
    /// Starts with this node's part of what was spent before the failure.
    meter: Meter,
    /// The spend that has not been written back.
    unwritten: Option<Meter>,
    /// By when the provider has counted what other nodes sent before they made room for this one.
    counted: Time,
}

struct ShareBudgets<'a> {
    /// With the divided limits.
    request: &'a BudgetRequest,
    parts: &'a mut BTreeMap<BudgetKey, SharePart>,
    /// One for each claim, but used only for concurrency limits, which are counted from holdings.
    slots: Vec<Meter>,
    pauses: &'a mut BTreeMap<PauseKey, PauseState>,
}

impl Share {
    pub fn new(node: Name, terms: Terms, since: Time) -> Share {
        Share { since, node, terms, parts: BTreeMap::new(), scope_counts: HashMap::new() }
    }

    /// After a failure that followed a heartbeat. What this node had spent was written back before that,
    /// and the others may have spent more since.
    pub fn begin_again(&mut self, terms: Terms) {
        *self = Share::new(self.node.clone(), terms, self.since);
    }

    /// Gives the grant, or else what blocks the call.
    pub fn take(
        &mut self,
        (replica, holdings): (&mut Replica, &Holdings),
        whole: &BudgetRequest,
        spend: bool,
        now: Time,
    ) -> Result<Result<Granted, budget::Availability>, NoShare> {
        let has_lapsed = now >= self.terms.lapses_at;
        if has_lapsed && self.terms.own.stops_sharing() {
            return Err(NoShare::Lapsed);
        } else if !has_lapsed && self.terms.parts.is_none() && !whole.claims.is_empty() {
            return Err(NoShare::NotYet);
        }
        let (mut request, mut slots) = (whole.clone(), Vec::new());
        for (claim, undivided) in request.claims.iter_mut().zip(&whole.claims) {
            *claim = self.claim(undivided, self.key(replica, undivided, whole.max_scopes));
            let mut held = Meter::default();
            if claim.limit.kind == Kind::Concurrency {
                let allotted = replica.allotted(&claim.key, &self.node, self.terms.all_heard);
                let allotted = allotted.filter(|_| !has_lapsed).unwrap_or(Amount::MAX);
                let capacity = claim.limit.capacity.min(allotted);
                let limit = Limit { capacity, reserves: Vec::new(), ..(*claim.limit).clone() };
                (claim.limit, claim.reserve_id) = (Arc::new(limit), ReserveId::SHARED);
                held.advance(&claim.limit, now.into());
                held.charge(claim, holdings.held(&claim.key), Time::NEVER, now);
            } else {
                self.part(replica, claim, &undivided.limit, whole.margin, now);
            }
            slots.push(held);
            let can_fit = |claim: &Claim| claim.cost <= claim.ceiling();
            if claim.limit.enforce && !can_fit(claim) && can_fit(undivided) {
                return Err(NoShare::TooSmall(claim.limit.name.clone()));
            }
        }
        let gap = whole.steady_gap().map(|gap| gap.saturating_mul(self.terms.nodes()));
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
        for (key, part) in &mut self.parts {
            if let Some(new) = limits.of(key) {
                part.change_limit(&new, &self.terms, now);
            }
        }
    }

    /// Adds the jobs that give Redis all the spend that it has not been given.
    pub fn write_back(&mut self, round: u64, now: Time, jobs: &mut Vec<Job>) {
        let round = Some(round);
        for (key, part) in &mut self.parts {
            let Some(mut spent) = part.unwritten.take() else { continue };
            let limit = self.terms.divide(&part.whole);
            spent.advance(&limit, now.into());
            let own = spent.reading(&limit, now.into()).used;
            if let Kind::Bucket { .. } = part.whole.kind {
                // Redis has refilled older spend meanwhile, so it needs all that this part lacks.
                spent = part.meter.clone();
            }
            spent.advance(&limit, now.into());
            let (scope, entries) = (&key.scope, spent.spend(now));
            if !entries.is_empty() {
                let limit = &LimitSpec::new(&key.limit, &part.whole);
                let operation = Operation::WriteBack {
                    limit,
                    scope,
                    entries,
                    known_at: None,
                    own,
                    failed: self.since,
                    round,
                };
                jobs.push(Job::new(&key.partition, &operation, Then::ResendIfLost));
            }
        }
    }

    /// Drops the parts that are empty.
    pub fn sweep(&mut self, now: Time) {
        self.scope_counts.clear();
        self.parts.retain(|key, part| {
            let limit = self.terms.divide(&part.whole);
            part.meter.advance(&limit, now.into());
            let in_use = part.meter.idle_at(&limit, now) > now;
            *self.scope_counts.entry(overflow_of(key)).or_default() += usize::from(in_use);
            in_use
        });
    }

    /// The claim on this node's part of its limit, counted under `key`.
    fn claim(&self, whole: &Claim, key: BudgetKey) -> Claim {
        let limit = Arc::new(self.terms.divide(&whole.limit));
        let headroom = part_of(whole.headroom, self.terms.parts_of(&whole.limit));
        Claim { limit, key, headroom, ..*whole }
    }

    /// Where to count the claim. A new scope goes to the overflow once that is in use at all, since
    /// the scope may have been spending from it.
    fn key(&self, replica: &Replica, claim: &Claim, max_scopes: usize) -> BudgetKey {
        let has = |key| self.parts.contains_key(key) || replica.has_copy(key);
        let overflow = overflow_of(&claim.key);
        let full = self.scope_counts.get(&overflow).is_some_and(|count| *count >= max_scopes);
        let overflows = !claim.listed && !has(&claim.key) && (full || has(&overflow));
        if overflows { overflow } else { claim.key.clone() }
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
        let counted = self.terms.silent_at + margin;
        let part = self.parts.entry(claim.key.clone()).or_insert_with(|| {
            *self.scope_counts.entry(overflow_of(&claim.key)).or_default() += 1;
            let extra = replica.extra(&claim.key, whole, self.terms.all_heard);
            let more = self.terms.unheard_spend(whole, extra, counted, now);
            let meter = replica.meter(&claim.key, whole, &claim.limit, counted, more);
            SharePart { whole: whole.clone(), meter, unwritten: None, counted }
        });
        part.change_limit(whole, &self.terms, now);
        part.advance(&claim.limit, now);
        part
    }
}

impl SharePart {
    fn change_limit(&mut self, whole: &Arc<Limit>, terms: &Terms, now: Time) {
        if Arc::ptr_eq(whole, &self.whole) {
            return;
        }
        let (old, new) = (terms.divide(&self.whole), terms.divide(whole));
        self.advance(&old, now);
        self.advance(&new, now);
        self.whole = whole.clone();
        // A short window starts full, since the others may have used all of it. They may have done so
        // under the higher amount too.
        let starts_full = short_window(whole).is_some_and(|window| now < self.counted + window);
        if starts_full && new.capacity > old.capacity {
            let end = new.end_of(self.counted.into());
            self.meter.put(&new, (end, ReserveId::SHARED, new.capacity - old.capacity), now);
        }
    }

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

impl Terms {
    fn nodes(&self) -> u32 {
        self.parts.unwrap_or(self.nodes).max(1)
    }

    fn parts_of(&self, limit: &Limit) -> u32 {
        parts_of(&Presence { parts: self.nodes(), ..self.own }, limit)
    }

    /// This node's part of a limit. It ignores the provider's own count, which is for all nodes.
    fn divide(&self, whole: &Limit) -> Limit {
        let parts = self.parts_of(whole);
        let capacity = part_of(whole.capacity, parts).max(Amount::LEAST);
        let pace = whole.pace.map(|pace| part_of(pace, parts).max(Amount::LEAST));
        let mut part = Limit { capacity, pace, observe: None, ..whole.clone() };
        part.reserves.iter_mut().for_each(|(_, reserve)| *reserve = part_of(*reserve, parts));
        if let Kind::Bucket { per, .. } = &mut part.kind {
            *per = per.saturating_mul(parts);
        }
        part
    }

    /// What others may have spent of a long window, beyond what its notices show as used.
    fn unheard_spend(&self, whole: &Limit, extra: Amount, counted: Time, now: Time) -> Spend {
        // A node that goes on past its time no longer allows for what others may not have heard.
        let latest = if self.own.stops_sharing() { Time::NEVER } else { self.lapses_at };
        let mut spend = vec![(whole.end_of(counted.into()).min(latest), extra)];
        if let Kind::Bucket { refill, per } = whole.kind {
            // Until this node counts as silent, the others have all of the refill.
            let refilled = refill.as_f64() * (counted - now).div_duration_f64(per);
            spend.push((now, Amount::from_f64(refilled)));
        }
        for node in &self.lapsed {
            let end = whole.end_of(node.held_until().into());
            spend.push((end, part_of(whole.capacity, parts_of(node, whole).max(1))));
        }
        spend.into_iter().map(|(end, amount)| (end, ReserveId::SHARED, amount)).collect()
    }
}

/// Into how many parts `node` divides `limit`.
fn parts_of(node: &Presence, limit: &Limit) -> u32 {
    let is_long = limit.window().is_some_and(|it| it > node.held_for * LONG_WINDOW_DIVISOR);
    node.parts * if node.stops_sharing() && is_long { LONG_WINDOW_DIVISOR } else { 1 }
}

fn part_of(amount: Amount, nodes: u32) -> Amount {
    Amount::from_micros(amount.micros() / i64::from(nodes))
}
