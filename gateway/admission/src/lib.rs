//! Admission decides whether a call goes now, waits its turn or is refused. It adds queues, timers
//! and permits to the arithmetic in `budget` and the state in `store`.
//!
//! A call that competes with no waiting call goes straight to the store. Any other joins the queue
//! that its request names (`wait`, `scope_queue`), which belongs to its partition (`partition`). An
//! admitted call gets a [`Permit`].

mod admission;
mod blocked_time;
mod learning;
mod outlook;
mod partition;
mod permit;
mod refusal;
mod scope_queue;
#[cfg(any(test, feature = "testing"))]
pub mod simulation;
#[cfg(test)]
mod tests;
mod traffic;
mod wait;
mod watching;

pub use admission::Admission;
pub use outlook::{Calls, Outlook};
pub use partition::{Load, Waiting};
pub use permit::Permit;
pub use refusal::{AdmitError, DetailedRefusal};
pub use wait::WaitOptions;
pub use watching::{STORE_PATIENCE, WouldHave};
