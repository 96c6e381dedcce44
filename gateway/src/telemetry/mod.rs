//! What the gateway tells of itself: logs, metrics and the access log. Whatever reaches this
//! module is already safe to show.

mod access;
mod cache;
mod labels;
mod logs;
mod metrics;
mod spending;

use std::time::Duration;

use http::Method;
use smallvec::SmallVec;

pub use access::{AccessLine, AccessLog, Asked};
pub use cache::CacheResult;
pub use labels::{Dimension, Labels, OTHER};
pub use logs::{LogFormat, start_logs};
pub use metrics::{Flying, Metrics};
pub use spending::{Pace, Spending, Trail};

use outpace_core::model::{Amount, Label, Name, Priority, Reason, Time};

/// One call, from its arrival to its end.
#[derive(Clone, Debug, Default)]
pub struct CallRecord {
    pub arrived: Time,
    pub method: Method,
    pub host: Name,
    /// Empty for a host of no provider.
    pub provider: Name,
    pub account: Label,
    pub caller: Label,
    pub priority: Priority,
    /// The route's name, or empty.
    pub route: Name,
    pub outcome: Outcome,
    /// What the caller was answered, if anything.
    pub status: Option<u16>,
    pub attempts: u32,
    /// In the queue and on the cache.
    pub waited: Duration,
    /// From handing over each attempt to its end.
    pub upstream: Duration,
    /// By limit, over all attempts.
    pub spent: SmallVec<[(Name, Amount); 2]>,
    /// Kept only for the access log.
    pub asked: Option<Box<Asked>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    Forwarded,
    Cached,
    Tunneled,
    /// Stored, to be sent later.
    Deferred,
    /// A question about a deferred call.
    LookedUp,
    Refused(Reason),
    #[default]
    CancelledBeforeSending,
    CancelledAfterSending,
    /// The provider's reply broke off after its head was passed on.
    Truncated,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Outcome::Forwarded => "forwarded",
            Outcome::Cached => "cached",
            Outcome::Tunneled => "tunneled",
            Outcome::Deferred => "deferred",
            Outcome::LookedUp => "looked_up",
            Outcome::Refused(reason) => reason.name(),
            Outcome::CancelledBeforeSending => "cancelled_before_sending",
            Outcome::CancelledAfterSending => "cancelled_after_sending",
            Outcome::Truncated => "truncated",
        }
    }
}

impl CallRecord {
    pub fn cancel(&mut self) {
        self.outcome = match self.attempts {
            0 => Outcome::CancelledBeforeSending,
            _ => Outcome::CancelledAfterSending,
        };
    }

    pub fn add_spend(&mut self, limit: &Name, amount: Amount) {
        match self.spent.iter_mut().find(|(name, _)| name == limit) {
            Some((_, spent)) => *spent += amount,
            None => self.spent.push((limit.clone(), amount)),
        }
    }
}
