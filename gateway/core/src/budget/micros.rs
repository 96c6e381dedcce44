//! Durations in the form that the Redis scripts count in.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::Time;

/// A duration that is serialized as whole microseconds, up to [`Time::NEVER`]. It also serves as
/// `#[serde(with = "Micros")]` on a field of type `Duration` or `Option<Duration>`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Micros(Time);

impl Micros {
    pub(super) fn serialize<S: Serializer>(
        span: &(impl Copy + Into<Option<Duration>>),
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        (*span).into().map(Micros::from).serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>, T: From<Duration> + Default>(
        from: D,
    ) -> Result<T, D::Error> {
        let span = <Option<Micros> as Deserialize>::deserialize(from)?;
        Ok(span.map(|span| Duration::from(span).into()).unwrap_or_default())
    }
}

impl From<Duration> for Micros {
    fn from(span: Duration) -> Micros {
        Micros(Time::ZERO + span)
    }
}

impl From<Micros> for Duration {
    fn from(span: Micros) -> Duration {
        span.0 - Time::ZERO
    }
}
