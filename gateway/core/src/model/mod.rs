//! The types that every other module shares. Nothing here does I/O.

mod amount;
mod auto;
mod cache;
mod calendar;
mod capture;
mod credential;
mod fields;
mod header_list;
mod incident;
mod key;
mod kind;
mod limit;
mod mode;
mod origin;
mod random_id;
mod refusal;
mod reply;
mod request;
mod reserve;
mod scope;
mod secret;
mod source;
mod store;
mod thread_cached;
mod throttle;
mod time;

pub use amount::Amount;
pub use auto::{AmountOrigin, AmountSources, Auto, Method, Parts, Portion};
pub use cache::CacheRule;
pub use calendar::{Calendar, Period};
pub use capture::Capture;
pub use credential::{
    AwsKeys, CallCredential, Credential, CredentialForm, Issuer, OAuth2Client, Place,
};
pub use fields::{FieldValue, Fields, JsonPath, PathStep};
pub use header_list::{ItemKey, ListItem};
pub use incident::{Decided, Decision, Hint, Incident, Observed};
pub use key::{BudgetKey, Partition, PauseKey};
pub use kind::Kind;
pub use limit::{Limit, Unit};
pub use mode::Mode;
pub use origin::Origin;
pub use random_id::{long_random_id, random_id};
pub use refusal::{Reason, Refusal};
pub use reply::{Condition, Observe, Pattern, Reply, TimeFormat};
pub use request::{BudgetRequest, Claim, Priority, Timing};
pub use reserve::ReserveId;
pub use scope::{Label, Scope};
pub use secret::{SecretKeys, hex};
pub use source::Source;
pub use store::{OnFailure, PolicySummary, Sentinel, SharedStore, Topology};
pub use thread_cached::{LocalArc, ThreadCachedMap};
pub use throttle::{Backoff, Outcome, Rule, Throttling, Unreadable, WaitSource};
pub use time::{ClockReading, Time};

/// A short name from the policy or a request. Up to 24 bytes need no allocation.
pub type Name = compact_str::CompactString;
