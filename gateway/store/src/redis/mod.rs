//! The store that several nodes share: Redis or Valkey.
//!
//! The scripts in `lua/` do what `outpace_core::budget` does, atomically and on the store's clock.
//! Budgets and pauses are kept in shards (`keys`), and one run of the main script covers one partition
//! in one shard. `store` and `steps` send each operation to its shard.
//!
//! For each shard, `state` decides, without I/O, whether an operation goes to Redis or, while that is
//! down, to this node's share of each limit. The rest drives it: `take` and `reservation` for calls,
//! `sender` for the operations that it emits, and `session` and `messages` for the connection.

mod address;
mod clock;
mod common;
mod connection;
mod incidents;
mod keys;
mod learned;
mod limit_spec;
mod link;
mod messages;
mod names;
mod process;
mod reload;
mod reservation;
mod scripts;
mod sender;
mod session;
mod shard;
mod signal;
#[cfg(test)]
mod simulation;
mod state;
mod steps;
mod store;
mod take;
mod upgrade;
mod wire;

pub use redis::cmd;

pub use self::address::Address;
pub use self::keys::Prefix;
pub use self::link::Link;
pub use self::scripts::Script;
pub use self::signal::Signal;
pub use self::store::Redis;
pub use self::wire::{decode, encode};
