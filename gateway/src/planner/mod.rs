//! Predicts how calls will fare under a policy, without sending any. It prints nothing.
//!
//! - [`plan`] says whether a demand fits. `load` works out the long-run use of each budget by
//!   arithmetic, and `day` simulates the first day to find how long runs and waits take.
//! - [`replay`] runs the calls of an [`ImportedLog`] again, under a policy that may differ.
//!
//! Both run on `simulator`, which is the gateway's own admission and store on a virtual clock.

mod day;
mod live;
mod load;
mod log;
mod plan;
mod replay;
mod simulator;
mod timeline;

pub use self::live::{LiveBudget, LiveState};
pub use self::load::{BudgetLoad, FULL};
pub use self::log::ImportedLog;
pub use self::plan::{Plan, TaskPlan, TaskProblem, plan};
pub use self::replay::{CallerReplay, Outcomes, Replay, replay};
pub use self::timeline::Timeline;
