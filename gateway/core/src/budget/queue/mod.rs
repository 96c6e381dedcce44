//! Which waiting calls go next.
//!
//! The queue never sees how much of a limit is left. It offers a batch of [`Candidate`]s, and its
//! owner puts them to the store and reports back on each: the call went, or a resource (a budget or
//! a pause) blocked it. The queue remembers a block until its time is up or it is told that the
//! resource has changed.
//!
//! Later calls that need the blocking resource stay behind the blocked call, and calls that do not
//! need it go past. For example, a call that costs 10 tokens is blocked while 3 are left. A later
//! call that costs 1 token would fit, but it waits, or else a stream of cheap calls would starve
//! the costly one. A later call that needs no tokens goes at once. So 1,000 calls that wait for one
//! limit cost one question to the store.
//!
//! A turn, a call that joins or leaves, and a change to a resource each look only at the calls that
//! they concern. `groups` explains how.

mod batch;
mod crowds;
mod groups;
mod needs;
mod pool;
mod resources;
#[cfg(test)]
mod tests;
mod waiters;

pub use self::batch::{BatchBlocks, Candidate};
pub use self::needs::WaiterId;
pub use self::waiters::Queue;
