//! Where a request goes, and on whose behalf, whichever way it came in.

use std::sync::Arc;
use std::time::Duration;

use http::header::HOST;
use http::{HeaderMap, Method};
use outpace_core::model::{Origin, Reason, Refusal};
use outpace_core::policy::{BaseUrl, Caller, Policy, Provider, escapes_root};
use pingora::http::{RequestHeader, ResponseHeader};

use super::connection::Peer;
use super::login::Login;
use super::{heads, site};
use crate::dial::Destination;
use crate::telemetry::{CallRecord, Progress};

/// The gateway itself answers `calls` and `budget` under this path.
pub const OWN_PATH: &str = "/.well-known/outpace/";
/// `timeout.connect` for a host of no provider.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Target {
    pub origin: Origin,
    pub caller: Caller,
    /// `None` for a host of no provider.
    pub provider: Option<Arc<Provider>>,
    /// The policy names this exact host and port, so it may be a private address.
    pub named: bool,
    /// For a call to a base URL, that URL: `http://gateway:8080/crm`.
    pub called_as: Option<String>,
}

#[expect(clippy::large_enum_variant, reason = "boxing would cost every call an allocation")]
pub enum Resolved {
    /// With the request as it goes upstream: in origin form, with its `Host`.
    Upstream(Target, RequestHeader),
    /// With what follows [`OWN_PATH`].
    Own(String),
}

/// A URL in the form in which the caller gave it, from which a later policy can route it again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CalledUrl {
    /// `https://api.example` for a call by proxy. For a call to a base URL, the gateway's
    /// scheme and host.
    pub root: String,
    pub by_base_url: bool,
    /// The path and query under `root`.
    pub target: String,
}

/// An intercepted CONNECT. Its login is checked again for each request inside, since the
/// policy may have changed.
pub struct Tunnel {
    pub origin: Origin,
    pub login: Option<Login>,
}

/// How a request has reached the gateway.
#[derive(Clone, Copy)]
pub struct WayIn<'a> {
    pub peer: Peer,
    pub tunnel: Option<&'a Tunnel>,
    /// Set if the process that this one took over from has passed the request on.
    pub earlier: Option<&'a Progress>,
}

/// The provider whose host this is, and whether the policy names the host exactly.
pub fn provider_of(
    policy: &Policy,
    origin: &Origin,
    caller: &Caller,
) -> Result<(Option<Arc<Provider>>, bool), Refusal> {
    match policy.provider_for(&origin.host, origin.port, caller) {
        Some(found) => Ok((Some(found.provider.clone()), found.exact)),
        None if caller.has_allow => {
            let detail = format!(
                "{} belongs to no provider, and a caller with `allow` may call only providers; \
                     add one for that host",
                origin.host_and_port()
            );
            Err(Refusal::new(Reason::Denied, detail))
        }
        None if policy.deny_unmatched => {
            let detail = format!(
                "the policy has no provider for {}, and `unmatched: deny` refuses other hosts; \
                 add one for that host",
                origin.host_and_port()
            );
            Err(Refusal::new(Reason::Denied, detail))
        }
        None => Ok((None, false)),
    }
}

pub fn destination<'a>(
    policy: &'a Policy,
    origin: &'a Origin,
    provider: Option<&Provider>,
    named: bool,
) -> Destination<'a> {
    let timeout = provider.map_or(CONNECT_TIMEOUT, |provider| provider.connect_timeout);
    let proxy = policy.server.upstream_proxy.as_ref().filter(|proxy| proxy.is_used_for(origin));
    Destination { origin, named, allow_private: &policy.server.allow_private, timeout, proxy }
}

pub fn resolve(
    policy: &Policy,
    request: &RequestHeader,
    WayIn { peer, tunnel, .. }: WayIn<'_>,
    caller: Caller,
    record: &mut CallRecord,
) -> Result<Resolved, Refusal> {
    if request.method == Method::CONNECT {
        return Err(bad("a tunnel cannot be opened inside another"));
    }
    let raw = str::from_utf8(request.raw_path()).map_err(|_| bad("the URL is not UTF-8"))?;
    let (absolute, path) = split_target(raw)?;

    let host = request.headers.get(HOST).map(|host| host.to_str().unwrap_or_default());
    let host = absolute.map(|(_, authority)| authority).or(host);
    let host = host.or(request.uri.authority().map(|authority| authority.as_str()));
    let parse = |authority, tls| Origin::parse(authority, tls).ok_or_else(|| bad("invalid host"));
    let origin = match (tunnel, absolute) {
        (Some(tunnel), _) => {
            let named = host.map(|host| parse(host, tunnel.origin.tls)).transpose()?;
            if named.is_some_and(|named| named != tunnel.origin) {
                return Err(bad("a request in a tunnel must name the tunnel's host and port"));
            }
            tunnel.origin.clone()
        }
        (None, Some((tls, authority))) => parse(authority, tls)?,
        (None, None) => {
            site::refuse_other_sites(&request.headers, &policy.server, policy.has_callers())?;
            // A client with a base URL puts the provider's name before every path, ours included.
            let under_base = path.get(1..).and_then(|path| path.get(path.find('/')?..));
            if let Some(rest) = own_path(path).or_else(|| own_path(under_base?)) {
                return Ok(Resolved::Own(rest));
            }
            let scheme = if peer.has_tls || is_behind_tls(policy, &request.headers) {
                "https"
            } else {
                "http"
            };
            let (target, head) =
                to_base_url(policy, request, path, (scheme, host.unwrap_or_default()), caller)?;
            return Ok(Resolved::Upstream(target, head));
        }
    };
    record.host = origin.host.clone();
    let (target, head) = to_host(policy, request, path, (origin, host), caller)?;
    match own_path(path).filter(|_| target.provider.is_some()) {
        Some(rest) => Ok(Resolved::Own(rest)),
        None => Ok(Resolved::Upstream(target, head)),
    }
}

/// Whether a terminator in front of the gateway says that the caller used TLS. It is believed only with
/// `allow_from`, outside of which no peer can connect.
fn is_behind_tls(policy: &Policy, headers: &HeaderMap) -> bool {
    let first = || headers.get("x-forwarded-proto")?.as_bytes().split(|byte| *byte == b',').next();
    !policy.server.allow_from.is_empty()
        && first().is_some_and(|it| it.trim_ascii().eq_ignore_ascii_case(b"https"))
}

fn own_path(path: &str) -> Option<String> {
    let is_ours = |rest: &&str| matches!(rest.split(['/', '?']).next(), Some("calls" | "budget"));
    path.strip_prefix(OWN_PATH).filter(is_ours).map(String::from)
}

impl CalledUrl {
    pub fn of(target: &Target, head: &RequestHeader) -> CalledUrl {
        let path = str::from_utf8(head.raw_path()).unwrap_or_default();
        let (Some(provider), Some(called_as)) = (&target.provider, &target.called_as) else {
            return CalledUrl {
                root: target.origin.to_string(),
                by_base_url: false,
                target: path.into(),
            };
        };
        let base = provider.base_url.as_ref().map_or("", |base| &base.path);
        let root = called_as.rsplit_once('/').map_or("", |(root, _)| root).into();
        let target = format!("/{}{}", provider.name, path.strip_prefix(base).unwrap_or(path));
        CalledUrl { root, by_base_url: true, target }
    }

    /// Where the call goes under `policy`. `head` has its method and headers.
    pub fn resolve(
        &self,
        policy: &Policy,
        head: &RequestHeader,
        caller: Caller,
    ) -> Result<(Target, RequestHeader), Refusal> {
        let (tls, authority) = split_target(&self.root)?.0.ok_or_else(|| bad("invalid host"))?;
        if self.by_base_url {
            let scheme = if tls { "https" } else { "http" };
            return to_base_url(policy, head, &self.target, (scheme, authority), caller);
        }
        let origin = Origin::parse(authority, tls).ok_or_else(|| bad("invalid host"))?;
        to_host(policy, head, &self.target, (origin, None), caller)
    }
}

/// `host` is as the caller wrote it.
fn to_host(
    policy: &Policy,
    request: &RequestHeader,
    path: &str,
    (origin, host): (Origin, Option<&str>),
    caller: Caller,
) -> Result<(Target, RequestHeader), Refusal> {
    let (provider, named) = provider_of(policy, &origin, &caller)?;
    let mut target = Target { origin, caller, provider, named, called_as: None };
    let host = match host.filter(|_| !target.upgrade_to_tls()) {
        Some(host) => host,
        None => &target.origin.authority(),
    };
    let head = heads::for_upstream(request, path, host)?;
    Ok((target, head))
}

/// The provider that a path such as `/crm/items` names, its base URL, and the rest of the path.
pub fn base_url_of<'a>(
    policy: &'a Policy,
    path: &'a str,
    caller: &Caller,
) -> Result<(&'a Arc<Provider>, &'a BaseUrl, &'a str), Refusal> {
    let path = path.strip_prefix('/').unwrap_or(path);
    let (name, rest) = path.split_at(path.find(['/', '?']).unwrap_or(path.len()));
    let provider = policy.provider_once_named(name).filter(|provider| provider.serves(caller));
    let Some((provider, base)) = provider.and_then(|found| Some((found, found.base_url.as_ref()?)))
    else {
        let detail = "the path does not start with the name of a provider that has a base_url; call \
             /PROVIDER/PATH, or use the gateway as a proxy";
        return Err(Refusal::new(Reason::NotFound, detail));
    };
    if escapes_root(rest.split('?').next().unwrap_or_default()) {
        return Err(bad("the path leaves the provider's base_url; remove its .. segments"));
    }
    Ok((provider, base, rest))
}

fn to_base_url(
    policy: &Policy,
    request: &RequestHeader,
    path: &str,
    (scheme, gateway): (&str, &str),
    caller: Caller,
) -> Result<(Target, RequestHeader), Refusal> {
    let (provider, base, rest) = base_url_of(policy, path, &caller)?;
    let head =
        heads::for_upstream(request, &format!("{}{rest}", base.path), &base.origin.authority())?;
    let called_as = Some(format!("{scheme}://{gateway}/{}", provider.name));
    let provider = Some(provider.clone());
    Ok((Target { origin: base.origin.clone(), caller, provider, named: true, called_as }, head))
}

impl Target {
    /// For a call to a base URL, makes the reply's links to the provider lead back to the gateway.
    pub fn rewrite_links(&self, head: &mut ResponseHeader) {
        let base = self.provider.as_ref().and_then(|provider| provider.base_url.as_ref());
        if let Some((base, called_as)) = base.zip(self.called_as.as_ref()) {
            heads::rewrite_links(head, base, called_as);
        }
    }

    /// Turns an `http://` call into an `https://` one if the provider's base URL has TLS, so that no
    /// API key crosses the network in the clear. Returns whether it did.
    fn upgrade_to_tls(&mut self) -> bool {
        let base = self.provider.as_ref().and_then(|provider| provider.base_url.as_ref());
        let secure = base.map(|base| &base.origin).filter(|base| {
            let ours = &self.origin;
            base.tls && !ours.tls && base.host == ours.host && [80, base.port].contains(&ours.port)
        });
        secure.map(|base| (self.origin, self.named) = (base.clone(), true)).is_some()
    }
}

/// Whether an absolute URL is https, and its authority.
type Absolute<'a> = (bool, &'a str);

/// Separates the scheme and authority, if the target has them, from its path and query.
pub fn split_target(target: &str) -> Result<(Option<Absolute<'_>>, &str), Refusal> {
    if target.starts_with('/') || target == "*" {
        return Ok((None, target));
    }
    let is = |scheme: &str, names: [&str; 2]| names.iter().any(|n| n.eq_ignore_ascii_case(scheme));
    let (tls, rest) = match target.split_once("://") {
        // aiohttp leaves a WebSocket's own scheme in the URL.
        Some((scheme, rest)) if is(scheme, ["http", "ws"]) => (false, rest),
        Some((scheme, rest)) if is(scheme, ["https", "wss"]) => (true, rest),
        _ => return Err(bad("the URL must start with http://, https:// or /")),
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    Ok((Some((tls, authority)), path))
}

fn bad(detail: &str) -> Refusal {
    Refusal::new(Reason::BadRequest, detail)
}
