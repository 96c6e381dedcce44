//! What the cache tells a disk, and the form in which a reply is written there.

use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode};
use outpace_core::model::{Name, Time};
use serde::{Deserialize, Serialize};

use crate::entry::{CacheEntry, EntryFacts, Freshness};
use crate::key::{CacheKey, UrlHash, Vary};
use crate::memory::{CountedBuffer, CountedBytes};
use crate::purge::EntryUrl;
use crate::request::Digest;

/// How often the disk records that a reply is still in use.
pub const REPORT_USE_EVERY: Duration = Duration::from_mins(10);

/// Keeps a copy of the cache that outlasts the process, and may be larger than memory.
pub trait Disk: Send + Sync {
    /// This is called under a lock, so it must not wait.
    fn apply(&self, change: Change);
}

pub enum Change {
    Put(CacheKey, SavedEntry, Time),
    /// The reply was served at this time.
    Used(CacheKey, Time),
    Remove(CacheKey),
    /// Remove every variant of the URL.
    Invalidate(UrlHash),
}

/// A key that memory does not have.
#[derive(Clone, Copy)]
pub struct Missing {
    pub key: CacheKey,
    /// The shard's count of writes at the lookup.
    pub(crate) writes: u64,
}

/// A copy of an entry. It is not counted in the cache's memory, so a slow disk evicts nothing.
pub struct SavedEntry<B = Vec<u8>> {
    /// All that a purge needs. See [`EntryUrl::decode`].
    pub url: B,
    pub facts: B,
    /// A line of `name:value` for each.
    pub headers: B,
    pub body: B,
}

/// The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
struct SavedFacts {
    status: u16,
    has_body: bool,
    vary: Vec<Name>,
    selected: Digest,
    sent: Time,
    full_page: bool,
    freshness: Freshness,
    used: Option<Vec<(Name, f64)>>,
}

impl SavedEntry {
    pub(crate) fn of(entry: &CacheEntry) -> Option<SavedEntry> {
        let facts = SavedFacts {
            status: entry.status.as_u16(),
            has_body: entry.body.is_some(),
            vary: entry.vary.names.iter().map(|name| name.as_str().into()).collect(),
            selected: entry.vary.selected,
            sent: entry.sent,
            full_page: entry.full_page,
            freshness: entry.freshness,
            used: entry.used.as_deref().map(Vec::from),
        };
        let lines = entry.headers.iter();
        let lines = lines
            .flat_map(|(name, value)| [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"]);
        Some(SavedEntry {
            url: rmp_serde::to_vec(&entry.url).ok()?,
            facts: rmp_serde::to_vec(&facts).ok()?,
            headers: lines.collect::<Vec<&[u8]>>().concat(),
            body: entry.body.as_deref().unwrap_or_default().to_vec(),
        })
    }

    pub fn parts(&self) -> [&[u8]; 4] {
        [&self.url, &self.facts, &self.headers, &self.body]
    }
}

impl<'a> SavedEntry<&'a [u8]> {
    pub fn from_parts([url, facts, headers, body]: [&'a [u8]; 4]) -> Self {
        SavedEntry { url, facts, headers, body }
    }

    /// `None` if it cannot be read, or does not fit in memory.
    pub(crate) fn entry(
        &self,
        allocate: impl Fn(usize) -> Option<CountedBytes>,
    ) -> Option<CacheEntry> {
        let saved: SavedFacts = rmp_serde::from_slice(self.facts).ok()?;
        let names = saved.vary.iter().map(|name| name.parse().ok()).collect::<Option<_>>()?;
        let facts = EntryFacts {
            status: StatusCode::from_u16(saved.status).ok()?,
            vary: Vary { names, selected: saved.selected },
            url: EntryUrl::decode(self.url)?,
            sent: saved.sent,
            freshness: saved.freshness,
        };
        let lines = self.headers.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let headers = lines.map(header).collect::<Option<Vec<_>>>()?;
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name, value)).collect();
        let mut entry = CacheEntry::of(facts, &headers, &allocate)?;
        if saved.has_body {
            let mut body = CountedBuffer::new(self.body.len(), &allocate)?;
            body.fill(self.body);
            entry.body = Some(body.freeze());
        }
        entry.full_page = saved.full_page;
        entry.set_used(saved.used.map(Into::into), allocate);
        Some(entry)
    }
}

fn header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let mut halves = line.splitn(2, |byte| *byte == b':');
    Some((halves.next()?.try_into().ok()?, halves.next()?.try_into().ok()?))
}
