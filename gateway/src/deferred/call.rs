//! What is known of a stored call without the secret.

use outpace_core::model::{Name, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A request or a reply of up to this size never waits for memory. The bound on the number of calls
/// in memory also bounds what these take.
pub const SMALL_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct StoredCall {
    /// The first half of its id. Operators name the call by this, but only the whole id gives its reply.
    pub reference: Name,
    /// Grows with each call that is accepted.
    pub serial: i64,
    pub backlog: Backlog,
    pub about: CallSummary,
    /// The whole id and the request's fingerprint, sealed.
    pub sealed_id: Vec<u8>,
    pub submitted: Time,
    /// It is not sent before this.
    pub eligible: Time,
    pub deadline: Time,
    pub ended: Option<Time>,
    pub state: State,
    pub cause: Cause,
    /// How often it has been handed to the provider.
    pub attempts: u32,
    /// How often it has gone back to waiting after a failure, whether or not it had been sent.
    pub requeues: u32,
    /// The status of the provider's last reply.
    pub status: Option<u16>,
    /// The bytes of the sealed request or, once the call has ended, of the sealed reply.
    pub size: u64,
    /// A person should look at it.
    pub review: bool,
    /// A keyed hash that the calls with its caller, provider and credential share. A call from an earlier
    /// release has none.
    pub credential: Option<Name>,
    /// Grows with each call that ends.
    pub end_number: Option<i64>,
}

/// One caller's calls that need the same limits. They go in order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Backlog {
    /// The provider's stored name.
    pub provider: Name,
    pub key: Name,
}

/// What operators are shown of a call. It is stored as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallSummary {
    /// The account's stored name.
    pub account: Name,
    pub caller: Name,
    pub method: Name,
    /// The route's template, never the path.
    pub route: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[derive(strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[schemars(rename = "CallState")]
pub enum State {
    Waiting,
    Running,
    Done,
    Failed,
    Expired,
    Superseded,
    Cancelled,
    Unknown,
}

/// Why a call is in its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub reason: Name,
    /// Empty where the reason says it all. It never holds a credential, a path or a query.
    pub detail: String,
}

impl StoredCall {
    pub fn is_small(&self) -> bool {
        self.size <= SMALL_BYTES as u64
    }

    /// It waits because the provider keeps rejecting its credential.
    pub fn is_held(&self) -> bool {
        self.state == State::Waiting && self.cause == Cause::CREDENTIAL_REJECTED
    }

    pub fn has_reply(&self) -> bool {
        self.state.is_final() && self.size > 0
    }
}

impl State {
    pub const ALL: [State; 8] = [
        State::Waiting,
        State::Running,
        State::Done,
        State::Failed,
        State::Expired,
        State::Superseded,
        State::Cancelled,
        State::Unknown,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn named(name: &str) -> Option<State> {
        State::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(name))
    }

    pub fn is_final(self) -> bool {
        !matches!(self, State::Waiting | State::Running)
    }

    pub fn needs_review(self) -> bool {
        matches!(self, State::Failed | State::Unknown)
    }
}

impl Cause {
    pub const QUEUED: Cause = Cause::plain("queued");
    pub const SENT: Cause = Cause::plain("sent");
    pub const ANSWERED: Cause = Cause::plain("answered");
    pub const THROTTLED: Cause = Cause::plain("throttled");
    pub const TOKEN_REJECTED: Cause = Cause::plain("token_rejected");
    pub const CREDENTIAL_REJECTED: Cause = Cause::plain("credential_rejected");
    pub const UNPROCESSED: Cause = Cause::plain("unprocessed");
    pub const PROVIDER_DOWN: Cause = Cause::plain("provider_down");
    pub const REPLY_CUT_OFF: Cause = Cause::plain("reply_cut_off");
    pub const REPLY_TOO_LARGE: Cause = Cause::plain("reply_too_large");
    pub const INTERRUPTED: Cause = Cause::plain("interrupted");
    pub const NOT_REPEATABLE: Cause = Cause::plain("not_repeatable");
    pub const UNREADABLE: Cause = Cause::plain("unreadable");
    pub const DEADLINE: Cause = Cause::plain("deadline");
    pub const NEWER_CALL: Cause = Cause::plain("newer_call");
    pub const BY_CALLER: Cause = Cause::plain("by_caller");
    pub const BY_OPERATOR: Cause = Cause::plain("by_operator");

    const fn plain(reason: &'static str) -> Cause {
        Cause { reason: Name::const_new(reason), detail: String::new() }
    }

    /// A sentence for people.
    pub fn explained(&self) -> &str {
        match self.reason.as_str() {
            _ if !self.detail.is_empty() => &self.detail,
            "queued" => "the call waits for its turn",
            "sent" => "the call has been sent, and its reply has not ended",
            "answered" => "the provider answered",
            "throttled" => "the provider throttled the call",
            "unprocessed" => "the provider did not process the call, which will be sent again",
            "token_rejected" => {
                "the provider rejected the gateway's token, and the call waits to go with a new one"
            }
            "credential_rejected" => {
                "the provider keeps answering 401 to this credential; replace it"
            }
            "provider_down" => "the provider is down, and the call waits until it is back",
            "reply_cut_off" => "the provider answered, but its reply broke off",
            "reply_too_large" => "the provider answered, but there was no room to keep its reply",
            "interrupted" => "the gateway stopped while it sent the call, which may have arrived",
            "not_repeatable" => "the call has been sent, and the policy no longer allows it again",
            "unreadable" => "the stored request is damaged",
            "deadline" => "the call's time ran out while it waited",
            "newer_call" => "a later call had the same Egress-Supersede key",
            "by_caller" => "its caller cancelled the call",
            "by_operator" => "an operator cancelled the call",
            other => other,
        }
    }
}
