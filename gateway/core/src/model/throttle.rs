//! How a provider signals a throttle, as its policy describes it.

use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Condition, Name, Source, TimeFormat};

#[derive(Clone, Debug)]
pub struct Throttling {
    /// Tried in order. A reply that none matches pauses if it is a 429, or a 503 with
    /// `Retry-After`.
    pub rules: Vec<Rule>,
    /// The names of the scope to pause, sorted, where a rule gives none.
    pub pause: Vec<Name>,
    /// The policy states `pause`; otherwise it is assumed.
    pub pause_declared: bool,
    pub backoff: Backoff,
    pub ramp: Duration,
    pub unreadable: Unreadable,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: Name,
    /// Empty for any status.
    pub statuses: Vec<RangeInclusive<u16>>,
    /// Empty for any route.
    pub routes: Vec<Name>,
    /// All must hold.
    pub conditions: Vec<Condition>,
    pub outcome: Outcome,
    pub pause: Option<Vec<Name>>,
    /// The first source that gives a wait is used. If the reply also has `Retry-After`, the longer
    /// of the two applies.
    pub wait: Vec<WaitSource>,
    /// A longer wait is cut to this, whoever states it.
    pub max_pause: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Throttled,
    /// The allowance is used up. Calls are refused without waiting, and one probe is sent after
    /// each `probe`, or after the stated wait.
    Exhausted {
        probe: Duration,
    },
    Ignore,
}

#[derive(Clone, Debug)]
pub enum WaitSource {
    Reply(Source, TimeFormat),
    /// Until a bucket has gained what the call lacked, in seconds.
    Refill {
        needed: Source,
        left: Option<Source>,
        each_second: Source,
    },
    /// Until the limit of this name resets: at the end of a quota's period, or else after one whole
    /// window.
    Reset(Name),
    /// Applies only if the reply has no readable `Retry-After`.
    Fixed(Duration),
}

impl WaitSource {
    pub fn sources(&self) -> Vec<&Source> {
        match self {
            WaitSource::Reply(source, _) => vec![source],
            WaitSource::Refill { needed, left, each_second } => {
                [needed, each_second].into_iter().chain(left).collect()
            }
            WaitSource::Reset(_) | WaitSource::Fixed(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub first: Duration,
    pub max: Duration,
}

// What a `Retry-After` that is malformed or out of range does: start the usual backoff, or pause
// until an operator resumes. A doc comment here would change the policy's JSON Schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unreadable {
    Backoff,
    Hold,
}
