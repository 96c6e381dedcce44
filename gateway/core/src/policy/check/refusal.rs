//! Checks a provider's `refusals`.

use http::{HeaderName, HeaderValue};
use serde_json::{Map, Value};

use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::raw::{self, Json};
use crate::policy::refusals::RefusalRule;

/// Those that the gateway sets, and those that frame a reply.
const OWN_HEADERS: &str = "cache-control connection content-encoding content-length content-type \
    keep-alive proxy-authenticate proxy-connection proxy-status ratelimit ratelimit-policy \
    retry-after te trailer transfer-encoding upgrade";
const OWN_MEMBERS: &str =
    "type title status detail reason provider account violated-policies sent message";
const OWN_ERROR_MEMBERS: &str = "type code message";
const IS_OWN: &str = "the gateway sets this itself, and a policy can only add others; remove it";

pub fn rule(raw: &raw::RefusalRule) -> Checked<RefusalRule> {
    ensure(raw.headers.len() + raw.json.len() > 0, "it needs `headers` or `json`")?;
    let headers = raw.headers.iter().map(|(name, text)| header(name, &text.0).at(name));
    let json = members(&raw.json);
    are_new(&json, OWN_MEMBERS).at("json")?;
    if let Some(error) = json.get("error") {
        let error = error.as_object().ok_or_else(|| Mistake::new(IS_OWN));
        error.and_then(|error| are_new(error, OWN_ERROR_MEMBERS)).at("error").at("json")?;
    }
    let statuses = raw.status.iter().map(|statuses| statuses.0.clone());
    Ok(RefusalRule {
        statuses: statuses.chain(raw.status.is_empty().then_some(429..=429)).collect(),
        within: raw.within.as_ref().map(|span| span.0),
        headers: headers.collect::<Checked<_>>().at("headers")?,
        json,
    })
}

fn header(name: &str, text: &str) -> Checked<(HeaderName, String)> {
    let name: HeaderName =
        name.parse().map_err(|_| Mistake::new("it is not a valid name for a header"))?;
    ensure(!OWN_HEADERS.split(' ').any(|own| name == own), IS_OWN)?;
    ensure(HeaderValue::from_str(text).is_ok(), "a header cannot have a control character")?;
    Ok((name, text.into()))
}

fn are_new(members: &Map<String, Value>, own: &str) -> Checked<()> {
    own.split(' ').try_for_each(|name| ensure(!members.contains_key(name), IS_OWN).at(name))
}

fn members(raw: &raw::Named<Json>) -> Map<String, Value> {
    raw.iter().map(|(name, member)| (name.clone(), value(member))).collect()
}

fn value(raw: &Json) -> Value {
    match raw {
        Json::Null => Value::Null,
        Json::Text(text) => text.as_str().into(),
        Json::List(items) => items.iter().map(value).collect(),
        Json::Map(map) => members(map).into(),
    }
}
