//! Reads the rate-limit headers that many providers send, with no help from the policy.

use std::time::Duration;

use http::HeaderMap;

use crate::model::{Amount, ListItem, Source, Time, TimeFormat};
use crate::throttle::{LONGEST_WAIT, Stated, StatedCount, date_of};

const PREFIXES: [&str; 3] = ["x-ratelimit", "x-rate-limit", "ratelimit"];
const POOLS: [&str; 3] = ["bucket", "resource", "name"];

/// What the headers say. The amount is left as text, so that one which cannot be read is noticed.
#[derive(Default)]
pub struct CommonHeaders<'a> {
    pub amount: Option<&'a str>,
    pub window: Option<Duration>,
    pub count: Option<StatedCount>,
    pub pool: Option<&'a str>,
}

pub fn read(headers: &HeaderMap, now: Time) -> Option<CommonHeaders<'_>> {
    // Most replies have none, and this is quicker than looking for each.
    let is_about_limits = |name: &str| PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    if !headers.keys().any(|name| is_about_limits(name.as_str())) {
        return None;
    }
    let dated = date_of(headers);
    let count = |remaining: Option<&str>, reset: Option<&str>| {
        let remaining = Amount::from_f64(Source::parse_number(remaining?)?);
        let sent = dated.unwrap_or(now);
        let reset = reset.and_then(any_time).filter(|reset| reset.wait(sent) <= LONGEST_WAIT);
        let resets_at =
            reset.and_then(|it| if let Stated::Until(at) = it { Some(at) } else { None });
        Some(StatedCount { remaining, lasts: reset.map(|it| it.wait(sent)), resets_at, dated })
    };
    let field = |ending: &str| {
        PREFIXES.iter().find_map(|prefix| text(headers, &format!("{prefix}-{ending}")))
    };
    let value =
        |ending| field(ending).and_then(|text| ListItem::in_line(text).next()).map(ListItem::value);

    // Of several policies, the shortest sets the pace, and the count is of the one nearest its end.
    let policies = ListItem::all(headers, "ratelimit-policy")
        .chain(field("limit").into_iter().flat_map(ListItem::in_line));
    let policies = policies.filter(|item| item.get("qu").is_none_or(|unit| unit == "requests"));
    let policy = policies.filter(|item| window(*item).is_some()).min_by_key(|item| window(*item));
    let is_requests = |state: &ListItem<'_>| {
        let mut policies = ListItem::all(headers, "ratelimit-policy");
        let own = policies.find(|policy| policy.value() == state.value());
        own.and_then(|policy| policy.get("qu")).is_none_or(|unit| unit == "requests")
    };
    let states = ListItem::all(headers, "ratelimit").filter(is_requests);
    let counts = states
        .filter_map(|item| count(item.get("r").or(item.get("a")), item.get("t").or(item.get("w"))));
    // An earlier draft has `RateLimit: limit=100, remaining=50, reset=5`.
    let keyed = |key| ListItem::all(headers, "ratelimit").find_map(|item| item.get(key));
    let reset = field("reset-after").or(field("reset")).or(keyed("reset"));
    let count = counts.chain(count(value("remaining").or(keyed("remaining")), reset));

    let amount = policy.map(|item| item.get("q").unwrap_or(item.value()));
    Some(CommonHeaders {
        amount: amount.or(value("limit")).or(keyed("limit")).or(text(headers, "x-rate-limit")),
        window: policy.and_then(window),
        count: count.min_by_key(|count| count.remaining),
        pool: POOLS.into_iter().find_map(field),
    })
}

/// Providers write a reset in every format under the same name, so its size has to tell which.
fn any_time(text: &str) -> Option<Stated> {
    let formats = match text.parse::<f64>() {
        Ok(1e12..) => &[TimeFormat::EpochMilliseconds][..],
        Ok(1e9..) => &[TimeFormat::Epoch],
        Ok(_) => &[TimeFormat::Seconds],
        Err(_) => &[TimeFormat::Duration, TimeFormat::Rfc3339, TimeFormat::HttpDate],
    };
    formats.iter().find_map(|format| Stated::read(text, *format))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

fn window(item: ListItem<'_>) -> Option<Duration> {
    Duration::try_from_secs_f64(item.get("w").or(item.get("window"))?.parse().ok()?).ok()
}
