//! Finds the amounts of limits that nobody typed: from what replies state, or from throttles.
//!
//! A scope's [`Learned`] is stored and shared between nodes. [`ScopeLearner`] adds what only one node
//! needs, and turns both into the limit that the scope's calls are admitted under. Meters know
//! nothing of this, since each call brings its limit with it.

mod common_headers;
mod episode;
mod estimator;
mod finding;
mod learned;
mod pools;
mod scope;
mod slow_start;
mod stated;
mod statement;
mod strays;
mod tally;
#[cfg(test)]
mod tests;
mod watched;

pub use estimator::{Control, Estimator};
pub use finding::{Finding, Spread};
pub use learned::{Learned, limit_with};
pub use pools::POOL;
pub use scope::ScopeLearner;
pub use stated::StatedAmount;
pub use statement::Statement;
pub use tally::{EPISODE_LENGTH, Ticket};

/// The limit that `learn: true` adds for amounts in common headers.
pub const STATED: &str = "stated";
/// The limit that `learn: true` adds for what throttles show.
pub const INFERRED: &str = "inferred";
