//! An HTTP cache that follows RFC 9111. Each stored reply is private to the request headers that
//! fetched it.
//!
//! The cache does no I/O and has no clock. The proxy drives it in up to three steps:
//!
//! 1. [`Cache::lookup`] says whether to serve a stored reply, wait for an equal call, or fetch.
//! 2. After a fetch, [`Fetch::receive`] reads the reply's head and says whether to store the body.
//! 3. [`EntryWriter`] copies the body while the proxy relays it to the caller.
//!
//! With a [`Disk`], the cache reports every change to it, and a lookup may first ask for a reply to
//! be read from there.

mod directives;
mod disk;
mod entry;
mod events;
mod fetch;
mod key;
mod lookup;
mod memory;
mod paging;
mod purge;
mod reply;
mod request;
mod shard;
mod shared;
mod status;
mod storage;
#[cfg(test)]
mod tests;
mod urls;

pub use disk::{Change, Disk, Missing, REPORT_USE_EVERY, SavedEntry};
pub use entry::Units;
pub use fetch::{EntryWriter, Fetch, ReplyAction};
pub use key::{CacheKey, UrlHash, body_digest, is_incidental, is_tracing};
pub use lookup::Lookup;
pub use purge::{EntryUrl, Purge};
pub use reply::CachedReply;
pub use request::{CacheRequest, Digest, ReceivedHead};
pub use shared::{AdmittedFlag, FetchWaiter, SharedOutcome, Sharing};
pub use status::{CacheStatus, FetchFailure, ForwardReason};
pub use storage::{Cache, CacheUsage};
