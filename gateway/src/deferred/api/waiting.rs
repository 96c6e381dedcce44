//! `Prefer: wait=SECONDS` (RFC 7240): answering once there is news.

use std::time::Duration;

use http::HeaderName;
use outpace_core::model::{ListItem, Refusal};
use pingora::http::RequestHeader;
use tokio::time::{Instant, sleep, timeout_at};

use crate::deferred::service::Deferred;

const PREFER: HeaderName = HeaderName::from_static("prefer");
const MAX_SECONDS: u64 = 300;
/// This node hears at once only of the calls that it ends itself.
const POLL_EVERY: Duration = Duration::from_secs(1);
/// Other callers' calls also wake a waiting list, which is read no more often than this.
const MIN_GAP: Duration = Duration::from_millis(50);

/// How many seconds a request is willing to wait, if it has said.
pub struct Patience(Option<u64>);

impl Patience {
    pub fn of(head: &RequestHeader) -> Patience {
        let wait = ListItem::all(&head.headers, PREFER)
            .find_map(|item| item.get("wait")?.parse::<u64>().ok());
        Patience(wait.map(|seconds| seconds.min(MAX_SECONDS)))
    }

    pub fn applied(&self) -> Option<(&'static str, String)> {
        self.0.map(|seconds| ("Preference-Applied", format!("wait={seconds}")))
    }

    /// Reads until there is news, the time is up or the gateway stops. `reference` is the one call that
    /// is of interest, if there is one.
    pub async fn wait<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        deferred: &Deferred,
        reference: Option<&str>,
        read: impl Fn() -> F,
        is_news: impl Fn(&T) -> bool,
    ) -> Result<T, Refusal> {
        let (deadline, mut changes) = (
            Instant::now() + Duration::from_secs(self.0.unwrap_or(0)),
            deferred.changes(reference),
        );
        loop {
            let found = read().await?;
            if is_news(&found) || Instant::now() >= deadline || deferred.stopping.is_cancelled() {
                return Ok(found);
            }
            let changed = async { tokio::join!(changes.changed(), sleep(MIN_GAP)) };
            let next = timeout_at(deadline.min(Instant::now() + POLL_EVERY), changed);
            deferred.stopping.run_until_cancelled(next).await;
        }
    }
}
