//! After a reload, puts the meters in Redis under their new limits.
//!
//! A call does that for its own meters. But a scope may get no call for a while, and its spend would
//! meanwhile end under the old limit.

use outpace_core::model::{Name, Partition, Scope};

use super::shard::Shard;
use super::wire::Operation;
use crate::StoreResult;

impl Shard {
    /// Each limit gets a task of its own, since one with many scopes would hold up the heartbeat.
    pub(super) fn start_changing_limits(&self) {
        let changed = self.state.lock().members.take_changed();
        for (partition, limit) in changed {
            let Some(shard) = self.me.upgrade() else { return };
            tokio::spawn(async move {
                if shard.change_limit(&partition, &limit).await.is_err() {
                    shard.state.lock().members.mark_changed((partition, limit));
                }
            });
        }
    }

    pub(super) async fn change_limit(
        &self,
        partition: &Partition,
        limit: &Name,
    ) -> StoreResult<()> {
        let change = |scope: Scope| {
            let key = partition.budget(limit, scope);
            self.update(|state, now| state.handle_changed_limit(&key, now));
        };
        self.each_item(partition, |cursor| Operation::Scopes { limit, cursor }, change).await?;
        self.flush().await
    }
}
