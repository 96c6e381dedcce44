//! The history of calls and what they used.
//!
//! Calls are added up in memory. Every few seconds a thread of its own stores those sums as a
//! [`Segment`] of their day, and now and then it merges a day's segments. A report reads whole days.

mod backend;
mod history;
mod pending;
mod report;
mod row;
mod segment;
#[cfg(test)]
mod tests;
mod upkeep;

pub use backend::{Backend, Location, NewSegment};
pub use history::History;
pub use report::{Query, Report, ReportRow, TIME_NAMES, TooManyRows, Totals};
pub use row::{Amounts, Measure, OTHER, RowKey};
pub use segment::{Day, Resolution, Segment, SegmentBuilder};
pub use upkeep::{new_segment, tidy_all};
