//! This node's copy of every pause and, from notices, of the meters with a long window. It is what
//! the node divides when Redis is lost, and what it puts back if Redis returns without its data.
//!
//! It copies the meters of the scopes that this node serves, and a bounded number of others. Of the
//! rest it keeps only the most that any in a group of them has used.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use outpace_core::budget::{Meter, PauseState};
use outpace_core::model::{
    Amount, BudgetKey, Kind, Limit, Name, Partition, PauseKey, ReserveId, Time,
};

use super::job::{Job, Then};
use crate::redis::keys::slot_of;
use crate::redis::limit_spec;
use crate::redis::wire::{Notice, Operation};

/// The copy of a meter groups spend into about this many cells, each of which ends as one.
const CELLS_PER_WINDOW: u32 = 32;
const GROUPS_PER_LIMIT: u16 = 256;

/// Amounts, each with its end and its reserve.
pub type Spend = Vec<(Time, ReserveId, Amount)>;

#[derive(Default)]
pub struct Replica {
    /// The partitions that have been read in full, so that nothing of them has been missed.
    pub complete: HashSet<Partition>,
    pub pauses: BTreeMap<PauseKey, PauseState>,
    /// When pauses last changed, in Redis or on this node alone. Old entries are swept.
    pub pauses_changed: HashMap<PauseKey, Time>,
    meters: BTreeMap<BudgetKey, MeterCopy>,
    /// How many more meters it may copy for scopes that this node has not served.
    room: usize,
    groups: HashMap<(Partition, Name), HashMap<u16, Group>>,
}

struct MeterCopy {
    last: Notice,
    /// The `ends` and `spent` of recent notices, oldest first.
    cells: VecDeque<(Time, Amount)>,
    is_served: bool,
}

/// The most of each figure in the notices of some meters that are not copied.
#[derive(Default)]
struct Group {
    used: Amount,
    ends: Time,
    extra_until: Time,
    idle_at: Time,
}

impl Replica {
    pub fn new(max_unserved: usize) -> Replica {
        Replica { room: max_unserved, ..Replica::default() }
    }

    pub fn add_notice(&mut self, partition: &Partition, notice: Notice, mut is_served: bool) {
        let key = partition.budget(&notice.limit.name, notice.scope.clone());
        let old = self.meters.remove(&key);
        self.room += usize::from(old.as_ref().is_some_and(|old| !old.is_served));
        is_served |= old.as_ref().is_some_and(|old| old.is_served);
        if !is_served && self.room == 0 {
            return self.add_to_group(key, &notice);
        }
        self.room -= usize::from(!is_served);
        let old = old.filter(|old| Some(old.last.at) == notice.previous);
        let mut cells = old.map(|old| old.cells).unwrap_or_default();
        cells.retain(|(end, _)| *end > notice.at);
        let grain = Duration::from(notice.limit.window) / CELLS_PER_WINDOW;
        let cell = |end: Time| end.micros() / (grain.as_micros() as i64).max(1);
        let merged = cells.pop_back_if(|(end, _)| cell(*end) >= cell(notice.ends));
        let (end, spent) = merged.unwrap_or_default();
        cells.push_back((end.max(notice.ends), spent + notice.spent));
        self.meters.insert(key, MeterCopy { last: notice, cells, is_served });
    }

    fn add_to_group(&mut self, key: BudgetKey, notice: &Notice) {
        let groups = self.groups.entry((key.partition, key.limit)).or_default();
        let group = groups.entry(slot_of(key.scope.as_str()) % GROUPS_PER_LIMIT).or_default();
        let (remaining, until) = notice.observed.unwrap_or((notice.limit.capacity, Time::ZERO));
        let used = notice.used().max(notice.limit.capacity - remaining.at_least_zero());
        let is_restricted = notice.extra > Amount::ZERO || notice.allotted.is_some();
        *group = Group {
            used: group.used.max(used),
            ends: group.ends.max(notice.ends).max(notice.at).max(until),
            extra_until: group.extra_until.max(if is_restricted {
                notice.extra_until
            } else {
                Time::ZERO
            }),
            idle_at: group.idle_at.max(notice.idle_at),
        };
    }

    /// For a notice read from Redis, which may be older than one that was published since.
    pub fn add_stored_notice(&mut self, partition: &Partition, notice: Notice) {
        let key = partition.budget(&notice.limit.name, notice.scope.clone());
        if self.meters.get(&key).is_none_or(|copy| copy.last.at < notice.at) {
            self.add_notice(partition, notice, false);
        }
    }

    pub fn has_copy(&self, key: &BudgetKey) -> bool {
        self.meters.contains_key(key)
    }

    /// Whether it has a copy of each of the limit's meters that has had a notice.
    pub fn has_all_of(&self, partition: &Partition, limit: &Name) -> bool {
        !self.groups.contains_key(&(partition.clone(), limit.clone()))
    }

    /// `all_heard` is the stamp up to which every node has heard.
    pub fn sweep(&mut self, all_heard: Time, now: Time) {
        self.pauses.retain(|_, state| state.idle_at() > now);
        self.meters.retain(|_, copy| {
            let is_kept = copy.last.idle_at > now || all_heard < copy.last.extra_until;
            self.room += usize::from(!is_kept && !copy.is_served);
            is_kept
        });
        self.groups.retain(|_, groups| {
            groups.retain(|_, group| group.idle_at > now || all_heard < group.extra_until);
            !groups.is_empty()
        });
    }

    /// Jobs that put back what Redis has lost, if it has lost anything. It failed at `failed`.
    pub fn restore(&self, failed: Time, now: Time) -> impl Iterator<Item = Job> {
        self.meters.iter().filter_map(move |(key, copy)| {
            let (limit, known_at) = (&copy.last.limit, Some(copy.last.at));
            let whole = limit.applied_to(&Limit::new(&key.limit, Kind::Concurrency, Amount::ZERO));
            let whole = whole.filter(|whole| whole.kind != Kind::Concurrency)?;
            // The provider's count is left out. As spend, no reply or operator could correct it.
            let counted = failed + Duration::from_secs(1);
            let mut meter = self.meter_with(key, (&whole, &whole), counted, Vec::new());
            meter.advance(&whole, now.into());
            let (scope, entries) = (&key.scope, meter.spend(now));
            let operation = Operation::WriteBack {
                limit,
                scope,
                entries,
                known_at,
                own: Amount::ZERO,
                failed,
                round: None,
            };
            Some(Job::new(&key.partition, &operation, Then::Nothing))
        })
    }

    /// The most that the meter held at its last notice. `None` if it has had none.
    pub fn estimate(&self, key: &BudgetKey, declared: &Limit, now: Time) -> Option<Meter> {
        let limit = self.meters.get(key)?.last.limit.applied_to(declared)?;
        (limit.kind != Kind::Concurrency).then(|| self.meter(key, &limit, &limit, now, Vec::new()))
    }

    /// What a node must count as spent of `whole`, beyond what is in use, because not all nodes have
    /// heard as much as it has.
    pub fn extra(&self, key: &BudgetKey, whole: &Limit, all_heard: Time) -> Amount {
        match self.meters.get(key) {
            Some(copy) if all_heard < copy.last.extra_until => copy.last.extra,
            None if self.group(key).is_some_and(|it| all_heard < it.extra_until) => whole.capacity,
            _ => Amount::ZERO,
        }
    }

    /// The concurrency slots that `node` is allotted, if that may be less than its part.
    pub fn allotted(&self, key: &BudgetKey, node: &Name, all_heard: Time) -> Option<Amount> {
        let Some(copy) = self.meters.get(key) else {
            return self.group(key).filter(|it| all_heard < it.extra_until).map(|_| Amount::ZERO);
        };
        let allotted = copy.last.allotted.as_ref().filter(|_| all_heard < copy.last.extra_until)?;
        Some(allotted.iter().find(|(name, _)| name == node).map_or(Amount::ZERO, |(_, it)| *it))
    }

    /// The most that the meter can have held when Redis failed, with `more`, scaled from the `whole`
    /// limit down to `part`. `counted` is the latest that the provider can have counted a call that
    /// this node has not heard of.
    pub fn meter(
        &self,
        key: &BudgetKey,
        whole: &Limit,
        part: &Limit,
        counted: Time,
        mut more: Spend,
    ) -> Meter {
        more.extend(match self.meters.get(key) {
            Some(copy) => copy.others(whole),
            None => self.group(key).map(|group| (group.ends, ReserveId::SHARED, group.used)),
        });
        self.meter_with(key, (whole, part), counted, more)
    }

    fn group(&self, key: &BudgetKey) -> Option<&Group> {
        let groups = self.groups.get(&(key.partition.clone(), key.limit.clone()))?;
        groups.get(&(slot_of(key.scope.as_str()) % GROUPS_PER_LIMIT))
    }

    fn meter_with(
        &self,
        key: &BudgetKey,
        (whole, part): (&Limit, &Limit),
        counted: Time,
        mut spend: Spend,
    ) -> Meter {
        if whole.is_open() {
            return Meter::default();
        }
        let Some(slack) = limit_spec::slack(whole) else {
            return Meter::full(part, counted.into());
        };
        let copy = self.meters.get(key);
        spend.extend(copy.into_iter().flat_map(|copy| copy.spend(whole, counted)));
        let slack = copy.and_then(|copy| copy.last.limit.slack).map_or(slack, |own| own.max(slack));
        let reserve_ids = whole.reserves.iter().map(|(id, _)| *id).chain([ReserveId::SHARED]);
        spend.extend(reserve_ids.map(|id| (whole.end_of(counted.into()), id, slack)));

        let since = spend.iter().map(|(end, ..)| *end).fold(counted, Time::min);
        let since = copy.map_or(since, |copy| copy.last.at.min(since)) - Duration::from_micros(1);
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

impl Notice {
    fn used(&self) -> Amount {
        self.used.iter().map(|(_, used)| *used).sum()
    }
}

impl MeterCopy {
    /// What was in use, with its ends. To be safe, it is taken to be the spend that ends last.
    fn spend(&self, limit: &Limit, counted: Time) -> Spend {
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
        let others = limit.capacity - remaining.at_least_zero() - self.last.used();
        Some((until, ReserveId::SHARED, others.at_least_zero()))
    }
}
