//! Creates and opens the gateway's SQLite files, and says what is wrong with one that it cannot use.

use std::path::Path;

use rusqlite::{Connection, ErrorCode};

/// One kind of SQLite file.
pub struct Format {
    /// The statements that make a file of version 1.
    pub tables: &'static str,
    /// The statements that turn version 1 into 2, 2 into 3, and so on.
    pub migrations: &'static [&'static str],
    /// Whether every page is checked on opening, which takes as long as reading the file.
    pub check_pages: bool,
    /// Completes "it is not ...".
    pub description: &'static str,
    /// What an operator loses with a damaged file. Completes "move it away to ...".
    pub if_moved_away: &'static str,
}

/// [`Format::explain`] turns this into a message.
#[derive(Debug)]
pub enum Error {
    Damaged(String),
    /// The file has this version, which is higher than [`Format::version`].
    Newer(i64),
    Other(String),
}

impl Format {
    /// Stored as SQLite's `user_version`.
    pub const fn version(&self) -> i64 {
        self.migrations.len() as i64 + 1
    }

    /// Builds the file under another name first, so that a crash never leaves half a database.
    pub fn create(&self, path: &Path) -> Result<(), Error> {
        let (tables, version) =
            ([&[self.tables], self.migrations].concat().concat(), self.version());
        let new = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        let statements = format!("BEGIN; {tables} PRAGMA user_version = {version}; COMMIT;");
        Connection::open(new.path())?.execute_batch(&statements)?;
        // The log of a database that was moved away must not be applied to this one.
        for leftover in ["db-wal", "db-shm"].map(|ending| path.with_extension(ending)) {
            if leftover.exists() {
                std::fs::remove_file(leftover)?;
            }
        }
        Ok(crate::files::persist(new, path)?)
    }

    /// Opens a file that exists and brings it to the present version, such that a commit survives a
    /// power cut. Nothing is written to a file that fails a check.
    pub fn open(&self, path: &Path) -> Result<Connection, Error> {
        let (connection, version) = self.check(path)?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        for (next, migration) in (2..).zip(self.migrations).filter(|(next, _)| *next > version) {
            connection.execute_batch(&format!(
                "BEGIN; {migration} PRAGMA user_version = {next}; COMMIT;"
            ))?;
        }
        Ok(connection)
    }

    /// Opens a file as it is, if this release can use it, and gives its version. Another process may be
    /// using the file.
    pub fn check(&self, path: &Path) -> Result<(Connection, i64), Error> {
        if path.metadata()?.len() == 0 {
            // SQLite would take this for a new database, and delete its log.
            return Err(Error::Damaged("it is empty".into()));
        }
        let connection = Connection::open(path)?;
        let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > self.version() {
            return Err(Error::Newer(version));
        } else if version < 1 {
            return Err(Error::Damaged(format!("it is not {}", self.description)));
        }
        if self.check_pages {
            let health: String =
                connection.query_row("PRAGMA quick_check", [], |row| row.get(0))?;
            if health != "ok" {
                return Err(Error::Damaged(health.replace('\n', " ")));
            }
        }
        Ok((connection, version))
    }

    /// What to tell the operator, after the file's name.
    pub fn explain(&self, error: Error) -> String {
        let (version, if_moved_away) = (self.version(), self.if_moved_away);
        match error {
            Error::Damaged(how) => format!(
                "it is damaged ({how}). Restore it from a backup, or move it away to {if_moved_away}"
            ),
            Error::Newer(found) => {
                format!(
                    "it has format {found}, from a later release; this one reads format {version}"
                )
            }
            Error::Other(message) => message,
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Error {
        use ErrorCode::{DatabaseCorrupt, NotADatabase};
        match error.sqlite_error_code() {
            Some(NotADatabase | DatabaseCorrupt) => Error::Damaged(error.to_string()),
            _ => Error::Other(error.to_string()),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        Error::Damaged(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::Other(error.to_string())
    }
}
