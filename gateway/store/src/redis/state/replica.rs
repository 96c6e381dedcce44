//! This node's copy of every pause and, from notices, of every meter with a long window. It is what
//! the node divides when Redis is lost, and what it puts back if Redis returns without its data.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use outpace_core::budget::{Meter, PauseState};
use outpace_core::model::{Amount, BudgetKey, Kind, Limit, Partition, PauseKey, ReserveId, Time};

use super::job::{Job, Then};
use crate::redis::limit_spec;
use crate::redis::wire::{Notice, Operation};

/// The copy of a meter groups spend into about this many cells, each of which ends as one.
const CELLS_PER_WINDOW: u32 = 32;

#[derive(Default)]
pub struct Replica {
    /// The partitions that have been read in full, so that nothing of them has been missed.
    pub complete: HashSet<Partition>,
    pub pauses: HashMap<PauseKey, PauseState>,
    /// When pauses last changed, in Redis or on this node alone. Old entries are swept.
    pub pauses_changed: HashMap<PauseKey, Time>,
    pub meters: HashMap<BudgetKey, MeterCopy>,
}

pub struct MeterCopy {
    pub last: Notice,
    /// The `ends` and `spent` of recent notices, oldest first.
    cells: VecDeque<(Time, Amount)>,
}

impl Replica {
    pub fn add_notice(&mut self, partition: &Partition, notice: Notice) {
        let key = partition.budget(&notice.limit.name, notice.scope.clone());
        let mut cells = match self.meters.remove(&key) {
            Some(old) if Some(old.last.at) == notice.previous => old.cells,
            _ => VecDeque::new(),
        };
        cells.retain(|(end, _)| *end > notice.at);
        let grain = Duration::from(notice.limit.window) / CELLS_PER_WINDOW;
        let cell = |end: Time| end.micros() / (grain.as_micros() as i64).max(1);
        let merged = cells.pop_back_if(|(end, _)| cell(*end) >= cell(notice.ends));
        let (end, spent) = merged.unwrap_or_default();
        cells.push_back((end.max(notice.ends), spent + notice.spent));
        self.meters.insert(key, MeterCopy { last: notice, cells });
    }

    /// For a notice read from Redis, which may be older than one that was published since.
    pub fn add_stored_notice(&mut self, partition: &Partition, notice: Notice) {
        let key = partition.budget(&notice.limit.name, notice.scope.clone());
        if self.meters.get(&key).is_none_or(|copy| copy.last.at < notice.at) {
            self.add_notice(partition, notice);
        }
    }

    pub fn sweep(&mut self, now: Time) {
        self.pauses.retain(|_, state| state.idle_at() > now);
        self.meters.retain(|_, copy| copy.last.idle_at > now);
    }

    /// Jobs that put back what Redis has lost, if it has lost anything. It failed at `failed`.
    pub fn restore(&self, failed: Time, now: Time) -> impl Iterator<Item = Job> {
        self.meters.iter().filter_map(move |(key, copy)| {
            let (limit, known_at) = (&copy.last.limit, Some(copy.last.at));
            let whole = limit.applied_to(&Limit::new(&key.limit, Kind::Concurrency, Amount::ZERO));
            let whole = whole.filter(|whole| whole.kind != Kind::Concurrency)?;
            // The provider's count is left out. As spend, no reply or operator could correct it.
            let counted = failed + Duration::from_secs(1);
            let mut meter = self.meter_with(key, (&whole, &whole), counted, None);
            meter.advance(&whole, now.into());
            let (scope, entries) = (&key.scope, meter.spend(now));
            let operation = Operation::WriteBack { limit, scope, entries, known_at, round: None };
            Some(Job::new(&key.partition, &operation, Then::Nothing))
        })
    }

    /// The most that the meter held at its last notice. `None` if it has had none.
    pub fn estimate(&self, key: &BudgetKey, declared: &Limit, now: Time) -> Option<Meter> {
        let limit = self.meters.get(key)?.last.limit.applied_to(declared)?;
        (limit.kind != Kind::Concurrency).then(|| self.meter(key, &limit, &limit, now))
    }

    /// The most that the meter can have held when Redis failed, scaled from the `whole` limit down to
    /// `part`. `counted` is the latest that the provider can have counted a call from before.
    pub fn meter(&self, key: &BudgetKey, whole: &Limit, part: &Limit, counted: Time) -> Meter {
        let observed = self.meters.get(key).and_then(|copy| copy.others(whole));
        self.meter_with(key, (whole, part), counted, observed)
    }

    fn meter_with(
        &self,
        key: &BudgetKey,
        (whole, part): (&Limit, &Limit),
        counted: Time,
        observed: Option<(Time, ReserveId, Amount)>,
    ) -> Meter {
        if whole.is_open() {
            return Meter::default();
        }
        let Some(slack) = limit_spec::slack(whole) else {
            return Meter::full(part, counted.into());
        };
        let copy = self.meters.get(key);
        let mut spend = copy.map(|copy| copy.spend(whole, counted)).unwrap_or_default();
        spend.extend(observed);
        let slack = copy.and_then(|copy| copy.last.limit.slack).map_or(slack, |own| own.max(slack));
        let reserve_ids = whole.reserves.iter().map(|(id, _)| *id).chain([ReserveId::SHARED]);
        spend.extend(reserve_ids.map(|id| (whole.end_of(counted.into()), id, slack)));

        let since = copy.map_or(counted, |copy| copy.last.at.min(counted));
        let since = since - Duration::from_micros(1);
        let mut meter = Meter::default();
        meter.advance(part, since.into());
        // Rounding the running sum keeps the parts from adding up to more than the whole.
        let scale = |sum: Amount| {
            let share = i128::from(sum.micros()) * i128::from(part.capacity.micros());
            Amount::from_micros((share / i128::from(whole.capacity.micros().max(1))) as i64)
        };
        let mut sum = Amount::ZERO;
        for (end, reserve_id, amount) in spend {
            meter.put(part, (end, reserve_id, scale(sum + amount) - scale(sum)), since);
            sum += amount;
        }
        meter
    }
}

impl MeterCopy {
    /// What was in use, with its ends. To be safe, it is taken to be the spend that ends last.
    fn spend(&self, limit: &Limit, counted: Time) -> Vec<(Time, ReserveId, Amount)> {
        let (last, mut spend) = (&self.last, Vec::new());
        let reshaped = last.limit.shape != limit.shape();
        for &(reserve_id, mut left) in &last.used {
            let mut end = last.ends;
            if reshaped {
                end = limit.end_of(counted.into());
            } else if let Kind::Bucket { .. } = limit.kind {
                end = last.at.max(end.min(counted));
            } else {
                for &(ends, spent) in self.cells.iter().rev() {
                    spend.push((ends, reserve_id, spent.min(left)));
                    (end, left) = (ends, left - spent.min(left));
                }
            }
            spend.push((end, reserve_id, left));
        }
        spend
    }

    /// What the provider's count shows beyond the spend of all nodes.
    fn others(&self, limit: &Limit) -> Option<(Time, ReserveId, Amount)> {
        let (remaining, until) = self.last.observed?;
        let ours = self.last.used.iter().map(|(_, used)| *used).sum();
        let others = limit.capacity - remaining.at_least_zero() - ours;
        Some((until, ReserveId::SHARED, others.at_least_zero()))
    }
}
