use std::collections::VecDeque;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::model::{Amount, ReserveId, Time};

/// Amounts that each count until their own end.
///
/// Ends that fall in one cell of `grain` microseconds share an entry, which ends with the latest
/// of them. That bounds the log whatever the number of calls, and never frees a unit early.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Log {
    /// Sorted.
    entries: VecDeque<Entry>,
    usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Time, ReserveId, Amount)", into = "(Time, ReserveId, Amount)")]
pub struct Entry {
    pub end: Time,
    pub lane: ReserveId,
    pub amount: Amount,
}

impl Log {
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Soonest end first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    pub fn last_end(&self) -> Time {
        self.entries.back().map_or(Time::ZERO, |entry| entry.end)
    }

    pub fn add(&mut self, mut entry: Entry, grain: i64) {
        if entry.amount <= Amount::ZERO {
            return;
        }
        self.usage.add(entry.lane, entry.amount);
        if let Some(at) = self.find(&entry, grain) {
            entry.end = entry.end.max(self.entries[at].end);
            entry.amount += self.entries[at].amount;
            if self.entries.get(at + 1).is_none_or(|next| next.end > entry.end) {
                self.entries[at] = entry;
                return;
            }
            self.entries.remove(at);
        }
        let at = self.entries.partition_point(|other| other.end <= entry.end);
        self.entries.insert(at, entry);
    }

    /// Takes back what [`Log::add`] was given, as far as it is still there.
    pub fn remove(&mut self, entry: Entry, grain: i64) {
        let Some(at) = self.find(&entry, grain) else { return };
        let found = &mut self.entries[at];
        let amount = entry.amount.min(found.amount);
        found.amount -= amount;
        if found.amount == Amount::ZERO {
            self.entries.remove(at);
        }
        self.usage.remove(entry.lane, amount);
    }

    pub fn shift(&mut self, step: SignedDuration) {
        self.entries.iter_mut().for_each(|entry| entry.end.shift(step));
    }

    pub fn pop_ended(&mut self, now: Time) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|entry| entry.end <= now)?;
        self.usage.remove(entry.lane, entry.amount);
        Some(entry)
    }

    fn find(&self, entry: &Entry, grain: i64) -> Option<usize> {
        let start = entry.end.micros() - entry.end.micros() % grain;
        let first = self.entries.partition_point(|other| other.end.micros() < start);
        let cell = self.entries.range(first..).take_while(|e| e.end.micros() - start < grain);
        cell.map(|other| other.lane).position(|lane| lane == entry.lane).map(|at| first + at)
    }
}

impl From<(Time, ReserveId, Amount)> for Entry {
    fn from((end, lane, amount): (Time, ReserveId, Amount)) -> Entry {
        Entry { end, lane, amount }
    }
}

impl From<Entry> for (Time, ReserveId, Amount) {
    fn from(entry: Entry) -> (Time, ReserveId, Amount) {
        (entry.end, entry.lane, entry.amount)
    }
}
