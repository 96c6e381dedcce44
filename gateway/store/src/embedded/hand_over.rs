//! Giving the store to another process while calls are still in flight.
//!
//! The old process writes an exact copy of its meters, and admits no more calls. What its calls
//! change after that goes to the new process, one [`LateChange`] at a time.

use std::path::Path;

use outpace_core::budget::{Charge, Correction, Resource};
use outpace_core::model::{Amount, BudgetKey, Claim, Kind, Scope, Time};

use super::Embedded;
use super::disk::Disk;
use super::late_change::{LateChange, LateCorrection};
use super::live_meter::LiveMeter;
use crate::{Store, StoreEvent, StoreResult};

impl Embedded {
    /// Whether this release could open the store in `folder`, which another process may be using.
    pub fn check(folder: &Path) -> StoreResult<()> {
        Disk::check(folder)
    }

    pub fn is_in_use(folder: &Path) -> bool {
        Disk::is_locked(folder)
    }

    /// Closes the store and unlocks its folder. From now on it admits no call, and `successor` gets
    /// every change.
    pub async fn hand_over(
        &self,
        successor: impl Fn(LateChange) + Send + Sync + 'static,
    ) -> StoreResult<()> {
        self.successor.get_or_init(|| Box::new(successor));
        let closed = self.close().await;
        self.disk.iter().for_each(|disk| disk.unlock());
        closed
    }

    /// Takes a change from the process that handed the store over.
    pub fn apply(&self, change: LateChange) {
        match change {
            LateChange::Correction(late) => self.correct(*late),
            LateChange::Pause(key, update) => {
                self.partition(&key.partition).update_pause(&key.scope, &update);
                self.notify(StoreEvent::PauseChanged(key));
            }
            LateChange::Learned(key, learned) => {
                let is_news = self.learner(&key, usize::MAX).lock().replace((*learned).clone());
                if is_news {
                    self.save_learned(&key, *learned, usize::MAX);
                    self.notify_freed(key);
                }
            }
            LateChange::Incident(incident) => self.record(*incident),
        }
    }

    /// The process that handed the store over has ended, so its calls hold no slots any more.
    pub fn release_inherited_slots(&self) {
        let inherited = std::mem::take(&mut *self.inherited_slots.lock());
        for (key, (limit, meter)) in inherited {
            for (end, reserve_id, reserved) in meter.spend(self.clock.now()) {
                let (shape, cost) = (Some(limit.shape()), Amount::ZERO);
                let from =
                    Charge { at: Time::ZERO, end, reserved, shared: cost, in_flight_until: None };
                let correction = Correction { to: from.reduced_to(cost), ..Correction::of(from) };
                self.correct(LateCorrection {
                    key: key.clone(),
                    shape,
                    cost,
                    reserve_id,
                    correction,
                });
            }
        }
    }

    fn correct(&self, late: LateCorrection) {
        let (key, correction) = (late.key.clone(), late.correction);
        let Some(current) = self.limits.read().of(&key) else { return };
        let partition = self.partition(&key.partition);
        let live = partition.table(&key.limit).insert(key.scope.clone(), LiveMeter::default());
        let mut live = live.lock();
        let (limit, clock) = (live.limit.get_or_insert(current).clone(), self.clock.read());
        let claim = Claim {
            cost: late.cost,
            reserve_id: late.reserve_id,
            ..Claim::new(key.clone(), limit.clone())
        };
        let (has_same_shape, debt) =
            (late.shape == Some(limit.shape()), correction.debt.unwrap_or_default().0);
        if has_same_shape && let Some((_, slots)) = self.inherited_slots.lock().get_mut(&key) {
            slots.revise(&claim, &limit, &correction, clock);
        }
        if let Some(successor) = self.successor.get() {
            return successor(LateChange::Correction(Box::new(late)));
        }
        if has_same_shape {
            live.meter.revise(&claim, &limit, &correction, clock);
        } else if limit.kind != Kind::Concurrency {
            // The charge cannot be found under another shape, so a refund would come out of the spend
            // of other calls. Only the debt is taken.
            live.meter.advance(&limit, clock);
            live.meter.charge(&claim, debt, limit.end_of(clock), clock.time);
        }
        partition.save((&claim, &key.scope, &limit), &mut live, debt, clock.time);
        drop(live);
        self.notify_freed(key);
    }

    fn notify_freed(&self, key: BudgetKey) {
        // The calls that wait for an overflow budget each know it under their own scope.
        let freed = (key.scope != Scope::OVERFLOW).then_some(Resource::Limit(key.limit, key.scope));
        self.notify(StoreEvent::Freed(key.partition, freed));
    }

    fn notify(&self, event: StoreEvent) {
        if let Some(listener) = self.listener.get() {
            listener(event);
        }
    }
}
