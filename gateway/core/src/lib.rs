//! The gateway's rules, with no sockets, no runtime and no clock: time is always an argument.

pub mod breaker;
pub mod budget;
pub mod learn;
pub mod model;
pub mod policy;
pub mod scan;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod throttle;
