//! The arithmetic of limits, pauses and turns. No I/O and no clock: time is an argument.

mod availability;
mod bucket;
mod latency;
mod log;
mod meter;
mod pause;
mod queue;
mod turns;
mod usage;
mod watch;

pub use availability::{Availability, Block, LimitStatus, Resource, Wait};
pub use latency::LatencyFloor;
pub use meter::{Charge, Correction, Meter, MeterReading};
pub use pause::{PauseBlock, PauseReason, PauseState, PauseUpdate, Recovery, Throttle};
pub use queue::{Candidate, Queue, WaiterId};
pub use watch::Observation;
