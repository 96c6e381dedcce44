//! What the state machine emits: an encoded operation, and what to do with its outcome.

use outpace_core::budget::{Correction, PauseState};
use outpace_core::model::{Partition, PauseKey};

use super::call::RedisCall;
use crate::StoreResult;
use crate::redis::wire::{self, Operation};

pub struct Job {
    pub partition: Partition,
    pub operation: Vec<u8>,
    /// A measure of the work for Redis: the number of takes in a batch, and otherwise 1.
    pub steps: usize,
    pub then: Then,
}

pub enum Then {
    /// The job is safe to lose.
    Nothing,
    /// If the connection fails first, the job is sent again later. It must be safe to run twice.
    ResendIfLost,
    /// The job is a correction with a debt, which is not safe to run twice. If the connection fails
    /// first, the debt is charged to the share. The number is the index of its claim.
    ChargeShareIfLost(Box<(RedisCall, usize, Correction)>),
    /// Called by the driver, without the lock on the state.
    Reply(OnReply),
}

pub type OnReply = Box<dyn FnOnce(StoreResult<&[u8]>) + Send>;

impl Job {
    pub fn new(partition: &Partition, operation: &Operation<'_>, then: Then) -> Job {
        Job { partition: partition.clone(), operation: wire::encode(operation), steps: 1, then }
    }

    /// Corrects the call's claim at `index`. For `current`, see [`Operation::Revise`].
    pub fn correction(
        call: &RedisCall,
        index: usize,
        correction: &Correction,
        current: Option<wire::Claim<'_>>,
    ) -> Job {
        let then = match correction.debt {
            _ if call.is_concurrency(index) => Then::ResendIfLost,
            Some(_) => Then::ChargeShareIfLost(Box::new((call.clone(), index, *correction))),
            None => Then::Nothing,
        };
        let claim = wire::Claim::new(&call.request.claims[index], &call.scopes[index]);
        let operation = Operation::Revise { claim, current, correction, lease: &call.lease };
        Job::new(&call.request.partition, &operation, then)
    }

    pub(super) fn merge_pause(key: &PauseKey, state: &PauseState, then: Then) -> Job {
        Job::new(&key.partition, &Operation::MergePause { scope: &key.scope, state }, then)
    }
}
