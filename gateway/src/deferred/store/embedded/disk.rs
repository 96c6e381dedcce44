//! The thread that owns the file. Steps that arrive together share one transaction.

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use outpace_store::sqlite::Format;
use outpace_store::{StoreError, StoreResult};
use rusqlite::Connection;
use tokio::sync::oneshot;

pub use outpace_store::sqlite::Error;

pub const FORMAT: Format = Format {
    tables: include_str!("tables.sql"),
    migrations: &[include_str!("version_2.sql")],
    check_pages: false,
    description: "a file of deferred calls",
    if_moved_away: "give up its calls",
};
const STEPS_AT_ONCE: usize = 256;

pub struct Disk {
    path: PathBuf,
    steps: mpsc::Sender<Box<dyn Step>>,
}

/// Until the first call comes, there is no file: an empty database in memory stands in for it.
pub struct Database {
    path: PathBuf,
    pub connection: Connection,
    is_file: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    Plain,
    NeedsFile,
    /// Nothing runs after this step.
    Closing,
}

trait Step: Send {
    fn kind(&self) -> StepKind;
    fn run(&mut self, connection: &Connection) -> Result<(), Error>;
    fn finish(self: Box<Self>, committed: Result<(), Error>);
}

struct QueuedStep<F, T> {
    kind: StepKind,
    work: F,
    result: Option<T>,
    reply: oneshot::Sender<Result<Option<T>, Error>>,
}

impl Database {
    pub fn open(path: &Path) -> Result<Database, Error> {
        if !path.try_exists()? {
            let connection = Connection::open_in_memory()?;
            connection.execute_batch(&[&[FORMAT.tables], FORMAT.migrations].concat().concat())?;
            return Ok(Database { path: path.into(), connection, is_file: false });
        }
        let connection = FORMAT.open(path)?;
        connection.set_prepared_statement_cache_capacity(64);
        connection
            .execute_batch("PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 16777216;")?;
        Ok(Database { path: path.into(), connection, is_file: true })
    }

    fn serve(mut self, steps: &mpsc::Receiver<Box<dyn Step>>) {
        while let Ok(first) = steps.recv() {
            let batch = [first].into_iter().chain(steps.try_iter()).take(STEPS_AT_ONCE);
            let (closing, mut batch): (Vec<_>, Vec<_>) =
                batch.partition(|step| step.kind() == StepKind::Closing);
            if self.transact(&mut batch).is_ok() {
                batch.into_iter().for_each(|step| step.finish(Ok(())));
            } else {
                // One by one, so that a full disk fails only the steps that need room.
                for mut step in batch {
                    let committed = self.transact(std::slice::from_mut(&mut step));
                    step.finish(committed);
                }
            }
            if !closing.is_empty() {
                // This moves SQLite's log into the file, which is all that people tend to copy.
                drop(self);
                return closing.into_iter().for_each(|step| step.finish(Ok(())));
            }
        }
    }

    fn transact(&mut self, steps: &mut [Box<dyn Step>]) -> Result<(), Error> {
        if !self.is_file && steps.iter().any(|step| step.kind() == StepKind::NeedsFile) {
            if !self.path.exists() {
                FORMAT.create(&self.path)?;
            }
            *self = Database::open(&self.path)?;
        }
        let transaction = self.connection.transaction()?;
        steps.iter_mut().try_for_each(|step| step.run(&transaction))?;
        Ok(transaction.commit()?)
    }
}

impl Disk {
    pub fn start(database: Database) -> Result<Disk, Error> {
        let (path, (steps, inbox)) = (database.path.clone(), mpsc::channel());
        let thread = std::thread::Builder::new().name("calls".into());
        thread.spawn(move || database.serve(&inbox))?;
        Ok(Disk { path, steps })
    }

    /// Returns once `work` is committed. It may be run again after it was rolled back.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Fn(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> StoreResult<T> {
        self.run_as(StepKind::Plain, work).await?.ok_or_else(stopping)
    }

    pub async fn close(&self) -> StoreResult<()> {
        self.run_as(StepKind::Closing, |_| Ok(())).await.map(drop)
    }

    /// Gives `None` for a closing step, whose `work` is not run.
    pub async fn run_as<T: Send + 'static>(
        &self,
        kind: StepKind,
        work: impl Fn(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> StoreResult<Option<T>> {
        let (reply, replied) = oneshot::channel();
        let _ = self.steps.send(Box::new(QueuedStep { kind, work, result: None, reply }));
        replied.await.map_err(|_| stopping())?.map_err(|error| cannot_use(&self.path, error))
    }
}

impl<T: Send, F: Fn(&Connection) -> Result<T, Error> + Send> Step for QueuedStep<F, T> {
    fn kind(&self) -> StepKind {
        self.kind
    }

    fn run(&mut self, connection: &Connection) -> Result<(), Error> {
        self.result = Some((self.work)(connection)?);
        Ok(())
    }

    fn finish(self: Box<Self>, committed: Result<(), Error>) {
        let _ = self.reply.send(committed.and(Ok(self.result)));
    }
}

pub fn stopping() -> StoreError {
    StoreError("the gateway is stopping".into())
}

pub fn cannot_use(path: &Path, error: Error) -> StoreError {
    StoreError(format!("cannot use {}: {}", path.display(), FORMAT.explain(error)))
}
