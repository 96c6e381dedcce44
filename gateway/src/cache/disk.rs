//! The disk cache as calls see it. They only queue requests for its thread, and wait for an answer for
//! a bounded time, so a disk that hangs costs misses and nothing else.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, bail};
use outpace_cache::{CacheKey, Change, EntryUrl, SavedEntry};
use outpace_core::model::{SecretKeys, Time};
use outpace_store::files;
use tokio::sync::oneshot;

use super::database::{self, Database};
use super::disk_thread::{DiskState, DiskThread, Request};
use crate::cipher::Cipher;

const TIMEOUT: Duration = Duration::from_secs(1);
/// With this much waiting for the disk, a new reply is kept only in memory. With twice as much,
/// which only removals can add, the disk is emptied.
const MAX_QUEUED_BYTES: usize = 32 << 20;

pub struct Disk {
    requests: mpsc::Sender<Request>,
    pub state: Arc<DiskState>,
    /// False while the disk may hold replies that other nodes' writes have outdated.
    is_current: AtomicBool,
}

impl Disk {
    pub(super) fn open(folder: &Path, capacity: u64, keys: &SecretKeys) -> anyhow::Result<Disk> {
        let Some(lock) = lock(folder)? else {
            bail!(
                "another gateway keeps its cache in {}; give each a state_dir of its own",
                folder.display()
            );
        };
        let (requests, received) = mpsc::channel();
        let state = Arc::new(DiskState { capacity, ..DiskState::default() });
        let thread = DiskThread::new(folder.into(), Cipher::for_cache(keys), state.clone());
        std::thread::Builder::new().name("cache disk".into()).spawn(move || {
            thread.run(&received);
            drop(lock);
        })?;
        Ok(Disk { requests, state, is_current: AtomicBool::new(true) })
    }

    /// For a start without `cache_disk`. No write would invalidate the file from now on, so it must
    /// not be there for a later start to use.
    pub(super) fn remove(folder: &Path) -> anyhow::Result<()> {
        let path = folder.join(database::FILE);
        if path.exists()
            && let Some(_lock) = lock(folder)?
        {
            Database::remove(folder)
                .with_context(|| format!("cannot remove {}", path.display()))?;
            tracing::info!("removed the disk cache, since server.cache_disk is not set");
        }
        Ok(())
    }

    /// If the disk has the reply, `found` gets it on the disk's thread.
    pub(super) async fn read(
        &self,
        key: CacheKey,
        now: Time,
        found: impl FnOnce(SavedEntry<&[u8]>) + Send + 'static,
    ) {
        if self.is_current.load(SeqCst) {
            self.ask(|done| Request::Read(key, now, Box::new(found), done)).await;
        }
    }

    /// Waits until the removals so far would outlast a crash.
    pub(super) async fn sync(&self) {
        self.ask(Request::Sync).await;
    }

    /// Waits until all changes so far would outlast a crash.
    pub(super) async fn flush(&self) {
        self.ask(Request::Flush).await;
    }

    /// Writes out all changes, and returns once another process can open the file.
    pub(super) async fn close(&self) {
        // The thread drops its end of the queue last. It may also drop a request when it is far behind.
        loop {
            let (done, answer) = oneshot::channel();
            let request = Request::Close(done);
            self.state.queued_bytes.fetch_add(request.bytes(), SeqCst);
            if self.requests.send(request).is_err() {
                return;
            }
            let _ = answer.await;
        }
    }

    pub(super) fn purge(
        &self,
        covers: impl Fn(&EntryUrl) -> bool + Send + 'static,
    ) -> oneshot::Receiver<usize> {
        let (done, purged) = oneshot::channel();
        self.send(Request::Purge(Box::new(covers), done));
        purged
    }

    pub(super) fn clear(&self) {
        self.send(Request::Clear);
    }

    /// How far the disk has followed the nodes' log.
    pub(super) async fn position(&self) -> Option<i64> {
        let (answer, position) = oneshot::channel();
        self.send(Request::Position(answer));
        position.await.ok()?
    }

    pub(super) fn set_position(&self, position: i64) {
        self.send(Request::SetPosition(position));
    }

    pub(super) fn set_current(&self, is_current: bool) {
        self.is_current.store(is_current, SeqCst);
    }

    async fn ask(&self, request: impl FnOnce(oneshot::Sender<()>) -> Request) {
        if self.state.is_stalled.load(SeqCst) {
            return;
        }
        let (done, answer) = oneshot::channel();
        self.send(request(done));
        if tokio::time::timeout(TIMEOUT, answer).await.is_err()
            && !self.state.is_stalled.swap(true, SeqCst)
        {
            tracing::warn!(
                "the cache's disk is slow; calls go on without it until it has caught up"
            );
            self.send(Request::EndStall);
        }
    }

    fn send(&self, request: Request) {
        let queued = &self.state.queued_bytes;
        if queued.load(SeqCst) > 2 * MAX_QUEUED_BYTES {
            return self.state.has_lost_requests.store(true, SeqCst);
        }
        queued.fetch_add(request.bytes(), SeqCst);
        let _ = self.requests.send(request);
    }
}

impl outpace_cache::Disk for Disk {
    fn apply(&self, change: Change) {
        let is_behind = self.state.queued_bytes.load(SeqCst) > MAX_QUEUED_BYTES;
        self.send(Request::Change(match change {
            Change::Used(..) if is_behind => return,
            // The reply that this one replaces must still go.
            Change::Put(key, ..) if is_behind => Change::Remove(key),
            change => change,
        }));
    }
}

/// `None` if another process has the lock.
fn lock(folder: &Path) -> anyhow::Result<Option<File>> {
    let path = folder.join("cache.lock");
    let locked = files::make_folder(folder).and_then(|()| files::lock(&path));
    locked.with_context(|| format!("cannot lock {} for the disk cache", path.display()))
}
