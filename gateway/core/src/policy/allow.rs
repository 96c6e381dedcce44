//! What a caller with `allow` may call at one provider. Wherever a server could read a request in
//! another way than we do, the call is denied.

use std::borrow::Cow;

use http::Method;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::Request;
use super::locations::{Location, Locations, RequestParts};
use super::names::{ANONYMOUS, NONE};
use super::path::readings;
use super::routes::RouteTree;
use super::scopes::{Dimension, Reader};
use crate::model::{Name, Pattern, Reason, Refusal};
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
    pub fn has_account(&self) -> bool {
        self.values.iter().any(|(dimension, _)| *dimension == 0)
    }

    /// Whether [`check`] needs the request's body.
    pub fn reads_body(&self, request: &Request<'_>, dimensions: &[Dimension]) -> bool {
        if self.patterns.is_some() && may_override_in_body(request) {
            return true;
        }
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
        Refusal::new(
            Reason::Denied,
            format!(
                "the caller {caller} may not make this call: \
             callers.{caller}.allow.{provider}{rule} {why}"
            ),
        )
    };
    let allowed = allowed.ok_or_else(|| denied("", "is not in the policy"))?;
    if allowed.patterns.is_none() && allowed.values.is_empty() {
        return Ok(());
    }
    let paths = readings(request.path)
        .ok_or_else(|| denied("", "allows no path that has . or .. as a segment"))?;
    if let Some(tree) = &allowed.patterns {
        let fits = |method: &Method| paths.iter().all(|path| tree.find(method, path).is_some());
        let in_body = method_fields(if may_override_in_body(&request) { body } else { b"" });
        let mut asked = asked_methods(&request).chain(in_body);
        if !(fits(request.method) && asked.all(|text| text.parse().is_ok_and(|it| fits(&it)))) {
            return Err(denied(".match", "has no pattern for this method and path"));
        }
    }
    for (index, patterns) in &allowed.values {
        let dimension = &dimensions[*index];
        let rule = format!(".{}", dimension.name);
        let names = names_of(dimension, parts, body);
        let names = names.ok_or_else(|| {
            denied(
                &rule,
                "needs a value from the call, and that is missing, repeated or unreadable",
            )
        })?;
        if !names.iter().any(|name| patterns.iter().any(|it| it.fits_with_case(name))) {
            return Err(denied(&rule, "does not list what the call asks for"));
        }
    }
    Ok(())
}

/// Each method that a request's head asks the server to use in place of its own, in capitals.
pub(super) fn asked_methods(request: &Request<'_>) -> impl Iterator<Item = String> {
    let overrides = |name: &str| {
        name.starts_with('x')
            && OVERRIDE_HEADERS.iter().any(|it| it.split('-').eq(name.split(['-', '_'])))
    };
    let headers = request.headers.iter().filter(move |(name, _)| overrides(name.as_str()));
    let in_headers = headers
        .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).trim().to_ascii_uppercase());
    in_headers.chain(method_fields(request.query.unwrap_or_default().as_bytes()))
}

fn method_fields(form: &[u8]) -> impl Iterator<Item = String> {
    let fields = form_urlencoded::parse(form).filter(|(name, _)| name == "_method");
    fields.map(|(_, value)| value.trim().to_ascii_uppercase())
}

/// Web frameworks read `_method` from the form of a POST, and take a body of no stated type for a form.
fn may_override_in_body(request: &Request<'_>) -> bool {
    request.method == Method::POST
        && (scan::is_form(request.headers) || !request.headers.contains_key(CONTENT_TYPE))
}

/// The names by which a rule can allow the call's value: the value itself, and its alias.
fn names_of(dimension: &Dimension, parts: &RequestParts<'_>, body: &[u8]) -> Option<Vec<Name>> {
    match &dimension.reader {
        Reader::Value(declared) => {
            let value = sole_value(&declared.locations, parts, body)??;
            let value = if declared.locations.jwt_claims.is_empty() {
                value
            } else {
                declared.locations.claims_of_key(&value)?
            };
            Some(declared.alias_of(&value).cloned().into_iter().chain([value.into()]).collect())
        }
        Reader::Account(accounts) => {
            sole_value(&accounts.locations, parts, body)?;
            let account = accounts.find(parts, &dimension.listed).ok()?;
            // A hash could fit a pattern by chance, so it has no name here and only `*` allows it.
            let name = account.full_name().or(account.label.listed.then_some(&account.label.text));
            (account.label.text != ANONYMOUS).then(|| vec![name.unwrap_or_default().into()])
        }
        _ => dimension.label(parts).ok().filter(|it| it.text != NONE).map(|it| vec![it.text]),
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
