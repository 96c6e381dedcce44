//! Checks a limit's `observe`: where replies state its count, and where they state its amount.

use std::time::Duration;

use super::common::each;
use super::source::source;
use super::throttle::condition;
use crate::model::{AmountSources, Kind, Observe, Source, TimeFormat};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw::{self, Either, Number, Span};

/// `None` if replies state no count.
pub fn count(raw: &raw::Observe, kind: &Kind) -> Checked<Option<Observe>> {
    let (key, written) = match (&raw.remaining, &raw.used) {
        (Some(remaining), None) => ("remaining", remaining),
        (None, Some(used)) => ("used", used),
        (None, None) if states_amounts(raw) => {
            ensure(raw.reset.is_none(), "it needs `remaining` or `used`").at("reset")?;
            return ensure(raw.format.is_none(), "it needs `reset`").at("format").map(|()| None);
        }
        _ => return Err(Mistake::new("it needs either `remaining` or `used`")),
    };
    ensure(
        *kind != Kind::Concurrency,
        "concurrency counts calls in flight, so this does not apply; remove it",
    )?;
    ensure(raw.reset.is_some() || raw.format.is_none(), "it needs `reset`").at("format")?;
    // With `pool`, the count of every pool is followed.
    let when = if raw.pool.is_some() { &[] } else { &raw.when[..] };
    Ok(Some(Observe {
        count: plain(written).at(key)?,
        used: raw.used.is_some(),
        reset: raw.reset.as_ref().map(plain).transpose().at("reset")?,
        format: raw.format.unwrap_or_default(),
        when: each(when, condition).at("when")?,
    }))
}

pub fn states_amounts(raw: &raw::Observe) -> bool {
    raw.part_of.is_some()
        || raw.limit.is_some()
        || raw.window.is_some()
        || raw.refill.is_some()
        || raw.pool.is_some()
}

pub fn amounts(raw: &raw::Observe, kind: &Kind) -> Checked<AmountSources> {
    let is_bucket = matches!(kind, Kind::Bucket { .. });
    let has_window = is_bucket || matches!(kind, Kind::Rate { .. });
    ensure(
        has_window || raw.window.is_none(),
        "only a rate or a bucket has one; remove this setting",
    )
    .at("window")?;
    ensure(is_bucket || raw.refill.is_none(), "only a bucket has one; remove this setting")
        .at("refill")?;
    let window = raw.window.as_ref().map(|written| match written {
        Either::Short(header) => Ok((Source::Header(header.0.clone()), TimeFormat::Seconds)),
        Either::Long(written) => {
            use TimeFormat::{Duration, Milliseconds, Minutes, Seconds};
            let format = written.format.unwrap_or_default();
            let is_span = matches!(format, Seconds | Milliseconds | Minutes | Duration);
            ensure(is_span, "a window is in seconds, milliseconds, minutes or a duration")
                .at("format")?;
            Ok((source(written.location())?, format))
        }
    });
    let refill = raw.refill.as_ref().map(|written| match written {
        Either::Short(header) => Ok((Source::Header(header.0.clone()), 1.0)),
        Either::Long(written) => {
            let weight = Number::or(&written.weight, 1.0);
            ensure(weight > 0.0, "it must be more than 0").at("weight")?;
            Ok((source(written.location())?, weight))
        }
    });
    Ok(AmountSources {
        amount: raw.limit.as_ref().map(plain).transpose().at("limit")?,
        window: window.transpose().at("window")?,
        part_of: part_of(raw, kind).at("part_of")?,
        refill: refill.transpose().at("refill")?,
        pool: raw.pool.as_ref().map(plain).transpose().at("pool")?,
        when: each(&raw.when, condition).at("when")?,
    })
}

fn part_of(raw: &raw::Observe, kind: &Kind) -> Checked<Option<Duration>> {
    let Some(Span(period)) = raw.part_of else { return Ok(None) };
    let Kind::Rate { window, .. } = kind else {
        return Err(Mistake::new("only a rate can be a part of a longer one; remove this setting"));
    };
    ensure(period > *window, "it must be longer than `per`")?;
    ensure(raw.limit.is_some(), "it needs `limit`")?;
    ensure(
        raw.remaining.is_none() && raw.used.is_none() && raw.pool.is_none(),
        "a count or a pool is about the longer period; observe it in a limit with that `per`",
    )?;
    Ok(Some(period))
}

fn plain(written: &Either<raw::Header, raw::Source>) -> Checked<Source> {
    match written {
        Either::Short(header) => Ok(Source::Header(header.0.clone())),
        Either::Long(written) => source(written.location()),
    }
}
