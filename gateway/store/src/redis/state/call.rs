//! One call, as the shared store knows it from its take to its end.

use std::sync::Arc;

use outpace_core::model::{BudgetKey, BudgetRequest, Kind, Name, Scope};
use smallvec::SmallVec;

#[derive(Clone)]
pub struct RedisCall {
    pub request: Arc<BudgetRequest>,
    /// Names the call in Redis.
    pub(super) lease: Name,
    /// Where each claim was counted: its own scope, or the overflow. Empty until it is admitted.
    pub(super) scopes: SmallVec<[Scope; 2]>,
    /// If the share admitted the call, the round of write-back that carries its spend.
    pub(super) round: Option<u64>,
}

impl RedisCall {
    /// `lease` must be unique among all nodes' calls, and start with the node's name.
    pub fn new(request: Arc<BudgetRequest>, lease: Name) -> RedisCall {
        RedisCall { request, lease, scopes: SmallVec::new(), round: None }
    }

    /// The indexes of the admitted claims on concurrency limits.
    pub fn concurrency_claims(&self) -> impl Iterator<Item = usize> {
        (0..self.scopes.len()).filter(|index| self.is_concurrency(*index))
    }

    pub(super) fn is_concurrency(&self, index: usize) -> bool {
        self.request.claims[index].limit.kind == Kind::Concurrency
    }

    /// The budget in which the claim at `index` was counted.
    pub(super) fn key(&self, index: usize) -> BudgetKey {
        let key = &self.request.claims[index].key;
        key.partition.budget(&key.limit, self.scopes[index].clone())
    }
}
