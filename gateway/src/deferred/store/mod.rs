//! Where deferred calls are kept: in an SQLite file on one node, or in Redis for several.

mod embedded;
mod interface;
mod redis;

pub use self::redis::RedisCallStore;
pub use embedded::FileCallStore;
pub use interface::*;
