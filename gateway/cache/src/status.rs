//! Our member of `Cache-Status` (RFC 9211).

use http::{HeaderValue, StatusCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// `ttl` is the freshness left in seconds, and negative when stale.
    Hit {
        ttl: i64,
    },
    Forwarded(Forward),
    Stored(Forward),
    /// The provider answered 304 to the stored validator.
    Validated {
        why: Forward,
        stored: bool,
    },
    Collapsed(Forward),
    /// A stale copy in place of a refusal or, with its status, of the provider's throttle.
    Limited {
        ttl: i64,
        reply: Option<StatusCode>,
    },
    /// A stale copy in place of a failure.
    Failed {
        ttl: i64,
        reply: Option<StatusCode>,
    },
}

/// Why a call went to the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forward {
    Bypass,
    Method,
    UriMiss,
    VaryMiss,
    Request,
    Stale,
}

impl Status {
    pub fn header(self) -> HeaderValue {
        let text = match self {
            Status::Forwarded(why) => return HeaderValue::from_static(why.member()),
            Status::Hit { ttl } => format!("outpace; hit; ttl={ttl}"),
            Status::Stored(why) => format!("{}; stored", why.member()),
            Status::Validated { why, stored } => {
                format!("{}; fwd-status=304{}", why.member(), if stored { "; stored" } else { "" })
            }
            Status::Collapsed(why) => format!("{}; collapsed", why.member()),
            Status::Limited { ttl, reply } => stand_in(ttl, reply, "stale-when-limited"),
            Status::Failed { ttl, reply } => stand_in(ttl, reply, "stale-if-error"),
        };
        HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static("outpace"))
    }
}

impl Forward {
    fn member(self) -> &'static str {
        match self {
            Forward::Bypass => "outpace; fwd=bypass",
            Forward::Method => "outpace; fwd=method",
            Forward::UriMiss => "outpace; fwd=uri-miss",
            Forward::VaryMiss => "outpace; fwd=vary-miss",
            Forward::Request => "outpace; fwd=request",
            Forward::Stale => "outpace; fwd=stale",
        }
    }
}

fn stand_in(ttl: i64, reply: Option<StatusCode>, detail: &str) -> String {
    let start = match reply {
        Some(status) => format!("outpace; fwd=stale; fwd-status={}", status.as_u16()),
        None => "outpace; hit".to_owned(),
    };
    format!("{start}; ttl={ttl}; detail={detail}")
}
