//! What a simulation spent and how many calls waited, second by second.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use outpace_core::model::{Amount, BudgetKey, BudgetRequest, Kind, Limit, Time, Unit};

/// Seconds are counted from `start`.
#[derive(Default)]
pub struct Timeline {
    pub start: Time,
    pub length: Duration,
    pub budgets: BTreeMap<BudgetKey, SimulatedSpend>,
    /// For each second in which the number of waiting calls changed: that second, the highest
    /// number in it, and the number at its end.
    pub(super) waiting: Vec<(u64, i64, i64)>,
    /// When that number last changed. A call that arrives and leaves in one instant has not waited.
    pub(super) changed: Duration,
}

pub struct SimulatedSpend {
    pub limit: Arc<Limit>,
    /// Each second that had a call, with the running total of spend at its end.
    totals: Vec<(u64, f64)>,
}

/// What one call uses of a limit. For limits on concurrency or time, that is its seconds in flight.
pub fn usage(limit: &Limit, cost: Amount, duration: Duration) -> f64 {
    let timed = limit.kind == Kind::Concurrency || limit.unit == Unit::Seconds;
    if timed { duration.as_secs_f64() } else { cost.as_f64() }
}

impl Timeline {
    pub fn record_spend(
        &mut self,
        now: Duration,
        request: &BudgetRequest,
        duration: Duration,
        settled: &[Amount],
    ) {
        for (index, claim) in request.claims.iter().enumerate() {
            let new = || SimulatedSpend { limit: claim.limit.clone(), totals: Vec::new() };
            let totals = &mut self.budgets.entry(claim.key.clone()).or_insert_with(new).totals;
            let used = usage(&claim.limit, *settled.get(index).unwrap_or(&claim.cost), duration);
            let before = totals.last().map_or(0.0, |(_, total)| *total);
            totals.pop_if(|(second, _)| *second == now.as_secs());
            totals.push((now.as_secs(), before + used));
        }
    }

    pub fn record_waiting(&mut self, now: Duration, change: i64) {
        let time_has_passed = std::mem::replace(&mut self.changed, now) < now;
        let Some((second, most, last)) = self.waiting.last_mut() else {
            return self.waiting.push((now.as_secs(), 0, change));
        };
        if time_has_passed {
            *most = *last.max(most);
        }
        let before = *last;
        match *second == now.as_secs() {
            true => *last += change,
            false => self.waiting.push((now.as_secs(), 0, before + change)),
        }
    }

    /// The most calls that waited at once in these seconds.
    pub fn most_waiting(&self, seconds: Range<u64>) -> f64 {
        let index = |bound| self.waiting.partition_point(|(second, ..)| *second < bound);
        let (before, within) = self.waiting[..index(seconds.end)].split_at(index(seconds.start));
        let most = within.iter().map(|(_, most, _)| *most);
        most.chain(before.last().map(|(.., last)| *last)).max().unwrap_or(0) as f64
    }
}

impl SimulatedSpend {
    /// The share of the limit that is in use at the end of these seconds. If the limit's window is
    /// shorter than they are, it is the mean share over them. `start` is the timeline's.
    pub fn share_used(&self, start: Time, Range { start: from, end: to }: Range<u64>) -> f64 {
        let window = self.limit.window().map_or(1.0, |window| window.as_secs_f64());
        let capacity = self.limit.capacity.max(Amount::LEAST).as_f64();
        let spent_since = |second| self.total_before(to) - self.total_before(second);
        if window <= (to - from) as f64 {
            return spent_since(from) * window / (to - from) as f64 / capacity;
        }
        let since = match &self.limit.kind {
            Kind::Quota(calendar) => {
                let end = |second| calendar.end_of((start + Duration::from_secs(second)).into());
                let first = self.totals.partition_point(|(second, _)| end(*second) < end(to - 1));
                self.totals.get(first).map_or(to, |(second, _)| to.min(*second))
            }
            _ => to.saturating_sub(window as u64),
        };
        spent_since(since) / capacity
    }

    fn total_before(&self, end: u64) -> f64 {
        let before = &self.totals[..self.totals.partition_point(|(second, _)| *second < end)];
        before.last().map_or(0.0, |(_, total)| *total)
    }
}
