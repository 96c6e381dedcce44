//! Reads the waits, times and counts that a reply states.

use std::borrow::Cow;
use std::time::Duration;

use http::HeaderMap;
use http::header::DATE;
use jiff::{SignedDuration, Timestamp};

use crate::model::{Amount, Observe, Reply, Source, Time, TimeFormat};

/// A stated wait longer than this is taken to be a mistake.
pub const LONGEST_WAIT: Duration = Duration::from_secs(366 * 86_400);

/// A span or a point in time, as a reply states it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stated {
    For(Duration),
    Until(Time),
}

/// A provider's own count of a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StatedCount {
    pub remaining: Amount,
    /// The time until the count resets.
    pub lasts: Option<Duration>,
    /// The reset, if it was stated as a point in time.
    pub resets_at: Option<Time>,
    /// The reply's `Date`.
    pub dated: Option<Time>,
}

impl Stated {
    pub fn read(text: &str, format: TimeFormat) -> Option<Stated> {
        let span = |per_second: f64| {
            let seconds = Source::parse_number(text)? / per_second;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        };
        Some(match format {
            TimeFormat::Seconds => Stated::For(span(1.0)?),
            TimeFormat::Milliseconds => Stated::For(span(1e3)?),
            TimeFormat::Minutes => Stated::For(span(1.0 / 60.0)?),
            TimeFormat::Epoch => Stated::Until(Time::ZERO + span(1.0)?),
            TimeFormat::EpochMilliseconds => Stated::Until(Time::ZERO + span(1e3)?),
            TimeFormat::Rfc3339 => Stated::Until(text.parse::<Timestamp>().ok()?.into()),
            TimeFormat::HttpDate => Stated::Until(http_date(text)?),
            TimeFormat::Duration => {
                Stated::For(text.parse::<SignedDuration>().ok()?.try_into().ok()?)
            }
        })
    }

    /// `sent` is when the reply was sent, by the provider's clock, so that a difference between its
    /// clock and ours does not change the wait.
    pub fn wait(self, sent: Time) -> Duration {
        match self {
            Stated::For(wait) => wait,
            Stated::Until(time) => time - sent,
        }
    }
}

/// The latest time that `reply` has at `source`, leaving out any beyond [`LONGEST_WAIT`].
pub fn stated_time(
    source: &Source,
    format: TimeFormat,
    reply: Reply<'_>,
    sent: Time,
) -> Option<Stated> {
    let has_commas = matches!(format, TimeFormat::HttpDate | TimeFormat::Rfc3339);
    let read =
        |text: &str| Stated::read(if has_commas { text } else { source.numeral(text) }, format);
    let times = source.texts(reply).into_iter().filter_map(|text| read(&text));
    times.filter(|time| time.wait(sent) <= LONGEST_WAIT).max_by_key(|time| time.wait(sent))
}

pub fn date_of(headers: &HeaderMap) -> Option<Time> {
    http_date(headers.get(DATE)?.to_str().ok()?)
}

fn http_date(text: &str) -> Option<Time> {
    // The grammar allows a leap second, which the parser does not.
    let leap = Duration::from_secs(text.contains(":60 ").into());
    Some(Time::from(httpdate::parse_http_date(&text.replace(":60 ", ":59 ")).ok()?) + leap)
}

/// The count that `reply` states for a limit of this `capacity`. Of several, the lowest is used.
pub fn read_provider_count(
    observe: &Observe,
    capacity: Amount,
    reply: Reply<'_>,
    now: Time,
) -> Option<StatedCount> {
    if !observe.when.iter().all(|condition| condition.holds(reply)) {
        return None;
    }
    let read = |text: Cow<'_, str>| match observe.used {
        true => left_after(observe.count.numeral(&text), capacity),
        false => Source::parse_number(observe.count.numeral(&text)),
    };
    let remaining = observe.count.texts(reply).into_iter().filter_map(read).map(Amount::from_f64);
    let remaining = remaining.min()?;
    let dated = date_of(reply.headers);
    let sent = dated.unwrap_or(now);
    let reset =
        observe.reset.as_ref().and_then(|from| stated_time(from, observe.format, reply, sent));
    let resets_at = match reset {
        Some(Stated::Until(time)) => Some(time),
        _ => None,
    };
    Some(StatedCount { remaining, lasts: reset.map(|reset| reset.wait(sent)), resets_at, dated })
}

/// What remains, given a usage of `32`, `32/40` or `17/250(app)`. A stated total replaces
/// `capacity`.
fn left_after(used: &str, capacity: Amount) -> Option<f64> {
    let Some((used, total)) = used.split_once('/') else {
        return Some(capacity.as_f64() - Source::parse_number(used)?);
    };
    Some(Source::parse_number(total.split('(').next()?)? - Source::parse_number(used)?)
}

/// The text of the total in a usage such as `32/40`.
pub fn stated_total<'a>(observe: &Observe, reply: Reply<'a>) -> Option<Cow<'a, str>> {
    let texts = observe.used.then(|| observe.count.texts(reply))?;
    let total = texts.iter().find_map(|text| observe.count.numeral(text).split_once('/'))?.1;
    Some(total.split('(').next()?.to_owned().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_gives_its_wait() {
        let sent = Time::from_micros(1_799_146_710_000_000);
        for (text, format, millis) in [
            ("64.57", TimeFormat::Seconds, 64_570),
            ("1500", TimeFormat::Milliseconds, 1_500),
            ("19", TimeFormat::Minutes, 1_140_000),
            ("1799146800", TimeFormat::Epoch, 90_000),
            ("1799146800500", TimeFormat::EpochMilliseconds, 90_500),
            ("2027-01-05T11:00:00Z", TimeFormat::Rfc3339, 90_000),
            ("2027-01-05T11:00Z", TimeFormat::Rfc3339, 90_000),
            ("Tue, 05 Jan 2027 11:00:00 GMT", TimeFormat::HttpDate, 90_000),
            ("1m30s", TimeFormat::Duration, 90_000),
            ("6ms", TimeFormat::Duration, 6),
            ("1.5s", TimeFormat::Duration, 1_500),
        ] {
            let wait = Stated::read(text, format).unwrap().wait(sent);
            assert_eq!((wait.as_secs_f64() * 1e3).round(), f64::from(millis), "{text}");
        }
    }

    #[test]
    fn a_count_of_what_was_used_leaves_the_rest() {
        let left = |text| left_after(text, Amount::whole(100));
        assert_eq!([left("32"), left("32/40"), left("17/250(app)")], [68.0, 8.0, 233.0].map(Some));
        assert_eq!([left("-1"), left("a/4"), left("")], [None; 3]);
    }
}
