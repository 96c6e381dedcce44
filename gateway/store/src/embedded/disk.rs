//! The thread that writes to SQLite. Writes that arrive together share one transaction.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use jiff::SignedDuration;
use outpace_clock::{Clock, SystemClock};
use outpace_core::model::{Incident, Time};
use parking_lot::{Condvar, Mutex};
use rusqlite::Connection;
use tokio::sync::SetOnce;

use super::clock_changes::LEAST_CHANGE;
use super::schema::{self, Saved, Write};
use crate::sqlite::Error;
use crate::{StoreError, StoreResult};

const DATABASE: &str = "state.db";
const LOCK: &str = "lock";
/// How often pauses that could not be written are tried again.
const RETRY_EVERY: Duration = Duration::from_secs(1);

const CHECK_CLOCK_EVERY: Duration = Duration::from_millis(250);

pub struct Disk(Arc<Shared>);

/// The outcome of one transaction.
#[derive(Clone, Default)]
pub struct Flush(Arc<SetOnce<StoreResult<()>>>);

struct Shared {
    path: PathBuf,
    connection: Mutex<Connection>,
    batch: Mutex<Batch>,
    arrived: Condvar,
    trouble: Mutex<Option<String>>,
    lock: File,
}

#[derive(Default)]
struct Batch {
    writes: Vec<Write>,
    flush: Flush,
    /// Someone waits for `flush`, even if there is nothing to write.
    wanted: bool,
    closed: bool,
}

impl Disk {
    pub fn open(folder: &Path, clock: &Clock) -> StoreResult<(Arc<Disk>, Saved)> {
        let path = folder.join(DATABASE);
        let used_before = folder.join(LOCK).exists();
        let lock = lock_folder(folder)?;
        if used_before && !path.exists() {
            tracing::warn!(file = %path.display(), "the state file is gone: every budget starts afresh");
        }
        let (connection, saved) =
            schema::open(&path, clock).map_err(|error| cannot("use", &path, error))?;
        let shared = Arc::new(Shared {
            path,
            connection: Mutex::new(connection),
            batch: Mutex::default(),
            arrived: Condvar::new(),
            trouble: Mutex::default(),
            lock,
        });
        let writer = shared.clone();
        let thread = std::thread::Builder::new().name("disk".into()).spawn(move || writer.run());
        thread.map_err(|error| StoreError(format!("cannot start the disk's thread: {error}")))?;
        Ok((Arc::new(Disk(shared)), saved))
    }

    /// Whether [`Disk::open`] would accept the file. It changes nothing, and needs no lock.
    pub fn check(folder: &Path) -> StoreResult<()> {
        let path = folder.join(DATABASE);
        schema::FORMAT.check(&path).map(drop).map_err(|error| cannot("use", &path, error))
    }

    pub fn is_locked(folder: &Path) -> bool {
        let path = folder.join(LOCK);
        path.exists() && matches!(crate::files::lock(&path), Ok(None))
    }

    pub fn unlock(&self) {
        let _ = self.0.lock.unlock();
    }

    pub fn submit(&self, write: Write) -> Flush {
        self.0.submit([write], false)
    }

    pub async fn incidents(
        &self,
        before: Option<&str>,
        limit: usize,
        now: Time,
    ) -> StoreResult<Vec<Incident>> {
        // Wait for earlier writes, so that the reader sees them. If they fail, reading may still work.
        let _ = self.0.submit([], false).wait().await;
        let (shared, before) = (self.0.clone(), before.map(str::to_owned));
        let read = move || {
            let found = schema::incidents(&shared.connection.lock(), before.as_deref(), limit, now);
            found.map_err(|error| cannot("read", &shared.path, error))
        };
        let found = tokio::task::spawn_blocking(read).await;
        found.map_err(|error| cannot("read", &self.0.path, Error::Other(error.to_string())))?
    }

    pub fn trouble(&self) -> Option<String> {
        self.0.trouble.lock().clone()
    }

    /// Any later write fails.
    pub async fn close(&self, writes: Vec<Write>) -> StoreResult<()> {
        self.0.submit(writes.into_iter().chain([Write::CleanStop]), true).wait().await
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.0.submit([], true);
        self.unlock();
    }
}

impl Shared {
    fn submit(&self, writes: impl IntoIterator<Item = Write>, close: bool) -> Flush {
        let mut batch = self.batch.lock();
        if batch.closed {
            let stopped = Err(StoreError("the gateway is stopping".into()));
            return Flush(Arc::new(SetOnce::new_with(Some(stopped))));
        }
        batch.writes.extend(writes);
        (batch.wanted, batch.closed) = (true, close);
        self.arrived.notify_one();
        batch.flush.clone()
    }

    fn run(&self) {
        let mut unwritten = Vec::new();
        loop {
            let mut batch = self.batch.lock();
            if !batch.wanted && unwritten.is_empty() {
                self.arrived.wait_while(&mut batch, |batch| !batch.wanted);
            } else if !batch.wanted {
                self.arrived.wait_for(&mut batch, RETRY_EVERY);
            }
            let closed = batch.closed;
            let Batch { writes, flush, .. } =
                std::mem::replace(&mut *batch, Batch { closed, ..Batch::default() });
            drop(batch);

            unwritten.extend(writes);
            let result = self.write(&unwritten);
            unwritten = if result.is_ok() { Vec::new() } else { latest_pauses(unwritten) };
            let _ = flush.0.set(result);
            if closed {
                return;
            }
        }
    }

    fn write(&self, writes: &[Write]) -> StoreResult<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let result = schema::write(&mut self.connection.lock(), writes);
        let result = result.map_err(|error| cannot("write", &self.path, error));
        let trouble = result.as_ref().err().map(StoreError::to_string);
        match (std::mem::replace(&mut *self.trouble.lock(), trouble), &result) {
            (None, Err(error)) => {
                tracing::error!(%error, "calls whose spend cannot be recorded are refused")
            }
            (Some(_), Ok(())) => tracing::info!("the state file can be written again"),
            _ => {}
        }
        result
    }
}

impl Flush {
    pub async fn wait(&self) -> StoreResult<()> {
        self.0.wait().await.clone()
    }

    /// `None` while the transaction is under way.
    pub fn succeeded(&self) -> Option<bool> {
        self.0.get().map(Result::is_ok)
    }
}

/// Notices when the system's clock is set, and tells `clock` and the disk, until `disk` is dropped.
pub async fn record_clock_changes(clock: Arc<SystemClock>, disk: Weak<Disk>) {
    let mut known = SignedDuration::ZERO;
    while let Some(disk) = disk.upgrade() {
        let system = Time::from(SystemTime::now());
        let ahead = SignedDuration::from_micros(system.micros() - clock.now().micros());
        if (ahead - known).abs() >= LEAST_CHANGE {
            known = if ahead.abs() < LEAST_CHANGE { SignedDuration::ZERO } else { ahead };
            clock.set_system_ahead(known);
            let _ = disk.submit(Write::SystemAhead(known)).wait().await;
            tracing::warn!(
                seconds_ahead = known.as_secs(),
                "the system's clock was set; until a restart, a quota's period must end by both it and the gateway's own"
            );
        }
        drop(disk);
        tokio::time::sleep(CHECK_CLOCK_EVERY).await;
    }
}

/// What to retry of a failed transaction: each pause's latest state. A meter is written again when
/// it is next used, but nothing else would repeat a pause.
fn latest_pauses(writes: Vec<Write>) -> Vec<Write> {
    let mut seen = HashSet::new();
    let is_latest = |write: &Write| match write {
        Write::Pause(key, _) => seen.insert(key.clone()),
        _ => false,
    };
    writes.into_iter().rev().filter(is_latest).collect()
}

fn cannot(action: &str, path: &Path, error: Error) -> StoreError {
    let (path, error) = (path.display(), schema::FORMAT.explain(error));
    StoreError(format!("cannot {action} the state file {path}: {error}"))
}

fn lock_folder(folder: &Path) -> StoreResult<File> {
    let failed = |error| StoreError(format!("cannot use state_dir {}: {error}", folder.display()));
    crate::files::lock(&folder.join(LOCK)).map_err(failed)?.ok_or_else(|| {
        StoreError(format!(
            "state_dir {} is in use by another outpace process; each needs a folder of its own",
            folder.display()
        ))
    })
}
