//! What a simulation spent and kept waiting, second by second.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Amount, BudgetRequest, Claim, Kind, Limit, Name, Scope, Time, Unit};

/// A provider, a limit's name and a scope.
pub type Budget = (Name, Name, Scope);

#[derive(Default)]
pub struct Tally {
    pub spends: BTreeMap<Budget, Spend>,
    /// Each second in which the number of waiting calls changed: the most, and the last.
    waits: Vec<(u64, i64, i64)>,
    /// When it last changed. What comes and goes in one instant has not waited.
    changed: Duration,
}

pub struct Spend {
    pub limit: Arc<Limit>,
    /// Each second with a call, and all that was spent up to its end.
    totals: Vec<(u64, f64)>,
}

pub fn budget(budget_request: &BudgetRequest, claim: &Claim) -> Budget {
    (budget_request.provider.clone(), claim.limit.name.clone(), claim.key.scope.clone())
}

/// What a call of this duration uses of a limit. A slot counts by the second.
pub fn usage(limit: &Limit, cost: Amount, duration: Duration) -> f64 {
    let timed = limit.kind == Kind::Concurrency || limit.unit == Unit::Seconds;
    if timed { duration.as_secs_f64() } else { cost.as_f64() }
}

impl Tally {
    pub fn spend(
        &mut self,
        at: Duration,
        budget_request: &BudgetRequest,
        duration: Duration,
        settled: &[Amount],
    ) {
        for (index, claim) in budget_request.claims.iter().enumerate() {
            let new = || Spend { limit: claim.limit.clone(), totals: Vec::new() };
            let totals =
                &mut self.spends.entry(budget(budget_request, claim)).or_insert_with(new).totals;
            let used = usage(&claim.limit, *settled.get(index).unwrap_or(&claim.cost), duration);
            match totals.last_mut() {
                Some((second, total)) if *second == at.as_secs() => *total += used,
                last => {
                    let before = last.map_or(0.0, |(_, total)| *total);
                    totals.push((at.as_secs(), before + used));
                }
            }
        }
    }

    pub fn wait(&mut self, at: Duration, change: i64) {
        let Some((second, most, last)) = self.waits.last_mut() else {
            self.changed = at;
            return self.waits.push((at.as_secs(), 0, change));
        };
        if std::mem::replace(&mut self.changed, at) < at {
            *most = *last.max(most);
        }
        let before = *last;
        match *second == at.as_secs() {
            true => *last += change,
            false => self.waits.push((at.as_secs(), 0, before + change)),
        }
    }

    /// The most calls that waited at once in these seconds.
    pub fn waiting(&self, from: u64, to: u64) -> f64 {
        let place = |bound| self.waits.partition_point(|(second, ..)| *second < bound);
        let (before, within) = self.waits[..place(to)].split_at(place(from));
        let most = within.iter().map(|(_, most, _)| *most);
        most.chain(before.last().map(|(.., last)| *last)).max().unwrap_or(0) as f64
    }
}

impl Spend {
    /// The share of the limit in use at the end of these seconds, or over them if its window is
    /// shorter.
    pub fn level(&self, start: Time, from: u64, to: u64) -> f64 {
        let window = self.limit.window().map_or(1.0, |window| window.as_secs_f64());
        let capacity = self.limit.capacity.max(Amount::LEAST).as_f64();
        if window <= (to - from) as f64 {
            return (self.by(to) - self.by(from)) * window / (to - from) as f64 / capacity;
        }
        let since = match &self.limit.kind {
            Kind::Quota(calendar) => {
                let end = |second| calendar.end_of((start + Duration::from_secs(second)).into());
                let first = self.totals.partition_point(|(second, _)| end(*second) < end(to - 1));
                self.totals.get(first).map_or(to, |(second, _)| to.min(*second))
            }
            _ => to.saturating_sub(window as u64),
        };
        (self.by(to) - self.by(since)) / capacity
    }

    fn by(&self, end: u64) -> f64 {
        let before = &self.totals[..self.totals.partition_point(|(second, _)| *second < end)];
        before.last().map_or(0.0, |(_, total)| *total)
    }
}
