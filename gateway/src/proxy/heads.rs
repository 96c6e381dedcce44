//! What changes in a head as it crosses the gateway.

use std::borrow::Cow;

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, LINK, LOCATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version};
use outpace_core::model::{Origin, Reason, Refusal};
use outpace_core::policy::BaseUrl;
use pingora::http::{RequestHeader, ResponseHeader};
use smallvec::SmallVec;

use super::escape;

pub const EGRESS_CALLER: HeaderName = HeaderName::from_static("egress-caller");
const CHUNKED: HeaderValue = HeaderValue::from_static("chunked");

/// The caller's request without what was meant for this hop. `Egress-*` stays until [`for_attempt`].
pub fn for_upstream(
    request: &RequestHeader,
    path: &str,
    host: &str,
) -> Result<RequestHeader, Refusal> {
    let mut head = request.clone();
    for name in hop_by_hop(&request.headers) {
        head.remove_header(&name);
    }
    let mut edit = || -> pingora::Result<()> {
        match path.starts_with(['/', '*']) {
            true if request.uri.authority().is_none() && request.raw_path() == path.as_bytes() => {}
            true => head.set_raw_path(path.as_bytes())?,
            false => head.set_raw_path(format!("/{path}").as_bytes())?,
        }
        if head.headers.get(HOST).is_none_or(|present| present != host) {
            head.insert_header(HOST, host)?;
        }
        if let Some(protocols) = request.headers.get(UPGRADE)
            && request.version == Version::HTTP_11
            && !names_http(protocols)
        {
            head.insert_header(CONNECTION, "Upgrade")?;
            head.insert_header(UPGRADE, protocols)?;
        }
        if request.version == Version::HTTP_2 {
            let cookies: Vec<_> =
                request.headers.get_all(COOKIE).iter().map(|c| c.as_bytes()).collect();
            if cookies.len() > 1 {
                head.insert_header(COOKIE, cookies.join(&b"; "[..]))?;
            }
            // gRPC servers refuse a request that lacks `TE: trailers`.
            if has_token(&request.headers, TE, "trailers") {
                head.insert_header(TE, "trailers")?;
            }
        }
        Ok(())
    };
    edit().map_err(|_| Refusal::new(Reason::BadRequest, "the URL is not valid"))?;
    head.set_version(Version::HTTP_11);
    Ok(head)
}

/// Whether an `Upgrade` offers another way to send HTTP requests, which the gateway could not count.
fn names_http(protocols: &HeaderValue) -> bool {
    protocols.as_bytes().split(|byte| b",/".contains(byte)).any(|name| {
        ["h2", "h2c", "http", "tls"]
            .iter()
            .any(|it| name.trim_ascii().eq_ignore_ascii_case(it.as_bytes()))
    })
}

/// Makes one attempt's copy of a head fit for HTTP/1.1 or h2, without the `Egress-*` headers.
pub fn for_attempt(
    mut sent: RequestHeader,
    origin: &Origin,
    http2: bool,
    has_body: bool,
) -> pingora::Result<RequestHeader> {
    let ours = sent.headers.keys().filter(|name| name.as_str().starts_with("egress-"));
    for name in ours.cloned().collect::<SmallVec<[_; 4]>>() {
        sent.remove_header(&name);
    }
    if http2 {
        let host = sent.remove_header(&HOST).unwrap_or(HeaderValue::from_static(""));
        let uri = Uri::builder().scheme(origin.scheme()).authority(host.as_bytes());
        let uri = uri.path_and_query(sent.raw_path()).build();
        sent.set_uri(pingora::OrErr::or_err(uri, pingora::InvalidHTTPHeader, "not valid in h2")?);
    } else if !sent.headers.contains_key(CONTENT_LENGTH) {
        if has_body {
            sent.insert_header(TRANSFER_ENCODING, CHUNKED)?;
        } else if [Method::POST, Method::PUT, Method::PATCH].contains(&sent.method) {
            sent.insert_header(CONTENT_LENGTH, "0")?;
        }
    }
    Ok(sent)
}

/// Removes tracing headers, except any that the caller's signature covers.
pub fn remove_tracing(head: &mut RequestHeader) {
    let signatures = ["authorization", "signature", "signature-input"].into_iter();
    let signatures =
        signatures.flat_map(|name| head.headers.get_all(name)).map(HeaderValue::as_bytes);
    let query = head.raw_path().splitn(2, |byte| *byte == b'?').nth(1).unwrap_or_default();
    let in_query = form_urlencoded::parse(query)
        .filter(|(name, _)| name.to_ascii_lowercase().ends_with("signedheaders"));
    let texts: Vec<_> =
        signatures.map(String::from_utf8_lossy).chain(in_query.map(|(_, value)| value)).collect();
    let is_signed = |name: &HeaderName| {
        let mut words = texts.iter().flat_map(|it| it.split([' ', ';', ',', '=', '"']));
        words.any(|word| word.eq_ignore_ascii_case(name.as_str()))
    };
    let found =
        head.headers.keys().filter(|name| outpace_cache::is_tracing(name) && !is_signed(name));
    for name in found.cloned().collect::<Vec<_>>() {
        head.remove_header(&name);
    }
}

/// Drops the hop-by-hop headers of a provider's reply.
pub fn from_upstream(head: &mut ResponseHeader) {
    let upgraded = head.status == StatusCode::SWITCHING_PROTOCOLS;
    for name in hop_by_hop(&head.headers) {
        if !(upgraded && (name == CONNECTION || name == UPGRADE)) {
            head.remove_header(&name);
        }
    }
}

/// Makes a reply of unknown length chunked, if the caller speaks HTTP/1.1.
pub fn frame(head: &mut ResponseHeader, request: &RequestHeader) {
    let bodiless = request.method == Method::HEAD
        || head.status.is_informational()
        || matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    if request.version == Version::HTTP_11
        && !bodiless
        && !head.headers.contains_key(CONTENT_LENGTH)
    {
        let _ = head.insert_header(TRANSFER_ENCODING, CHUNKED);
    }
    head.set_version(Version::HTTP_11);
}

/// Rewrites the URLs under `base` in `Location` and `Link`, so that they lead back to `called_as`.
pub fn rewrite_links(head: &mut ResponseHeader, base: &BaseUrl, called_as: &str) {
    let rewrite = |url: &str| rewritten(url, base, called_as).unwrap_or_else(|| url.to_owned());
    let rewrite_each = |links: &str| {
        let parts = links.split('<').map(|part| match part.split_once('>') {
            Some((url, rest)) => format!("{}>{rest}", rewrite(url)),
            None => part.to_owned(),
        });
        parts.collect::<Vec<_>>().join("<")
    };
    for (name, edit) in [(LOCATION, &rewrite as &dyn Fn(&str) -> String), (LINK, &rewrite_each)] {
        let lines: Vec<_> = head.headers.get_all(&name).iter().cloned().collect();
        head.remove_header(&name);
        for line in lines {
            let edited = line.to_str().ok().and_then(|text| edit(text).try_into().ok());
            let _ = head.append_header(&name, edited.unwrap_or(line));
        }
    }
}

fn rewritten(url: &str, base: &BaseUrl, called_as: &str) -> Option<String> {
    let path = match url.split_once("//").filter(|(scheme, _)| !scheme.contains(['/', '?', '#'])) {
        Some((scheme, rest)) => {
            let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            let tls =
                scheme.eq_ignore_ascii_case("https:") || (scheme.is_empty() && base.origin.tls);
            (Origin::parse(authority, tls)? == base.origin).then_some(path)?
        }
        None => url.starts_with('/').then_some(url)?,
    };
    let rest = path.strip_prefix(&base.path)?;
    (rest.is_empty() || rest.starts_with(['/', '?', '#'])).then(|| format!("{called_as}{rest}"))
}

fn hop_by_hop(headers: &HeaderMap) -> SmallVec<[HeaderName; 4]> {
    let lists = headers.contains_key(CONNECTION);
    let is_for_hop = |name: &&HeaderName| match name.as_str() {
        "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade" | "http2-settings" => {
            true
        }
        "proxy-authorization" | "proxy-authenticate" | "proxy-authentication-info" => true,
        "proxy-connection" | "egress-caller" => true,
        // `Connection` may list these, but dropping them would change the framing or the host.
        "content-length" | "host" => false,
        other => lists && has_token(headers, CONNECTION, other),
    };
    headers.keys().filter(is_for_hop).cloned().collect()
}

/// The request's target, as the policy is to read it.
pub fn target_for_policy(head: &RequestHeader) -> Cow<'_, str> {
    escape::percent_encoded(str::from_utf8(head.raw_path()).unwrap_or_default())
}

pub fn path_and_query(target: &str) -> (&str, Option<&str>) {
    let target = target.split('#').next().unwrap_or_default();
    target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)))
}

pub fn has_escaped_target(head: &RequestHeader) -> bool {
    str::from_utf8(head.raw_path()).is_ok_and(escape::is_escaped)
}

pub fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let lines = headers.get_all(name).iter();
    let mut tokens = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    tokens.any(|found| found.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_urls_under_the_base_url_are_rewritten() {
        let origin = Origin::parse("api.example", true).unwrap();
        let base = BaseUrl { origin, path: "/v1".into() };
        for (url, expected) in [
            ("https://api.example/v1/items?page=2", Some("http://gw/crm/items?page=2")),
            ("HTTPS://API.example:443/v1", Some("http://gw/crm")),
            ("//api.example/v1/a", Some("http://gw/crm/a")),
            ("/v1/a?next=http://b", Some("http://gw/crm/a?next=http://b")),
            ("https://api.example/v10", None),
            ("https://api.example.evil/v1/a", None),
            ("http://api.example/v1/a", None),
            ("items/3", None),
        ] {
            assert_eq!(rewritten(url, &base, "http://gw/crm").as_deref(), expected, "{url}");
        }
    }
}
