//! What the old process's calls change after it has handed the state over.

use std::io;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::FutureExt;
use outpace_cache::UrlHash;
use outpace_store::LateChange;
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::link::{self, Link, Step};
use crate::cli::run::state::LocalStores;
use crate::deferred::{Deferred, StateChange};
use crate::proxy::Gateway;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Store(LateChange),
    /// The hashes of the URLs whose cached replies a write has outdated.
    Outdated(Vec<u64>),
    /// With the sealed reply in Base64.
    DeferredResult {
        change: Box<StateChange>,
        reply: Option<String>,
    },
    /// No deferred call is in flight any more, so the new process may begin to send them. It waits
    /// for this, so that each caller's calls keep their order.
    DeferredEnded,
    /// Asks for [`Step::Synced`] once all earlier changes have been applied.
    Sync,
}

/// Queues changes for the new process.
#[derive(Clone)]
pub struct Outbox(mpsc::UnboundedSender<Queued>);

/// The changes that have yet to be sent.
pub struct Unsent(mpsc::UnboundedReceiver<Queued>);

/// A [`Change::Sync`] comes with a sender, which is dropped when the answer has come.
type Queued = (Change, Option<oneshot::Sender<()>>);

/// The new process's side.
pub struct Follower {
    pub gateway: Arc<Gateway>,
    pub deferred: Arc<Deferred>,
    pub stores: LocalStores,
    pub may_send_deferred: CancellationToken,
}

impl Outbox {
    /// Closes the state. From now on all that would change it goes to the outbox.
    pub async fn replace_state(
        gateway: &Gateway,
        deferred: &Deferred,
        stores: &LocalStores,
    ) -> (Outbox, Unsent) {
        let (sender, unsent) = mpsc::unbounded_channel();
        let [outbox, for_calls, for_store, for_cache] = [(); 4].map(|()| Outbox(sender.clone()));
        deferred.successor.get_or_init(|| {
            Box::new(move |mut change| {
                let reply = change.reply.take().map(|reply| STANDARD.encode(reply));
                for_calls.send(Change::DeferredResult { change: Box::new(change), reply });
            })
        });
        let outdate = move |urls: &[UrlHash]| {
            for_cache.send(Change::Outdated(urls.iter().map(|url| url.0).collect()));
            for_cache.sync().boxed()
        };
        let (budgets, calls, ()) = tokio::join!(
            stores.budgets.hand_over(move |change| for_store.send(Change::Store(change))),
            deferred.calls.close(),
            gateway.cache.hand_over(Box::new(outdate)),
        );
        if let Err(error) = budgets.and(calls) {
            tracing::error!(%error, "the state was not written, so the new process starts as after a crash");
        }
        (outbox, Unsent(unsent))
    }

    pub fn send(&self, change: Change) {
        let _ = self.0.send((change, None));
    }

    /// Waits until the new process has applied every change so far, or has ended.
    pub fn sync(&self) -> impl Future<Output = ()> + use<> {
        let (done, synced) = oneshot::channel();
        let _ = self.0.send((Change::Sync, Some(done)));
        synced.map(drop)
    }
}

impl Unsent {
    /// Returns only when the new process has ended.
    pub async fn send_to(mut self, link: Link) {
        let (from, mut to) = link.into_inner().into_split();
        let (asked, mut unanswered) = mpsc::unbounded_channel();
        let send = async {
            while let Some((change, done)) = self.0.recv().await {
                let _ = done.map(|done| asked.send(done));
                link::send(&mut to, &change).await?;
            }
            io::Result::Ok(())
        };
        let receive = async {
            let mut from = BufReader::new(from);
            while let Ok(step) = link::receive::<Step>(&mut from).await {
                if step == Step::Synced {
                    let _ = unanswered.try_recv();
                }
            }
        };
        tokio::select! {
            _ = send => {}
            () = receive => {}
        }
    }
}

impl Follower {
    /// Applies the old process's changes until it has ended. If this process is taken over in its
    /// turn, the stores pass them on.
    pub async fn follow(self, mut link: Link) {
        let mut results = JoinSet::new();
        while let Ok(change) = link::receive(&mut link).await {
            match change {
                Change::Store(change) => self.stores.budgets.apply(change),
                Change::Outdated(urls) => {
                    let urls: Vec<_> = urls.into_iter().map(UrlHash).collect();
                    self.gateway.cache.invalidate(&urls, false).await;
                }
                Change::DeferredResult { mut change, reply } => {
                    change.reply = reply.and_then(|reply| STANDARD.decode(reply).ok());
                    let deferred = self.deferred.clone();
                    results.spawn(async move { deferred.store_result(*change).await });
                }
                Change::DeferredEnded => self.begin_deferred(&mut results).await,
                Change::Sync => {
                    std::mem::take(&mut results).join_all().await;
                    let _ = link::send(&mut link, &Step::Synced).await;
                }
            }
        }
        self.stores.budgets.release_inherited_slots();
        self.begin_deferred(&mut results).await;
        tracing::info!("the old process has ended");
    }

    async fn begin_deferred(&self, results: &mut JoinSet<()>) {
        std::mem::take(results).join_all().await;
        if !self.may_send_deferred.is_cancelled()
            && let Err(error) = self.stores.calls.recover(self.deferred.now()).await
            && self.deferred.successor.get().is_none()
        {
            tracing::error!(%error, "deferred calls that were cut off stay marked as running until a restart");
        }
        self.may_send_deferred.cancel();
    }
}
