//! Names the parts of a limit.

use serde::{Deserialize, Serialize};

/// Whose part of a limit an amount was taken from: the shared part, or one caller's reserve.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ReserveId(pub u32);

impl ReserveId {
    pub const SHARED: ReserveId = ReserveId(0);

    /// The id of `caller`'s reserve. It is stored with spend, so a name must have the same id in
    /// every release.
    pub fn of(caller: &str) -> ReserveId {
        let digest = ring::digest::digest(&ring::digest::SHA256, caller.as_bytes());
        let prefix = digest.as_ref().first_chunk().copied().unwrap_or_default();
        ReserveId(u32::from_be_bytes(prefix).max(1))
    }
}
