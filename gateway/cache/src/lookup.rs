//! Deciding what the cache does for a call: answer it, have it wait, or have it fetch.

use std::sync::Arc;

use http::{HeaderMap, Method};
use outpace_core::model::Time;

use crate::directives::Directives;
use crate::entry::{CacheEntry, Reuse};
use crate::events::is_event_stream;
use crate::shard::Shard;
use crate::status::{CacheStatus, ForwardReason};
use crate::storage::Found;
use crate::{Cache, CacheKey, CacheRequest, CachedReply, Fetch, FetchWaiter, Missing, Sharing};

pub enum Lookup<'c> {
    /// Serve this stored reply.
    Hit(CachedReply),
    /// The reply is stale but may be served. Serve it, and run [`Cache::refresh`] in the
    /// background.
    HitAndRefresh(CachedReply),
    /// The reply to an equal call that was sent after this call arrived, so it is recent enough
    /// even under `revalidate`.
    Shared(CachedReply),
    /// The disk may have the reply. Give what it has to [`Cache::restore`], and look up again.
    Read(Missing),
    /// An equal call is fetching the reply. Wait for it.
    Wait(FetchWaiter),
    /// Send the call to the provider, and tell this of the result.
    Fetch(Fetch<'c>),
    /// Send the call to the provider, and do not tell the cache of its reply.
    Bypass,
    /// The caller sent `only-if-cached`, and no stored reply fits.
    NotCached,
}

impl Cache {
    /// `read` has the key of each [`Lookup::Read`] that this call has been given.
    pub fn lookup(
        &self,
        request: &CacheRequest<'_>,
        sharing: Sharing,
        read: &[CacheKey],
        now: Time,
    ) -> Lookup<'_> {
        let requested = Directives::of_request(request.headers);
        let traits = RequestTraits::of(request.headers);
        // On a POST, a condition or a range does not mean what it does on a GET.
        let is_post = request.body.is_some();
        if requested.no_store
            || traits.bypasses_cache
            || (is_post && (traits.conditional || traits.partial))
        {
            return if requested.only_if_cached { Lookup::NotCached } else { Lookup::Bypass };
        }
        let hit = |entry: &CacheEntry| {
            entry.reply(request, CacheStatus::Hit { ttl: entry.ttl(request.rule, now) }, now)
        };
        let missing = |shard: &Shard, Found { slot, entry, writes, .. }: &Found| {
            // A running fetch has asked the disk already, and an unshared key was removed from it.
            let may_be_on_disk = self.has_disk
                && entry.is_none()
                && !read.contains(slot)
                && shard.running_fetch(slot).is_none()
                && !shard.is_unshared(slot);
            may_be_on_disk.then_some(Missing { key: *slot, writes: *writes })
        };
        if request.method == Method::HEAD {
            let (shard, found) = self.find(&CacheRequest { method: &Method::GET, ..*request }, now);
            if let Some(missing) = missing(&shard, &found) {
                return Lookup::Read(missing);
            }
            drop(shard);
            let fresh =
                |entry: &Arc<CacheEntry>| entry.reuse(request.rule, &requested, now) == Reuse::Yes;
            if let Some(entry) = found.entry.filter(fresh) {
                return Lookup::Hit(hit(&entry));
            }
        }

        let (mut shard, mut found) = self.find(request, now);
        if let Some(missing) = missing(&shard, &found) {
            return Lookup::Read(missing);
        }
        if let Some(entry) = &found.entry {
            match entry.reuse(request.rule, &requested, now) {
                // This call waited for an equal one and was slow to repeat its lookup. In the
                // meantime the next fetch was sent and answered, and that reply serves it too.
                Reuse::Validate if request.rule.revalidate && entry.sent > request.arrived => {
                    drop(shard);
                    let status = CacheStatus::Collapsed(ForwardReason::Stale);
                    return Lookup::Shared(entry.reply(request, status, now));
                }
                Reuse::Validate => found.reason = ForwardReason::Stale,
                Reuse::NotFreshEnough => found.reason = ForwardReason::Request,
                reuse @ (Reuse::Yes | Reuse::WhileRefreshing) => {
                    let refresh = reuse == Reuse::WhileRefreshing
                        && !requested.only_if_cached
                        && shard.running_fetch(&found.slot).is_none();
                    drop(shard);
                    let lookup = if refresh { Lookup::HitAndRefresh } else { Lookup::Hit };
                    return lookup(hit(entry));
                }
            }
        }
        if requested.only_if_cached {
            return Lookup::NotCached;
        }

        let shareable = found.entry.as_ref().is_none_or(|entry| entry.is_shareable(request.rule));
        let shares = sharing == Sharing::Share
            && shareable
            && !shard.is_unshared(&found.slot)
            && (is_post || !traits.streams)
            && (request.rule.revalidate || !requested.demands_validation());
        let ahead = shares.then(|| shard.running_fetch(&found.slot)).flatten();
        if let Some(shared) = ahead.filter(|shared| !shared.is_outranked_by(request.priority)) {
            return Lookup::Wait(FetchWaiter { fetch: shared.clone(), reason: found.reason });
        }
        // A range, or a condition of the caller's own, may bring a 206 or a 304 that other calls
        // cannot use, so such a call does not lead. It may lead if its condition is the stored
        // reply's validator.
        let same_validator =
            || found.entry.as_ref().is_some_and(|entry| entry.has_validator_of(request));
        let leads = shares && !traits.partial && (!traits.conditional || same_validator());
        let shared = leads.then(|| shard.start_shared_fetch(found.slot, request.priority));

        drop(shard);
        Lookup::Fetch(Fetch { cache: self, found, shared })
    }

    /// Starts the fetch that renews a stale reply. `None` if the reply is gone or fresh again, or
    /// if another call is already fetching it.
    pub fn refresh(&self, request: &CacheRequest<'_>, now: Time) -> Option<Fetch<'_>> {
        let (mut shard, found) = self.find(request, now);
        let reuse = found.entry.as_ref()?.reuse(request.rule, &Directives::default(), now);
        if reuse == Reuse::Yes || shard.running_fetch(&found.slot).is_some() {
            return None;
        }
        let shared = shard.start_shared_fetch(found.slot, request.priority);
        drop(shard);
        let found = Found { reason: ForwardReason::Stale, ..found };
        Some(Fetch { cache: self, found, shared: Some(shared) })
    }
}

/// What a request's headers ask for, other than the whole reply without conditions.
#[derive(Default)]
struct RequestTraits {
    conditional: bool,
    partial: bool,
    streams: bool,
    bypasses_cache: bool,
}

impl RequestTraits {
    fn of(headers: &HeaderMap) -> RequestTraits {
        let mut traits = RequestTraits::default();
        for (name, value) in headers {
            match name.as_str() {
                "if-none-match" | "if-modified-since" => traits.conditional = true,
                "range" if value.as_bytes().starts_with(b"bytes=") => traits.partial = true,
                // Some APIs page through a list with a range unit of their own, such as
                // `items=0-9`.
                "range" => traits.bypasses_cache = true,
                "if-match" | "if-unmodified-since" | "upgrade" => traits.bypasses_cache = true,
                "accept" => traits.streams |= is_event_stream(value),
                _ => {}
            }
        }
        traits
    }
}
