//! `cache.db`: encrypted replies under keys that are keyed hashes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outpace_cache::{CacheKey, Change, Digest, EntryUrl, REPORT_USE_EVERY, SavedEntry};
use outpace_core::model::{Time, hex};
use outpace_store::sqlite::{Error, Format};
use rusqlite::{Connection, OptionalExtension, Params, params};

use crate::cipher::{Cipher, Part};

pub const FILE: &str = "cache.db";
/// Has a copy of the number of commits. SQLite drops the damaged end of its log without an error,
/// which would bring back replies that were removed. The database then has fewer commits than this.
const COUNTER: &str = "cache.db-commits";

/// Reads and removals go by the same index, so one that is damaged cannot hide a reply from a
/// removal and still show it to a read. Bodies have a table of their own, which a purge does not read.
const FORMAT: Format = Format {
    tables: "
        CREATE TABLE entries (
            id INTEGER PRIMARY KEY, url INTEGER NOT NULL, digest BLOB NOT NULL, used INTEGER NOT NULL,
            sealed_url BLOB NOT NULL, UNIQUE (url, digest)
        );
        CREATE INDEX entries_by_use ON entries (used);
        CREATE TABLE contents (id INTEGER PRIMARY KEY, sealed BLOB NOT NULL);
        CREATE TRIGGER remove_content AFTER DELETE ON entries BEGIN DELETE FROM contents WHERE id = old.id; END;
        CREATE TABLE log_position (id INTEGER PRIMARY KEY, position INTEGER NOT NULL);
        CREATE TABLE state (secret TEXT NOT NULL, commits INTEGER NOT NULL);",
    migrations: &[],
    // That would take minutes. Each reply's own seal shows damage.
    check_pages: false,
    description: "a cache",
    if_moved_away: "start with an empty cache",
};

/// The cache leaves this much of its file system, or a tenth if that is less, to the other files in
/// `state_dir`.
const LEFT_FREE: u64 = 256 << 20;
/// This bounds SQLite's log, which is a second file.
const MAX_UNCOMMITTED_BYTES: u64 = 4 << 20;
const SCAN_STEP: i64 = 500;

pub struct Database {
    connection: Connection,
    counter: File,
    folder: PathBuf,
    cipher: Arc<Cipher>,
    capacity: u64,
    page_size: u64,
    transaction: Option<Transaction>,
    position: Option<i64>,
}

struct Transaction {
    /// The capacity, or less if the file system is nearly full.
    room: u64,
    bytes: u64,
    has_changes: bool,
    has_removals: bool,
}

/// How far a purge has come.
pub struct Scan {
    after: i64,
    last: i64,
    pub removed: usize,
}

impl Database {
    pub fn open(folder: &Path, capacity: u64, cipher: Arc<Cipher>) -> Result<Database, Error> {
        let path = folder.join(FILE);
        if !path.exists() {
            FORMAT.create(&path)?;
        }
        // A file does not shrink. The margin is for the pages that the last reply may have added.
        if path.metadata()?.len() > capacity + capacity / 4 {
            return Err(Error::Other("it is larger than server.cache_disk".into()));
        }
        let connection = FORMAT.open(&path)?;
        connection.execute_batch(&format!(
            "PRAGMA cache_size = -8192; PRAGMA journal_size_limit = {MAX_UNCOMMITTED_BYTES}; PRAGMA cell_size_check = ON;"
        ))?;
        // Under other hash keys, writes would not find the replies that they outdate.
        let secret = cipher.secret_id();
        connection.execute(
            "INSERT INTO state SELECT ?, 0 WHERE NOT EXISTS (SELECT * FROM state)",
            [&*secret],
        )?;
        let (stored_secret, commits): (String, i64) =
            connection.query_row("SELECT secret, commits FROM state", [], |row| row.try_into())?;
        if stored_secret != secret {
            return Err(Error::Other("server.secret has changed".into()));
        }
        let mut counted = [0; 8];
        let counter = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(folder.join(COUNTER))?;
        if commits > 0 || counter.metadata()?.len() > 0 {
            counter.read_exact_at(&mut counted, 0)?;
        }
        if u64::from_le_bytes(counted) > commits as u64 {
            return Err(Error::Damaged("its latest changes are missing".into()));
        }
        let page_size = number(&connection, "PRAGMA page_size")?;
        let folder = folder.into();
        Ok(Database {
            connection,
            counter,
            folder,
            cipher,
            capacity,
            page_size,
            transaction: None,
            position: None,
        })
    }

    /// The database goes first. Without its log, it would lack the latest removals.
    pub fn remove(folder: &Path) -> io::Result<()> {
        [FILE, "cache.db-wal", "cache.db-shm", COUNTER].into_iter().try_for_each(|name| {
            match std::fs::remove_file(folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => result,
            }
        })
    }

    pub fn position(&self) -> Result<Option<i64>, Error> {
        let query = "SELECT position FROM log_position";
        Ok(self.connection.query_row(query, [], |row| row.get(0)).optional()?)
    }

    /// A reply that does not open, because it is damaged or its secret is gone, is not found.
    pub fn read(
        &mut self,
        key: &CacheKey,
        now: Time,
        found: impl FnOnce(SavedEntry<&[u8]>),
    ) -> Result<(), Error> {
        let query = "SELECT sealed, used FROM entries JOIN contents USING (id) WHERE url = ? AND digest = ?";
        let row = self
            .connection
            .prepare_cached(query)?
            .query_row(params![key.url.0 as i64, key.digest], |row| row.try_into());
        let Some((mut sealed, used)): Option<(Vec<u8>, i64)> = row.optional()? else {
            return Ok(());
        };
        if let Some(parts) = self.cipher.open(Part::Reply, &hex(&key.digest), &mut sealed) {
            found(SavedEntry::from_parts(parts));
        }
        if used < (now - REPORT_USE_EVERY).micros() {
            self.apply(Change::Used(*key, now))?;
        }
        Ok(())
    }

    pub fn has_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn apply(&mut self, change: Change) -> Result<(), Error> {
        match change {
            Change::Put(key, saved, now) => self.put(&key, &saved, now),
            Change::Used(key, now) => {
                let update = "UPDATE entries SET used = ? WHERE url = ? AND digest = ?";
                self.write(update, params![now.micros(), key.url.0 as i64, key.digest]).map(drop)
            }
            Change::Remove(key) => {
                self.delete("url = ? AND digest = ?", params![key.url.0 as i64, key.digest])
            }
            Change::Invalidate(url) => self.delete("url = ?", [url.0 as i64]),
        }
    }

    /// Whether a crash now would bring back a reply that was removed.
    pub fn has_removals(&self) -> bool {
        self.transaction.as_ref().is_some_and(|it| it.has_removals)
    }

    pub fn has_much_to_commit(&self) -> bool {
        self.transaction
            .as_ref()
            .is_some_and(|it| it.bytes > MAX_UNCOMMITTED_BYTES.min(it.room / 4))
    }

    pub fn commit(&mut self, position: Option<i64>) -> Result<(), Error> {
        if position.is_some() && position != self.position {
            self.write("REPLACE INTO log_position VALUES (1, ?)", [position])?;
            self.position = position;
        }
        let Some(transaction) = self.transaction.take() else { return Ok(()) };
        if !transaction.has_changes {
            return Ok(self.connection.execute_batch("COMMIT")?);
        }
        let commits =
            number(&self.connection, "UPDATE state SET commits = commits + 1 RETURNING commits")?;
        self.connection.execute_batch("COMMIT")?;
        Ok(self.counter.write_all_at(&commits.to_le_bytes(), 0)?)
    }

    pub fn used_bytes(&self) -> Result<u64, Error> {
        let free = number(&self.connection, "PRAGMA freelist_count")?;
        Ok(self.file_bytes()?.saturating_sub(free * self.page_size))
    }

    pub fn begin_scan(&self) -> Result<Scan, Error> {
        let last = number(&self.connection, "SELECT coalesce(max(id), 0) FROM entries")? as i64;
        Ok(Scan { after: 0, last, removed: 0 })
    }

    /// Returns whether there is more to do. An entry that does not open is removed too, since it
    /// might open again under a secret that is put back.
    pub fn purge_some(
        &mut self,
        scan: &mut Scan,
        covers: impl Fn(&EntryUrl) -> bool,
    ) -> Result<bool, Error> {
        let query = "SELECT id, digest, sealed_url FROM entries WHERE id > ? AND id <= ? ORDER BY id LIMIT ?";
        let rows: Vec<(i64, Digest, Vec<u8>)> = self
            .connection
            .prepare_cached(query)?
            .query_map([scan.after, scan.last, SCAN_STEP], |row| row.try_into())?
            .collect::<Result<_, _>>()?;
        let has_more = rows.len() as i64 == SCAN_STEP;
        for (id, digest, mut sealed) in rows {
            scan.after = id;
            let url = self.cipher.open(Part::Url, &hex(&digest), &mut sealed);
            let is_covered = url.and_then(|[url]| EntryUrl::decode(url)).map(|url| covers(&url));
            if is_covered != Some(false) {
                self.delete("id = ?", [id])?;
                scan.removed += usize::from(is_covered.is_some());
            }
        }
        Ok(has_more)
    }

    fn put(&mut self, key: &CacheKey, saved: &SavedEntry, now: Time) -> Result<(), Error> {
        let (url, name) = (key.url.0 as i64, hex(&key.digest));
        let seal = |part, pieces: &[&[u8]]| {
            self.cipher.seal(part, &name, pieces).map_err(|it| Error::Other(it.0))
        };
        let (sealed_url, sealed) =
            (seal(Part::Url, &[&saved.url])?, seal(Part::Reply, &saved.parts())?);
        self.write("DELETE FROM entries WHERE url = ? AND digest = ?", params![url, key.digest])?;
        let bytes = (sealed_url.len() + sealed.len()) as u64;
        if self.make_room(bytes)? {
            let insert = "INSERT INTO entries (url, digest, used, sealed_url) VALUES (?, ?, ?, ?)";
            self.write(insert, params![url, key.digest, now.micros(), sealed_url])?;
            self.write("INSERT INTO contents VALUES (last_insert_rowid(), ?)", [sealed])?;
            // Each key lands on another page of its index.
            let written = bytes + self.page_size;
            self.begin()?.bytes += written;
        }
        Ok(())
    }

    /// Removes the replies that were used longest ago. One reply may not take most of the room.
    fn make_room(&mut self, bytes: u64) -> Result<bool, Error> {
        let room = self.begin()?.room;
        let oldest =
            "DELETE FROM entries WHERE id = (SELECT id FROM entries ORDER BY used LIMIT 1)";
        if bytes > room / 8 {
            return Ok(false);
        }
        while self.used_bytes()? + bytes > room {
            if self.write(oldest, [])? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn delete(&mut self, condition: &str, values: impl Params) -> Result<(), Error> {
        let removed = self.write(&format!("DELETE FROM entries WHERE {condition}"), values)?;
        self.begin()?.has_removals |= removed > 0;
        Ok(())
    }

    fn write(&mut self, statement: &str, values: impl Params) -> Result<usize, Error> {
        self.begin()?;
        let changed = self.connection.prepare_cached(statement)?.execute(values)?;
        self.begin()?.has_changes |= changed > 0;
        Ok(changed)
    }

    fn begin(&mut self) -> Result<&mut Transaction, Error> {
        let transaction = match self.transaction.take() {
            Some(transaction) => transaction,
            None => {
                self.connection.execute_batch("BEGIN IMMEDIATE")?;
                Transaction {
                    room: self.room()?,
                    bytes: 0,
                    has_changes: false,
                    has_removals: false,
                }
            }
        };
        Ok(self.transaction.insert(transaction))
    }

    fn room(&self) -> Result<u64, Error> {
        let system = rustix::fs::statvfs(&self.folder).map_err(io::Error::from)?;
        let [size, free] =
            [system.f_blocks, system.f_bavail].map(|it| it.saturating_mul(system.f_frsize));
        let spare = free.saturating_sub(LEFT_FREE.min(size / 10));
        Ok(self.capacity.min(self.file_bytes()?.saturating_add(spare)))
    }

    fn file_bytes(&self) -> Result<u64, Error> {
        Ok(number(&self.connection, "PRAGMA page_count")? * self.page_size)
    }
}

fn number(connection: &Connection, query: &str) -> Result<u64, Error> {
    Ok(connection.prepare_cached(query)?.query_row([], |row| row.get::<_, i64>(0))? as u64)
}
