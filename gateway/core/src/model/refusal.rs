//! The reasons for which the gateway refuses a call, and how each is reported.

use std::time::Duration;

use http::StatusCode;

use super::Name;

/// The `Proxy-Status` error type of most reasons.
const REQUEST: &str = "http_request_error";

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

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Refusal {
        let detail = detail.into();
        Refusal { reason, detail, retry_after: None, violated: Vec::new(), sent: false }
    }
}

/// Declares [`Reason`] from a table: each variant's name, status and `Proxy-Status` error type.
macro_rules! reasons {
    ($($reason:ident => ($name:literal, $status:ident, $proxy_error:expr),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($reason,)*
        }

        impl Reason {
            fn properties(self) -> (&'static str, StatusCode, &'static str) {
                match self {
                    $(Reason::$reason => ($name, StatusCode::$status, $proxy_error),)*
                }
            }
        }
    };
}

reasons! {
    Exhausted => ("exhausted", TOO_MANY_REQUESTS, REQUEST),
    Paused => ("paused", TOO_MANY_REQUESTS, REQUEST),
    QueueFull => ("queue_full", TOO_MANY_REQUESTS, REQUEST),
    Limit => ("limit", TOO_MANY_REQUESTS, REQUEST),
    Deadline => ("deadline", TOO_MANY_REQUESTS, REQUEST),
    BadRequest => ("bad_request", BAD_REQUEST, REQUEST),
    CostTooHigh => ("cost_too_high", BAD_REQUEST, REQUEST),
    BodyTooLarge => ("body_too_large", PAYLOAD_TOO_LARGE, REQUEST),
    HeadTooLarge => ("head_too_large", REQUEST_HEADER_FIELDS_TOO_LARGE, REQUEST),
    CallerTimeout => ("caller_timeout", REQUEST_TIMEOUT, REQUEST),
    NotFound => ("not_found", NOT_FOUND, "destination_not_found"),
    Conflict => ("conflict", CONFLICT, REQUEST),
    KeyReused => ("idempotency_key_reused", UNPROCESSABLE_ENTITY, REQUEST),
    Denied => ("denied", FORBIDDEN, "http_request_denied"),
    NoPrice => ("no_price", FORBIDDEN, "http_request_denied"),
DeniedAddress => ("denied_address", FORBIDDEN, "destination_ip_prohibited"),
    Unauthenticated => ("unauthenticated", PROXY_AUTHENTICATION_REQUIRED, "http_request_denied"),
    // For a login in the place of an API key. SDKs show only a 401 as an error of authentication.
    WrongApiKey => ("unauthenticated", UNAUTHORIZED, "http_request_denied"),
    TooManyLogins => ("too_many_logins", TOO_MANY_REQUESTS, "http_request_denied"),
    NoToken => ("credential_unavailable", SERVICE_UNAVAILABLE, "proxy_internal_error"),
    NotCached => ("not_cached", GATEWAY_TIMEOUT, "proxy_internal_response"),
    NoCa => ("no_ca", SERVICE_UNAVAILABLE, "proxy_configuration_error"),
    Dns => ("dns_error", BAD_GATEWAY, "dns_error"),
    ConnectFailed => ("connect_failed", BAD_GATEWAY, "connection_refused"),
    ConnectTimeout => ("connect_timeout", GATEWAY_TIMEOUT, "connection_timeout"),
    UpstreamProxy => ("upstream_proxy", BAD_GATEWAY, "destination_unavailable"),
    UpstreamTls => ("upstream_tls", BAD_GATEWAY, "tls_certificate_error"),
    UpstreamFailed => ("upstream_failed", BAD_GATEWAY, "connection_terminated"),
    UpstreamTimeout => ("upstream_timeout", GATEWAY_TIMEOUT, "connection_read_timeout"),
    ProviderDown => ("provider_down", SERVICE_UNAVAILABLE, "destination_unavailable"),
    StoreUnavailable => ("store_unavailable", SERVICE_UNAVAILABLE, "proxy_internal_error"),
    Overloaded => ("overloaded", SERVICE_UNAVAILABLE, "connection_limit_reached"),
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
        self.status() == StatusCode::TOO_MANY_REQUESTS && self != Reason::TooManyLogins
    }
}
