//! Purges, by which an operator drops stored replies, and the part of a reply's URL that is kept to
//! match them.

use outpace_core::model::Name;
use serde::{Deserialize, Serialize};

use crate::CacheRequest;
use crate::key::KeyHasher;
use crate::memory::allocated_size;
use crate::urls::split_url;

/// Selects the replies that match both the provider and the prefix. One that is `None` matches all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Purge {
    provider: Option<Name>,
    prefix: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("`prefix` must be a URL up to its host at least, such as https://api.example/items/")]
pub struct BadPrefix;

#[derive(Clone, Serialize, Deserialize)]
pub struct EntryUrl {
    provider: Name,
    /// The URL without its query.
    location: Box<str>,
    /// A query may hold a credential, so only hashes are kept, one for each run of whole parameters
    /// from its start. `k=1&p=2` gives the hashes of `k=1` and of `k=1&p=2`.
    query_hashes: Box<[u64]>,
}

impl Purge {
    /// A query in `prefix` matches by whole parameters: `?k=1` matches `?k=1&p=2`, but not `?k=12`.
    pub fn new(provider: Option<&str>, prefix: Option<&str>) -> Result<Purge, BadPrefix> {
        let normal = |prefix: &str| {
            let (origin, target) = split_url(prefix.trim()).ok_or(BadPrefix)?;
            Ok(format!("{origin}{target}"))
        };
        Ok(Purge { provider: provider.map(Name::from), prefix: prefix.map(normal).transpose()? })
    }

    pub(crate) fn matcher(self, hasher: &KeyHasher) -> impl Fn(&EntryUrl) -> bool + use<> {
        let prefix = self.prefix.unwrap_or_default();
        let with_query = prefix.split_once('?').map(|(location, query)| {
            let query = query.trim_end_matches('&');
            (location.to_owned(), (!query.is_empty()).then(|| hasher.query_hash(query)))
        });
        move |url| {
            let hashes = &url.query_hashes;
            self.provider.as_ref().is_none_or(|provider| *provider == url.provider)
                && match &with_query {
                    None => url.location.starts_with(&prefix),
                    Some((location, _)) if **location != *url.location => false,
                    Some((_, None)) => !hashes.is_empty(),
                    Some((_, Some(hash))) => hashes.contains(hash),
                }
        }
    }
}

impl EntryUrl {
    /// A purge cannot name more of a query than this many parameters.
    const MAX_PARAMETERS: usize = 32;

    pub(crate) fn new(request: &CacheRequest<'_>, hasher: &KeyHasher) -> EntryUrl {
        let (path, query) = request.target.split_once('?').unwrap_or((request.target, ""));
        let starts = query.match_indices('&').filter_map(|(end, _)| query.get(..end));
        let starts =
            starts.take(EntryUrl::MAX_PARAMETERS).chain([query]).filter(|text| !text.is_empty());
        EntryUrl {
            provider: request.provider.into(),
            location: format!("{}{path}", request.origin).as_str().into(),
            query_hashes: starts.map(|text| hasher.query_hash(text)).collect(),
        }
    }

    /// Reads [`crate::SavedEntry::url`].
    pub fn decode(bytes: &[u8]) -> Option<EntryUrl> {
        rmp_serde::from_slice(bytes).ok()
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let parts = [self.provider.len(), self.location.len(), size_of_val(&*self.query_hashes)];
        parts.into_iter().map(allocated_size).sum()
    }
}
