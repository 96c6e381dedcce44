//! This node's table of what is known of each scope's limits. A store fills it when it opens, and
//! keeps it up to date with what other nodes learn.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use outpace_core::learn::{Learned, ScopeLearner};
use outpace_core::model::{BudgetKey, Limit, Name, Partition, Scope, ThreadCachedMap};
use parking_lot::Mutex;

/// A full table drops one scope in this many, so that it is seldom searched.
const DROPPED_PART: usize = 10;

/// No store may be called while it is locked, because a store locks it too.
pub type Learner = Arc<Mutex<ScopeLearner>>;

#[derive(Default)]
pub struct Learners(ThreadCachedMap<Partition, ThreadCachedMap<Name, Table>>);

#[derive(Default)]
struct Table {
    scopes: DashMap<Scope, Learner>,
    /// `DashMap::len` would lock every shard.
    len: AtomicUsize,
}

impl Learners {
    pub fn find(&self, key: &BudgetKey) -> Option<Learner> {
        self.with_table(key, |table| table.scopes.get(&key.scope).map(|learner| learner.clone()))
    }

    /// The limit that applies to `key`, for which the policy has `declared`.
    pub fn limit(&self, key: &BudgetKey, declared: &Arc<Limit>) -> Arc<Limit> {
        let learner = declared.auto.as_ref().and_then(|_| self.find(key));
        learner.map_or_else(|| declared.clone(), |learner| learner.lock().limit(declared))
    }

    /// Every scope of one limit that this node knows of.
    pub fn scopes(&self, partition: &Partition, limit: &Name) -> Vec<(Scope, Learner)> {
        self.with_table(&partition.budget(limit, Scope::PROVIDER), |table| {
            table.scopes.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect()
        })
    }

    /// All that has been learned or forgotten in `partition`.
    pub(crate) fn learned_in(&self, partition: &Partition) -> Vec<(BudgetKey, Learned)> {
        let limits = self.0.get(partition, ThreadCachedMap::default).all();
        let all = limits.iter().flat_map(|(limit, _)| {
            let scopes = self.scopes(partition, limit).into_iter();
            scopes.map(|(scope, it)| (partition.budget(limit, scope), it.lock().learned().clone()))
        });
        all.filter(|(_, learned)| *learned != Learned::default()).collect()
    }

    /// Finds or makes the learner of `key`. If the limit then has more than `max_scopes`, those that
    /// were used longest ago are dropped. Also returns those of them that a store has a record of.
    pub(crate) fn open(&self, key: &BudgetKey, max_scopes: usize) -> (Learner, Vec<Scope>) {
        if let Some(learner) = self.find(key) {
            return (learner, Vec::new());
        }
        self.with_table(key, |table| {
            let is_full = table.len.load(Ordering::Relaxed) >= max_scopes;
            let dropped = if is_full { table.make_room(max_scopes) } else { Vec::new() };
            let entry = table.scopes.entry(key.scope.clone()).or_insert_with(|| {
                table.len.fetch_add(1, Ordering::Relaxed);
                Learner::default()
            });
            (entry.clone(), dropped)
        })
    }

    fn with_table<R>(&self, key: &BudgetKey, f: impl FnOnce(&Table) -> R) -> R {
        f(&self.0.get(&key.partition, ThreadCachedMap::default).get(&key.limit, Table::default))
    }
}

impl Table {
    fn make_room(&self, max_scopes: usize) -> Vec<Scope> {
        let ages = self.scopes.iter().map(|it| (it.lock().last_used, it.key().clone()));
        let mut ages: Vec<_> = ages.collect();
        ages.sort_unstable();
        let kept = max_scopes - max_scopes.div_ceil(DROPPED_PART);
        ages.truncate(ages.len().saturating_sub(kept));
        let dropped = ages.into_iter().filter_map(|(_, scope)| self.scopes.remove(&scope));
        let dropped = dropped.inspect(|_| _ = self.len.fetch_sub(1, Ordering::Relaxed));
        let stored = dropped.filter(|(_, it)| *it.lock().learned() != Learned::default());
        stored.map(|(scope, _)| scope).collect()
    }
}
