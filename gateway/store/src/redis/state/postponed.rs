//! Corrections that can wait for the next one of the same charge, so that Redis runs one in place of two.
//!
//! A charge's end moves when its call is sent, and again when the reply comes. Until it has moved, the
//! charge only counts for longer than it need.

use std::collections::BTreeMap;
use std::time::Duration;

use outpace_core::budget::{Charge, Correction};
use outpace_core::model::{Kind, Time};

use super::call::RedisCall;

const LONGEST: Duration = Duration::from_secs(2);
/// How often the driver looks for those that are due.
pub const CHECK_EVERY: Duration = Duration::from_millis(100);

/// By the call's serial number and the claim's index.
#[derive(Default)]
pub struct Postponed(BTreeMap<(u64, usize), (Time, RedisCall, Correction)>);

impl Postponed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the correction to send now, if any.
    pub fn pass(
        &mut self,
        (call, index, correction): (&RedisCall, usize, &Correction),
        now: Time,
    ) -> Option<Correction> {
        if let Some((_, _, earlier)) = self.0.remove(&(call.serial, index)) {
            return Some(Correction { from: earlier.from, ..*correction });
        }
        let (from, to) = (correction.from, correction.to);
        let moved = Correction { to: Charge { end: to.end, ..from }, ..Correction::of(from) };
        let is_rate = matches!(call.request.claims[index].limit.kind, Kind::Rate { .. });
        let wait = ((to.end - now) / 2).min(LONGEST);
        let is_first = from.end >= from.at + call.request.counted_within && to.end < from.end;
        if !(call.had_room && is_rate && is_first && *correction == moved && wait > CHECK_EVERY) {
            return Some(*correction);
        }
        self.0.insert((call.serial, index), (now + wait - CHECK_EVERY, call.clone(), *correction));
        None
    }

    pub fn take_due(&mut self, now: Time) -> Vec<(RedisCall, usize, Correction)> {
        let due = self.0.extract_if(.., |_, (due, ..)| *due <= now);
        due.map(|((_, index), (_, call, correction))| (call, index, correction)).collect()
    }
}
