//! Reads a provider's reply: whether it is a throttle, how long to pause, and what the provider has
//! counted. No I/O and no clock.

mod retry_after;
mod rules;
mod times;

pub use rules::{DetectedThrottle, ThrottleDetector};
pub use times::{LONGEST_WAIT, Stated, StatedCount, date_of, read_provider_count, stated_total};
