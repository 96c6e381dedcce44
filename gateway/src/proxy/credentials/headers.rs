//! Puts a credential into a head, and takes callers' keys and logins out of it.

use http::header::{AUTHORIZATION, CONTENT_LOCATION, HOST, LINK, LOCATION};
use http::{HeaderName, HeaderValue};
use outpace_core::model::{Credential, CredentialForm, Place, Reason, Refusal};
use outpace_core::policy::{Credentials, Policy};
use pingora::http::{RequestHeader, ResponseHeader};
use smallvec::SmallVec;

use crate::proxy::login::Login;

/// `value` is from [`Place::encode`].
pub fn add(head: &mut RequestHeader, place: &Place, value: &HeaderValue) -> pingora::Result<()> {
    match place {
        Place::Header(name, _) => head.insert_header(name, value),
        Place::Query(_) => {
            let target = head.raw_path().split(|byte| *byte == b'#').next().unwrap_or_default();
            let separator: &[u8] = if target.contains(&b'?') { b"&" } else { b"?" };
            head.set_raw_path(&[target, separator, value.as_bytes()].concat())
        }
    }
}

/// Takes out the caller's own login wherever it is, and any caller's in the place of an API key.
pub fn remove_login(
    head: &mut RequestHeader,
    credentials: &Credentials,
    policy: &Policy,
    login: &Login,
) -> Result<(), Refusal> {
    let is_login = |text: &str| {
        text.split_once(':').is_some_and(|(name, _)| policy.caller_named(name).is_some())
    };
    let query = str::from_utf8(head.raw_path()).ok().and_then(|it| Some(it.split_once('?')?.1));
    let as_key = credentials.login_in(&head.headers, query).filter(|text| is_login(text));
    let logins = || [&login.0].into_iter().chain(&as_key);
    remove(
        head,
        |name, value| {
            name != HOST && logins().any(|login| Credentials::reveals(value.as_bytes(), login))
        },
        |_, value| logins().any(|login| value == login),
    )
}

/// Takes out all that `credential` replaces.
pub fn remove_keys(
    head: &mut RequestHeader,
    credentials: &Credentials,
    credential: &Credential,
) -> Result<(), Refusal> {
    let is_signed = matches!(credential.form, CredentialForm::AwsSigV4(_));
    let is_of_signature = |name: &HeaderName| {
        name == AUTHORIZATION || name == "x-amz-date" || name == "x-amz-security-token"
    };
    remove(
        head,
        |name, _| credentials.is_key_header(name.as_str()) || (is_signed && is_of_signature(name)),
        |name, _| credentials.is_key_parameter(name),
    )
}

/// Providers repeat a request's query in their links to further pages, with the credential in it.
pub fn remove_from_links(head: &mut ResponseHeader, place: &Place) {
    let Place::Query(name) = place else { return };
    let clean =
        |url: &str| without_parameters(url, |own, _| own == name).unwrap_or_else(|| url.into());
    for header in [LOCATION, CONTENT_LOCATION, LINK] {
        let lines: Vec<_> = head.headers.get_all(&header).iter().cloned().collect();
        head.remove_header(&header);
        for line in lines {
            let line = String::from_utf8_lossy(line.as_bytes());
            let parts = line.split_inclusive(['<', '>']).map(|part| match part.strip_suffix('>') {
                Some(url) => clean(url) + ">",
                None if header == LINK => part.into(),
                None => clean(part),
            });
            let _ = head.append_header(&header, parts.collect::<String>());
        }
    }
}

fn remove(
    head: &mut RequestHeader,
    is_header: impl Fn(&HeaderName, &HeaderValue) -> bool,
    is_parameter: impl Fn(&str, &str) -> bool,
) -> Result<(), Refusal> {
    let found = head.headers.iter().filter(|(name, value)| is_header(name, value));
    for name in found.map(|(name, _)| name.clone()).collect::<SmallVec<[_; 2]>>() {
        head.remove_header(&name);
    }
    let target = str::from_utf8(head.raw_path())
        .ok()
        .and_then(|target| without_parameters(target, is_parameter));
    let changed = target.map_or(Ok(()), |target| head.set_raw_path(target.as_bytes()));
    changed.map_err(|_| Refusal::new(Reason::BadRequest, "the URL is not valid"))
}

/// `None` if the URL has no such parameter. The others keep their spelling.
fn without_parameters(url: &str, is_unwanted: impl Fn(&str, &str) -> bool) -> Option<String> {
    let (path, rest) = url.split_once('?')?;
    let (query, fragment) = rest.split_at(rest.find('#').unwrap_or(rest.len()));
    let is_kept = |pair: &&str| {
        !form_urlencoded::parse(pair.as_bytes()).any(|(name, value)| is_unwanted(&name, &value))
    };
    if query.split('&').all(|pair| is_kept(&pair)) {
        return None;
    }
    let query = query.split('&').filter(is_kept).collect::<Vec<_>>().join("&");
    Some(format!("{path}{}{query}{fragment}", if query.is_empty() { "" } else { "?" }))
}
