//! What nodes have learned of limits, in one hash for each partition.
//!
//! Each node has all of it in memory. The node that learns something writes it, and the script
//! passes it on to the others unless a later version is there already.

use std::collections::HashMap;

use outpace_core::learn::Learned;
use outpace_core::model::{BudgetKey, Name, Partition, Scope};
use serde::{Deserialize, Serialize};

use super::shard::Shard;
use super::state::{Job, Then};
use super::wire::Operation;
use crate::StoreResult;

const VERSION: u32 = 1;

/// It is stored as JSON.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    provider: Partition,
    limit: Name,
    scope: Scope,
    /// So that a node that gets no calls keeps no more than the others.
    max_scopes: usize,
    learned: Learned,
}

impl Shard {
    /// While Redis is down this does nothing, and [`Shard::exchange_learned`] makes up for it.
    pub(super) fn write_learned(&self, key: &BudgetKey, learned: Learned, max_scopes: usize) {
        let (BudgetKey { partition: provider, limit, scope }, at) = (key.clone(), learned.at);
        let record = Record { version: VERSION, provider, limit, scope, max_scopes, learned };
        let record = &serde_json::to_string(&record).unwrap_or_default();
        let (field, max_age) = (field(&key.limit, &key.scope), Learned::MAX_AGE.into());
        let operation = Operation::SaveLearned { field, at, record, max_age };
        let job = Job::new(&key.partition, &operation, Then::Nothing);
        let _ = self.update(|state, _| state.handle_job(job));
    }

    pub(super) fn remove_learned(&self, partition: &Partition, limit: &Name, scopes: &[Scope]) {
        for scopes in scopes.chunks(100) {
            let fields = scopes.iter().map(|scope| field(limit, scope)).collect();
            let job = Job::new(partition, &Operation::DeleteLearned { fields }, Then::Nothing);
            let _ = self.update(|state, _| state.handle_job(job));
        }
    }

    /// Takes in a record, and returns its key if it was news.
    pub(super) fn receive_learned(&self, text: &str) -> Option<BudgetKey> {
        let (key, record) = parse(text)?;
        let (learner, _) = self.node.learners.open(&key, record.max_scopes);
        let is_news = learner.lock().replace(record.learned);
        is_news.then_some(key)
    }

    /// Reads what Redis has, and writes what this node knows better.
    pub(super) async fn exchange_learned(&self, partition: &Partition) -> StoreResult<()> {
        let (mut stored, mut bounds) = (HashMap::new(), HashMap::new());
        let read = |text: String| {
            let Some((key, record)) = parse(&text) else { return };
            bounds.insert(record.limit, record.max_scopes);
            stored.insert(key.clone(), record.learned.at);
            self.node.learners.open(&key, record.max_scopes).0.lock().replace(record.learned);
        };
        let max_age = Learned::MAX_AGE.into();
        self.each_item(partition, |cursor| Operation::Learned { cursor, max_age }, read).await?;
        let oldest = self.clock.now() - Learned::MAX_AGE;
        for (key, learned) in self.node.learners.learned_in(partition) {
            if self.keys.has(&key.partition, &key.scope)
                && learned.at > stored.get(&key).copied().unwrap_or(oldest)
            {
                let max_scopes = bounds.get(&key.limit).copied().unwrap_or(usize::MAX);
                self.write_learned(&key, learned, max_scopes);
            }
        }
        Ok(())
    }
}

/// `None` for a record from a later release.
fn parse(text: &str) -> Option<(BudgetKey, Record)> {
    let record = serde_json::from_str::<Record>(text).ok().filter(|it| it.version == VERSION)?;
    Some((record.provider.budget(&record.limit, record.scope.clone()), record))
}

fn field(limit: &Name, scope: &Scope) -> String {
    format!("{limit}:{scope}")
}
