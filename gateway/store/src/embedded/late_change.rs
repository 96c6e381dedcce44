//! What a call changes after its process has handed the store over.

use std::sync::{Arc, OnceLock};

use outpace_core::budget::{Correction, PauseUpdate};
use outpace_core::learn::Learned;
use outpace_core::model::{Amount, BudgetKey, Incident, PauseKey, ReserveId};
use serde::{Deserialize, Serialize};

/// Takes each change, once the store has been handed over.
///
/// It is set before the copy is made, and is read under the lock of what is to be changed. So each
/// change is either in the copy or sent here, and never both.
pub(super) type Successor = Arc<OnceLock<Box<dyn Fn(LateChange) + Send + Sync>>>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LateChange {
    Correction(Box<LateCorrection>),
    Pause(PauseKey, PauseUpdate),
    Learned(BudgetKey, Box<Learned>),
    Incident(Box<Incident>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LateCorrection {
    pub(super) key: BudgetKey,
    /// The shape of the limit that the charge was made under. `None` if that has changed since.
    pub(super) shape: Option<i64>,
    pub(super) cost: Amount,
    pub(super) reserve_id: ReserveId,
    pub(super) correction: Correction,
}
