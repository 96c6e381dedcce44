//! What an operator can drop, and what a stored reply remembers of its URL for that.

use super::key::Keyer;
use super::memory::allocated;
use super::{Request, split_url};
use outpace_core::model::Name;

/// The replies that fit every part given.
#[derive(Debug)]
pub struct Purge {
    provider: Option<Name>,
    prefix: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("`prefix` must be a URL up to its host at least, such as https://api.example/items/")]
pub struct BadPrefix;

#[derive(Clone)]
pub(super) struct Address {
    provider: Name,
    /// The URL without its query.
    location: Box<str>,
    /// Queries carry keys, so only a hash is kept of the query up to the end of each parameter.
    query_marks: Box<[u64]>,
}

impl Purge {
    /// A query in `prefix` matches by whole parameters.
    pub fn new(provider: Option<&str>, prefix: Option<&str>) -> Result<Purge, BadPrefix> {
        let normal = |prefix: &str| {
            let (origin, target) = split_url(prefix.trim()).ok_or(BadPrefix)?;
            Ok(format!("{origin}{target}"))
        };
        Ok(Purge { provider: provider.map(Name::from), prefix: prefix.map(normal).transpose()? })
    }

    pub(super) fn matcher(&self, keyer: &Keyer) -> impl Fn(&Address) -> bool {
        let prefix = self.prefix.as_deref().unwrap_or_default();
        let with_query = prefix.split_once('?').map(|(location, query)| {
            let query = query.trim_end_matches('&');
            (location, (!query.is_empty()).then(|| keyer.mark(query)))
        });
        move |address| {
            let marks = &address.query_marks;
            self.provider.as_ref().is_none_or(|provider| *provider == address.provider)
                && match with_query {
                    None => address.location.starts_with(prefix),
                    Some((location, _)) if *location != *address.location => false,
                    Some((_, mark)) => mark.map_or(!marks.is_empty(), |mark| marks.contains(&mark)),
                }
        }
    }
}

impl Address {
    /// A purge cannot name more of a query than this many parameters.
    const MAX_MARKS: usize = 32;

    pub fn new(request: &Request<'_>, keyer: &Keyer) -> Address {
        let (path, query) = request.target.split_once('?').unwrap_or((request.target, ""));
        let starts = query.match_indices('&').filter_map(|(end, _)| query.get(..end));
        let starts = starts.take(Address::MAX_MARKS).chain([query]).filter(|text| !text.is_empty());
        Address {
            provider: request.provider.into(),
            location: format!("{}{path}", request.origin).as_str().into(),
            query_marks: starts.map(|text| keyer.mark(text)).collect(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let parts = [self.provider.len(), self.location.len(), size_of_val(&*self.query_marks)];
        parts.into_iter().map(allocated).sum()
    }
}
