//! The credential that a caller has put in a request: finding it, and replacing it in a stored call.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};
use outpace_core::model::{CacheRule, Reason, Refusal};
use pingora::http::RequestHeader;
use serde::Deserialize;

use super::message::Request;

/// Other parameters with `token` in their names are mostly for paging.
const PARAMETERS: [&str; 9] = [
    "key",
    "api_key",
    "api-key",
    "apikey",
    "hapikey",
    "token",
    "access_token",
    "auth_token",
    "oauth_token",
];

/// What a caller asks to have in place of its calls' credential.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    query: BTreeMap<String, String>,
    /// The id of a call that has the old credential.
    pub call: Option<String>,
}

/// The names and values of all that is secret in a request, in a fixed order. An account's name is no part
/// of it, because anyone can know that.
pub fn parts(head: &RequestHeader) -> Vec<Vec<u8>> {
    let headers = head.headers.iter().filter(|(name, _)| is_secret(name));
    let headers =
        headers.map(|(name, value)| [name.as_ref(), value.as_bytes().trim_ascii()].join(&b':'));
    let query = head.raw_path().splitn(2, |byte| *byte == b'?').nth(1).unwrap_or_default();
    let query = form_urlencoded::parse(query).filter(|(name, _)| is_secret_parameter(name));
    let mut parts: Vec<_> =
        headers.chain(query.map(|(name, value)| format!("{name}={value}").into())).collect();
    // A name with an empty value proves nothing.
    parts.retain(|part| part.iter().position(|byte| b":=".contains(byte)) != Some(part.len() - 1));
    parts.sort();
    parts
}

fn is_secret(name: &HeaderName) -> bool {
    let text = name.as_str();
    let is_key = text.ends_with("key") && !text.contains("idempotency");
    (CacheRule::is_secret(name) || is_key)
        && !text.starts_with("egress-")
        && !text.starts_with("proxy-")
}

fn is_secret_parameter(name: &str) -> bool {
    PARAMETERS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

impl Replacement {
    pub fn parse(body: &[u8]) -> Result<Replacement, Refusal> {
        let bad = |detail: String| Refusal::new(Reason::BadRequest, detail);
        let shape = r#"the body is JSON such as {"headers": {"Authorization": "Bearer NEW"}}"#;
        // The parser's own message may quote the credential.
        let new = serde_json::from_slice::<Replacement>(body).ok();
        let new = new
            .filter(|it| it.headers.len() + it.query.len() > 0)
            .ok_or_else(|| bad(shape.into()))?;
        let headers =
            new.headers.keys().filter(|name| !name.parse().is_ok_and(|it| is_secret(&it)));
        if let Some(name) =
            headers.chain(new.query.keys().filter(|it| !is_secret_parameter(it))).next()
        {
            return Err(bad(format!("{name:.64} is not known as the name of a credential")));
        }
        let is_bad = |value: &String| {
            value.trim().is_empty() || HeaderValue::from_str(value.trim()).is_err()
        };
        if new.headers.values().chain(new.query.values()).any(is_bad) {
            return Err(
                bad("a credential is empty, or has a character that cannot be sent".into()),
            );
        }
        Ok(new)
    }

    /// Returns the request's new head.
    pub fn apply(&self, request: &mut Request, method: &str) -> pingora::Result<RequestHeader> {
        if !self.query.is_empty() {
            let (path, query) =
                request.url.target.split_once('?').unwrap_or((&request.url.target, ""));
            let is_replaced = |pair: &str| {
                form_urlencoded::parse(pair.as_bytes())
                    .any(|(name, _)| self.query.contains_key(&*name))
            };
            let kept: Vec<_> =
                query.split('&').filter(|pair| !pair.is_empty() && !is_replaced(pair)).collect();
            let query =
                form_urlencoded::Serializer::new(kept.join("&")).extend_pairs(&self.query).finish();
            request.url.target = format!("{path}?{query}");
        }
        let mut head = request.head(method)?;
        for (name, value) in &self.headers {
            head.insert_header(name.clone(), value.trim())?;
        }
        request.message.headers.clear();
        head.header_to_h1_wire(&mut request.message.headers);
        Ok(head)
    }
}
