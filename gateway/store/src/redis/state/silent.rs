//! Leaves the nodes that have fallen silent their shares of each short window.
//!
//! A node that is cut off from Redis spends its share, and the others cannot tell it from one that has
//! died. So they spend less from [`SILENT_AFTER`] past its last heartbeat. It counts every short window as
//! full until then, and so the two never add up to more than the limit.

use std::collections::HashMap;
use std::time::Duration;

use outpace_core::model::{Amount, Claim, Kind, Limit, Name, Time, Unit};

use crate::redis::wire::Member;
use crate::short_window;

/// Heartbeats are a second apart, and a node hears of another's only with its own next one.
pub const SILENT_AFTER: Duration = Duration::from_millis(2500);

/// The other nodes that would spend a share without Redis.
#[derive(Default)]
pub struct Sharers(HashMap<Name, Sharer>);

struct Sharer {
    /// Its share is one part in this many.
    parts: u32,
    silent_at: Time,
    held_until: Time,
    /// Redis may have lost its heartbeat in a failure, so its absence does not show that it has stopped.
    is_missing: bool,
}

impl Sharers {
    /// With `after_failure`, those that are not among `others` keep their shares too.
    pub fn update(&mut self, others: &[Member], after_failure: bool, now: Time) {
        self.0.retain(|_, sharer| {
            sharer.is_missing |= after_failure;
            sharer.is_missing && now < sharer.held_until
        });
        for Member { node, seen, share, .. } in others {
            let Some(share) = share else { continue };
            let (silent_at, held_until) =
                (*seen + SILENT_AFTER, *seen + Duration::from(share.held_for));
            self.0.insert(
                node.clone(),
                Sharer { parts: share.parts.max(1), silent_at, held_until, is_missing: false },
            );
        }
    }

    pub fn count_silent(&self, now: Time) -> usize {
        self.silent(now).count()
    }

    /// Into how many parts each limit must be divided for `nodes` to have one each, beside the silent nodes.
    /// Those may have divided it among fewer nodes than there are now.
    pub fn parts_for<'a>(&self, nodes: impl Iterator<Item = &'a Name>, now: Time) -> u32 {
        let is_silent = |node: &&Name| self.0.get(*node).is_some_and(|it| it.is_silent(now));
        let heard = nodes.filter(|node| !is_silent(node)).count() + 1;
        let left = 1.0 - self.silent(now).map(|parts| 1.0 / f64::from(parts)).sum::<f64>();
        (heard as f64 / left.max(1e-3) - 1e-6).ceil() as u32
    }

    /// The claim under what the silent nodes leave of its limit. `None` if that is all of it.
    pub fn reduce(&self, claim: &Claim, now: Time) -> Option<Claim> {
        let whole = &*claim.limit;
        short_window(whole).filter(|_| whole.enforce)?;
        let theirs: Amount = self.silent(now).map(|parts| usable_part(whole, parts)).sum();
        if theirs == Amount::ZERO {
            return None;
        }
        let capacity = (whole.capacity - theirs).max(Amount::LEAST);
        let ratio = capacity.as_f64() / whole.capacity.as_f64();
        let scale = |amount: Amount| Amount::from_micros((amount.micros() as f64 * ratio) as i64);
        let mut limit = Limit { capacity, pace: whole.pace.map(scale), ..whole.clone() };
        limit.reserves.iter_mut().for_each(|(_, reserve)| *reserve = scale(*reserve));
        if let Kind::Bucket { refill, .. } = &mut limit.kind {
            *refill = scale(*refill).max(Amount::LEAST);
        }
        Some(Claim { limit: limit.into(), headroom: scale(claim.headroom), ..claim.clone() })
    }

    /// The `parts` of each silent node.
    fn silent(&self, now: Time) -> impl Iterator<Item = u32> {
        self.0.values().filter(move |it| it.is_silent(now)).map(|it| it.parts)
    }
}

impl Sharer {
    fn is_silent(&self, now: Time) -> bool {
        (self.silent_at..self.held_until).contains(&now)
    }
}

/// A node cannot send a fraction of a request.
fn usable_part(limit: &Limit, parts: u32) -> Amount {
    let part = Amount::from_micros(limit.capacity.micros() / i64::from(parts));
    match limit.kind {
        _ if limit.unit != Unit::Requests => part,
        Kind::Bucket { .. } if part >= Amount::ONE => part,
        _ => Amount::whole(part.floor() as i64),
    }
}
