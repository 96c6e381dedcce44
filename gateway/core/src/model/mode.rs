//! Whether calls are held to their limits.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Calls are held to limits and pauses.
    #[default]
    Enforce,
    /// Calls are counted and learned from, but none is delayed, refused for a limit or a pause,
    /// retried or served from the cache.
    Watch,
}
