//! A limit in the form that the scripts use. It is stored in meters and notices, so its field names
//! are part of the stored format.

use std::sync::Arc;

use jiff::civil::Weekday;
use jiff::tz::TimeZone;
use outpace_core::budget::Micros;
use outpace_core::model::{Amount, Calendar, Kind, Limit, Name, Period, ReserveId, Unit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::short_window;

const NOTICES_PER_LIMIT: i64 = 100;

/// A meter in Redis keeps the spec that it was last used under. Redis hashes every byte of it several
/// times for each call, so what is unset is left out.
#[derive(Clone, Serialize, Deserialize)]
pub struct LimitSpec {
    /// The limit's identity, from a `BudgetKey`.
    pub name: Name,
    pub shape: i64,
    pub capacity: Amount,
    /// How much may be spent without a notice: 1% of the limit. Short windows, open limits
    /// and concurrency have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slack: Option<Amount>,
    kind: Name,
    pub window: Micros,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    spread: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    refill: Option<Amount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per: Option<Micros>,
    /// The period, its first day and the zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    calendar: Option<(Name, i8, Name)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    reserves: Vec<(ReserveId, Amount)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    observed: bool,
    enforce: bool,
    /// Only whole units can be spent.
    #[serde(default)]
    whole: bool,
}

/// A value that goes as its JSON. A script can then tell equal ones apart without reading them again.
pub struct Text<T>(pub T);

impl<T: Serialize> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(&self.0).map_err(serde::ser::Error::custom)?.serialize(to)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_json::from_str(&String::deserialize(from)?)
            .map(Text)
            .map_err(serde::de::Error::custom)
    }
}

impl LimitSpec {
    pub fn new(identity: &Name, limit: &Limit) -> LimitSpec {
        let (kind, bucket, calendar) = match &limit.kind {
            Kind::Rate { .. } => ("rate", None, None),
            Kind::Bucket { refill, per } => ("bucket", Some((*refill, Micros::from(*per))), None),
            Kind::Quota(calendar) => ("quota", None, Some(calendar)),
            Kind::Concurrency => ("concurrency", None, None),
        };
        let (refill, per) = bucket.unzip();
        LimitSpec {
            name: identity.clone(),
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

            observed: limit.observe.is_some(),
            enforce: limit.enforce,
            whole: limit.unit == Unit::Requests,
        }
    }

    /// `own` with the kind and amounts of this spec. `None` if this node cannot reproduce the kind,
    /// as with a time zone that it does not know.
    pub fn applied_to(&self, own: &Limit) -> Option<Arc<Limit>> {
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

/// See [`LimitSpec::slack`].
pub fn slack(limit: &Limit) -> Option<Amount> {
    let slack = Amount::from_micros(limit.capacity.micros() / NOTICES_PER_LIMIT);
    let whole = Amount::whole(slack.floor() as i64);
    let slack = if limit.unit == Unit::Requests { whole } else { slack };
    (short_window(limit).is_none() && !limit.is_open() && limit.kind != Kind::Concurrency)
        .then_some(slack)
}
