//! Where spend, pauses and incidents are kept.
//!
//! The arithmetic is in `outpace_core::budget`. A store makes it atomic and durable, and decides
//! what follows from how it keeps things: which scopes are past `max_scopes` and share one budget,
//! how much counts as spent after a crash or an outage, which node's turn it is, and how much of
//! each limit a node may use while Redis is down. It knows nothing of HTTP or of this node's queues.

mod embedded;
pub mod files;
mod interface;
mod learners;
pub mod redis;
pub mod sqlite;
#[cfg(test)]
mod tests;

pub use self::embedded::{Embedded, LateChange, Opening};
pub use self::interface::*;
pub use self::redis::Redis;
pub use learners::{Learner, Learners};
