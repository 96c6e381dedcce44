//! The first stage: who is calling, and where to.

use std::sync::Arc;

use outpace_core::model::{Name, Priority, Reason, Refusal, Timing};
use outpace_core::policy::Policy;
use pingora::http::RequestHeader;

use super::identify::caller_of;
use crate::proxy::target::{self, CalledUrl, Resolved, Target, WayIn};
use crate::proxy::{CallOptions, Gateway, credentials};
use crate::telemetry::CallRecord;

/// A request whose caller and destination are known, under one version of the policy.
#[derive(Clone)]
pub struct Routed {
    pub gateway: Arc<Gateway>,
    pub policy: Arc<Policy>,
    pub target: Target,
    /// In origin form, with its `Host`.
    pub head: RequestHeader,
    pub(super) options: CallOptions,
    pub(super) timing: Timing,
    /// Read before `policy` was, so that admission notices a reload that came between the two.
    pub(super) generation: u64,
}

#[expect(clippy::large_enum_variant, reason = "boxing would cost every call an allocation")]
pub enum Routing {
    Upstream(Routed),
    Own(OwnRequest),
}

/// A request under [`crate::proxy::OWN_PATH`], which the gateway answers itself.
pub struct OwnRequest {
    /// `None` if the policy lists no callers, so that nobody's name is proven.
    pub caller: Option<Name>,
    /// What follows that prefix. Only `calls/`, which is a call with no id, keeps a slash at its end.
    pub path: String,
    pub query: String,
}

pub async fn route(
    gateway: &Arc<Gateway>,
    request: &RequestHeader,
    way_in: WayIn<'_>,
    record: &mut CallRecord,
) -> Result<Routing, Refusal> {
    let (generation, policy) = (gateway.admission.generation(), gateway.policy());
    let (caller, login) = caller_of(gateway, &policy, request, way_in).await?;
    record.caller = caller.name.clone();
    Ok(match target::resolve(&policy, request, way_in, caller, record)? {
        Resolved::Upstream(target, mut head) => {
            if let Some(credentials) =
                target.provider.as_ref().and_then(|it| it.credentials.as_ref())
                && let Some(login) = login.filter(|_| policy.has_callers())
            {
                credentials::remove_login(&mut head, credentials, &policy, &login)?;
            }
            let (gateway, options, timing) =
                (gateway.clone(), CallOptions::of(&head.headers)?, Timing::Live);
            Routing::Upstream(Routed { gateway, policy, target, head, options, timing, generation })
        }
        Resolved::Own(path) => {
            let caller = policy.has_callers().then(|| record.caller.text.clone());
            let (path, query) = path.split_once('?').unwrap_or((&path, ""));
            Routing::Own(OwnRequest {
                caller,
                path: if path == "calls/" { path } else { path.trim_end_matches('/') }.into(),
                query: query.into(),
            })
        }
    })
}

/// Routes a deferred call under the policy that is in force now. `request` has its method and
/// headers.
pub fn route_stored(
    gateway: &Arc<Gateway>,
    caller: &str,
    request: &RequestHeader,
    url: &CalledUrl,
) -> Result<Routed, Refusal> {
    let (generation, policy) = (gateway.admission.generation(), gateway.policy());
    let denied = |detail| Refusal::new(Reason::Denied, detail);
    let caller = policy.caller_named(caller);
    let caller = caller.ok_or_else(|| denied("the call's caller is no longer in the policy"))?;
    let (target, head) = url.resolve(&policy, request, caller)?;
    if target.provider.is_none() {
        return Err(denied("the call's host is no longer a provider's"));
    }
    let options = CallOptions { max_wait: None, ..CallOptions::of(&head.headers)? };
    let (gateway, timing) = (gateway.clone(), Timing::Deferred);
    Ok(Routed { gateway, policy, target, head, options, timing, generation })
}

impl Routed {
    /// The same request, for the gateway to make on its own at low priority.
    pub fn in_background(&self) -> Routed {
        let options = CallOptions { priority: Some(Priority::Low), max_wait: None };
        Routed { options, ..self.clone() }
    }
}
