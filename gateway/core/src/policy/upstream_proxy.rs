//! The proxy through which the gateway itself goes out.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::error::{At, Checked, Mistake, ensure};
use super::hosts::HostPattern;
use super::raw::{self, Either};
use crate::model::Origin;

#[derive(Clone, PartialEq)]
pub struct UpstreamProxy {
    pub origin: Origin,
    /// For `Proxy-Authorization`.
    pub authorization: Option<HeaderValue>,
    except: Vec<Exception>,
}

#[derive(Clone, PartialEq)]
enum Exception {
    Hosts(HostPattern),
    Addresses(IpNet),
}

impl UpstreamProxy {
    pub(super) fn check(raw: &Either<raw::Secret, raw::UpstreamProxy>) -> Checked<UpstreamProxy> {
        let ((origin, authorization), except) = match raw {
            Either::Short(url) => (read_url(&url.0)?, &[][..]),
            Either::Long(raw) => (read_url(&raw.url.0).at("url")?, &raw.except[..]),
        };
        let except = except.iter().map(|text| Exception::read(&text.0));
        let except = except.collect::<Checked<_>>().at("except")?;
        Ok(UpstreamProxy { origin, authorization, except })
    }

    /// Whether calls to `origin` go through the proxy.
    pub fn is_used_for(&self, origin: &Origin) -> bool {
        !self.except.iter().any(|exception| match exception {
            Exception::Hosts(pattern) => pattern.covers(origin),
            Exception::Addresses(network) => origin.ip().is_some_and(|ip| network.contains(&ip)),
        })
    }
}

/// Returns the proxy's origin and its `Proxy-Authorization`. No mistake quotes the URL, which may
/// hold a password.
///
/// The `url` crate does not fit here: people paste passwords that hold an unescaped `/` or `#`,
/// where it would end the authority.
fn read_url(url: &str) -> Checked<(Origin, Option<HeaderValue>)> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    ensure(scheme.eq_ignore_ascii_case("http"), "only an http:// proxy can be used")?;
    let (login, authority) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
    let forms = "http://proxy.example:3128 or http://name:password@proxy.example:3128";
    let invalid = || Mistake::new(format!("write it like {forms}"));
    let origin = Origin::parse(authority.trim_end_matches('/'), false).ok_or_else(invalid)?;
    let authorization = login.and_then(|login| {
        let (name, password) = login.split_once(':').unwrap_or((login, ""));
        let pair: Vec<u8> = percent_decode_str(&format!("{name}:{password}")).collect();
        let mut value = HeaderValue::try_from(format!("Basic {}", STANDARD.encode(pair))).ok()?;
        value.set_sensitive(true);
        Some(value)
    });
    Ok((origin, authorization))
}

impl Exception {
    fn read(text: &str) -> Checked<Exception> {
        if let Ok(network) = text.parse().or(text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Exception::Addresses(network));
        }
        // `.example` means `*.example`, as it does in `NO_PROXY`.
        let star = if text.starts_with('.') { "*" } else { "" };
        let pattern = HostPattern::parse(&format!("{star}{text}")).ok_or_else(|| {
            let forms = "api.example, api.example:8443, \"*.example\" or 10.0.0.0/8";
            Mistake::new(format!("`{text}` is not a host or a network; write it like {forms}"))
        })?;
        Ok(Exception::Hosts(pattern.on_any_port_by_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_people_write_it() {
        for (url, login) in [
            ("http://proxy.example:3128", None),
            ("HTTP://Proxy.Example:3128/", None),
            ("proxy.example:3128", None),
            ("http://ann@proxy.example:3128", Some("ann:")),
            ("http://corp%5Cann:p%40ss@proxy.example:3128", Some("corp\\ann:p@ss")),
            ("http://ann:p@ss/w:rd#@proxy.example:3128", Some("ann:p@ss/w:rd#")),
        ] {
            let (origin, authorization) = read_url(url).unwrap();
            let expected = login.map(|login| format!("Basic {}", STANDARD.encode(login)));
            assert_eq!(origin.to_string(), "http://proxy.example:3128");
            assert_eq!(authorization.map(|value| value.to_str().unwrap().to_owned()), expected);
        }
    }

    #[test]
    fn an_exception_covers_every_port_unless_it_names_one() {
        for (exception, excepted, proxied) in [
            ("Api.Example", "api.example:8443", "www.api.example"),
            ("api.example:443", "api.example", "api.example:8443"),
            ("*.corp.example", "a.b.corp.example:81", "corp.example"),
            (".corp.example", "a.corp.example", "acorp.example"),
            ("*:8443", "api.example:8443", "api.example"),
            ("192.0.2.0/24", "192.0.2.7:81", "192.0.3.7"),
            ("2001:db8::1", "[2001:db8:0::1]:81", "[2001:db8::2]"),
        ] {
            let origin = |authority| Origin::parse(authority, true).unwrap();
            let except = vec![Exception::read(exception).unwrap()];
            let proxy = UpstreamProxy { origin: origin("proxy"), authorization: None, except };
            assert!(!proxy.is_used_for(&origin(excepted)), "{exception}");
            assert!(proxy.is_used_for(&origin(proxied)), "{exception}");
        }
    }
}
