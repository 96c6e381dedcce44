//! The connection for what belongs to no shard: incidents, signals, and whatever other modules keep.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::connection::Push;
use super::link::Link;
use super::session::RECONNECT_AFTER;
use super::signal::Signal;
use super::store::Redis;
use super::upgrade::Upgrade;
use super::wire;
use crate::{StoreError, StoreResult};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBES_BETWEEN_CHECKS: usize = 10;

impl Redis {
    /// A connection for whatever else is kept in the store. An error while that is down.
    pub fn link(&self) -> StoreResult<Link> {
        self.link.borrow().clone()
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Signal> {
        self.signals.subscribe()
    }

    pub async fn publish(&self, topic: &str, text: &str) -> StoreResult<()> {
        let message = wire::encode(&Signal::Published { topic: topic.into(), text: text.into() });
        self.link()?.query(redis::cmd("PUBLISH").arg(self.address.signals()).arg(message)).await
    }

    pub(super) async fn keep_link(self: Arc<Self>) {
        let mut upgrade = Upgrade::default();
        loop {
            let Err(error) = self.serve_link(&mut upgrade).await;
            upgrade.note_failure();
            // A cluster's connection goes on reaching the primaries that are still there.
            let is_usable = self.address.is_cluster() && self.link().is_ok();
            if !is_usable {
                self.link.send_replace(Err(error)).ok();
            }
            sleep(if is_usable { PROBE_EVERY } else { RECONNECT_AFTER / 2 }).await;
        }
    }

    async fn serve_link(&self, upgrade: &mut Upgrade) -> StoreResult<Infallible> {
        let (signals, broken) = (self.signals.clone(), CancellationToken::new());
        let breaks = broken.clone();
        let on_push = move |push: Push<'_>| match push {
            Push::Closed => breaks.cancel(),
            Push::Message(bytes) => drop(wire::decode(bytes).map(|signal| signals.send(signal))),
        };
        // Redis closes a subscribed connection that has over 32 MiB to read, so bodies go on another.
        let subscribed = self.address.subscribe_to_signals(Arc::new(on_push)).await?;
        let link = self.address.connect_for_commands().await?;
        while let Some(waiting) = upgrade.run(self, &link).await? {
            self.link.send_replace(Err(waiting)).ok();
            sleep(RECONNECT_AFTER / 4).await;
        }
        self.check_eviction(&link).await;
        self.link.send_replace(Ok(link.clone())).ok();
        let _ = self.signals.send(Signal::Connected);
        tokio::select! {
            failed = self.write_incidents(&link) => failed,
            failed = self.probe([&subscribed, &link]) => failed,
            () = broken.cancelled() => Err(StoreError("the store closed the connection".into())),
        }
    }

    async fn probe(&self, links: [&Link; 2]) -> StoreResult<Infallible> {
        loop {
            for _ in 0..PROBES_BETWEEN_CHECKS {
                sleep(PROBE_EVERY).await;
                // In a cluster this goes to the primary that the signals come from.
                for link in links {
                    link.query::<bool>(redis::cmd("EXISTS").arg(self.address.signals())).await?;
                }
            }
            self.check_eviction(links[1]).await;
        }
    }

    async fn check_eviction(&self, link: &Link) {
        let policy = link.eviction_policy().await;
        let is_new = std::mem::replace(&mut *self.eviction_policy.lock(), policy.clone()) != policy;
        if let Some(policy) = policy.filter(|_| is_new) {
            tracing::warn!(
                policy,
                "Redis forgets spend when it is full; set its maxmemory-policy to noeviction"
            );
        }
    }
}
