//! What is known of one scope's limit, and the limit that follows from it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::estimator::{Control, Estimator};
use super::pools::Pools;
use super::stated::StatedAmount;
use crate::model::{
    Amount, AmountOrigin, Auto, Kind, Limit, Method, Observe, Portion, Source, Time, TimeFormat,
};
use crate::throttle::LONGEST_WAIT;

const SECOND: Duration = Duration::from_secs(1);
/// The part of a provider's burst that an inferred bucket allows.
const BURST_USED: f64 = 0.9;

/// It is stored as JSON, so the names of its fields are part of the stored formats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    /// When it last changed, on the store's clock. Of two nodes' versions, the later one wins.
    pub at: Time,
    pub stated: StatedAmount,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pools: Option<Box<Pools>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimator: Option<Box<Estimator>>,
}

impl Learned {
    /// What a scope has not been called for this long is forgotten.
    pub const MAX_AGE: Duration = Duration::from_secs(30 * 86_400);

    pub fn is_empty(&self) -> bool {
        *self == Learned { at: self.at, ..Learned::default() }
    }
}

/// `limit` with the kind and the amount that `learned` gives it. A limit with no `auto` is unchanged.
pub fn limit_with(limit: &Limit, learned: &Learned) -> Limit {
    let mut limit = limit.clone();
    let Some(auto) = limit.auto.clone() else { return limit };
    let found = match (&auto.method, &learned.estimator) {
        (Method::Throttles, Some(estimator)) => inferred(estimator),
        (Method::Throttles, None) => None,
        _ => stated(&auto, &learned.stated),
    };
    // An open bucket would refill at once, and so forget what the first calls spent.
    let open_kind = match auto.kind {
        Kind::Bucket { per, .. } => Kind::Rate { window: per, spread: false },
        ref kind => kind.clone(),
    };
    (limit.kind, limit.capacity, limit.origin) =
        found.unwrap_or((open_kind, Amount::MAX, AmountOrigin::Open));
    limit.pace = None;
    if let (AmountOrigin::Inferred, Kind::Rate { .. }) = (limit.origin, &limit.kind) {
        limit.pace = Some(limit.capacity);
        limit.capacity = Amount::from_f64(limit.capacity.as_f64() * 100.0 + 1000.0);
    }
    if let Method::CommonHeaders = auto.method {
        limit.observe = (!limit.is_open()).then(common_count);
    }
    limit.reserves = auto.parts.reserves(limit.capacity);
    let reserved: Amount = limit.reserves.iter().map(|(_, amount)| *amount).sum();
    if reserved > limit.capacity {
        // Each gets its share of half the amount, so that the other callers are not shut out.
        for (_, reserve) in &mut limit.reserves {
            let share = Portion::Fraction(reserve.as_f64() / reserved.as_f64() / 2.0);
            *reserve = auto.parts.part(share, limit.capacity);
        }
    }
    limit
}

fn stated(auto: &Auto, stated: &StatedAmount) -> Option<(Kind, Amount, AmountOrigin)> {
    let (capacity, mut origin) = match (stated.amount, auto.ceiling) {
        (Some(amount), ceiling) if ceiling.is_none_or(|ceiling| amount < ceiling) => {
            (amount, AmountOrigin::Stated)
        }
        (_, Some(ceiling)) => (ceiling, AmountOrigin::Typed),
        (_, None) => (auto.start?, AmountOrigin::Assumed),
    };
    let is_typed = auto.ceiling.is_some();
    // A shorter window would let more through than was typed.
    let window = |declared: Duration| {
        stated.window().filter(|it| !is_typed || *it > declared).unwrap_or(declared)
    };
    let kind = match auto.kind.clone() {
        Kind::Rate { window: declared, spread } => Kind::Rate { window: window(declared), spread },
        Kind::Bucket { refill: declared, per } => {
            let assumed = if declared == Amount::ZERO { capacity } else { declared };
            let refill = stated.refill.filter(|it| !is_typed || *it < declared).unwrap_or(assumed);
            let per = window(per);
            let to_fill = per.as_secs_f64() * capacity.as_f64() / refill.as_f64();
            Kind::Bucket {
                refill: if to_fill > LONGEST_WAIT.as_secs_f64() { assumed } else { refill },
                per,
            }
        }
        kind => kind,
    };
    let is_refill_stated = origin == AmountOrigin::Assumed && stated.refill.is_some();
    if is_refill_stated || (is_typed && kind != auto.kind) {
        origin = AmountOrigin::Stated;
    }
    Some((kind, capacity, origin))
}

fn inferred(estimator: &Estimator) -> Option<(Kind, Amount, AmountOrigin)> {
    let (value, size) = (estimator.value, (estimator.burst * BURST_USED).floor());
    let (kind, amount) = match estimator.control {
        Control::None => return None,
        Control::Cap => (Kind::Concurrency, value),
        // A token starts to refill only once its call is counted, so a small bucket would lag.
        Control::Bucket if size >= 2.0 + value / 2.0 => {
            (Kind::Bucket { refill: Amount::from_f64(value), per: SECOND }, size)
        }
        Control::Pace | Control::Bucket => {
            let seconds = [1, 60]
                .into_iter()
                .find(|seconds| value * f64::from(*seconds) >= 1.0)
                .unwrap_or(3600);
            (Kind::Rate { window: SECOND * seconds, spread: true }, value * f64::from(seconds))
        }
    };
    Some((kind, Amount::from_f64(amount), AmountOrigin::Inferred))
}

/// A meter keeps the provider's count only for a limit that has `observe`. The count itself is read
/// by `common_headers`.
fn common_count() -> Observe {
    let count = Source::Header(http::HeaderName::from_static("ratelimit-remaining"));
    Observe { count, used: false, reset: None, format: TimeFormat::Seconds, when: Vec::new() }
}
