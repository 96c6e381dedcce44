//! Which of a provider's pools each endpoint falls in.
//!
//! Some providers keep several budgets under the same headers, and name the one that a call fell in.
//! The limit's own pool is counted in the call's usual scope, and each other pool in that scope plus
//! `pool=NAME`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::statement::Statement;
use crate::model::{Name, hex};

/// The name under which a pool appears in a scope.
pub const POOL: &str = "pool";
const MAX_ENDPOINTS: usize = 256;
/// This many endpoints under one first segment, all in one pool, put the others under it there too.
const ENOUGH_ALIKE: usize = 2;
const HASH_LENGTH: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pools {
    /// The provider's name for the limit's own pool.
    own: Option<Name>,
    /// By the hash of the endpoint's first segment, followed by the hash of all of it. `None` is the
    /// limit's own pool.
    endpoints: BTreeMap<Name, Option<Name>>,
}

impl Pools {
    /// Whether the provider has named no pool yet.
    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// The pool that the endpoint's calls are expected to fall in, unless that is the limit's own.
    pub fn of(&self, endpoint: &str) -> Option<&Name> {
        if self.endpoints.values().all(Option::is_none) {
            return None;
        }
        let key = key(endpoint);
        if let Some(pool) = self.endpoints.get(&key) {
            return pool.as_ref();
        }
        let first = self.beside(&key).next()?;
        let alike =
            self.beside(&key).try_fold(0, |count, it| (it == first).then_some(count + 1))?;
        first.as_ref().filter(|_| alike >= ENOUGH_ALIKE)
    }

    /// Notes the pool that `statement` names. Returns whether anything new was learned.
    pub fn note(&mut self, endpoint: &str, statement: &Statement) -> bool {
        let Some(name) = &statement.pool else { return false };
        let is_own =
            statement.is_own_pool.unwrap_or_else(|| self.own.get_or_insert(name.clone()) == name);
        let (pool, key) = ((!is_own).then(|| name.clone()), key(endpoint));
        let examples = self.beside(&key).filter(|it| **it == pool).take(ENOUGH_ALIKE).count();
        let is_full = self.endpoints.len() >= MAX_ENDPOINTS;
        let is_example = examples < ENOUGH_ALIKE && !is_full && !self.endpoints.contains_key(&key);
        if self.of(endpoint) == pool.as_ref() && !is_example {
            return false;
        }
        if is_full && !self.endpoints.contains_key(&key) {
            // The keys are hashes, so the neighbour of the new one is as good as any.
            let next = self.endpoints.range(key.clone()..).chain(&self.endpoints).next();
            next.map(|(key, _)| key.clone()).map(|key| self.endpoints.remove(&key));
        }
        self.endpoints.insert(key, pool);
        true
    }

    /// The pools of the endpoints that have the same first segment as `key`.
    fn beside<'a>(&'a self, key: &Name) -> impl Iterator<Item = &'a Option<Name>> + use<'a> {
        let first = Name::from(&key[..HASH_LENGTH]);
        let from = self.endpoints.range(first.clone()..);
        from.take_while(move |(key, _)| key.starts_with(first.as_str())).map(|(_, pool)| pool)
    }
}

fn key(endpoint: &str) -> Name {
    let hash = |text: &str| {
        hex(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()
            [..HASH_LENGTH / 2])
    };
    [hash(endpoint.split('/').nth(1).unwrap_or_default()), hash(endpoint)].into_iter().collect()
}
