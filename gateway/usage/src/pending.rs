//! The sums of the calls that have not been stored yet.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use outpace_core::model::Time;

use crate::row::{Amounts, Measure, RowKey};
use crate::segment::{Day, SegmentBuilder};

pub struct Pending {
    rows: DashMap<((Day, u16), RowKey), Amounts, foldhash::fast::RandomState>,
    /// `DashMap::len` would lock every shard.
    len: AtomicUsize,
    max_rows: usize,
}

impl Pending {
    pub fn new(max_rows: usize) -> Pending {
        Pending { rows: DashMap::default(), len: AtomicUsize::new(0), max_rows }
    }

    pub fn add(&self, key: RowKey, amounts: impl Iterator<Item = (Measure, f64)>, now: Time) {
        let (mut key, len) = ((Day::of(now), key), self.len.load(Ordering::Relaxed));
        if len >= self.max_rows && !self.rows.contains_key(&key) {
            key.1 = key.1.overflow(len < 2 * self.max_rows + 1000);
        }
        let mut sums = self.rows.entry(key).or_insert_with(|| {
            self.len.fetch_add(1, Ordering::Relaxed);
            Amounts::new()
        });
        for (measure, amount) in amounts {
            match sums.iter_mut().find(|(known, _)| *known == measure) {
                Some((_, sum)) => *sum += amount,
                None => sums.push((measure, amount)),
            }
        }
    }

    /// Moves all sums into `days`.
    pub fn drain_into(&self, days: &mut BTreeMap<Day, SegmentBuilder>) {
        let mut taken = Vec::new();
        // Calls wait for a shard while it is gone through, so the building is done afterwards.
        self.rows.retain(|key, sums| {
            taken.push((key.clone(), std::mem::take(sums)));
            false
        });
        self.len.fetch_sub(taken.len(), Ordering::Relaxed);
        if self.rows.capacity() > 4 * taken.len() + 1024 {
            self.rows.shrink_to_fit();
        }
        for (((day, minute), key), sums) in taken {
            days.entry(day).or_default().add(key, minute, &sums);
        }
    }
}
