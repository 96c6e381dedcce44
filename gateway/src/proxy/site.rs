use http::HeaderMap;
use http::header::{HOST, ORIGIN};
use outpace_core::model::{Origin, Reason, Refusal};
use outpace_core::policy::Server;

/// Keeps another site's page in a browser from using a request addressed to the gateway itself.
///
/// If the gateway needs no password, this also refuses a `Host` that is not one of its names. That
/// stops a site which has pointed its own DNS name at the gateway's address.
pub fn refuse_other_sites(
    headers: &HeaderMap,
    server: &Server,
    has_password: bool,
) -> Result<(), Refusal> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(HOST.as_str());
    let same_origin = |origin: &str| {
        origin.split_once("://").is_some_and(|(scheme, authority)| {
            let parse = |authority| Origin::parse(authority, scheme == "https");
            parse(authority).is_some_and(|origin| host.and_then(parse) == Some(origin))
        })
    };
    // An image or a script is fetched without `Origin`.
    let embedded = matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"))
        && text("sec-fetch-dest") != Some("document");
    // A reverse proxy may have changed `Host`. No page can forge what the browser says here.
    let is_own_page = text("sec-fetch-site") == Some("same-origin");
    if embedded
        || (!is_own_page && text(ORIGIN.as_str()).is_some_and(|origin| !same_origin(origin)))
    {
        return Err(Refusal::new(
            Reason::Denied,
            "another site's page may not call the gateway; make the call from a server",
        ));
    }
    let ours = |host: Origin| {
        host.ip().is_some() || !host.host.contains('.') || server.names.contains(&host.host)
    };
    if !has_password && host.is_some_and(|host| !Origin::parse(host, false).is_some_and(ours)) {
        let detail = "the gateway does not go by this name; list it in server.names";
        return Err(Refusal::new(Reason::Denied, detail));
    }
    Ok(())
}
