//! The cache's counters. Its size is read when it is scraped.

use std::sync::Arc;

use prometheus::{IntCounter, IntGauge, Registry};

use super::CallRecord;
use super::registry::{GaugeGuard, register};
use super::series::{Family, Room};

pub struct CacheMetrics {
    requests: Family<IntCounter, 2>,
    saved: Family<IntCounter, 1>,
    followers: IntGauge,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CacheResult {
    Hit,
    /// A stale hit that starts a refresh. It saves no call, since the refresh goes to the provider.
    #[strum(serialize = "hit")]
    Refreshing,
    Shared,
    Revalidated,
    /// A stale copy was served in place of a refusal or an error.
    Stale,
    Miss,
}

impl CacheResult {
    pub fn saves_call(self, call: &CallRecord) -> bool {
        call.attempts == 0 && self != CacheResult::Refreshing
    }
}

impl CacheMetrics {
    pub(super) fn new(registry: &Registry, room: &Arc<Room>) -> prometheus::Result<CacheMetrics> {
        let requests = ("cache_requests_total", "Reads answered, by the cache's part");
        let saved = ("cache_calls_saved_total", "Reads answered without the provider");
        let followers = IntGauge::new("cache_followers", "Calls waiting for an equal call");
        Ok(CacheMetrics {
            requests: room.counter(registry, requests, ["provider", "result"])?,
            saved: room.counter(registry, saved, ["provider"])?,
            followers: register(registry, followers)?,
        })
    }

    pub fn answered(&self, call: &CallRecord, result: CacheResult) {
        let label: &'static str = result.into();
        self.requests.with([call.provider.as_str(), label]).inc();
        if result.saves_call(call) {
            self.saved.with([call.provider.as_str()]).inc();
        }
    }

    /// Counts a call as waiting for an equal call, until the guard is dropped.
    pub fn track_waiter(&self) -> GaugeGuard<&IntGauge> {
        GaugeGuard::new(&self.followers)
    }
}
