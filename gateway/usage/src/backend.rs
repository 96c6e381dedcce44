//! Keeps each day's segments, in SQLite or in Redis.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::anyhow;
use outpace_core::model::SharedStore;
use outpace_core::policy::Server;
use outpace_store::redis::{Address, Link, Script};
use outpace_store::sqlite::Format;
use rusqlite::{Connection, params};

use crate::segment::Day;

/// A day can be megabytes long, so the store's own timeout may be too short.
const REDIS_TIMEOUT: Duration = Duration::from_secs(10);
const FORMAT: Format = Format {
    tables: "CREATE TABLE segments (day INTEGER NOT NULL, id TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (day, id));",
    migrations: &[],
    check_pages: false,
    description: "a history of usage",
    if_moved_away: "start a new history",
};
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("steps.lua")));

#[derive(Clone)]
pub enum Location {
    File(PathBuf),
    Redis(Arc<Address>),
}

/// One connection. After an error, open another.
pub enum Backend {
    Sqlite(Connection),
    Redis(Link),
}

/// A segment to store.
pub struct NewSegment {
    pub day: Day,
    pub id: String,
    pub bytes: Vec<u8>,
    /// The first day on which its own is no longer kept.
    pub expires: Day,
}

impl Location {
    pub fn of(server: &Server) -> anyhow::Result<Location> {
        Ok(match &server.store {
            Some(store) => Location::Redis(Arc::new(Address::new(&SharedStore {
                timeout: REDIS_TIMEOUT,
                ..store.clone()
            })?)),
            None => Location::File(server.state_dir.join("usage.db")),
        })
    }

    pub async fn open(&self) -> anyhow::Result<Backend> {
        match self {
            Location::File(path) => open_file(path).map(Backend::Sqlite).map_err(|error| {
                anyhow!("cannot use {}: {}", path.display(), FORMAT.explain(error))
            }),
            Location::Redis(address) => Ok(Backend::Redis(address.connect_for_commands().await?)),
        }
    }

    /// Whether nothing has ever been stored, as far as can be told without a connection.
    pub fn is_unused(&self) -> bool {
        matches!(self, Location::File(path) if !path.exists())
    }
}

fn open_file(path: &Path) -> Result<Connection, outpace_store::sqlite::Error> {
    if !path.exists() {
        FORMAT.create(path)?;
    }
    FORMAT.open(path)
}

impl Backend {
    /// Stores the segment, unless `node` has stored one with this `number` or a higher one.
    pub async fn append(
        &self,
        new: &NewSegment,
        (node, number): (&str, u64),
    ) -> anyhow::Result<()> {
        match self {
            Backend::Sqlite(db) => insert(db, new),
            Backend::Redis(link) => {
                let keys = [key(link, new.day.0), key(link, format!("node:{node}"))];
                store(link, ("append", &keys), new, &[number.to_string()]).await
            }
        }
    }

    /// Puts `new` in the place of the `old` segments, unless another node has replaced one of them.
    pub async fn replace(&self, old: &[String], new: &NewSegment) -> anyhow::Result<()> {
        let db = match self {
            Backend::Sqlite(db) => db.unchecked_transaction()?,
            Backend::Redis(link) => {
                return store(link, ("replace", &[key(link, new.day.0)]), new, old).await;
            }
        };
        for id in old {
            if db
                .execute("DELETE FROM segments WHERE day = ? AND id = ?", params![new.day.0, id])?
                == 0
            {
                return Ok(());
            }
        }
        insert(&db, new)?;
        Ok(db.commit()?)
    }

    /// The id and the size of each segment.
    pub async fn list(&self, day: Day) -> anyhow::Result<Vec<(String, i64)>> {
        match self {
            Backend::Sqlite(db) => {
                let mut query =
                    db.prepare_cached("SELECT id, length(data) FROM segments WHERE day = ?")?;
                Ok(query.query_map([day.0], |row| row.try_into())?.collect::<Result<_, _>>()?)
            }
            Backend::Redis(link) => {
                Ok(link.run(&SCRIPT, &[key(link, day.0)], &arguments("list", &[])).await?)
            }
        }
    }

    /// Those of the segments with these `ids` that are still there, or with no ids, all. They are read in
    /// one step, so a merge cannot make one count twice.
    pub async fn read(&self, day: Day, ids: &[String]) -> anyhow::Result<Vec<Vec<u8>>> {
        match self {
            Backend::Sqlite(db) => {
                let mut query = db.prepare_cached("SELECT id, data FROM segments WHERE day = ?")?;
                let is_wanted = |id: String| ids.is_empty() || ids.contains(&id);
                let rows = query.query_map([day.0], |row| {
                    is_wanted(row.get(0)?).then(|| row.get(1)).transpose()
                })?;
                Ok(rows.filter_map(Result::transpose).collect::<Result<_, _>>()?)
            }
            Backend::Redis(link) => {
                let found: Vec<Option<Vec<u8>>> =
                    link.run(&SCRIPT, &[key(link, day.0)], &arguments("read", ids)).await?;
                Ok(found.into_iter().flatten().collect())
            }
        }
    }

    /// Redis drops old days by itself.
    pub fn drop_before(&self, day: Day) -> anyhow::Result<()> {
        if let Backend::Sqlite(db) = self {
            db.execute("DELETE FROM segments WHERE day < ?", [day.0])?;
        }
        Ok(())
    }
}

fn insert(db: &Connection, new: &NewSegment) -> anyhow::Result<()> {
    db.execute(
        "INSERT OR REPLACE INTO segments VALUES (?, ?, ?)",
        params![new.day.0, new.id, new.bytes],
    )?;
    Ok(())
}

async fn store(
    link: &Link,
    (step, keys): (&str, &[String]),
    new: &NewSegment,
    more: &[String],
) -> anyhow::Result<()> {
    let mut all = arguments(step, std::slice::from_ref(&new.id));
    all.extend([new.bytes.clone(), new.expires.at(0).timestamp().as_second().to_string().into()]);
    all.extend(more.iter().map(|text| text.clone().into_bytes()));
    Ok(link.run(&SCRIPT, keys, &all).await?)
}

fn key(link: &Link, name: impl std::fmt::Display) -> String {
    format!("{}:{name}", link.key("*usage"))
}

fn arguments(step: &str, more: &[String]) -> Vec<Vec<u8>> {
    [step.into()].into_iter().chain(more.iter().cloned()).map(String::into_bytes).collect()
}
