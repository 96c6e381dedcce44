//! Who has lately spent what on this node, for the plots, forecasts and top spenders.
//!
//! It has room for a fixed number of budgets, and of callers in each. The busiest keep their place.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::quality::RandomState;
use parking_lot::Mutex;

use super::labels::OTHER;
use outpace_core::model::{Amount, Claim, ClockReading, Kind, Limit, Name, Scope, Time};

const STEPS: usize = 60;
/// The pace is taken over this many of the latest steps.
const PACE_STEPS: usize = 15;
const SETS: usize = 1024;
const BUDGETS_PER_SET: usize = 8;
const CALLERS: usize = 8;
/// Bounds how long a budget that has gone quiet can keep a newcomer out.
const MAX_HEAT: u16 = 256;

pub struct Spending {
    hasher: RandomState,
    sets: Box<[Mutex<Vec<Trail>>]>,
}

/// One budget's recent spend.
#[derive(Clone)]
pub struct Trail {
    pub provider: Name,
    pub limit: Name,
    pub scope: Scope,
    pub step: Duration,
    /// The last one stands for all others, once there are more than `CALLERS`.
    pub spenders: Vec<Spender>,
    began: Time,
    step_ends: Time,
    /// For a quota.
    period_ends: Option<Time>,
    /// Its calls, less those that found no room beside it.
    heat: u16,
}

#[derive(Clone)]
pub struct Spender {
    pub caller: Name,
    /// Oldest first. The last is still filling.
    steps: [f32; STEPS],
    latest: Amount,
    in_period: Amount,
    /// Fading spend. A newcomer takes over that of the caller it replaces, so that a heavy one
    /// cannot be kept out by many light ones.
    rank: f64,
}

/// Of all a budget's callers, in units a second.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub present: f64,
    /// Lower while a trail is young: the time before it began counts, as idle.
    pub proven: f64,
}

impl Default for Spending {
    fn default() -> Spending {
        Spending {
            hasher: RandomState::default(),
            sets: (0..SETS).map(|_| Mutex::default()).collect(),
        }
    }
}

impl Spending {
    pub fn note(
        &self,
        provider: &Name,
        claim: &Claim,
        caller: &Name,
        amount: Amount,
        now: ClockReading,
    ) {
        let (limit, scope) = (&claim.limit, &claim.key.scope);
        let mut set = self.set(provider, &limit.name, scope).lock();
        if let Some(trail) = set.iter_mut().find(|trail| trail.is(provider, &limit.name, scope)) {
            return trail.add(limit, caller, amount, now);
        }
        if set.len() == BUDGETS_PER_SET {
            set.iter_mut().for_each(|trail| trail.heat = trail.heat.saturating_sub(1));
            let cold = set.iter().position(|trail| trail.heat == 0 || trail.is_over(now.time));
            let Some(cold) = cold else { return };
            set.swap_remove(cold);
        }
        let mut trail = Trail::new(provider, limit, scope, now);
        trail.add(limit, caller, amount, now);
        set.push(trail);
    }

    pub fn trail(
        &self,
        provider: &Name,
        limit: &Limit,
        scope: &Scope,
        now: ClockReading,
    ) -> Option<Trail> {
        let set = self.set(provider, &limit.name, scope).lock();
        let mut trail = set.iter().find(|trail| trail.is(provider, &limit.name, scope))?.clone();
        trail.advance(limit, now);
        Some(trail)
    }

    /// The provider, limit and scope of every trail that still shows something.
    pub fn budgets(&self, now: Time) -> Vec<(Name, Name, Scope)> {
        let mut found = Vec::new();
        for set in &self.sets {
            let set = set.lock();
            let live = set.iter().filter(|trail| !trail.is_over(now));
            found.extend(live.map(|t| (t.provider.clone(), t.limit.clone(), t.scope.clone())));
        }
        found
    }

    fn set(&self, provider: &Name, limit: &Name, scope: &Scope) -> &Mutex<Vec<Trail>> {
        &self.sets[self.hasher.hash_one((provider, limit, scope)) as usize % SETS]
    }
}

impl Trail {
    /// All callers' spend in each step, oldest first.
    pub fn steps(&self) -> Vec<f64> {
        let sum = |at: usize| self.spenders.iter().fold(0.0, |sum, one| sum + one.steps[at]);
        (0..STEPS).map(|at| sum(at).into()).collect()
    }

    /// How much time the steps cover.
    pub fn span(&self, now: Time) -> Duration {
        self.span_of(STEPS, now)
    }

    /// In a quota's present period, or else over all the steps.
    pub fn spent_by(&self, spender: &Spender) -> f64 {
        match self.period_ends {
            Some(_) => spender.in_period.as_f64(),
            None => total(&spender.steps),
        }
    }

    /// Units a second.
    pub fn pace_of(&self, spender: &Spender, now: Time) -> f64 {
        total(&spender.steps[STEPS - PACE_STEPS..]) / self.span_of(PACE_STEPS, now).as_secs_f64()
    }

    pub fn pace(&self, now: Time) -> Pace {
        let present = self.spenders.iter().fold(0.0, |sum, one| sum + self.pace_of(one, now));
        let known = self.span_of(PACE_STEPS, now).div_duration_f64(self.step);
        Pace { present, proven: present * (known / (PACE_STEPS - 1) as f64).min(1.0) }
    }

    /// At least one step, so that a first call is no great pace.
    fn span_of(&self, steps: usize, now: Time) -> Duration {
        let covered = (self.step * steps as u32).saturating_sub(self.step_ends - now);
        covered.min(now - self.began).max(self.step)
    }

    fn new(provider: &Name, limit: &Limit, scope: &Scope, now: ClockReading) -> Trail {
        let step = step_of(limit);
        Trail {
            provider: provider.clone(),
            limit: limit.name.clone(),
            scope: scope.clone(),
            step,
            spenders: Vec::with_capacity(1),
            began: now.time,
            step_ends: now.time + step,
            period_ends: period_end(limit, now),
            heat: 0,
        }
    }

    fn is(&self, provider: &Name, limit: &Name, scope: &Scope) -> bool {
        self.scope == *scope && self.limit == *limit && self.provider == *provider
    }

    fn is_over(&self, now: Time) -> bool {
        now >= (self.step_ends + self.step * STEPS as u32).max(self.period_ends.unwrap_or_default())
    }

    fn add(&mut self, limit: &Limit, caller: &Name, amount: Amount, now: ClockReading) {
        self.advance(limit, now);
        self.heat = (self.heat + 1).min(MAX_HEAT);
        let known = self.spenders.iter().take(CALLERS).position(|known| known.caller == *caller);
        let at = known.unwrap_or_else(|| self.make_room(caller));
        let spender = &mut self.spenders[at];
        spender.latest += amount;
        spender.steps[STEPS - 1] = spender.latest.as_f64() as f32;
        spender.in_period += amount;
        spender.rank += amount.as_f64();
    }

    fn make_room(&mut self, caller: &Name) -> usize {
        if self.spenders.len() < CALLERS {
            self.spenders.push(Spender::new(caller, 0.0));
            return self.spenders.len() - 1;
        }
        if self.spenders.len() == CALLERS {
            self.spenders.reserve_exact(1);
            self.spenders.push(Spender::new(OTHER, 0.0));
        }
        let rank = |at: &usize| self.spenders[*at].rank;
        let at = (0..CALLERS).min_by(|a, b| rank(a).total_cmp(&rank(b))).unwrap_or_default();
        let newcomer = Spender::new(caller, rank(&at));
        let lightest = std::mem::replace(&mut self.spenders[at], newcomer);
        let others = &mut self.spenders[CALLERS];
        others.steps.iter_mut().zip(lightest.steps).for_each(|(sum, step)| *sum += step);
        others.latest += lightest.latest;
        others.in_period += lightest.in_period;
        at
    }

    fn advance(&mut self, limit: &Limit, clock: ClockReading) {
        let now = clock.time;
        if self.period_ends.is_some_and(|end| now >= end) {
            self.period_ends = period_end(limit, clock);
            self.spenders.iter_mut().for_each(|spender| spender.in_period = Amount::ZERO);
        }
        if now < self.step_ends {
            return;
        }
        let period_ends = period_end(limit, clock);
        if self.is_over(now) || (self.step, self.period_ends) != (step_of(limit), period_ends) {
            *self =
                Trail { heat: self.heat, ..Trail::new(&self.provider, limit, &self.scope, clock) };
            return;
        }
        let passed = (now - self.step_ends).div_duration_f64(self.step) as u32 + 1;
        self.step_ends = self.step_ends + self.step * passed;
        let gone = STEPS.min(passed as usize);
        for spender in &mut self.spenders {
            spender.steps.rotate_left(gone);
            spender.steps[STEPS - gone..].fill(0.0);
            spender.latest = Amount::ZERO;
            spender.rank *= 0.95_f64.powi(gone as i32);
        }
    }
}

impl Spender {
    fn new(caller: &str, rank: f64) -> Spender {
        let (latest, in_period) = Default::default();
        Spender { caller: caller.into(), steps: [0.0; STEPS], latest, in_period, rank }
    }
}

/// The steps cover five minutes of a short window, and an hour of a long one.
fn step_of(limit: &Limit) -> Duration {
    let is_long = limit.window().is_some_and(|window| window > Duration::from_secs(300));
    Duration::from_secs(if is_long { 60 } else { 5 })
}

fn period_end(limit: &Limit, now: ClockReading) -> Option<Time> {
    matches!(limit.kind, Kind::Quota(_)).then(|| limit.end_of(now))
}

fn total(steps: &[f32]) -> f64 {
    steps.iter().copied().map(f64::from).sum()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use outpace_core::testing::{START, account, millis, rate};

    const API: Name = Name::const_new("api");

    fn spend(spending: &Spending, limit: &Arc<Limit>, whose: (&str, &str), now: Time) {
        let claim = outpace_core::testing::claim_of(whose.0, limit, 1);
        spending.note(&API, &claim, &whose.1.into(), Amount::ONE, now.into());
    }

    #[test]
    fn the_pace_follows_steady_spend_and_fades_after_it() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        (0..2400).for_each(|n| spend(&spending, &limit, ("a", "app"), START + millis(n * 250)));
        let at = |seconds: u64| {
            let now = START + millis(seconds * 1000);
            let trail = spending.trail(&API, &limit, &account("a"), now.into()).unwrap();
            let first = trail.spenders.first();
            first.map(|spender| (trail.pace_of(spender, now), trail.spent_by(spender)))
        };
        assert_eq!(at(600), Some((4.0, 4.0 * 295.0)));
        assert_eq!(at(700), Some((0.0, 4.0 * 195.0)));
        assert_eq!(at(900), None);
    }

    #[test]
    fn a_heavy_caller_shows_among_thousands_and_nothing_is_lost() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        for n in 0..5000 {
            let caller = if n > 1000 && n % 3 == 0 { "heavy".into() } else { format!("c{n}") };
            spend(&spending, &limit, ("a", &caller), START);
        }
        let trail = spending.trail(&API, &limit, &account("a"), START.into()).unwrap();
        let heavy = trail.spenders.iter().find(|spender| spender.caller == "heavy").unwrap();
        assert!(trail.spent_by(heavy) > 1300.0);
        assert_eq!(trail.spenders.len(), CALLERS + 1);
        assert_eq!(trail.spenders.iter().map(|one| trail.spent_by(one)).sum::<f64>(), 5000.0);
    }

    #[test]
    fn a_busy_account_keeps_its_place_among_more_than_fit() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        for n in 0..60_000 {
            let name = if n >= 20_000 && n % 20 == 0 { "busy".into() } else { format!("a{n}") };
            spend(&spending, &limit, (&name, "app"), START);
        }
        let trail = spending.trail(&API, &limit, &account("busy"), START.into()).unwrap();
        assert!(trail.spent_by(&trail.spenders[0]) > 1900.0);
        assert!(spending.budgets(START).len() <= SETS * BUDGETS_PER_SET);
    }
}
