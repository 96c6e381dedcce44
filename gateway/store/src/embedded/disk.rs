//! The thread that writes to SQLite. Writes that arrive together share one transaction.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use parking_lot::{Condvar, Mutex};
use rusqlite::Connection;
use tokio::sync::SetOnce;

use super::schema::{self, Saved};
use super::slot::SavedMeter;
use crate::StoreError;
use crate::sqlite::Error;
use outpace_clock::Clock;
use outpace_core::budget::PauseState;
use outpace_core::model::{BudgetKey, Incident, Partition, Scope, Time};

const DATABASE: &str = "state.db";
const LOCK: &str = "lock";
/// How often pauses that could not be written are tried again.
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub struct Disk(Arc<Shared>);

pub enum Write {
    Meter(BudgetKey, SavedMeter),
    Forget(BudgetKey),
    Pause(Partition, Scope, PauseState),
    Incident(Box<Incident>),
    /// The system's clock is now this far ahead of the gateway's own.
    SystemAhead(SignedDuration),
    CleanStop,
}

/// The outcome of one transaction.
#[derive(Clone, Default)]
pub struct Flush(Arc<SetOnce<Result<(), StoreError>>>);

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
    pub fn open(folder: &Path, clock: &Clock) -> Result<(Arc<Disk>, Saved), StoreError> {
        let path = folder.join(DATABASE);
        let used_before = folder.join(LOCK).exists();
        let lock = lock_folder(folder)?;
        if used_before && !path.exists() {
            tracing::warn!(file = %path.display(), "the state file is gone: every budget starts afresh");
        }
        let (connection, saved) = schema::open(&path, clock).map_err(|error| cannot("use", &path, error))?;
        let (batch, arrived, trouble) = Default::default();
        let connection = Mutex::new(connection);
        let shared = Arc::new(Shared { path, connection, batch, arrived, trouble, lock });
        let writer = shared.clone();
        let thread = std::thread::Builder::new().name("disk".into()).spawn(move || writer.run());
        thread.map_err(|error| StoreError(format!("cannot start the disk's thread: {error}")))?;
        Ok((Arc::new(Disk(shared)), saved))
    }

    pub fn submit(&self, write: Write) -> Flush {
        self.0.submit([write], false)
    }

    pub async fn incidents(
        &self,
        before: Option<&str>,
        limit: usize,
        now: Time,
    ) -> Result<Vec<Incident>, StoreError> {
        // So that a reader sees what was recorded before it asked. A full disk can still be read.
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
    pub async fn close(&self, writes: Vec<Write>) -> Result<(), StoreError> {
        self.0.submit(writes.into_iter().chain([Write::CleanStop]), true).wait().await
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.0.submit([], true);
        let _ = self.0.lock.unlock();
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
        let mut owed = Vec::new();
        loop {
            let mut batch = self.batch.lock();
            if !batch.wanted && owed.is_empty() {
                self.arrived.wait_while(&mut batch, |batch| !batch.wanted);
            } else if !batch.wanted {
                self.arrived.wait_for(&mut batch, RETRY_EVERY);
            }
            let closed = batch.closed;
            let Batch { writes, flush, .. } =
                std::mem::replace(&mut *batch, Batch { closed, ..Batch::default() });
            drop(batch);

            owed.extend(writes);
            let result = self.write(&owed);
            owed = if result.is_ok() { Vec::new() } else { latest_gates(owed) };
            let _ = flush.0.set(result);
            if closed {
                return;
            }
        }
    }

    fn write(&self, writes: &[Write]) -> Result<(), StoreError> {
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
    pub async fn wait(&self) -> Result<(), StoreError> {
        self.0.wait().await.clone()
    }

    /// `None` while the transaction is under way.
    pub fn succeeded(&self) -> Option<bool> {
        self.0.get().map(Result::is_ok)
    }
}

/// A slot writes itself again when it is next used, but nothing would repeat a pause.
fn latest_gates(writes: Vec<Write>) -> Vec<Write> {
    let mut seen = HashSet::new();
    let is_latest = |write: &Write| match write {
        Write::Pause(provider, scope, _) => seen.insert((provider.clone(), scope.clone())),
        _ => false,
    };
    writes.into_iter().rev().filter(is_latest).collect()
}

fn cannot(action: &str, path: &Path, error: Error) -> StoreError {
    let (path, error) = (path.display(), schema::FORMAT.explain(error));
    StoreError(format!("cannot {action} the state file {path}: {error}"))
}

fn lock_folder(folder: &Path) -> Result<File, StoreError> {
    let failed = |error| StoreError(format!("cannot use state_dir {}: {error}", folder.display()));
    let lock = File::create(folder.join(LOCK)).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::Error(error)) => Err(failed(error)),
        Err(TryLockError::WouldBlock) => Err(StoreError(format!(
            "state_dir {} is in use by another outpace process; each needs a folder of its own",
            folder.display()
        ))),
    }
}
