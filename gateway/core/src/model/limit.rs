//! A limit, once it is checked.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::{
    Amount, AmountOrigin, AmountSources, Auto, ClockReading, JsonPath, Kind, Method, Name, Observe,
    ReserveId, Time,
};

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
    /// It would be enforced, but for `mode: watch`.
    pub is_watched: bool,
    /// The operator chose this amount; it is not one of the provider's limits.
    pub own_budget: bool,
    /// A reply with one of these statuses costs nothing.
    pub free_statuses: Vec<RangeInclusive<u16>>,
    /// It caps what providers bill, so no call may pass it unpriced or on a part of its estimate.
    pub is_money_cap: bool,
    /// A call that the provider throttled costs nothing.
    pub free_throttled: bool,
    pub origin: AmountOrigin,
    /// Set if the provider has a say in the amount. The policy's limit then holds what applies
    /// while nothing is known, and `learn` makes a copy for each scope that has learned more.
    pub auto: Option<Arc<Auto>>,
    /// For a spread rate that only spaces calls: how many go in a window. Its `capacity` is then
    /// too high to stop any.
    pub pace: Option<Amount>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unit {
    Requests,
    /// Time spent upstream.
    Seconds,
    Named(Name),
}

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
            is_watched: false,
            own_budget: false,
            free_statuses: Vec::new(),
            is_money_cap: false,
            free_throttled: false,
            origin: AmountOrigin::Typed,
            auto: None,
            pace: None,
        }
    }

    /// What the limit allows in a window, as people are told it.
    pub fn amount(&self) -> Amount {
        self.pace.unwrap_or(self.capacity)
    }

    /// What is left of [`Limit::amount`], given what is left of the capacity.
    pub fn amount_left(&self, remaining: Amount) -> Amount {
        (remaining - (self.capacity - self.amount())).at_least_zero().min(self.amount())
    }

    /// Whether no amount is known. The limit counts, but its capacity is too high to stop a call.
    pub fn is_open(&self) -> bool {
        self.origin == AmountOrigin::Open
    }

    /// Whether `learn` added this limit and has found nothing for it, so that it is not worth showing.
    pub fn is_added_and_open(&self) -> bool {
        self.is_open() && self.amount_sources().is_none()
    }

    pub fn amount_sources(&self) -> Option<&AmountSources> {
        match &self.auto.as_ref()?.method {
            Method::Sources(sources) => Some(sources),
            Method::CommonHeaders | Method::Throttles => None,
        }
    }

    /// Whether replies may name the pool that a call fell in.
    pub fn learns_pools(&self) -> bool {
        self.auto.as_ref().is_some_and(|auto| match &auto.method {
            Method::Sources(sources) => sources.pool.is_some(),
            Method::CommonHeaders => true,
            Method::Throttles => false,
        })
    }

    /// The fields of a reply's body that state the limit's count or its amount.
    pub fn json_paths(&self) -> impl Iterator<Item = &JsonPath> {
        let amounts = self.amount_sources().into_iter().flat_map(AmountSources::json_paths);
        self.observe.iter().flat_map(Observe::json_paths).chain(amounts)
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

    pub fn refunds(&self, status: u16) -> bool {
        self.free_statuses.iter().any(|range| range.contains(&status))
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
    /// `limiter_tokens` is what a provider's limiter charges for a call that uses `tokens`. Given the
    /// first name, this returns the second.
    pub fn used_for(name: &str) -> Option<&str> {
        name.strip_prefix("limiter_")
    }

    /// The names under which a demand file or an access log may give a cost in this unit, best first.
    pub fn cost_names(&self) -> impl Iterator<Item = &str> {
        [self.name()].into_iter().chain(Unit::used_for(self.name()))
    }

    pub fn name(&self) -> &str {
        match self {
            Unit::Requests => "requests",
            Unit::Seconds => "seconds",
            Unit::Named(name) => name,
        }
    }
}
