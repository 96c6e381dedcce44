//! One call, as the shared store knows it from its take to its end.

use std::sync::Arc;

use outpace_core::model::{BudgetKey, BudgetRequest, Kind, Scope};
use smallvec::SmallVec;

#[derive(Clone)]
pub struct RedisCall {
    pub request: Arc<BudgetRequest>,
    /// Tells it from this node's other calls.
    pub(super) serial: u64,
    /// When it was admitted, each of its limits had over half left. So no call is likely to wait for it.
    pub(super) had_room: bool,
    /// Where each claim was counted: its own scope, or the overflow. Empty until it is admitted.
    pub(super) scopes: SmallVec<[Scope; 2]>,
    /// If the share admitted the call, the round of write-back that carries its spend.
    pub(super) round: Option<u64>,
}

impl RedisCall {
    pub fn new(request: Arc<BudgetRequest>, serial: u64) -> RedisCall {
        RedisCall { request, serial, had_room: false, scopes: SmallVec::new(), round: None }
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
