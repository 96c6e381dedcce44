//! The start of the first stage: who is calling.

use outpace_core::model::{Name, Origin, Reason, Refusal};
use outpace_core::policy::{Caller, Policy};
use pingora::http::RequestHeader;

use crate::proxy::connection::Peer;
use crate::proxy::login::Login;
use crate::proxy::target::{OWN_PATH, WayIn, split_target};
use crate::proxy::{Gateway, heads};

/// Also returns the login that the caller gave.
pub async fn caller_of(
    gateway: &Gateway,
    policy: &Policy,
    request: &RequestHeader,
    WayIn { peer, tunnel, .. }: WayIn<'_>,
) -> Result<(Caller, Option<Login>), Refusal> {
    let login = tunnel.and_then(|it| it.login.clone()).or_else(|| Login::of(&request.headers));
    let as_key = (login.is_none() && tunnel.is_none() && policy.has_callers())
        .then(|| login_as_key(policy, request));
    let Some(login) = as_key.flatten() else {
        return Ok((identify(gateway, policy, login.as_ref(), peer).await?, login));
    };
    match identify(gateway, policy, login.as_ref(), peer).await {
        Err(refusal) if refusal.reason == Reason::Unauthenticated => Err(Refusal::new(
            Reason::WrongApiKey,
            "the API key is not a caller's name and password; set it to NAME:PASSWORD",
        )),
        result => Ok((result?, login)),
    }
}

/// Checks a login. Repeated wrong ones make it slow.
pub async fn identify(
    gateway: &Gateway,
    policy: &Policy,
    login: Option<&Login>,
    peer: Peer,
) -> Result<Caller, Refusal> {
    let pair = login.map(Login::name_and_password);
    let caller = policy.caller(pair);
    if let Some((name, _)) = pair.filter(|_| policy.has_callers()) {
        let is_known = caller.is_some() || policy.caller_named(name).is_some();
        let name = if is_known { name.into() } else { Name::default() };
        let wait =
            gateway.wrong_logins.wait(peer.address, name, caller.is_some(), gateway.clock.now())?;
        if !wait.is_zero() {
            Box::pin(tokio::time::sleep(wait)).await;
        }
    }
    caller.ok_or_else(|| {
        let detail = match pair {
            Some(_) => "the caller's name or password is wrong",
            None => {
                "the gateway needs a caller's name and password; put them in the proxy's URL, \
                 or in Egress-Caller, as NAME:PASSWORD"
            }
        };
        Refusal::new(Reason::Unauthenticated, detail)
    })
}

/// The outer `None` is for a request whose API key cannot stand for a login, because it is for no
/// provider that has a credential.
fn login_as_key(policy: &Policy, request: &RequestHeader) -> Option<Option<Login>> {
    let target = heads::target_for_policy(request);
    let (absolute, target) = split_target(&target).ok()?;
    let (path, query) = heads::path_and_query(target);
    let mut all = policy.providers.iter().filter(|it| it.credentials.is_some());
    let login_for = |provider: &outpace_core::policy::Provider| {
        Some(provider.credentials.as_ref()?.login_in(&request.headers, query).map(Login))
    };
    match absolute {
        // Many clients send a proxy its password only after a 407, so one without a login must get that.
        Some((tls, authority)) => {
            let origin = Origin::parse(authority, tls)?;
            login_for(all.find(|provider| provider.covers(&origin))?).filter(Option::is_some)
        }
        None if path.starts_with(OWN_PATH) => {
            all.find_map(|it| login_for(it).filter(Option::is_some))
        }
        None => login_for(policy.provider_once_named(path.split('/').nth(1)?)?),
    }
}
