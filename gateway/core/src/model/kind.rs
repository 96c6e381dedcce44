//! The kinds of limit.

use std::time::Duration;

use super::{Amount, Calendar};

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Rate { window: Duration, spread: bool },
    Bucket { refill: Amount, per: Duration },
    Quota(Calendar),
    Concurrency,
}
