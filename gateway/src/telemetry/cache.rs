//! The cache's counters. Its size is read when it is scraped.

use prometheus::{IntCounterVec, IntGauge, Opts, Registry};

use super::CallRecord;
use super::metrics::register;

pub struct CacheMetrics {
    requests: IntCounterVec,
    saved: IntCounterVec,
    followers: IntGauge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheResult {
    Hit,
    /// A stale hit that starts a refresh.
    Refreshing,
    Shared,
    Revalidated,
    /// A stale copy stood in for a refusal or an error.
    Stale,
    Miss,
}

/// Counts as a follower until it is dropped.
pub struct Following<'a>(&'a IntGauge);

impl CacheMetrics {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<CacheMetrics> {
        let requests = Opts::new("cache_requests_total", "Reads answered, by the cache's part");
        let saved = Opts::new("cache_calls_saved_total", "Reads answered without the provider");
        let followers = IntGauge::new("cache_followers", "Calls waiting for an equal call");
        Ok(CacheMetrics {
            requests: register(registry, IntCounterVec::new(requests, &["provider", "result"]))?,
            saved: register(registry, IntCounterVec::new(saved, &["provider"]))?,
            followers: register(registry, followers)?,
        })
    }

    pub fn answered(&self, call: &CallRecord, result: CacheResult) {
        self.requests.with_label_values(&[call.provider.as_str(), result.name()]).inc();
        if call.attempts == 0 && result != CacheResult::Refreshing {
            self.saved.with_label_values(&[call.provider.as_str()]).inc();
        }
    }

    pub fn following(&self) -> Following<'_> {
        self.followers.inc();
        Following(&self.followers)
    }
}

impl CacheResult {
    fn name(self) -> &'static str {
        match self {
            CacheResult::Hit | CacheResult::Refreshing => "hit",
            CacheResult::Shared => "shared",
            CacheResult::Revalidated => "revalidated",
            CacheResult::Stale => "stale",
            CacheResult::Miss => "miss",
        }
    }
}

impl Drop for Following<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}
