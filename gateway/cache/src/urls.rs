//! Reading the URLs that name a stored reply: in a write's `Location`, and in a purge.

use http::Uri;
use outpace_core::model::Origin;

/// The path and query that `reference` names, if that is on `origin`. A relative reference is read
/// against `target`: `7` in the reply to `/items/new` is `/items/7`.
pub fn resolve(origin: &Origin, target: &str, reference: &str) -> Option<String> {
    let reference = reference.split('#').next()?;
    let path = target.split('?').next()?;
    let absolute = match reference.split(['/', '?']).next()? {
        "" if reference.starts_with("//") => format!("{}:{reference}", origin.scheme()),
        "" if reference.starts_with('/') => return Some(reference.to_owned()),
        "" => return Some(format!("{path}{reference}")),
        scheme if scheme.ends_with(':') => reference.to_owned(),
        _ => return Some(format!("{}/{reference}", path.rsplit_once('/')?.0)),
    };
    let (named, target) = split_url(&absolute)?;
    (named == *origin).then_some(target)
}

pub fn split_url(url: &str) -> Option<(Origin, String)> {
    let url: Uri = url.parse().ok()?;
    let tls = match url.scheme_str()? {
        "https" => true,
        "http" => false,
        _ => return None,
    };
    let target = match url.query() {
        Some(query) => format!("{}?{query}", url.path()),
        None => url.path().to_owned(),
    };
    Some((Origin::parse(url.authority()?.as_str(), tls)?, target))
}
