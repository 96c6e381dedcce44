//! The fourth stage: a connection, and the head to send on it.

use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderName, HeaderValue};
use outpace_core::model::{Reason, Refusal};
use pingora::http::RequestHeader;

use super::admit::Admitted;
use super::route::Routed;
use crate::proxy::upstream::Upstream;
use crate::proxy::{Downstream, Failure, heads, target};
use crate::telemetry::CallRecord;

/// `timeout.idle` for a host of no provider.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// An attempt that is ready to go. Nothing of it has reached the provider.
pub struct Connected<'p> {
    pub(super) admitted: Admitted<'p>,
    pub(super) upstream: Upstream,
    /// This attempt's own copy. A header that is added here goes to the provider only: the cache,
    /// the logs and a stored deferred call never see it.
    pub(super) head: Box<RequestHeader>,
}

/// `extra_header` is set on this attempt alone, as the cache's `If-None-Match` is.
pub async fn connect<'p>(
    admitted: Admitted<'p>,
    extra_header: Option<&(HeaderName, HeaderValue)>,
    downstream: &mut Downstream,
    record: &mut CallRecord,
) -> Result<Connected<'p>, Failure> {
    let Routed { gateway, policy, target, head, .. } = &admitted.planned.routed;
    let delay = admitted.permit.as_ref().map(|permit| permit.delay()).unwrap_or_default();
    if !delay.is_zero() {
        Box::pin(downstream.unless_left(tokio::time::sleep(delay))).await?;
        record.waited += delay;
    }

    let (origin, provider) = (&target.origin, target.provider.as_deref());
    let to = target::destination(policy, origin, provider, target.named);
    let connection = match gateway.dialer.reuse(&to, head).await {
        Some(connection) => connection,
        None => downstream.unless_left(Box::pin(gateway.dialer.http(&to, head))).await??,
    };

    let is_http2 = connection.session.as_http2().is_some();
    let head = heads::for_attempt(head, origin, is_http2, downstream.has_body());
    let head = head.and_then(|mut head| {
        if let Some((name, value)) = extra_header {
            head.insert_header(name, value)?;
        }
        connection.rewrite_for_proxy(&mut head).map(|()| Box::new(head))
    });
    let upstream = Upstream::new(connection, provider.map_or(IDLE_TIMEOUT, |p| p.idle_timeout));
    let failure = match head {
        Err(_) => Refusal::new(Reason::BadRequest, "the URL is not valid").into(),
        Ok(_) if downstream.left().now_or_never().is_some() => Failure::CallerLeft,
        Ok(head) => return Ok(Connected { admitted, upstream, head }),
    };
    Box::pin(upstream.release(&gateway.dialer)).await;
    Err(failure)
}

impl Connected<'_> {
    /// Gives the attempt up, which costs nothing.
    pub async fn abandon(self) {
        self.upstream.release(&self.admitted.planned.routed.gateway.dialer).await;
    }
}
