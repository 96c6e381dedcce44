//! Our member of `Cache-Status` (RFC 9211).

use http::{HeaderValue, StatusCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheStatus {
    /// `ttl` is the freshness left in seconds, and negative when the reply is stale.
    Hit { ttl: i64 },
    /// The call went to the provider, and its reply was not stored.
    Forwarded(ForwardReason),
    /// The call went to the provider, and its reply is being stored.
    Stored(ForwardReason),
    /// The provider answered 304 to the stored validator.
    Validated { reason: ForwardReason, stored: bool },
    /// The call got the reply that an equal call fetched.
    Collapsed(ForwardReason),
    /// A stale copy was served in place of `failure`.
    Stale { ttl: i64, failure: FetchFailure },
}

/// Why a fetch brought no usable reply. A status is the provider's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchFailure {
    /// The gateway had no budget for the call, or the provider throttled it.
    Limited(Option<StatusCode>),
    /// The provider answered with a server error, or the gateway could not send the call.
    Failed(Option<StatusCode>),
    /// The provider gave no reply.
    Unreachable,
}

/// Why a call went to the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardReason {
    Bypass,
    Method,
    UriMiss,
    VaryMiss,
    Request,
    Stale,
}

impl CacheStatus {
    pub fn header(self) -> HeaderValue {
        let text = match self {
            CacheStatus::Forwarded(reason) => return HeaderValue::from_static(reason.member()),
            CacheStatus::Hit { ttl } => format!("outpace; hit; ttl={ttl}"),
            CacheStatus::Stored(reason) => format!("{}; stored", reason.member()),
            CacheStatus::Validated { reason, stored } => {
                let stored = if stored { "; stored" } else { "" };
                format!("{}; fwd-status=304{stored}", reason.member())
            }
            CacheStatus::Collapsed(reason) => format!("{}; collapsed", reason.member()),
            CacheStatus::Stale { ttl, failure } => stale_member(ttl, failure),
        };
        HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static("outpace"))
    }
}

impl ForwardReason {
    fn member(self) -> &'static str {
        match self {
            ForwardReason::Bypass => "outpace; fwd=bypass",
            ForwardReason::Method => "outpace; fwd=method",
            ForwardReason::UriMiss => "outpace; fwd=uri-miss",
            ForwardReason::VaryMiss => "outpace; fwd=vary-miss",
            ForwardReason::Request => "outpace; fwd=request",
            ForwardReason::Stale => "outpace; fwd=stale",
        }
    }
}

fn stale_member(ttl: i64, failure: FetchFailure) -> String {
    let (reply, detail) = match failure {
        FetchFailure::Limited(reply) => (reply, "stale-when-limited"),
        FetchFailure::Failed(reply) => (reply, "stale-if-error"),
        FetchFailure::Unreachable => (None, "stale-when-unreachable"),
    };
    let start = match reply {
        Some(status) => format!("outpace; fwd=stale; fwd-status={}", status.as_u16()),
        None => "outpace; hit".to_owned(),
    };
    format!("{start}; ttl={ttl}; detail={detail}")
}
