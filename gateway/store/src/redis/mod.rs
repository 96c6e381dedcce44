//! The store that several nodes share: Redis or Valkey.
//!
//! The scripts in `lua/` do what `outpace_core::budget` does, atomically and on the store's clock.
//! One run of the main script covers one partition, whose keys share a slot of a cluster.
//!
//! `state` decides, without I/O, whether an operation goes to Redis or, while that is down, to this
//! node's share of each limit. The rest drives it: `take` and `reservation` for calls, `sender` for
//! the operations that it emits, and `session` for the connection.

mod clock;
mod incidents;
mod learned;
mod limit_spec;
mod link;
mod names;
mod node;
mod reload;
mod reservation;
mod sender;
mod session;
mod shared_limits;
mod state;
mod store;
mod take;
mod wire;

pub use self::link::{Address, Link, Script};
pub use self::node::{Redis, Signal};
pub use self::wire::{decode, encode};
