//! The words that every other module shares. Nothing here does I/O.

mod amount;
mod ask;
mod cache;
mod calendar;
mod directory;
mod fields;
mod incident;
mod keys;
mod limit;
mod origin;
mod reading;
mod refusal;
mod scope;
mod store;
mod throttle;
mod time;

pub use amount::Amount;
pub use ask::{Ask, Claim, Priority};
pub use cache::CacheRule;
pub use calendar::{Calendar, Period};
pub use directory::{Directory, Handle};
pub use fields::{Fields, JsonPath, Step, Value};
pub use incident::{Decided, Decision, Hint, Incident, Observed};
pub use keys::{Keys, hex};
pub use limit::{Kind, Lane, Limit, Unit};
pub use origin::Origin;
pub use reading::{Condition, Observe, Pattern, Reply, Source, TimeFormat};
pub use refusal::{Reason, Refusal};
pub use scope::{Label, Scope};
pub use store::{Edition, Sentinel, SharedStore, Topology};
pub use throttle::{Backoff, Outcome, Rule, Throttling, Unreadable, WaitSource};
pub use time::{Clock, Time};

/// A short name from the policy or a request. Up to 24 bytes need no allocation.
pub type Name = compact_str::CompactString;
