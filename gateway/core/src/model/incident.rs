//! The record that is kept of each throttle. Doc comments on these types are part of the admin
//! API's OpenAPI document.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::{Time, random_id};

/// The record of one throttle. It is stored and served as it stands here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    /// Sorts in order of receipt.
    pub id: String,
    #[schemars(with = "String")]
    pub received_at: Timestamp,
    /// The call's `Egress-Request-Id`.
    pub request_id: Option<String>,
    pub provider_request_id: Option<String>,
    pub trace_id: Option<String>,
    pub policy_revision: String,
    pub provider: String,
    pub account: String,
    pub caller: String,
    pub method: String,
    /// The route's template, never the path.
    pub route: Option<String>,
    /// The query's names, never their values.
    pub query: Vec<String>,
    pub observed: Observed,
    pub decided: Decided,
}

/// What the provider said, and how things stood.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Observed {
    pub status: u16,
    /// Each `Retry-After` line as it came.
    pub retry_after: Vec<String>,
    pub read_as: Hint,
    /// The wait that the reply stated, in `Retry-After` or where a rule looks.
    pub wait_seconds: Option<f64>,
    /// The reply's `Date`.
    pub date: Option<String>,
    /// This node's recent calls a second to the provider.
    pub calls_per_second: f64,
    /// This node's calls to the provider.
    pub in_flight: u64,
    pub queue_oldest_seconds: f64,
}

/// What the gateway made of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Decided {
    /// The rule that matched, if any did.
    pub rule: Option<String>,
    pub exhausted: bool,
    pub scope: String,
    /// The policy names this scope; otherwise it was assumed.
    pub scope_declared: bool,
    pub decision: Decision,
    /// A person should look at what the provider sent.
    pub review: bool,
    /// Absent while the scope is held for an operator.
    #[schemars(with = "Option<String>")]
    pub resume_at: Option<Timestamp>,
}

/// How `Retry-After` was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Hint {
    Seconds,
    Date,
    Nonstandard,
    Absent,
    Malformed,
    OutOfRange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// The gateway sends the call again after the pause.
    Retry,
    /// The call is not sent again now; it may be made after the pause.
    Defer,
    /// The wait could not be read in a standard way.
    Review,
    /// The allowance is exhausted.
    Stop,
}

impl Incident {
    pub const MAX_KEPT: usize = 10_000;
    pub const MAX_AGE: std::time::Duration = std::time::Duration::from_secs(30 * 86_400);

    pub fn new_id(received: Time) -> String {
        format!("{}{:06x}", Incident::first_id_at(received), random_id() % (1 << 24))
    }

    /// Sorts before the id of every incident from `time` on.
    pub fn first_id_at(time: Time) -> String {
        format!("{:014x}", time.micros())
    }
}

impl Hint {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_unreadable(self) -> bool {
        matches!(self, Hint::Malformed | Hint::OutOfRange)
    }

    pub fn needs_review(self) -> bool {
        self == Hint::Nonstandard || self.is_unreadable()
    }
}
