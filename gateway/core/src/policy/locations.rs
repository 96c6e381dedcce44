//! Reads the values that a policy points at in a request.

use std::borrow::Cow;

use base64::Engine;
use base64::alphabet::{Alphabet, STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::HeaderName;
use percent_encoding::percent_decode_str;

use super::Request;
use super::path::{Paths, endpoint};
use super::routes::RoutePattern;
use crate::model::{
    Capture, FieldValue, Fields, ItemKey, JsonPath, ListItem, Name, Reason, Refusal, SecretKeys,
    Source,
};

/// Where in a request a value may be. The first location that has a value is used.
#[derive(Default, PartialEq)]
pub struct Locations {
    pub list: Vec<Location>,
    /// These two pick a part of a header.
    pub item: Option<ItemKey>,
    pub members: Vec<Name>,
    pub capture: Option<Capture>,
    pub jwt_claims: Vec<Name>,
}

#[derive(Clone, PartialEq)]
pub enum Location {
    Header(HeaderName),
    Query(Name),
    Capture(Name),
    Body(JsonPath),
    Endpoint,
    Host,
}

/// Everything that is needed to read a value from a request.
#[derive(Clone, Copy)]
pub(super) struct RequestParts<'a> {
    pub request: Request<'a>,
    /// The request's path, normalised.
    pub path: &'a str,
    pub paths: Paths,
    pub pattern: Option<&'a RoutePattern>,
    /// See [`RoutePattern::capture`].
    pub keeps_verb: bool,
    pub route: Option<&'a Name>,
    /// The model that `usage` has read.
    pub model: Option<&'a str>,
    pub fields: &'a Fields,
    /// For hashing a value that may be a credential.
    pub keys: &'a SecretKeys,
}

impl Locations {
    pub(super) fn read<'a>(
        &self,
        parts: &RequestParts<'a>,
    ) -> Result<Option<(&Location, Cow<'a, str>)>, Refusal> {
        for location in &self.list {
            let value = match (self.read_at(location, parts)?, &self.capture) {
                (Some(value), Some(capture)) => {
                    capture.of(&value).map(|part| part.to_owned().into())
                }
                (value, _) => value,
            };
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                return Ok(Some((location, value)));
            }
        }
        Ok(None)
    }

    /// The values of `jwt_claims` in `token`, joined by `/`. `None` if it is no JWT or has none of
    /// them.
    pub fn claims_of(&self, token: &str) -> Option<String> {
        if self.jwt_claims.is_empty() {
            return None;
        }
        let payload = decode(&URL_SAFE, token.split('.').nth(1)?)?;
        let payload: serde_json::Value = serde_json::from_str(&payload).ok()?;
        let claims = self.jwt_claims.iter().filter_map(|name| payload.get(name.as_str()));
        let texts: Vec<String> = claims
            .filter(|claim| !claim.is_null())
            .map(|claim| claim.as_str().map_or_else(|| claim.to_string(), str::to_owned))
            .collect();
        (!texts.is_empty()).then(|| texts.join("/"))
    }

    /// The same for a token that may come after a scheme such as `Bearer`.
    pub fn claims_of_key(&self, value: &str) -> Option<String> {
        self.claims_of(ApiKey::parse(value).key())
    }

    pub fn json_paths(&self) -> impl Iterator<Item = &JsonPath> {
        self.list.iter().filter_map(|location| match location {
            Location::Body(path) => Some(path),
            _ => None,
        })
    }

    pub(super) fn read_at<'a>(
        &self,
        location: &Location,
        parts: &RequestParts<'a>,
    ) -> Result<Option<Cow<'a, str>>, Refusal> {
        let Request { method, headers, query, origin, .. } = parts.request;
        match location {
            Location::Header(name) => {
                let value = if self.item.is_none() && self.members.is_empty() {
                    let lines =
                        headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii());
                    only(lines.map(String::from_utf8_lossy), "header", name.as_str())?
                } else {
                    let part =
                        Source::in_header(name.clone(), self.item.clone(), self.members.clone());
                    only(part.texts_in(headers, Fields::NONE).into_iter(), "header", name.as_str())?
                };
                let inside =
                    |text: &str| self.json_paths().flat_map(|path| path.texts_in(text)).next();
                Ok(value.map(|whole| inside(&whole).map_or(whole, Cow::from)))
            }
            Location::Query(name) => {
                let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
                let values = pairs.filter(|(key, _)| name == key).map(|(_, value)| value);
                only(values, "query parameter", name)
            }
            Location::Capture(name) => {
                let text = parts
                    .pattern
                    .and_then(|pattern| pattern.capture(name, parts.path, parts.keeps_verb));
                Ok(text.map(|text| percent_decode_str(text).decode_utf8_lossy()))
            }
            Location::Body(path) => {
                let mut values =
                    parts.fields.get(path).iter().filter_map(FieldValue::text).map(Cow::from);
                match path.form_name() {
                    Some(name) => only(values, "form field", name),
                    None => Ok(values.next()),
                }
            }
            Location::Endpoint => {
                Ok(Some(endpoint(method, &parts.paths.split_keys(parts.path)).to_string().into()))
            }
            Location::Host => Ok(Some(origin.host.as_str().into())),
        }
    }
}

/// Refuses a request with two different values, since we cannot tell which one the provider would
/// charge.
fn only<'a>(
    mut values: impl Iterator<Item = Cow<'a, str>>,
    kind: &str,
    name: &str,
) -> Result<Option<Cow<'a, str>>, Refusal> {
    let first = values.next();
    if values.any(|other| Some(&other) != first.as_ref()) {
        let detail = format!("The {kind} {name} is given twice, with different values.");
        return Err(Refusal::new(Reason::BadRequest, detail));
    }
    Ok(first)
}

/// An API key, without a scheme such as `Bearer`, and decoded if it came as Basic.
pub(super) enum ApiKey<'a> {
    Bare(&'a str),
    /// `user:password`.
    Basic(String),
}

impl ApiKey<'_> {
    pub fn parse(value: &str) -> ApiKey<'_> {
        let is_word =
            |word: &str| word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        match value.split_once([' ', '\t']) {
            Some((scheme, rest)) if is_word(scheme) => {
                let basic = scheme.eq_ignore_ascii_case("basic");
                let pair = basic.then(|| decode(&STANDARD, rest.trim())).flatten();
                pair.map_or_else(
                    || ApiKey::Bare(signer(rest).unwrap_or(rest.trim())),
                    ApiKey::Basic,
                )
            }
            _ => ApiKey::Bare(value),
        }
    }

    /// In Basic the key is the password. Some providers take the key as the user, with a dummy
    /// password such as `x`.
    pub fn key(&self) -> &str {
        const FILLERS: [&str; 4] = ["", "x", "x-oauth-basic", "api_token"];
        match self {
            ApiKey::Bare(key) => key,
            ApiKey::Basic(pair) => {
                let (user, password) = pair.split_once(':').unwrap_or((pair, ""));
                let filler = FILLERS.iter().any(|filler| filler.eq_ignore_ascii_case(password));
                if filler { user } else { password }
            }
        }
    }

    /// The key in a header's value, if it has the form `NAME:PASSWORD`.
    pub fn login_in(value: &[u8]) -> Option<String> {
        let value = str::from_utf8(value).ok()?.trim();
        match ApiKey::parse(value) {
            ApiKey::Bare(key) => key.contains(':').then(|| key.to_owned()),
            // An SDK that sends its key as Basic's user adds a colon after it.
            ApiKey::Basic(pair) => match pair.strip_suffix(':').filter(|it| it.contains(':')) {
                Some(key) => Some(key.to_owned()),
                None => pair.contains(':').then_some(pair),
            },
        }
    }

    /// Every form in which a policy may list this key. For Basic, those include `user:password` and
    /// the user alone.
    pub fn forms(&self) -> impl Iterator<Item = &str> {
        let others = match self {
            ApiKey::Bare(_) => None,
            ApiKey::Basic(pair) => pair.split_once(':').map(|(user, _)| [pair.as_str(), user]),
        };
        [self.key()].into_iter().chain(others.into_iter().flatten())
    }
}

/// The key's id among the parameters of a signed request, whose other parameters change with each call.
fn signer(parameters: &str) -> Option<&str> {
    const CHANGING: [&str; 4] = ["signature", "nonce", "oauth_signature", "oauth_nonce"];
    const IDS: [&str; 6] =
        ["oauth_token", "oauth_consumer_key", "keyId", "client_token", "username", "id"];
    let parameters = Some(parameters).filter(|text| text.contains([',', ';']))?;
    let get = |name| {
        ListItem::in_line(parameters).find_map(|it| it.get(name)).filter(|it| !it.is_empty())
    };
    CHANGING.into_iter().find_map(get)?;
    // In Signature Version 4, a date and a region follow the id.
    IDS.into_iter().find_map(get).or_else(|| get("Credential")?.split('/').next())
}

fn decode(alphabet: &Alphabet, text: &str) -> Option<String> {
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    String::from_utf8(GeneralPurpose::new(alphabet, config).decode(text).ok()?).ok()
}
