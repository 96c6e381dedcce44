//! A limit, once it is checked.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Amount, Calendar, ClockReading, Name, Observe, Time};

/// A limit as it applies to one scope. An override or a named account's plan is another `Limit`
/// of the same name.
#[derive(Clone, Debug)]
pub struct Limit {
    pub name: Name,
    pub kind: Kind,
    pub capacity: Amount,
    pub unit: Unit,
    /// Parts of `capacity` that one caller alone may spend. Together at most `capacity`.
    pub reserves: Vec<(ReserveId, Amount)>,
    pub observe: Option<Observe>,
    /// If false, the limit counts and reports, but stops nothing.
    pub enforce: bool,
    /// The operator chose this amount; it is not one of the provider's limits.
    pub own_budget: bool,
    /// A 304 costs nothing.
    pub free_not_modified: bool,
    /// A call that the provider throttled costs nothing.
    pub free_throttled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Rate { window: Duration, spread: bool },
    Bucket { refill: Amount, per: Duration },
    Quota(Calendar),
    Concurrency,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unit {
    Requests,
    /// Time spent upstream.
    Seconds,
    Named(Name),
}

/// Whose part of a limit an amount was taken from: the shared part, or one caller's reserve.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ReserveId(pub u32);

impl Limit {
    /// The [`Limit::shape`] of every bucket.
    pub const BUCKET_SHAPE: i64 = -1;

    /// An enforced limit on requests, with nothing else set.
    pub fn new(name: &str, kind: Kind, capacity: Amount) -> Limit {
        Limit {
            name: name.into(),
            kind,
            capacity,
            unit: Unit::Requests,
            reserves: Vec::new(),
            observe: None,
            enforce: true,
            own_budget: false,
            free_not_modified: false,
            free_throttled: false,
        }
    }

    /// When a spent unit stops counting against the limit, if the provider has counted it by
    /// `counted`.
    pub fn end_of(&self, counted: ClockReading) -> Time {
        match &self.kind {
            Kind::Rate { window, .. } => counted.time + *window,
            Kind::Bucket { .. } => counted.time,
            Kind::Quota(calendar) => calendar.end_of(counted),
            Kind::Concurrency => Time::NEVER,
        }
    }

    /// A number for the limit's kind and its window or calendar. Spend that was counted under one
    /// shape expires at the wrong time under another. The number is stored with spend, so it must
    /// stay the same in every release.
    pub fn shape(&self) -> i64 {
        match &self.kind {
            Kind::Rate { window, .. } => window.as_micros() as i64,
            Kind::Bucket { .. } => Limit::BUCKET_SHAPE,
            Kind::Concurrency => -2,
            Kind::Quota(calendar) => -3 - i64::from(calendar.fingerprint()),
        }
    }

    /// How long the whole capacity takes to come back.
    pub fn window(&self) -> Option<Duration> {
        match &self.kind {
            Kind::Rate { window, .. } => Some(*window),
            Kind::Bucket { refill, per } => {
                let seconds = per.as_secs_f64() * self.capacity.as_f64() / refill.as_f64();
                Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
            }
            Kind::Quota(calendar) => Some(calendar.period.usual_length()),
            Kind::Concurrency => None,
        }
    }

    pub fn reserve_of(&self, reserve_id: ReserveId) -> Amount {
        let reserve = self.reserves.iter().find(|(owner, _)| *owner == reserve_id);
        reserve.map_or(Amount::ZERO, |(_, amount)| *amount)
    }

    /// The part of `capacity` that is nobody's reserve.
    pub fn shared(&self) -> Amount {
        self.capacity - self.reserves.iter().map(|(_, amount)| *amount).sum()
    }
}

impl Unit {
    pub fn name(&self) -> &str {
        match self {
            Unit::Requests => "requests",
            Unit::Seconds => "seconds",
            Unit::Named(name) => name,
        }
    }
}

impl ReserveId {
    pub const SHARED: ReserveId = ReserveId(0);

    /// The id of `caller`'s reserve. It is stored with spend, so a name must have the same id in
    /// every release.
    pub fn of(caller: &str) -> ReserveId {
        let digest = ring::digest::digest(&ring::digest::SHA256, caller.as_bytes());
        let prefix = digest.as_ref().first_chunk().copied().unwrap_or_default();
        ReserveId(u32::from_be_bytes(prefix).max(1))
    }
}
