//! The reasons for which the gateway refuses a call, and how each is reported.

use std::time::Duration;

use http::StatusCode;

use super::Name;

/// A reply that the gateway gives in place of a provider's.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// A sentence for people. It never holds a credential, a path or a query.
    pub detail: String,
    pub retry_after: Option<Duration>,
    /// The limits that had no room.
    pub violated: Vec<Name>,
    /// The provider may have received the call.
    pub sent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Exhausted,
    Paused,
    QueueFull,
    Limit,
    Deadline,
    BadRequest,
    CostTooHigh,
    BodyTooLarge,
    HeadTooLarge,
    CallerTimeout,
    NotFound,
    Conflict,
    KeyReused,
    Denied,
    DeniedAddress,
    Unauthenticated,
    NotCached,
    NoCa,
    Dns,
    ConnectFailed,
    ConnectTimeout,
    UpstreamProxy,
    UpstreamTls,
    UpstreamFailed,
    UpstreamTimeout,
    StoreUnavailable,
    Overloaded,
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Refusal {
        let detail = detail.into();
        Refusal { reason, detail, retry_after: None, violated: Vec::new(), sent: false }
    }
}

impl Reason {
    /// As in a refusal's `reason` and the `outcome` of `requests_total`.
    pub fn name(self) -> &'static str {
        self.properties().0
    }

    pub fn status(self) -> StatusCode {
        self.properties().1
    }

    /// The error type of RFC 9209.
    pub fn proxy_error(self) -> &'static str {
        self.properties().2
    }

    /// Whether the call was refused for lack of budget or for a pause, and not for an error.
    pub fn is_limited(self) -> bool {
        self.status() == StatusCode::TOO_MANY_REQUESTS
    }

    /// The reason's name, its status and its `Proxy-Status` error type.
    #[rustfmt::skip]
    fn properties(self) -> (&'static str, StatusCode, &'static str) {
        use StatusCode as S;
        const REQUEST: &str = "http_request_error";
        match self {
            Reason::Exhausted => ("exhausted", S::TOO_MANY_REQUESTS, REQUEST),
            Reason::Paused => ("paused", S::TOO_MANY_REQUESTS, REQUEST),
            Reason::QueueFull => ("queue_full", S::TOO_MANY_REQUESTS, REQUEST),
            Reason::Limit => ("limit", S::TOO_MANY_REQUESTS, REQUEST),
            Reason::Deadline => ("deadline", S::TOO_MANY_REQUESTS, REQUEST),
            Reason::BadRequest => ("bad_request", S::BAD_REQUEST, REQUEST),
            Reason::CostTooHigh => ("cost_too_high", S::BAD_REQUEST, REQUEST),
            Reason::BodyTooLarge => ("body_too_large", S::PAYLOAD_TOO_LARGE, REQUEST),
            Reason::HeadTooLarge => ("head_too_large", S::REQUEST_HEADER_FIELDS_TOO_LARGE, REQUEST),
            Reason::CallerTimeout => ("caller_timeout", S::REQUEST_TIMEOUT, REQUEST),
            Reason::NotFound => ("not_found", S::NOT_FOUND, "destination_not_found"),
            Reason::Conflict => ("conflict", S::CONFLICT, REQUEST),
            Reason::KeyReused => ("idempotency_key_reused", S::UNPROCESSABLE_ENTITY, REQUEST),
            Reason::Denied => ("denied", S::FORBIDDEN, "http_request_denied"),
            Reason::DeniedAddress => ("denied_address", S::FORBIDDEN, "destination_ip_prohibited"),
            Reason::Unauthenticated => ("unauthenticated", S::PROXY_AUTHENTICATION_REQUIRED, "http_request_denied"),
            Reason::NotCached => ("not_cached", S::GATEWAY_TIMEOUT, "proxy_internal_response"),
            Reason::NoCa => ("no_ca", S::SERVICE_UNAVAILABLE, "proxy_configuration_error"),
            Reason::Dns => ("dns_error", S::BAD_GATEWAY, "dns_error"),
            Reason::ConnectFailed => ("connect_failed", S::BAD_GATEWAY, "connection_refused"),
            Reason::ConnectTimeout => ("connect_timeout", S::GATEWAY_TIMEOUT, "connection_timeout"),
            Reason::UpstreamProxy => ("upstream_proxy", S::BAD_GATEWAY, "destination_unavailable"),
            Reason::UpstreamTls => ("upstream_tls", S::BAD_GATEWAY, "tls_certificate_error"),
            Reason::UpstreamFailed => ("upstream_failed", S::BAD_GATEWAY, "connection_terminated"),
            Reason::UpstreamTimeout => ("upstream_timeout", S::GATEWAY_TIMEOUT, "connection_read_timeout"),
            Reason::StoreUnavailable => ("store_unavailable", S::SERVICE_UNAVAILABLE, "proxy_internal_error"),
            Reason::Overloaded => ("overloaded", S::SERVICE_UNAVAILABLE, "connection_limit_reached"),
        }
    }
}
