//! The values that a policy writes as one word or number.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use http::HeaderName;
use ipnet::IpNet;
use jiff::SpanRelativeTo;
use jiff::tz::TimeZone;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{Deserialize, Deserializer, Error};

use crate::breaker::Trigger;
use crate::model::{Amount, Capture, ItemKey, JsonPath, Name, Portion};

const LONGEST_SPAN: Duration = Duration::from_secs(3_660 * 86_400);

/// Declares a type that is parsed from a scalar's text. `$json` lists the types that the JSON
/// Schema allows for it, and `$expected` describes it there and in errors.
macro_rules! scalar {
    ($name:ident($inner:ty), $json:tt, $expected:literal, $parse:expr) => {
        #[derive(Clone)]
        pub struct $name(pub $inner);

        impl $name {
            #[allow(dead_code, reason = "only some types are used with a default")]
            pub fn or(given: &Option<$name>, default: $inner) -> $inner {
                given.clone().map_or(default, |given| given.0)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(node: D) -> Result<$name, D::Error> {
                let text = String::deserialize(node)?;
                let parse: fn(&str) -> Option<$inner> = $parse;
                let invalid = || D::Error::custom(format!("`{text}` is not {}", $expected));
                parse(text.trim()).map($name).ok_or_else(invalid)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": $json, "description": $expected })
            }
        }
    };
}

scalar!(Text(Name), ["string", "number", "boolean"], "some text", |text| {
    (!text.is_empty()).then(|| text.into())
});
scalar!(Flag(bool), ["boolean", "string"], "true or false", flag);
scalar!(Number(f64), ["number", "string"], "a number from 0 to 500_000_000_000", number);
scalar!(
    Allowance(Option<f64>),
    ["number", "string"],
    "a number from 0 to 500_000_000_000, or auto",
    |text| if text.eq_ignore_ascii_case("auto") { Some(None) } else { number(text).map(Some) }
);
scalar!(Count(usize), ["integer", "string"], "a whole number", |text| {
    number(text).filter(|count| count.fract() == 0.0).map(|count| count as usize)
});
scalar!(Part(Portion), ["number", "string"], "an amount, or a percentage up to 100%", |text| {
    percent(text).map(Portion::Fraction).or(number(text).map(Portion::Amount))
});
scalar!(Percent(f64), "string", "a percentage from 0% to 100%", percent);
scalar!(Span(Duration), ["string", "integer"], "a duration such as 250ms, 10s, 1m30s or 1d", span);
scalar!(Size(u64), ["string", "integer"], "a size such as 256MiB", size);
scalar!(Address(SocketAddr), "string", "an address such as 127.0.0.1:8080", |text| {
    text.to_lowercase().replace("localhost:", "127.0.0.1:").parse().ok()
});
scalar!(Network(IpNet), "string", "an IP address, or a network such as 10.0.0.0/8", |text| {
    text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from))
});
scalar!(Header(HeaderName), "string", "a header's name", |text| text.parse().ok());
scalar!(Field(JsonPath), "string", "a JSON path such as usage.tokens or errors[].type", |text| {
    text.parse().ok()
});
scalar!(Item(ItemKey), ["string", "integer"], "an item's name, or its position from 1", |text| {
    match text.parse::<i64>() {
        Ok(position) => usize::try_from(position).ok()?.checked_sub(1).map(ItemKey::Index),
        Err(_) => (!text.is_empty()).then(|| ItemKey::Named(text.into())),
    }
});
scalar!(Zone(TimeZone), "string", "a time zone such as Europe/Madrid", |text| {
    TimeZone::get(text).ok().filter(|zone| !zone.is_unknown())
});
scalar!(Date(jiff::civil::Date), "string", "a date such as 2026-12-01", |text| text.parse().ok());
scalar!(
    Statuses(RangeInclusive<u16>),
    ["integer", "string"],
    "a status such as 429, 5xx or 500-504",
    statuses
);

scalar!(
    Failure(Trigger),
    ["integer", "string"],
    "connect, timeout, or a server's error such as 5xx, 503 or 502-504",
    |text| match text.to_lowercase().as_str() {
        "connect" => Some(Trigger::Connect),
        "timeout" => Some(Trigger::Timeout),
        text => statuses(text).filter(|range| *range.start() >= 500).map(Trigger::Statuses),
    }
);

// `None` is `throttled`.
scalar!(
    Refund(Option<RangeInclusive<u16>>),
    ["integer", "string"],
    "not_modified, throttled, or a status such as 404, 5xx or 500-504",
    |text| match text.to_lowercase().as_str() {
        "not_modified" => Some(Some(304..=304)),
        "throttled" => Some(None),
        text => statuses(text).map(Some),
    }
);

/// A regular expression with exactly one capture, which is the value.
#[derive(JsonSchema)]
pub struct Regex(#[schemars(with = "String")] pub Capture);

impl<'de> Deserialize<'de> for Regex {
    fn deserialize<D: Deserializer<'de>>(node: D) -> Result<Regex, D::Error> {
        Capture::new(&String::deserialize(node)?).map(Regex).map_err(D::Error::custom)
    }
}

/// A password, token or key. It is never quoted in an error, and has no `Debug`.
#[derive(Clone, JsonSchema)]
#[schemars(inline)]
pub struct Secret(pub String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(node: D) -> Result<Secret, D::Error> {
        match String::deserialize(node)?.trim() {
            "" => Err(D::Error::custom("it is empty")),
            secret => Ok(Secret(secret.to_owned())),
        }
    }
}

impl Number {
    pub fn amount(&self) -> Amount {
        Amount::from_f64(self.0)
    }
}

fn flag(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Commas are taken only between groups of three digits, so `1,5` is refused, not read as 15.
fn number(text: &str) -> Option<f64> {
    if let Some((first, rest)) = text.split('.').next()?.split_once(',') {
        let grouped = rest.split(',').all(|group| group.len() == 3);
        if !grouped || !(1..=3).contains(&first.len()) || first.starts_with('0') {
            return None;
        }
    } else if text.contains(',') {
        return None;
    }
    let number = text.replace([',', '_'], "").parse().ok()?;
    (0.0..=Amount::MAX.as_f64()).contains(&number).then_some(number)
}

fn percent(text: &str) -> Option<f64> {
    number(text.strip_suffix('%')?.trim()).filter(|percent| *percent <= 100.0).map(|n| n / 100.0)
}

pub fn span(text: &str) -> Option<Duration> {
    let text = match text.to_lowercase().as_str() {
        "0" => return Some(Duration::ZERO),
        unit @ ("second" | "minute" | "hour" | "day" | "week") => format!("1 {unit}"),
        // A comma would be read as a decimal point, and 1,000ms as one millisecond.
        text if text.contains(',') => return None,
        text => text.replace('_', ""),
    };
    let span: jiff::Span = text.parse().ok()?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    duration.try_into().ok().filter(|duration| *duration <= LONGEST_SPAN)
}

fn size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match text[digits.len()..].to_lowercase().as_str() {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "kib" | "ki" => 1 << 10,
        "mib" | "mi" => 1 << 20,
        "gib" | "gi" => 1 << 30,
        _ => return None,
    };
    Some((number(digits.trim())? * unit as f64) as u64)
}

fn statuses(text: &str) -> Option<RangeInclusive<u16>> {
    let text = text.to_lowercase();
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let status = |text: &str, digits| {
        text.trim().replace("xx", digits).parse().ok().filter(|status| (100..600).contains(status))
    };
    Some(status(first, "00")?..=status(last, "99")?).filter(|range| !range.is_empty())
}
