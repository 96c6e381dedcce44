//! What the state machine emits: an encoded operation, and what to do with its outcome.

use outpace_core::budget::{Correction, PauseState};
use outpace_core::model::{Name, Partition, PauseKey};
use smallvec::SmallVec;

use super::call::RedisCall;
use crate::StoreResult;
use crate::redis::wire::{self, Heartbeat, Operation, Revise};

pub struct Job {
    /// `None` for a heartbeat.
    pub partition: Option<Partition>,
    pub operation: Vec<u8>,
    /// [`Operation::tables`].
    pub tables: SmallVec<[Name; 3]>,
    /// A measure of the work for Redis: the number of takes in a batch, and otherwise 1.
    pub steps: usize,
    /// Nothing waits for it, so it may be held for a moment to share a run with others.
    pub can_linger: bool,
    /// It shares no run, and so is never sent before an earlier job.
    pub runs_alone: bool,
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
        let (partition, tables) = (Some(partition.clone()), operation.tables());
        let runs_alone = matches!(operation, Operation::Nothing {});
        Job {
            partition,
            operation: wire::encode(operation),
            tables,
            steps: 1,
            can_linger: false,
            runs_alone,
            then,
        }
    }

    pub(super) fn heartbeat(heartbeat: &Heartbeat<'_>, on_reply: OnReply) -> Job {
        let (operation, then) = (wire::encode(heartbeat), Then::Reply(on_reply));
        Job {
            partition: None,
            operation,
            tables: SmallVec::new(),
            steps: 1,
            can_linger: false,
            runs_alone: true,
            then,
        }
    }

    /// Corrects the call's claim at `index`. See [`Revise`] for the rest.
    pub(super) fn correction(
        (call, index, correction): (&RedisCall, usize, &Correction),
        current: Option<wire::Claim<'_>>,
        wakes_own: bool,
    ) -> Job {
        let then = match correction.debt {
            Some(_) if !call.is_concurrency(index) => {
                Then::ChargeShareIfLost(Box::new((call.clone(), index, *correction)))
            }
            _ => Then::Nothing,
        };
        let (claim, scope) = (&call.request.claims[index], &call.scopes[index]);
        let operation = Operation::Revise(Revise { claim, scope, correction, current, wakes_own });
        let can_linger =
            call.had_room && correction.debt.is_none() && correction.observation.is_none();
        Job { can_linger, ..Job::new(&call.request.partition, &operation, then) }
    }

    pub(super) fn merge_pause(key: &PauseKey, state: &PauseState, then: Then) -> Job {
        Job::new(&key.partition, &Operation::MergePause { scope: &key.scope, state }, then)
    }
}
