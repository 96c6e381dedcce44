//! A single node's shelf: an SQLite file in `state_dir`, under that folder's lock.

mod disk;
mod reads;
mod writes;

use std::path::Path;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::disk::{Database, Disk, Error, Needs};
use super::shelf::{NewCall, Submitted, Tended};
use super::{Backlog, Change, Front, Shelf, StoredCall, Tally, View, Window};
use outpace_core::model::{Name, Time};
use outpace_store::StoreError;

const DATABASE: &str = "calls.db";

pub struct FileShelf {
    disk: Disk,
    secret: Name,
    /// What the last run left, until it has been tended.
    inherited: Mutex<Vec<Backlog>>,
}

impl FileShelf {
    /// `secret` is [`outpace_core::model::Keys::id`].
    pub fn open(folder: &Path, secret: Name, now: Time) -> Result<FileShelf, StoreError> {
        let path = folder.join(DATABASE);
        let open = || -> Result<FileShelf, Error> {
            let mut database = Database::open(&path)?;
            let transaction = database.connection.transaction()?;
            writes::check_secret(&transaction, &secret)?;
            writes::recover(&transaction, now)?;
            let inherited = Mutex::new(reads::backlogs(&transaction)?);
            transaction.commit()?;
            Ok(FileShelf { disk: Disk::start(database)?, secret, inherited })
        };
        open().map_err(|error| error.about(&path))
    }
}

#[async_trait]
impl Shelf for FileShelf {
    async fn submit(&self, call: NewCall, now: Time) -> Result<Submitted, StoreError> {
        let secret = self.secret.clone();
        self.disk.run(Needs::File, move |db| writes::submit(db, &call, &secret, now)).await
    }

    async fn find(&self, reference: &str) -> Result<Option<StoredCall>, StoreError> {
        let reference = Name::new(reference);
        self.disk.run(Needs::Nothing, move |db| reads::find(db, &reference)).await
    }

    async fn content(&self, call: &StoredCall) -> Result<Option<Vec<u8>>, StoreError> {
        let reference = call.reference.clone();
        self.disk.run(Needs::Nothing, move |db| reads::content(db, &reference)).await
    }

    async fn front(&self, backlog: &Backlog, window: Window) -> Result<Vec<Front>, StoreError> {
        let backlog = backlog.clone();
        self.disk.run(Needs::Nothing, move |db| reads::front(db, &backlog, &window)).await
    }

    async fn begin(
        &self,
        call: &StoredCall,
        repeatable: bool,
        now: Time,
    ) -> Result<bool, StoreError> {
        let call = (call.serial, call.attempts);
        self.disk.run(Needs::Nothing, move |db| writes::begin(db, call, repeatable, now)).await
    }

    async fn change(&self, change: Change, now: Time) -> Result<Option<StoredCall>, StoreError> {
        self.disk.run(Needs::Nothing, move |db| writes::change(db, &change, now)).await
    }

    async fn hasten(&self, provider: &Name, now: Time) -> Result<(), StoreError> {
        let provider = provider.clone();
        self.disk.run(Needs::Nothing, move |db| writes::hasten(db, &provider, now)).await
    }

    async fn dismiss(&self, provider: &Name, only: Option<&str>) -> Result<usize, StoreError> {
        let (provider, only) = (provider.clone(), only.map(Name::new));
        self.disk
            .run(Needs::Nothing, move |db| writes::dismiss(db, &provider, only.as_deref()))
            .await
    }

    async fn tend(&self, now: Time) -> Result<Tended, StoreError> {
        let mut tended = self.disk.run(Needs::Nothing, move |db| writes::tend(db, now)).await?;
        tended.backlogs.extend(std::mem::take(&mut *self.inherited.lock()));
        Ok(tended)
    }

    async fn tallies(&self, backlogs: usize) -> Result<Vec<Tally>, StoreError> {
        self.disk.run(Needs::Nothing, move |db| reads::tallies(db, backlogs)).await
    }

    async fn list(
        &self,
        provider: &Name,
        view: View,
        after: i64,
        limit: usize,
    ) -> Result<Vec<StoredCall>, StoreError> {
        let provider = provider.clone();
        self.disk
            .run(Needs::Nothing, move |db| reads::list(db, &provider, view, after, limit))
            .await
    }

    async fn close(&self) -> Result<(), StoreError> {
        self.disk.close().await
    }
}
