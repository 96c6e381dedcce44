//! What a provider's policy adds to the gateway's own refusals, so that its SDKs understand them.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::HeaderName;
use serde_json::{Map, Value};

use crate::model::{Refusal, Time};

pub(super) struct RefusalRule {
    pub statuses: Vec<RangeInclusive<u16>>,
    /// It applies only if `Retry-After` is at most this.
    pub within: Option<Duration>,
    pub headers: Vec<(HeaderName, String)>,
    /// Every scalar is a string until its placeholders have been filled in.
    pub json: Map<String, Value>,
}

#[derive(Default)]
pub struct RefusalAdditions {
    pub headers: Vec<(HeaderName, String)>,
    pub json: Map<String, Value>,
}

pub(super) fn additions(
    rules: &[RefusalRule],
    refusal: &Refusal,
    now: Time,
) -> Option<RefusalAdditions> {
    let applies = |rule: &&RefusalRule| {
        let status = refusal.reason.status().as_u16();
        rule.statuses.iter().any(|range| range.contains(&status))
            && rule.within.is_none_or(|most| refusal.retry_after.is_some_and(|it| it <= most))
    };
    let Some(rule) = rules.iter().find(applies) else {
        return (!rules.is_empty()).then(RefusalAdditions::default);
    };
    let wait = refusal.retry_after.unwrap_or_default();
    let seconds = |span: Duration| span.as_secs_f64().ceil().to_string();
    let (reset, wait) = (seconds((now + wait) - Time::ZERO), seconds(wait));
    let fill = |text: &str| text.replace("{wait}", &wait).replace("{reset}", &reset);
    Some(RefusalAdditions {
        headers: rule.headers.iter().map(|(name, text)| (name.clone(), fill(text))).collect(),
        json: filled_members(&rule.json, &fill),
    })
}

fn filled_members(
    members: &Map<String, Value>,
    fill: &impl Fn(&str) -> String,
) -> Map<String, Value> {
    members.iter().map(|(name, value)| (name.clone(), filled(value, fill))).collect()
}

/// Text that is valid JSON stands for that value, such as `false`, `30` or `"30"`.
fn filled(value: &Value, fill: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => {
            let text = fill(text);
            serde_json::from_str(&text).unwrap_or(Value::String(text))
        }
        Value::Array(items) => items.iter().map(|item| filled(item, fill)).collect(),
        Value::Object(members) => Value::Object(filled_members(members, fill)),
        other => other.clone(),
    }
}
