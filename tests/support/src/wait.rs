//! Waiting for conditions, so that no test depends on the machine's speed.

use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// How long anything may take before a test gives up on it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Holds a mock's replies back until the test opens it.
#[derive(Clone, Default)]
pub struct Latch(CancellationToken);

impl Latch {
    pub fn open(&self) {
        self.0.cancel();
    }

    pub async fn opened(&self) {
        self.0.cancelled().await;
    }
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Awaits `work`, and panics if it outlasts [`TEST_TIMEOUT`].
pub async fn with_timeout<T>(what: &str, work: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TEST_TIMEOUT, work).await;
    result.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls `holds` until it is true, and panics after [`TEST_TIMEOUT`].
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting for {what}");
        tokio::time::sleep(millis(10)).await;
    }
}

/// Waits out midnight in `zone` if it is near, so that a test of a calendar quota has one period.
pub async fn clear_of_midnight(zone: &str) {
    let now = jiff::Timestamp::now().in_tz(zone).expect("a time zone");
    let midnight = now.tomorrow().and_then(|day| day.start_of_day()).expect("a next day");
    let left = now.duration_until(&midnight).unsigned_abs();
    if left < 3 * TEST_TIMEOUT {
        tokio::time::sleep(left + secs(1)).await;
    }
}
