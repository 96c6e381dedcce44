//! The format of the state file. Meters, pauses, incidents and what was learned are stored as their
//! JSON. The table `gates` holds pauses, and each column `provider` holds a partition.

use std::path::Path;

use jiff::SignedDuration;
use outpace_clock::Clock;
use outpace_core::budget::{Meter, PauseState};
use outpace_core::learn::Learned;
use outpace_core::model::{Amount, BudgetKey, Incident, Partition, PauseKey, Scope, Time};
use rusqlite::{Connection, OptionalExtension, Row, Transaction, params};

use super::clock_changes::BootTime;
use crate::SHORT_WINDOW;
use crate::sqlite::{Error, Format};

pub const FORMAT: Format = Format {
    tables: TABLES,
    migrations: &[LEARNED],
    check_pages: true,
    description: "a state file",
    if_moved_away: "start every budget afresh",
};
const TABLES: &str = "
    CREATE TABLE run (running INTEGER NOT NULL, crashed_at INTEGER);
    INSERT INTO run VALUES (0, NULL);
    CREATE TABLE meters (
        provider TEXT, name TEXT, scope TEXT,
        meter TEXT NOT NULL, prepaid INTEGER NOT NULL, idle_at INTEGER NOT NULL,
        PRIMARY KEY (provider, name, scope));
    CREATE TABLE gates (
        provider TEXT, scope TEXT, gate TEXT NOT NULL, idle_at INTEGER NOT NULL,
        PRIMARY KEY (provider, scope));
    CREATE INDEX gates_by_end ON gates (idle_at);
    CREATE TABLE incidents (id TEXT NOT NULL UNIQUE, incident TEXT NOT NULL);";
/// Version 2.
const LEARNED: &str = "
    CREATE TABLE learned (
        provider TEXT, name TEXT, scope TEXT, learned TEXT NOT NULL, at INTEGER NOT NULL,
        PRIMARY KEY (provider, name, scope));";

pub enum Write {
    Meter(BudgetKey, SavedMeter),
    Forget(BudgetKey),
    Pause(PauseKey, PauseState),
    /// `None` deletes it.
    Learned(BudgetKey, Option<Box<Learned>>),
    Incident(Box<Incident>),
    /// The system's clock is now this far ahead of the gateway's own.
    SystemAhead(SignedDuration),
    CleanStop,
}

/// A meter on disk.
pub struct SavedMeter {
    pub meter: Meter,
    /// This much may have been spent since the write, so after a crash it counts as just spent.
    pub prepaid: Amount,
    pub idle_at: Time,
}

/// What the file held when it was opened.
pub struct Saved {
    pub meters: Vec<(BudgetKey, SavedMeter)>,
    pub pauses: Vec<(PauseKey, PauseState)>,
    pub learned: Vec<(BudgetKey, Learned)>,
    /// When a start last found that the run before it had not stopped cleanly.
    pub crashed_at: Option<Time>,
}

pub fn open(path: &Path, clock: &Clock) -> Result<(Connection, Saved), Error> {
    if !path.exists() {
        FORMAT.create(path)?;
    }
    let has_log = path.with_extension("db-wal").exists();
    let mut connection = FORMAT.open(path)?;
    let transaction = connection.transaction()?;
    let crashed = "SELECT EXISTS (SELECT 1 FROM run WHERE running)";
    if !has_log && transaction.query_row(crashed, [], |row| row.get(0))? {
        tracing::warn!(file = %path.display(), "the last run did not stop cleanly and its -wal file is gone: recent spend and pauses may be lost");
    }
    if let Some(boot_time) = BootTime::of(clock) {
        boot_time.shift_stored_times(&transaction)?;
    }
    let saved = load(&transaction, clock.now())?;
    transaction.commit()?;
    checkpoint(&connection)?;
    Ok((connection, saved))
}

/// Moves SQLite's log into the file itself, which is all that people tend to copy.
fn checkpoint(connection: &Connection) -> Result<(), Error> {
    Ok(connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
}

fn load(transaction: &Transaction<'_>, now: Time) -> Result<Saved, Error> {
    let mark = "UPDATE run SET crashed_at = IIF(running, ?1, crashed_at), running = 1
                RETURNING crashed_at";
    let crashed_at: Option<Option<i64>> =
        transaction.query_row(mark, [now.micros()], |row| row.get(0)).optional()?;
    let crashed_at = crashed_at.ok_or_else(|| Error::Damaged("a row is missing".into()))?;
    let crashed_at = crashed_at.map(Time::from_micros).filter(|at| now - *at < 2 * SHORT_WINDOW);
    transaction.execute("DELETE FROM meters WHERE idle_at <= ? AND prepaid = 0", [now.micros()])?;

    let text = |row: &Row<'_>, index| row.get::<_, String>(index);
    let meters = "SELECT provider, name, scope, meter, prepaid, idle_at FROM meters";
    let meters = select(transaction, meters, [], |row| {
        let (partition, limit) = (Partition::new(&text(row, 0)?), text(row, 1)?.into());
        let saved = SavedMeter {
            meter: serde_json::from_str(&text(row, 3)?)?,
            prepaid: Amount::from_micros(row.get(4)?),
            idle_at: Time::from_micros(row.get(5)?),
        };
        Ok((BudgetKey { partition, limit, scope: Scope::from_stored(&text(row, 2)?) }, saved))
    })?;
    let pauses = "SELECT provider, scope, gate FROM gates WHERE idle_at > ?";
    let pauses = select(transaction, pauses, [now.micros()], |row| {
        let key = Partition::new(&text(row, 0)?).pause(Scope::from_stored(&text(row, 1)?));
        Ok((key, serde_json::from_str(&text(row, 2)?)?))
    })?;
    transaction.execute("DELETE FROM learned WHERE at < ?", [(now - Learned::MAX_AGE).micros()])?;
    let learned = "SELECT provider, name, scope, learned FROM learned";
    let learned = select(transaction, learned, [], |row| {
        let scope = Scope::from_stored(&text(row, 2)?);
        let key = Partition::new(&text(row, 0)?).budget(&text(row, 1)?, scope);
        Ok((key, serde_json::from_str(&text(row, 3)?)?))
    })?;
    Ok(Saved { meters, pauses, learned, crashed_at })
}

pub fn write(connection: &mut Connection, writes: &[Write]) -> Result<(), Error> {
    let transaction = connection.transaction()?;
    let run =
        |sql, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
    for write in writes {
        match write {
            Write::Meter(key, saved) => {
                let (partition, limit) = (key.partition.as_str(), key.limit.as_str());
                let json = serde_json::to_string(&saved.meter)?;
                let (prepaid, idle_at) = (saved.prepaid.micros(), saved.idle_at.micros());
                let values = params![partition, limit, key.scope.as_str(), json, prepaid, idle_at];
                run("REPLACE INTO meters VALUES (?, ?, ?, ?, ?, ?)", values)?
            }
            Write::Forget(key) => run(
                "DELETE FROM meters WHERE provider = ? AND name = ? AND scope = ?",
                params![key.partition.as_str(), key.limit.as_str(), key.scope.as_str()],
            )?,
            Write::Pause(key, state) => {
                let (json, idle_at) = (serde_json::to_string(state)?, state.idle_at().micros());
                let values = params![key.partition.as_str(), key.scope.as_str(), json, idle_at];
                run("REPLACE INTO gates VALUES (?, ?, ?, ?)", values)?
            }
            Write::Learned(key, learned) => {
                let (partition, limit, scope) =
                    (key.partition.as_str(), key.limit.as_str(), key.scope.as_str());
                match learned {
                    // Two threads may submit their changes in the wrong order.
                    Some(learned) => run(
                        "INSERT INTO learned VALUES (?1, ?2, ?3, ?4, ?5)
                         ON CONFLICT DO UPDATE SET learned = ?4, at = ?5 WHERE at < ?5",
                        params![
                            partition,
                            limit,
                            scope,
                            serde_json::to_string(learned)?,
                            learned.at.micros()
                        ],
                    )?,
                    None => run(
                        "DELETE FROM learned WHERE provider = ? AND name = ? AND scope = ?",
                        params![partition, limit, scope],
                    )?,
                }
            }
            Write::Incident(incident) => {
                let received = Time::from(incident.received_at);
                let json = serde_json::to_string(incident)?;
                run("REPLACE INTO incidents VALUES (?, ?)", params![incident.id, json])?;
                let last_dropped = transaction.last_insert_rowid() - Incident::MAX_KEPT as i64;
                run("DELETE FROM incidents WHERE rowid <= ?", params![last_dropped])?;
                run("DELETE FROM incidents WHERE id < ?", params![oldest_kept(received)])?;
                // Throttles cause both incidents and pauses, so old pauses go as fast as new come.
                run("DELETE FROM gates WHERE idle_at <= ?", params![received.micros()])?
            }
            Write::SystemAhead(ahead) => {
                run("UPDATE clock SET system_ahead = ?", params![ahead.as_micros() as i64])?
            }
            Write::CleanStop => run("UPDATE run SET running = 0", params![])?,
        };
    }
    transaction.commit()?;
    if matches!(writes.last(), Some(Write::CleanStop)) {
        checkpoint(connection)?;
    }
    Ok(())
}

pub fn incidents(
    connection: &Connection,
    before: Option<&str>,
    limit: usize,
    now: Time,
) -> Result<Vec<Incident>, Error> {
    let sql = "SELECT incident FROM incidents WHERE id >= ? AND id < ? ORDER BY id DESC LIMIT ?";
    let limit = limit.min(Incident::MAX_KEPT) as i64;
    let values = params![oldest_kept(now), before.unwrap_or("~"), limit];
    select(connection, sql, values, |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))
}

fn oldest_kept(now: Time) -> String {
    Incident::first_id_at(now - Incident::MAX_AGE)
}

fn select<T>(
    connection: &Connection,
    sql: &str,
    values: impl rusqlite::Params,
    read: impl FnMut(&Row<'_>) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    connection.prepare(sql)?.query_and_then(values, read)?.collect()
}
