//! Ids that must differ between processes.

use std::hash::{BuildHasher, RandomState};

/// Not for secrets. `fastrand` would not do: it seeds itself from the clock, so two processes that
/// start in the same instant get the same numbers. A `RandomState` is seeded by the system.
pub fn random_id() -> u64 {
    RandomState::new().hash_one(())
}

pub fn long_random_id() -> u128 {
    u128::from(random_id()) << 64 | u128::from(random_id())
}
