//! What this node has heard of every gate and long-lived meter, for when the store is lost.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use serde::Deserialize;

use super::wire::{self, Terms};
use outpace_core::budget::{Meter, PauseState};
use outpace_core::model::{Amount, Kind, Limit, Name, Partition, ReserveId, Scope, Time};

/// Spend ages out in about this many steps.
const STEPS_PER_WINDOW: u32 = 32;

/// A provider, a limit's name and a scope.
pub type MeterKey = (Partition, Name, Scope);

#[derive(Default)]
pub struct Known {
    /// The providers of which nothing has been missed.
    pub surveyed: HashSet<Partition>,
    pub gates: HashMap<(Partition, Scope), PauseState>,
    pub meters: HashMap<MeterKey, Picture>,
}

/// How a meter stood; see `lua/notice.lua`.
#[derive(Deserialize)]
pub struct Notice {
    pub limit: Terms,
    pub scope: Scope,
    pub at: Time,
    previous: Option<Time>,
    used: Vec<(ReserveId, Amount)>,
    /// Since the previous notice.
    spent: Amount,
    /// By when all that is used ends.
    ends: Time,
    /// The provider's count, and until when that holds.
    observed: Option<(Amount, Time)>,
    /// Concurrency slots by node.
    holders: Vec<(Name, Amount)>,
    idle_at: Time,
}

pub struct Picture {
    pub last: Notice,
    /// The `ends` and `spent` of recent notices, oldest first.
    steps: VecDeque<(Time, Amount)>,
}

impl Known {
    pub fn note(&mut self, provider: Partition, notice: Notice) {
        let key = (provider, notice.limit.name.clone(), notice.scope.clone());
        let mut steps = match self.meters.remove(&key) {
            Some(old) if Some(old.last.at) == notice.previous => old.steps,
            _ => VecDeque::new(),
        };
        steps.retain(|(end, _)| *end > notice.at);
        let grain = notice.limit.window() / STEPS_PER_WINDOW;
        let cell = |end: Time| end.micros() / (grain.as_micros() as i64).max(1);
        let merged = steps.pop_back_if(|(end, _)| cell(*end) >= cell(notice.ends));
        let (end, spent) = merged.unwrap_or_default();
        steps.push_back((end.max(notice.ends), spent + notice.spent));
        self.meters.insert(key, Picture { last: notice, steps });
    }

    /// For a stored notice, which may be older than one heard since.
    pub fn recall(&mut self, provider: Partition, notice: Notice) {
        let key = (provider, notice.limit.name.clone(), notice.scope.clone());
        if self.meters.get(&key).is_none_or(|known| known.last.at < notice.at) {
            self.note(key.0, notice);
        }
    }

    pub fn sweep(&mut self, now: Time) {
        self.gates.retain(|_, gate| gate.idle_at() > now);
        self.meters.retain(|_, picture| picture.last.idle_at > now);
    }

    /// The most that the meter can have held when the store failed, as one of `parts` equal parts.
    /// `part` is the limit divided likewise, and `counted` the latest that the provider can have
    /// counted a call from before.
    pub fn meter(&self, key: &MeterKey, whole: &Limit, part: &Limit, counted: Time) -> Meter {
        let Some(slack) = wire::slack(whole) else { return Meter::full(part, counted.into()) };
        let picture = self.meters.get(key);
        let mut spend = picture.map(|picture| picture.spend(whole, counted)).unwrap_or_default();
        let slack = picture
            .and_then(|picture| picture.last.limit.slack)
            .map_or(slack, |own| own.max(slack));
        let lanes = whole.reserves.iter().map(|(lane, _)| *lane).chain([ReserveId::SHARED]);
        spend.extend(lanes.map(|lane| (whole.end_of(counted.into()), lane, slack)));

        let since = picture.map_or(counted, |picture| picture.last.at.min(counted));
        let since = since - Duration::from_micros(1);
        let mut meter = Meter::default();
        meter.advance(part, since.into());
        // Rounding the running sum keeps the parts from adding up to more than the whole.
        let scale = |sum: Amount| {
            let share = i128::from(sum.micros()) * i128::from(part.capacity.micros());
            Amount::from_micros((share / i128::from(whole.capacity.micros().max(1))) as i64)
        };
        let mut sum = Amount::ZERO;
        for (end, lane, amount) in spend {
            meter.put(part, (end, lane, scale(sum + amount) - scale(sum)), since);
            sum += amount;
        }
        meter
    }

    /// The concurrency slots that `node` may use without the store: an equal part. Whoever held
    /// more when the store failed keeps that, since nobody can tell when its calls end, and the
    /// others divide the rest.
    pub fn slots(
        &self,
        key: &MeterKey,
        limit: &Limit,
        node: &Name,
        others: &HashSet<Name>,
    ) -> Amount {
        let last = self.meters.get(key).map(|picture| &picture.last);
        let mut holders = last.map(|last| last.holders.clone()).unwrap_or_default();
        let mut left = limit.capacity - wire::slack(limit).unwrap_or_default();
        let gone = holders.extract_if(.., |(holder, _)| holder != node && !others.contains(holder));
        left -= gone.map(|(_, held)| held).sum();
        holders.sort_by_key(|(_, held)| std::cmp::Reverse(*held));
        let mut parts = others.len() as i64 + 1;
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
}

impl Picture {
    /// What was in use, taking it to be the spend that ends last.
    fn spend(&self, limit: &Limit, counted: Time) -> Vec<(Time, ReserveId, Amount)> {
        let (last, mut spend) = (&self.last, Vec::new());
        let reshaped = last.limit.shape != limit.shape();
        for &(lane, mut left) in &last.used {
            let mut end = last.ends;
            if reshaped {
                end = limit.end_of(counted.into());
            } else if let Kind::Bucket { .. } = limit.kind {
                end = last.at.max(end.min(counted));
            } else {
                for &(ends, spent) in self.steps.iter().rev() {
                    spend.push((ends, lane, spent.min(left)));
                    (end, left) = (ends, left - spent.min(left));
                }
            }
            spend.push((end, lane, left));
        }
        if let Some((remaining, until)) = last.observed {
            let ours = last.used.iter().map(|(_, used)| *used).sum();
            let others = limit.capacity - remaining.at_least_zero() - ours;
            spend.push((until, ReserveId::SHARED, others.at_least_zero()));
        }
        spend
    }
}
