//! A meter in memory, and how much of its spend the disk covers.
//!
//! Writing each call would be slow. So a write prepays a block of 1% of the limit, and calls spend
//! from that block without writing. After a crash, the whole block counts as spent.

use std::sync::Arc;

use outpace_core::budget::Meter;
use outpace_core::model::{Amount, BudgetKey, Claim, ClockReading, Kind, Limit, Time};

use super::disk::Flush;
use super::schema::SavedMeter;
use crate::{SHORT_WINDOW, short_window};

const BLOCKS_PER_LIMIT: i64 = 100;

#[derive(Default)]
pub struct LiveMeter {
    pub meter: Meter,
    pub idle_at: Time,
    /// What is left of the block that the last write prepaid.
    prepaid: Amount,
    /// That write, until it is known to have succeeded.
    flush: Option<Flush>,
    pub on_disk: bool,
    /// What the meter counts under. `None` until its first use.
    pub limit: Option<Arc<Limit>>,
    /// Something has counted in it, as opposed to its only having been checked.
    pub was_used: bool,
    /// [`LiveMeter::advance`] has run since the gateway started, so an earlier crash is accounted for.
    advanced: bool,
}

impl LiveMeter {
    pub fn restore(
        key: &BudgetKey,
        saved: SavedMeter,
        limit: Arc<Limit>,
        clock: ClockReading,
    ) -> LiveMeter {
        let now = clock.time;
        let SavedMeter { mut meter, prepaid, .. } = saved;
        meter.advance(&limit, clock);
        let claim = Claim::new(key.clone(), limit.clone());
        if limit.kind != Kind::Concurrency {
            let left = limit.capacity - meter.reading(&limit, clock).used;
            meter.charge(&claim, prepaid.min(left).at_least_zero(), limit.end_of(clock), now);
        }
        let idle_at = meter.idle_at(&limit, now);
        LiveMeter { meter, idle_at, on_disk: true, limit: Some(limit), ..LiveMeter::default() }
    }

    /// A new scope that may have been spending from the overflow starts with all of that spend.
    pub fn inheriting(overflow: &LiveMeter) -> LiveMeter {
        let LiveMeter { idle_at, advanced, .. } = *overflow;
        let (meter, limit) = (overflow.meter.clone(), overflow.limit.clone());
        LiveMeter { meter, limit, idle_at, advanced, ..LiveMeter::default() }
    }

    /// Brings the meter up to the present. `crashed` is the latest that the provider can have counted
    /// a call from before a crash.
    pub fn advance(&mut self, limit: &Limit, crashed: Option<Time>, clock: ClockReading) {
        let now = clock.time;
        if !std::mem::replace(&mut self.advanced, true)
            && let Some(crashed) = crashed
            && short_window(limit).is_some_and(|window| now < crashed + window)
        {
            self.meter = Meter::full(limit, ClockReading { time: crashed, ..clock });
        }
        if self.meter.advance(limit, clock) {
            // What is on disk was written for another kind or window.
            self.prepaid = Amount::ZERO;
        }
        self.update_idle_at(limit, now);
    }

    /// Counts under the old limit up to now, and under `new` from now on. Returns whether the meter
    /// holds spend whose ends have changed.
    pub fn change_limit(&mut self, new: Arc<Limit>, clock: ClockReading) -> bool {
        let Some(old) = self.limit.replace(new.clone()) else { return false };
        self.meter.advance(&old, clock);
        if old.kind == new.kind && old.is_open() == new.is_open() {
            return false;
        }
        self.meter.advance(&new, clock);
        self.prepaid = Amount::ZERO;
        self.update_idle_at(&new, clock.time);
        self.idle_at > clock.time && (self.on_disk || !new.is_open())
    }

    pub fn update_idle_at(&mut self, limit: &Limit, now: Time) {
        self.idle_at = self.meter.idle_at(limit, now);
        self.was_used |= self.idle_at > now;
    }

    /// Notes `amount` as spent. When that goes past what is prepaid, `write` is given a state that
    /// prepays a new block. Returns the write that the spend depends on, while that is under way.
    pub fn pay(
        &mut self,
        limit: &Limit,
        amount: Amount,
        write: impl FnOnce(SavedMeter) -> Flush,
    ) -> Option<Flush> {
        // A hundredth of an open limit would be more than any amount that is learned later.
        let is_durable = limit.window().is_some_and(|it| it > SHORT_WINDOW) && !limit.is_open();
        if amount == Amount::ZERO || !is_durable {
            return None;
        }
        match self.flush.as_ref().and_then(Flush::succeeded) {
            Some(true) => self.flush = None,
            Some(false) => self.prepaid = Amount::ZERO,
            None => {}
        }
        if amount <= self.prepaid {
            self.prepaid -= amount;
        } else {
            let mut block = Amount::from_micros(limit.capacity.micros() / BLOCKS_PER_LIMIT);
            if amount >= Amount::ONE {
                // No whole call could use the fraction, but after a crash it would cost a call.
                block = Amount::whole(block.floor() as i64);
            }
            self.prepaid = (block - amount).at_least_zero();
            self.write(write);
        }
        self.flush.clone()
    }

    /// Gives `write` the present state, with what is left of the prepaid block.
    pub fn write(&mut self, write: impl FnOnce(SavedMeter) -> Flush) -> Flush {
        self.on_disk = true;
        let flush = write(SavedMeter { prepaid: self.prepaid, ..self.snapshot() });
        self.flush.insert(flush).clone()
    }

    pub fn snapshot(&self) -> SavedMeter {
        SavedMeter { meter: self.meter.clone(), prepaid: Amount::ZERO, idle_at: self.idle_at }
    }
}
