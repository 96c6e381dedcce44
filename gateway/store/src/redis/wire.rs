//! What a node and the scripts tell each other, as MessagePack, which keeps large numbers exact.

use std::sync::Arc;
use std::time::Duration;

use jiff::civil::Weekday;
use jiff::tz::TimeZone;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{SHORT_WINDOW, StoreError};
use outpace_core::budget::{self, Availability, Charge, PauseReason, PauseState, Recovery};
use outpace_core::model::{
    self, Amount, Calendar, Kind, Limit, Name, Partition, Period, ReserveId, Scope, Time, Unit,
};

const NOTICES_PER_LIMIT: i64 = 100;

/// Comes before the steps of a run.
#[derive(Serialize)]
pub struct Batch<'a> {
    pub node: &'a str,
    pub provider: &'a Partition,
    pub channel: &'a str,
    /// Steps that arrive after this are not run.
    pub expires: Time,
    pub lease: Span,
    /// The key of the nodes' reports. If this node's is gone, so is other data, and no step is run.
    pub roster: Option<&'a str>,
    /// In place of the store's clock.
    pub now: Option<Time>,
}

#[derive(Serialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step<'a> {
    /// Gives a [`Judgement`].
    Take {
        claims: SmallVec<[Claim<'a>; 2]>,
        gates: &'a [Scope],
        gap: Option<Span>,
        reach: Span,
        max_scopes: usize,
        /// Names the call. Without it nothing is spent.
        lease: Option<&'a str>,
        /// How long the call will wait, if it is waiting.
        patience: Option<Span>,
    },
    Revise {
        claim: Claim<'a>,
        change: Correction,
        lease: &'a str,
    },
    Renew {
        claim: Claim<'a>,
        hold: Charge,
        lease: &'a str,
    },
    /// Gives the [`PauseState`].
    Order {
        scope: &'a Scope,
        order: PauseUpdate<'a>,
    },
    /// Adds spend that the store has not seen. With `known_at` the entries are the whole meter as
    /// of that notice, and count only as far as the store has lost them.
    WriteBack {
        limit: &'a Terms,
        scope: &'a Scope,
        entries: Vec<(Time, ReserveId, Amount)>,
        known_at: Option<Time>,
        /// A step that is sent again under the same number is not applied again.
        round: Option<u64>,
    },
    /// Each of the rest gives a [`Page`].
    Notices {
        cursor: String,
    },
    Gates {
        cursor: String,
    },
    Meters {
        limit: &'a str,
        only: Option<&'a [Scope]>,
        cursor: String,
    },
}

/// Microseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span(Time);

/// What the scripts know of a limit. A meter keeps the terms that it was last used under.
#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub name: Name,
    pub shape: i64,
    pub capacity: Amount,
    /// How much may be spent without a notice. Short windows have no notices.
    pub slack: Option<Amount>,
    kind: Name,
    window: Span,
    spread: bool,
    refill: Option<Amount>,
    per: Option<Span>,
    /// The period, its first day and the zone.
    calendar: Option<(Name, i8, Name)>,
    reserves: Vec<(ReserveId, Amount)>,
    shared: Amount,
    observed: bool,
    enforce: bool,
}

#[derive(Serialize)]
pub struct Claim<'a> {
    limit: Terms,
    scope: &'a Scope,
    listed: bool,
    cost: Amount,
    lane: ReserveId,
    headroom: Amount,
    gap: Span,
    /// A quota's boundaries, as far as the take can need them.
    pub boundaries: SmallVec<[Time; 2]>,
    /// Another node has another kind or window for this limit, so the meter keeps the one it has.
    pub keep_shape: bool,
}

#[derive(Serialize)]
pub struct Correction {
    from: Charge,
    to: Charge,
    debt: Option<(Amount, Time)>,
    observation: Option<Observation>,
}

#[derive(Serialize)]
struct Observation {
    remaining: Amount,
    lasts: Span,
    resets_at: Time,
    dated: Time,
    admitted: Time,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum PauseUpdate<'a> {
    Throttle {
        wait: Span,
        first: Span,
        max: Span,
        exhausted: bool,
        hold: bool,
        jitter: f64,
        pass: Option<Recovery>,
    },
    Retract,
    Answered {
        pass: Recovery,
        ramp: Span,
    },
    Lost {
        pass: Recovery,
    },
    Pause {
        span: Option<Span>,
        reason: &'a str,
    },
    Resume {
        force: bool,
    },
    Merge {
        gate: &'a PauseState,
    },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Judgement {
    pub granted: Option<Time>,
    pub holds: SmallVec<[Charge; 2]>,
    /// Where each claim was counted: its own scope, or the overflow.
    pub scopes: SmallVec<[Scope; 2]>,
    pub passes: Vec<(usize, Recovery)>,
    /// Nothing was judged, since the claim at this place must be made under these terms.
    pub in_force: Option<(usize, Terms)>,
    standings: Vec<LimitStatus>,
    stops: Vec<(usize, PauseBlock)>,
}

#[derive(Deserialize)]
struct LimitStatus {
    remaining: Amount,
    reset: Span,
    wait: Option<Wait>,
}

#[derive(Deserialize)]
struct PauseBlock {
    why: PauseReason,
    wait: Wait,
}

#[derive(Clone, Copy, Deserialize)]
struct Wait {
    known: bool,
    span: Option<Span>,
}

#[derive(Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// `0` after the last page.
    pub next: String,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // It fails only on a failed write, and a `Vec` takes every write.
    rmp_serde::to_vec_named(value).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| StoreError(format!("the store's reply cannot be read: {error}")))
}

/// See [`Terms::slack`].
pub fn slack(limit: &Limit) -> Option<Amount> {
    let slack = Amount::from_micros(limit.capacity.micros() / NOTICES_PER_LIMIT);
    let whole = Amount::whole(slack.floor() as i64);
    let is_long = limit.window().is_none_or(|window| window > SHORT_WINDOW);
    is_long.then_some(if limit.unit == Unit::Requests { whole } else { slack })
}

impl From<Duration> for Span {
    fn from(span: Duration) -> Span {
        Span(Time::ZERO + span)
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Duration {
        span.0 - Time::ZERO
    }
}

impl Terms {
    pub fn of(limit: &Limit) -> Terms {
        let (kind, bucket, calendar) = match &limit.kind {
            Kind::Rate { .. } => ("rate", None, None),
            Kind::Bucket { refill, per } => ("bucket", Some((*refill, Span::from(*per))), None),
            Kind::Quota(calendar) => ("quota", None, Some(calendar)),
            Kind::Concurrency => ("concurrency", None, None),
        };
        let (refill, per) = bucket.unzip();
        Terms {
            name: limit.name.clone(),
            shape: limit.shape(),
            capacity: limit.capacity,
            slack: slack(limit),
            kind: kind.into(),
            window: limit.window().unwrap_or_default().into(),
            spread: matches!(limit.kind, Kind::Rate { spread: true, .. }),
            refill,
            per,
            calendar: calendar.map(|Calendar { period, zone }| {
                (period.name().into(), period.start(), zone.iana_name().unwrap_or("UTC").into())
            }),
            reserves: limit.reserves.clone(),
            shared: limit.shared(),
            observed: limit.observe.is_some(),
            enforce: limit.enforce,
        }
    }

    pub fn window(&self) -> Duration {
        self.window.into()
    }

    /// `own` with the kind and amounts of these terms.
    pub fn laid_over(&self, own: &Limit) -> Option<Arc<Limit>> {
        let kind = match self.kind.as_str() {
            "rate" => Kind::Rate { window: self.window.into(), spread: self.spread },
            "bucket" => Kind::Bucket { refill: self.refill?, per: self.per?.into() },
            "quota" => Kind::Quota(self.calendar()?),
            _ => Kind::Concurrency,
        };
        let (capacity, reserves) = (self.capacity, self.reserves.clone());
        let limit = Limit { kind, capacity, reserves, ..own.clone() };
        (limit.shape() == self.shape).then(|| Arc::new(limit))
    }

    fn calendar(&self) -> Option<Calendar> {
        let (name, start, zone) = self.calendar.as_ref()?;
        let period = match name.as_str() {
            "minute" => Period::Minute,
            "hour" => Period::Hour,
            "day" => Period::Day,
            "week" => Period::Week(Weekday::from_monday_one_offset(*start).ok()?),
            _ => Period::Month(*start),
        };
        Some(Calendar { period, zone: TimeZone::get(zone).ok()? })
    }
}

impl<'a> Claim<'a> {
    pub fn new(claim: &model::Claim, scope: &'a Scope) -> Claim<'a> {
        Claim {
            limit: Terms::of(&claim.limit),
            scope,
            listed: claim.listed,
            cost: claim.cost,
            lane: claim.reserve_id,
            headroom: claim.headroom,
            gap: claim.steady_gap().unwrap_or_default().into(),
            boundaries: SmallVec::new(),
            keep_shape: false,
        }
    }
}

impl From<&budget::Correction> for Correction {
    fn from(change: &budget::Correction) -> Correction {
        let observation = change.observation.map(|seen| Observation {
            remaining: seen.remaining,
            lasts: seen.lasts.into(),
            resets_at: seen.resets_at,
            dated: seen.dated,
            admitted: seen.admitted,
        });
        Correction { from: change.from, to: change.to, debt: change.debt, observation }
    }
}

impl<'a> From<&'a budget::PauseUpdate> for PauseUpdate<'a> {
    fn from(order: &'a budget::PauseUpdate) -> PauseUpdate<'a> {
        use budget::PauseUpdate as From;
        match *order {
            From::Throttle(throttle, pass) => PauseUpdate::Throttle {
                wait: throttle.wait.into(),
                first: throttle.backoff.first.into(),
                max: throttle.backoff.max.into(),
                exhausted: throttle.exhausted,
                hold: throttle.hold,
                jitter: throttle.jitter,
                pass,
            },
            From::Retract => PauseUpdate::Retract,
            From::Answered { pass, ramp } => PauseUpdate::Answered { pass, ramp: ramp.into() },
            From::Lost(pass) => PauseUpdate::Lost { pass },
            From::Pause { span, ref reason } => {
                PauseUpdate::Pause { span: span.map(Span::from), reason }
            }
            From::Resume { force } => PauseUpdate::Resume { force },
        }
    }
}

impl Judgement {
    pub fn availability(&self) -> Availability {
        let standings = self.standings.iter().map(|standing| budget::LimitStatus {
            remaining: standing.remaining,
            reset: standing.reset.into(),
            wait: standing.wait.map(Into::into),
        });
        let stop = |stop: &PauseBlock| budget::PauseBlock { why: stop.why, wait: stop.wait.into() };
        let stops = self.stops.iter().map(|(at, shut)| (*at, stop(shut)));
        Availability { limits: standings.collect(), pauses: stops.collect() }
    }
}

impl From<Wait> for budget::Wait {
    fn from(wait: Wait) -> budget::Wait {
        match wait.span.map(Duration::from) {
            Some(span) if wait.known => budget::Wait::AtLeast(span),
            span => budget::Wait::Unknown(span),
        }
    }
}
