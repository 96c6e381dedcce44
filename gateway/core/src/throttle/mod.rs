//! Reading a provider's reply: whether it says stop, for how long, and what it has counted.
//! No I/O and no clock.

mod retry_after;
mod rules;
mod times;

pub use rules::{Finding, Judge};
pub use times::providers_count;
