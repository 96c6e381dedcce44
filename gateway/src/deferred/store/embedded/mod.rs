//! A single node's deferred calls: an SQLite file in `state_dir`, under that folder's lock.

mod disk;
mod reads;
mod rejections;
mod writes;

use std::path::Path;

use async_trait::async_trait;
use outpace_core::model::{Name, Time};
use outpace_store::{Opening, StoreResult};
use parking_lot::Mutex;
use rusqlite::Connection;

use self::disk::{Database, Disk, Error, StepKind};
use super::interface::*;
use crate::deferred::call::{Backlog, StoredCall};

const DATABASE: &str = "calls.db";

pub struct FileCallStore {
    disk: Disk,
    secret: Name,
    /// The first round of maintenance hands these to the sender.
    left_by_last_run: Mutex<Vec<Backlog>>,
}

impl FileCallStore {
    /// `secret` is [`outpace_core::model::SecretKeys::id`].
    pub fn open(
        folder: &Path,
        opening: Opening,
        secret: Name,
        now: Time,
    ) -> StoreResult<FileCallStore> {
        let path = folder.join(DATABASE);
        let open = || -> Result<FileCallStore, Error> {
            let mut database = Database::open(&path)?;
            let transaction = database.connection.transaction()?;
            writes::check_secret(&transaction, &secret)?;
            if opening == Opening::Start {
                writes::recover(&transaction, now)?;
            }
            let left_by_last_run = Mutex::new(reads::backlogs(&transaction)?);
            transaction.commit()?;
            Ok(FileCallStore { disk: Disk::start(database)?, secret, left_by_last_run })
        };
        open().map_err(|error| disk::cannot_use(&path, error))
    }

    /// Whether [`FileCallStore::open`] would succeed. Another process may be using the file.
    pub fn check(folder: &Path, secret: &str) -> StoreResult<()> {
        let path = folder.join(DATABASE);
        if !path.exists() {
            return Ok(());
        }
        let checked =
            disk::FORMAT.check(&path).and_then(|(db, _)| writes::check_secret(&db, secret));
        checked.map_err(|error| disk::cannot_use(&path, error))
    }

    /// After a take-over, once the old process will report no more results. A call that it has left
    /// running was cut off.
    pub async fn recover(&self, now: Time) -> StoreResult<()> {
        let recover =
            move |db: &Connection| writes::recover(db, now).and_then(|()| reads::backlogs(db));
        let backlogs = self.disk.run(recover).await?;
        *self.left_by_last_run.lock() = backlogs;
        Ok(())
    }
}

#[async_trait]
impl CallStore for FileCallStore {
    async fn submit(&self, call: NewCall, now: Time) -> StoreResult<Submitted> {
        let secret = self.secret.clone();
        let step = move |db: &Connection| writes::submit(db, &call, &secret, now);
        self.disk.run_as(StepKind::NeedsFile, step).await?.ok_or_else(disk::stopping)
    }

    async fn find(&self, reference: &str) -> StoreResult<Option<StoredCall>> {
        let reference = Name::new(reference);
        self.disk.run(move |db| reads::find(db, &reference)).await
    }

    async fn content(&self, call: &StoredCall) -> StoreResult<Option<Vec<u8>>> {
        let reference = call.reference.clone();
        self.disk.run(move |db| reads::content(db, &reference)).await
    }

    async fn window(&self, backlog: &Backlog, query: WindowQuery) -> StoreResult<Vec<WindowEntry>> {
        let backlog = backlog.clone();
        self.disk.run(move |db| reads::window(db, &backlog, &query)).await
    }

    async fn mark_running(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> StoreResult<bool> {
        let call = call.clone();
        self.disk.run(move |db| writes::mark_running(db, &call, repeatable, now)).await
    }

    async fn change(&self, change: StateChange, now: Time) -> StoreResult<Option<StoredCall>> {
        self.disk.run(move |db| writes::change(db, &change, now)).await
    }

    async fn make_eligible(&self, provider: &Name, now: Time) -> StoreResult<()> {
        let provider = provider.clone();
        self.disk.run(move |db| writes::make_eligible(db, &provider, now)).await
    }

    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> StoreResult<usize> {
        let (provider, only) = (provider.clone(), only.map(Name::new));
        self.disk.run(move |db| writes::dismiss(db, &provider, only.as_deref())).await
    }

    async fn maintain(&self, now: Time) -> StoreResult<Maintenance> {
        let mut maintenance = self.disk.run(move |db| writes::maintain(db, now)).await?;
        maintenance.backlogs.extend(std::mem::take(&mut *self.left_by_last_run.lock()));
        Ok(maintenance)
    }

    async fn totals(&self, backlogs: usize) -> StoreResult<Vec<ProviderTotals>> {
        self.disk.run(move |db| reads::totals(db, backlogs)).await
    }

    async fn list(
        &self,
        provider: &Name,
        filter: ListFilter,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>> {
        let provider = provider.clone();
        self.disk.run(move |db| reads::list(db, &provider, filter, after, limit)).await
    }

    async fn ended(&self, owner: &str, after: i64, limit: usize) -> StoreResult<Vec<StoredCall>> {
        let owner = Name::new(owner);
        self.disk.run(move |db| reads::ended(db, &owner, after, limit)).await
    }

    async fn waiting_with(
        &self,
        credential: &str,
        after: i64,
        limit: usize,
    ) -> StoreResult<Vec<StoredCall>> {
        let credential = Name::new(credential);
        self.disk.run(move |db| reads::waiting_with(db, &credential, after, limit)).await
    }

    async fn rewrite(&self, rewrite: Rewrite) -> StoreResult<bool> {
        self.disk.run(move |db| writes::rewrite(db, &rewrite)).await
    }

    async fn backlog_size(&self, backlog: &Backlog) -> StoreResult<u64> {
        let backlog = backlog.clone();
        self.disk.run(move |db| reads::backlog_size(db, &backlog)).await
    }

    async fn close(&self) -> StoreResult<()> {
        self.disk.close().await
    }
}
