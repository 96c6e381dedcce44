//! Who has lately spent what, for the plots, forecasts and top spenders.
//!
//! Memory is bounded. A budget hashes to one of 1,024 sets, each of which keeps the history of 8
//! budgets, and a history names 8 callers. When there are more, the busiest are kept.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::quality::RandomState;
use outpace_core::model::{Amount, Claim, ClockReading, Kind, Limit, Name, Partition, Scope, Time};
use parking_lot::Mutex;

use super::pace::{Pace, Timing};
use super::{CallRecord, OTHER};

pub const STEPS: usize = 60;

const SETS: usize = 1024;
const BUDGETS_PER_SET: usize = 8;
const CALLERS: usize = 8;
/// The cap on a history's `activity`. It bounds how long a budget that was once busy can keep a new
/// one out of its set.
const MAX_ACTIVITY: u16 = 256;

pub struct Spending {
    hasher: RandomState,
    sets: Box<[Mutex<Vec<SpendHistory>>]>,
}

/// One budget's recent spend, in [`STEPS`] steps of equal length.
#[derive(Clone)]
pub struct SpendHistory {
    pub provider: Name,
    pub limit: Name,
    pub scope: Scope,
    pub step: Duration,
    /// Once more than [`CALLERS`] have spent, an extra last entry sums up those that were replaced.
    pub spenders: Vec<CallerHistory>,
    began: Time,
    /// The latest time that it has been brought up to.
    as_of: Time,
    /// A multiple of `step` by the system's clock, as the minutes of the history of usage are.
    step_ends: Time,
    /// When a quota's present period ends. `None` for other limits.
    period_ends: Option<Time>,
    /// Each call on this budget adds one. Each call on a budget that finds the set full takes one
    /// off. At zero, this history is replaced.
    activity: u16,
}

#[derive(Clone)]
pub struct CallerHistory {
    pub caller: Name,
    /// Oldest first. The last is still filling.
    steps: [f32; STEPS],
    latest: Amount,
    in_period: Amount,
    /// Spend that fades by 5% with each step. The caller with the least is the next to be replaced.
    /// A new caller inherits the weight of the one that it replaces, so that a stream of small
    /// callers cannot keep a large one out.
    weight: f64,
}

impl Default for Spending {
    fn default() -> Spending {
        let sets = (0..SETS).map(|_| Mutex::default()).collect();
        Spending { hasher: RandomState::default(), sets }
    }
}

impl Spending {
    /// Adds `amount` to the history of the budget of `claim`.
    pub fn record(&self, call: &CallRecord, claim: &Claim, amount: Amount, now: ClockReading) {
        let owner = owner_of(claim, &call.provider);
        self.add((owner, &claim.limit, &claim.key.scope), &call.caller.text, amount, now);
    }

    /// The scope is as it is stored. Calls for one budget must come in order of time.
    pub fn add(
        &self,
        (provider, limit, scope): (&Name, &Limit, &Scope),
        caller: &Name,
        amount: Amount,
        now: ClockReading,
    ) {
        let mut set = self.set(provider, &limit.name, scope).lock();
        let known = set.iter_mut().find(|history| history.is(provider, &limit.name, scope));
        if let Some(history) = known {
            return history.add(limit, caller, amount, now);
        }
        if set.len() == BUDGETS_PER_SET {
            for history in set.iter_mut() {
                history.activity = history.activity.saturating_sub(1);
            }
            let is_idle = |it: &SpendHistory| it.activity == 0 || it.is_expired(now.time);
            let Some(idle) = set.iter().position(is_idle) else { return };
            set.swap_remove(idle);
        }
        let mut history = SpendHistory::new(provider, limit, scope, now);
        history.add(limit, caller, amount, now);
        set.push(history);
    }

    pub fn history(
        &self,
        provider: &Name,
        limit: &Limit,
        scope: &Scope,
        now: ClockReading,
    ) -> Option<SpendHistory> {
        let set = self.set(provider, &limit.name, scope).lock();
        let mut history =
            set.iter().find(|history| history.is(provider, &limit.name, scope))?.clone();
        history.advance(limit, now);
        Some(history)
    }

    /// The provider, limit and scope of every history that has not expired.
    pub fn budgets(&self, now: Time) -> Vec<(Name, Name, Scope)> {
        let mut found = Vec::new();
        for set in &self.sets {
            let set = set.lock();
            let live = set.iter().filter(|history| !history.is_expired(now));
            found.extend(live.map(|it| (it.provider.clone(), it.limit.clone(), it.scope.clone())));
        }
        found
    }

    fn set(&self, provider: &Name, limit: &Name, scope: &Scope) -> &Mutex<Vec<SpendHistory>> {
        &self.sets[self.hasher.hash_one((provider, limit, scope)) as usize % SETS]
    }
}

impl SpendHistory {
    pub fn with_scope(self, scope: &Scope) -> SpendHistory {
        SpendHistory { scope: scope.clone(), ..self }
    }

    /// All callers' spend in each step, oldest first.
    pub fn steps(&self) -> Vec<f64> {
        let sum = |index: usize| self.spenders.iter().fold(0.0, |sum, one| sum + one.steps[index]);
        (0..STEPS).map(|index| sum(index).into()).collect()
    }

    /// How much time the steps cover.
    pub fn span(&self) -> Duration {
        self.timing().span_of(STEPS)
    }

    /// What one caller has spent: in a quota's present period, or else over all the steps.
    pub fn spent_by(&self, spender: &CallerHistory) -> f64 {
        match self.period_ends {
            Some(_) => spender.in_period.as_f64(),
            None => total(&spender.steps),
        }
    }

    pub fn pace_of(&self, spender: &CallerHistory) -> Pace {
        Pace::of(&spender.steps, self.timing())
    }

    pub fn pace(&self) -> Pace {
        self.spenders.iter().map(|one| self.pace_of(one)).sum()
    }

    fn timing(&self) -> Timing {
        Timing {
            step: self.step,
            unfilled: self.step_ends - self.as_of,
            age: self.as_of - self.began,
        }
    }

    fn new(provider: &Name, limit: &Limit, scope: &Scope, now: ClockReading) -> SpendHistory {
        let (step, mut system_time) = (step_of(limit), now.time);
        system_time.shift(now.system_ahead);
        let filled =
            Duration::from_micros((system_time.micros() as u128 % step.as_micros()) as u64);
        SpendHistory {
            provider: provider.clone(),
            limit: limit.name.clone(),
            scope: scope.clone(),
            step,
            spenders: Vec::with_capacity(1),
            began: now.time,
            as_of: now.time,
            step_ends: now.time + (step - filled),
            period_ends: period_end(limit, now),
            activity: 0,
        }
    }

    fn is(&self, provider: &Name, limit: &Name, scope: &Scope) -> bool {
        self.scope == *scope && self.limit == *limit && self.provider == *provider
    }

    fn is_expired(&self, now: Time) -> bool {
        now >= (self.step_ends + self.step * STEPS as u32).max(self.period_ends.unwrap_or_default())
    }

    fn add(&mut self, limit: &Limit, caller: &Name, amount: Amount, now: ClockReading) {
        self.advance(limit, now);
        self.activity = (self.activity + 1).min(MAX_ACTIVITY);
        let known = self.spenders.iter().take(CALLERS).position(|known| known.caller == *caller);
        let index = known.unwrap_or_else(|| self.add_caller(caller));
        let spender = &mut self.spenders[index];
        spender.latest += amount;
        spender.steps[STEPS - 1] = spender.latest.as_f64() as f32;
        spender.in_period += amount;
        spender.weight += amount.as_f64();
    }

    fn add_caller(&mut self, caller: &Name) -> usize {
        if self.spenders.len() < CALLERS {
            self.spenders.push(CallerHistory::new(caller, 0.0));
            return self.spenders.len() - 1;
        }
        if self.spenders.len() == CALLERS {
            self.spenders.reserve_exact(1);
            self.spenders.push(CallerHistory::new(OTHER, 0.0));
        }
        let weight = |index: &usize| self.spenders[*index].weight;
        let index = (0..CALLERS).min_by(|a, b| weight(a).total_cmp(&weight(b))).unwrap_or_default();
        let newcomer = CallerHistory::new(caller, weight(&index));
        let lightest = std::mem::replace(&mut self.spenders[index], newcomer);
        let others = &mut self.spenders[CALLERS];
        others.steps.iter_mut().zip(lightest.steps).for_each(|(sum, step)| *sum += step);
        others.latest += lightest.latest;
        others.in_period += lightest.in_period;
        index
    }

    fn advance(&mut self, limit: &Limit, clock: ClockReading) {
        let now = clock.time;
        self.as_of = self.as_of.max(now);
        if self.period_ends.is_some_and(|end| now >= end) {
            self.period_ends = period_end(limit, clock);
            self.spenders.iter_mut().for_each(|spender| spender.in_period = Amount::ZERO);
        }
        if now < self.step_ends {
            return;
        }
        let period_ends = period_end(limit, clock);
        if self.is_expired(now) || (self.step, self.period_ends) != (step_of(limit), period_ends) {
            let empty = SpendHistory::new(&self.provider, limit, &self.scope, clock);
            *self = SpendHistory { activity: self.activity, ..empty };
            return;
        }
        let passed = (now - self.step_ends).div_duration_f64(self.step) as u32 + 1;
        self.step_ends = self.step_ends + self.step * passed;
        let shift = STEPS.min(passed as usize);
        for spender in &mut self.spenders {
            spender.steps.rotate_left(shift);
            spender.steps[STEPS - shift..].fill(0.0);
            spender.latest = Amount::ZERO;
            spender.weight *= 0.95_f64.powi(shift as i32);
        }
    }
}

impl CallerHistory {
    fn new(caller: &str, weight: f64) -> CallerHistory {
        let (latest, in_period) = (Amount::ZERO, Amount::ZERO);
        CallerHistory { caller: caller.into(), steps: [0.0; STEPS], latest, in_period, weight }
    }
}

/// Whose limit a call to `provider` claims: the provider's own, or a top-level one.
pub fn owner_of<'a>(claim: &Claim, provider: &'a Name) -> &'a Name {
    static SHARED: Name = Name::const_new(Partition::SHARED_OWNER);
    if claim.key.partition == Partition::SHARED { &SHARED } else { provider }
}

/// Whether the limit's steps are minutes, which the history of usage also keeps.
pub fn has_long_history(limit: &Limit) -> bool {
    limit.window().is_some_and(|window| window > Duration::from_secs(300))
}

/// The steps cover five minutes of a short window, and an hour of a long one.
fn step_of(limit: &Limit) -> Duration {
    Duration::from_secs(if has_long_history(limit) { 60 } else { 5 })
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
    use outpace_core::model::Label;
    use outpace_core::testing::{START, account, claim_of, millis, rate};

    const API: Name = Name::const_new("api");

    fn spend(spending: &Spending, limit: &Arc<Limit>, whose: (&str, &str), now: Time) {
        let claim = claim_of(whose.0, limit, 1);
        let caller = Label { text: whose.1.into(), listed: false };
        let call = CallRecord { provider: API, caller, ..CallRecord::default() };
        spending.record(&call, &claim, Amount::ONE, now.into());
    }

    #[test]
    fn the_pace_follows_steady_spend_and_fades_after_it() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        (0..2400).for_each(|n| spend(&spending, &limit, ("a", "app"), START + millis(n * 250)));
        let after = |seconds: u64| {
            let now = START + millis(seconds * 1000);
            let history = spending.history(&API, &limit, &account("a"), now.into()).unwrap();
            let first = history.spenders.first();
            first.map(|spender| (history.pace_of(spender).present, history.spent_by(spender)))
        };
        assert_eq!(after(600), Some((4.0, 4.0 * 295.0)));
        assert_eq!(after(700), Some((0.0, 4.0 * 195.0)));
        assert_eq!(after(900), None);
    }

    #[test]
    fn callers_that_have_stopped_give_way_to_one_that_spends_now() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("day", 10_000, 86_400_000)));
        for n in 0..1500 {
            spend(&spending, &limit, ("a", ["one", "two", "three"][n % 3]), START);
        }
        let later = START + millis(317_000);
        (0..240).for_each(|n| spend(&spending, &limit, ("a", "four"), later + millis(n * 500)));
        let history = spending
            .history(&API, &limit, &account("a"), (later + millis(120_000)).into())
            .unwrap();
        let paces: Vec<_> =
            history.spenders.iter().map(|it| history.pace_of(it).proven.round()).collect();
        assert_eq!(paces, [0.0, 0.0, 0.0, 2.0]);
        assert!((history.pace().present - 2.0).abs() < 0.02);
    }

    #[test]
    fn a_heavy_caller_shows_among_thousands_and_nothing_is_lost() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        for n in 0..5000 {
            let caller = if n > 1000 && n % 3 == 0 { "heavy".into() } else { format!("c{n}") };
            spend(&spending, &limit, ("a", &caller), START);
        }
        let history = spending.history(&API, &limit, &account("a"), START.into()).unwrap();
        let heavy = history.spenders.iter().find(|spender| spender.caller == "heavy").unwrap();
        assert!(history.spent_by(heavy) > 1300.0);
        assert_eq!(history.spenders.len(), CALLERS + 1);
        assert_eq!(history.spenders.iter().map(|one| history.spent_by(one)).sum::<f64>(), 5000.0);
    }

    #[test]
    fn a_busy_account_is_kept_among_more_than_fit() {
        let (spending, limit) = (Spending::default(), Arc::new(rate("r", 10, 1000)));
        for n in 0..60_000 {
            let name = if n >= 20_000 && n % 20 == 0 { "busy".into() } else { format!("a{n}") };
            spend(&spending, &limit, (&name, "app"), START);
        }
        let history = spending.history(&API, &limit, &account("busy"), START.into()).unwrap();
        assert!(history.spent_by(&history.spenders[0]) > 1900.0);
        assert!(spending.budgets(START).len() <= SETS * BUDGETS_PER_SET);
    }
}
