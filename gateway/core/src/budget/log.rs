//! The spend behind a meter. Mirrored by `lua/log.lua` in the Redis store.

use std::collections::VecDeque;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::usage::Usage;
use crate::model::{Amount, ReserveId, Time};

const LIKELY_ENTRIES: usize = 16;

/// Amounts that each count until their own end.
///
/// Ends that fall in one cell of `grain` microseconds share an entry, which ends with the latest
/// of them. That bounds the log whatever the number of calls, and never frees a unit early.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Log {
    /// Soonest end first.
    entries: VecDeque<Entry>,
    usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Time, ReserveId, Amount)", into = "(Time, ReserveId, Amount)")]
pub struct Entry {
    pub end: Time,
    pub reserve_id: ReserveId,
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
        self.usage.add(entry.reserve_id, entry.amount);
        if let Some(index) = self.find(&entry, grain) {
            entry.end = entry.end.max(self.entries[index].end);
            entry.amount += self.entries[index].amount;
            if self.entries.get(index + 1).is_none_or(|next| next.end > entry.end) {
                self.entries[index] = entry;
                return;
            }
            self.entries.remove(index);
        }
        let index = self.count_while(|other| other.end <= entry.end);
        self.entries.insert(index, entry);
    }

    /// Undoes [`Log::add`]. If less than the amount is still in the log, removes that much.
    pub fn remove(&mut self, entry: Entry, grain: i64) {
        let Some(index) = self.find(&entry, grain) else { return };
        let found = &mut self.entries[index];
        let amount = entry.amount.min(found.amount);
        found.amount -= amount;
        if found.amount == Amount::ZERO {
            self.entries.remove(index);
        }
        self.usage.remove(entry.reserve_id, amount);
    }

    pub fn shift(&mut self, step: SignedDuration) {
        for entry in &mut self.entries {
            entry.end.shift(step);
        }
    }

    pub fn pop_ended(&mut self, now: Time) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|entry| entry.end <= now)?;
        self.usage.remove(entry.reserve_id, entry.amount);
        Some(entry)
    }

    /// As `partition_point`. The calls in flight are among the last few entries, so those are tried first.
    fn count_while(&self, is_before: impl Fn(&Entry) -> bool) -> usize {
        match self.entries.iter().rev().take(LIKELY_ENTRIES).position(&is_before) {
            Some(from_back) => self.entries.len() - from_back,
            None => self.entries.partition_point(is_before),
        }
    }

    /// The index of the entry with the same reserve in the same cell.
    fn find(&self, entry: &Entry, grain: i64) -> Option<usize> {
        let start = entry.end.micros() - entry.end.micros() % grain;
        let first = self.count_while(|other| other.end.micros() < start);
        let cell = self.entries.range(first..).take_while(|e| e.end.micros() - start < grain);
        let mut reserve_ids = cell.map(|other| other.reserve_id);
        Some(first + reserve_ids.position(|id| id == entry.reserve_id)?)
    }
}

impl From<(Time, ReserveId, Amount)> for Entry {
    fn from((end, reserve_id, amount): (Time, ReserveId, Amount)) -> Entry {
        Entry { end, reserve_id, amount }
    }
}

impl From<Entry> for (Time, ReserveId, Amount) {
    fn from(entry: Entry) -> (Time, ReserveId, Amount) {
        (entry.end, entry.reserve_id, entry.amount)
    }
}
