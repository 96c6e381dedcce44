use std::sync::Arc;

use super::disk::Flush;
use crate::SHORT_WINDOW;
use outpace_core::budget::Meter;
use outpace_core::model::{Amount, BudgetKey, Claim, ClockReading, Kind, Limit, ReserveId, Time};

const BLOCKS_PER_LIMIT: i64 = 100;

/// A meter, and how far the disk covers it.
#[derive(Default)]
pub struct Slot {
    pub meter: Meter,
    pub idle_at: Time,
    /// What may still be spent on the strength of the last write.
    prepaid: Amount,
    /// That write, until it is known to have succeeded.
    flush: Option<Flush>,
    pub on_disk: bool,
    /// It has been used since the start, so a crash before that has been allowed for.
    prepared: bool,
}

/// A meter on disk.
pub struct SavedMeter {
    pub meter: Meter,
    /// May have been spent since, so after a crash it counts as just spent.
    pub prepaid: Amount,
    pub idle_at: Time,
}

impl Slot {
    pub fn restore(
        key: &BudgetKey,
        saved: SavedMeter,
        limit: Arc<Limit>,
        clock: ClockReading,
    ) -> Slot {
        let now = clock.time;
        let SavedMeter { mut meter, prepaid, .. } = saved;
        meter.advance(&limit, clock);
        let claim = Claim {
            limit: limit.clone(),
            key: key.clone(),
            listed: false,
            cost: prepaid,
            reserve_id: ReserveId::SHARED,
            headroom: Amount::ZERO,
        };
        if limit.kind == Kind::Concurrency {
            meter = Meter::default();
        } else {
            let room = limit.capacity - meter.reading(&limit, clock).used;
            meter.charge(&claim, prepaid.min(room).at_least_zero(), limit.end_of(clock), now);
        }
        Slot { idle_at: meter.idle_at(&limit, now), meter, on_disk: true, ..Slot::default() }
    }

    /// A new scope that may have been spending from the overflow starts with all of that spend.
    pub fn inheriting(overflow: &Slot) -> Slot {
        let Slot { meter, idle_at, prepared, .. } = overflow;
        Slot { meter: meter.clone(), idle_at: *idle_at, prepared: *prepared, ..Slot::default() }
    }

    /// Brings the meter up to `now`. `crashed` is the latest that the provider can have counted
    /// a call from before a crash.
    pub fn prepare(&mut self, limit: &Limit, crashed: Option<Time>, clock: ClockReading) {
        let now = clock.time;
        if !std::mem::replace(&mut self.prepared, true)
            && let Some(crashed) = crashed
            && limit.window().is_some_and(|window| window <= SHORT_WINDOW && now < crashed + window)
        {
            self.meter = Meter::full(limit, ClockReading { time: crashed, ..clock });
        }
        if self.meter.advance(limit, clock) {
            // What is on disk was written for another kind or window.
            self.prepaid = Amount::ZERO;
        }
        self.idle_at = self.meter.idle_at(limit, now);
    }

    /// Notes `amount` as spent. When that goes past what is prepaid, `write` is given a state that
    /// prepays a new block. Returns the write that the spend depends on, while that is under way.
    pub fn pay(
        &mut self,
        limit: &Limit,
        amount: Amount,
        write: impl FnOnce(SavedMeter) -> Flush,
    ) -> Option<Flush> {
        if amount == Amount::ZERO || limit.window().is_none_or(|window| window <= SHORT_WINDOW) {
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
                // No whole call could use the fraction, but a crash would forfeit a call for it.
                block = Amount::whole(block.floor() as i64);
            }
            self.prepaid = (block - amount).at_least_zero();
            self.on_disk = true;
            self.flush = Some(write(SavedMeter { prepaid: self.prepaid, ..self.final_state() }));
        }
        self.flush.clone()
    }

    pub fn final_state(&self) -> SavedMeter {
        SavedMeter { meter: self.meter.clone(), prepaid: Amount::ZERO, idle_at: self.idle_at }
    }
}
