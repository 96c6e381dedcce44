//! The fourth stage: a connection, and the head to send on it.

use std::time::Duration;

use futures_util::FutureExt;
use http::header::UPGRADE;
use http::{HeaderName, HeaderValue};
use outpace_core::model::{Reason, Refusal};
use pingora::http::RequestHeader;

use super::admit::Admitted;
use super::route::Routed;
use crate::dial::{Needs, Protocol};
use crate::proxy::credentials::Token;
use crate::proxy::upstream::Upstream;
use crate::proxy::{Downstream, Failure, grpc, heads, target};
use crate::telemetry::{CallRecord, Stage};

/// `timeout.idle` for a host of no provider.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// After this many failed attempts, a call gets a connection of its own. A provider that serves only a
/// few requests on each connection could otherwise leave the same call unserved every time.
const FAILURES_BEFORE_NEW_CONNECTION: u32 = 2;

/// An attempt that is ready to go. Nothing of it has reached the provider, so dropping it costs nothing.
pub struct Connected<'p> {
    pub(super) admitted: Admitted<'p>,
    pub(super) upstream: Upstream,
    /// This attempt's own copy. A header that is added here goes to the provider only: the cache,
    /// the logs and a stored deferred call never see it.
    pub(super) head: Box<RequestHeader>,
    /// The token in `head`, if its credential is one.
    pub(super) token: Option<Token>,
}

/// `extra_header` is set on this attempt alone, as the cache's `If-None-Match` is. `failures` is
/// how many of the call's attempts have failed.
pub async fn connect<'p>(
    admitted: Admitted<'p>,
    extra_header: Option<&(HeaderName, HeaderValue)>,
    failures: u32,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Connected<'p>, Failure> {
    let Routed { gateway, policy, target, head, .. } = &admitted.planned.routed;
    let delay = admitted.permit.as_ref().map(|permit| permit.delay()).unwrap_or_default();
    if !delay.is_zero() {
        Box::pin(downstream.unless_left(tokio::time::sleep(delay))).await?;
        record.waited += delay;
    }

    record.begin_stage(Stage::Attempt { status: None }, gateway.clock.now());
    let (origin, provider) = (&target.origin, target.provider.as_deref());
    let mut to = target::destination(policy, origin, provider, target.named);
    let (planned, mut token) = (admitted.planned, None);
    if planned.credential().is_some() {
        let began = gateway.clock.now();
        token = downstream.unless_left(planned.token()).await??;
        to.timeout = to.timeout.saturating_sub(gateway.clock.now() - began);
    }
    let is_new = failures >= FAILURES_BEFORE_NEW_CONNECTION;
    let needs = Needs { head, protocol: protocol_for(head), is_new };
    let connection = match gateway.dialer.reuse(&to, needs) {
        Some(connection) => connection,
        None => downstream.unless_left(Box::pin(gateway.dialer.http(&to, needs))).await??,
    };

    let mut head = head.clone();
    if provider.is_some_and(|it| it.strips_tracing) {
        heads::remove_tracing(&mut head);
    }
    planned.add_credential(&mut head, token.as_ref())?;
    let head = heads::for_attempt(head, origin, connection.is_http2(), downstream.has_body());
    let head = head.and_then(|mut head| {
        if let Some((name, value)) = extra_header {
            head.insert_header(name, value)?;
        }
        connection.rewrite_for_proxy(&mut head).map(|()| Box::new(head))
    });
    let head = head.map_err(|_| Refusal::new(Reason::BadRequest, "the URL is not valid"))?;
    if downstream.left().now_or_never().is_some() {
        return Err(Failure::CallerLeft);
    }
    let upstream = Upstream::new(connection, provider.map_or(IDLE_TIMEOUT, |p| p.idle_timeout));
    Ok(Connected { admitted, upstream, head, token })
}

fn protocol_for(head: &RequestHeader) -> Protocol {
    // The h2 library can send neither an upgrade nor a target that had to be escaped.
    if head.headers.contains_key(UPGRADE) || heads::has_escaped_target(head) {
        Protocol::Http1
    } else if grpc::needs_http2(head) {
        Protocol::Http2
    } else {
        Protocol::Either
    }
}
