//! What a caller with `allow` may call at one provider. Wherever a server could read a request in
//! another way than we do, the call is denied.

use std::borrow::Cow;

use http::Method;
use http::header::CONTENT_ENCODING;

use super::locations::{Location, Locations, RequestParts};
use super::names::{ANONYMOUS, NONE};
use super::path::readings;
use super::routes::RouteTree;
use super::scopes::{Dimension, Reader};
use crate::model::{Name, Pattern, Reason, Refusal, SecretKeys};
use crate::scan;

const OVERRIDE_HEADERS: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

#[derive(Default)]
pub(super) struct Allowed {
    /// `None` for any method and path.
    pub patterns: Option<RouteTree>,
    /// Each dimension's index, and the patterns of which its value must fit one.
    pub values: Vec<(usize, Vec<Pattern>)>,
}

impl Allowed {
    /// Whether [`check`] needs the request's body.
    pub fn reads_body(&self, dimensions: &[Dimension]) -> bool {
        let mut locations =
            self.values.iter().filter_map(|(index, _)| dimensions[*index].locations());
        locations.any(|locations| locations.json_paths().next().is_some())
    }
}

/// For a caller that has `allow`. `allowed` is its entry for `provider`, if it has one.
pub(super) fn check(
    (provider, dimensions): (&str, &[Dimension]),
    allowed: Option<&Allowed>,
    parts: &RequestParts<'_>,
    body: &[u8],
) -> Result<(), Refusal> {
    let (request, caller) = (parts.request, &parts.request.caller.name.text);
    let denied = |rule: &str, why: &str| {
        Refusal::new(Reason::Denied, format!("callers.{caller}.allow.{provider}{rule} {why}"))
    };
    let allowed = allowed.ok_or_else(|| denied("", "is not in the policy"))?;
    if allowed.patterns.is_none() && allowed.values.is_empty() {
        return Ok(());
    }
    let paths =
        readings(request.path).ok_or_else(|| denied("", "takes no path with a dot segment"))?;
    if let Some(tree) = &allowed.patterns {
        let fits = |method: &Option<Method>| {
            method
                .as_ref()
                .is_some_and(|method| paths.iter().all(|path| tree.find(method, path).is_some()))
        };
        if !methods(parts).iter().all(fits) {
            return Err(denied(".match", "has no pattern for this method and path"));
        }
    }
    for (index, patterns) in &allowed.values {
        let dimension = &dimensions[*index];
        let rule = format!(".{}", dimension.name);
        let names = names_of(dimension, parts, body);
        let names = names.ok_or_else(|| {
            denied(&rule, "needs a value, and it is missing, repeated or unreadable")
        })?;
        if !names.iter().any(|name| patterns.iter().any(|it| it.fits_with_case(name))) {
            return Err(denied(&rule, "does not have this call's value"));
        }
    }
    Ok(())
}

/// The request's method, and each that it asks the server to use instead. `None` is one that is not valid.
fn methods(parts: &RequestParts<'_>) -> Vec<Option<Method>> {
    let request = parts.request;
    let overrides = |name: &str| OVERRIDE_HEADERS.contains(&name.replace('_', "-").as_str());
    let headers = request.headers.iter().filter(|(name, _)| overrides(name.as_str()));
    let query = form_urlencoded::parse(request.query.unwrap_or_default().as_bytes());
    let asked = headers
        .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()))
        .chain(query.filter(|(name, _)| name == "_method").map(|(_, value)| value));
    let asked = asked.map(|text| text.trim().to_ascii_uppercase().parse().ok());
    asked.chain([Some(request.method.clone())]).collect()
}

/// The names by which a rule can allow the call's value: the value itself, and its alias.
fn names_of(dimension: &Dimension, parts: &RequestParts<'_>, body: &[u8]) -> Option<Vec<Name>> {
    let label = || dimension.label(parts).ok();
    match &dimension.reader {
        Reader::Value(declared) => {
            let value = sole_value(&declared.locations, parts, body)??;
            let value = if declared.locations.jwt_claims.is_empty() {
                value
            } else {
                declared.claims_in(&value)?
            };
            let alias = declared.aliases.iter().find(|(pattern, _)| pattern.fits(&value));
            Some(alias.map(|(_, alias)| alias.clone()).into_iter().chain([value.into()]).collect())
        }
        Reader::Account(accounts) => {
            sole_value(&accounts.locations, parts, body)?;
            let label = label()?;
            // A hash could fit a pattern by chance, so it has no name here and only `*` allows it.
            let is_hash = !label.listed && SecretKeys::is_keyed_hash(&label.text);
            (label.text != ANONYMOUS)
                .then(|| vec![if is_hash { Name::default() } else { label.text }])
        }
        _ => label().filter(|it| it.text != NONE).map(|it| vec![it.text]),
    }
}

/// The outer `None` is for a value that is repeated or unreadable, and the inner for one that is absent.
fn sole_value(
    locations: &Locations,
    parts: &RequestParts<'_>,
    body: &[u8],
) -> Option<Option<String>> {
    let (headers, mut found) = (parts.request.headers, Vec::<String>::new());
    for location in &locations.list {
        match location {
            Location::Body(_) if body.is_empty() => {}
            Location::Body(_) if headers.contains_key(CONTENT_ENCODING) => return None,
            Location::Body(path) if scan::is_form(headers) => match path.form_name() {
                Some(_) => found.extend(path.texts_in(str::from_utf8(body).ok()?)),
                None if body.trim_ascii().starts_with(b"{") => {
                    found.extend(scan::every_value(body, path)?)
                }
                // The body may be a form only if the value can be read from one.
                None if locations.json_paths().any(|it| it.form_name().is_some()) => {}
                None => return None,
            },
            Location::Body(path) if path.form_name().is_some() => {
                locations.json_paths().find(|it| it.form_name().is_none())?;
            }
            Location::Body(path) => found.extend(scan::every_value(body, path)?),
            _ => found.extend(locations.read_at(location, parts).ok()?.map(Cow::into_owned)),
        }
    }
    match (found.pop(), &locations.capture) {
        _ if !found.is_empty() => None,
        (Some(value), Some(capture)) => Some(capture.of(&value).map(str::to_owned)),
        (value, _) => Some(value.filter(|it| !it.is_empty())),
    }
}
