//! The arithmetic of limits, pauses and turns. No I/O and no clock: time is an argument.

mod availability;
mod bucket;
mod charge;
mod correction;
mod latency;
mod log;
mod meter;
mod micros;
mod pause;
mod provider_count;
mod queue;
mod take;
mod turns;
mod usage;

pub use availability::{Availability, Block, LimitStatus, PauseBlock, PauseReason, Resource, Wait};
pub use charge::Charge;
pub use correction::Correction;
pub use latency::LatencyFloor;
pub use meter::{Meter, MeterReading};
pub use micros::Micros;
pub use pause::{Ends, PauseState, PauseUpdate, Recovery, Throttle};
pub use provider_count::Observation;
pub use queue::{BatchBlocks, Candidate, Queue, WaiterId};
pub use take::{RequestBudgets, Taken, take_all};
pub use turns::Participant;
