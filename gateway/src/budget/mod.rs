//! The arithmetic of limits, pauses and turns. No I/O and no clock: time is an argument.

mod bucket;
mod gate;
mod latency;
mod log;
mod meter;
mod outlook;
mod queue;
mod turns;
mod usage;
mod watch;

pub use gate::{Gate, Order, Pass, Stop, Throttle, Why};
pub use latency::LatencyFloor;
pub use meter::{Change, Hold, Meter, Reading};
pub use outlook::{Block, Outlook, Resource, Standing, Wait};
pub use queue::{Candidate, Queue, Ticket};
pub use watch::Observation;
