//! Setting the system's clock must neither end a wait nor give back spend.
//!
//! A run's own [`Clock`] never jumps, but the next run's starts from the system's. So the state
//! file keeps where the run's clock stood, and the next run moves every stored time by the
//! difference.

use jiff::SignedDuration;
use outpace_clock::Clock;
use outpace_core::budget::{Meter, PauseState};
use outpace_core::model::Time;
use rusqlite::{OptionalExtension, Transaction, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sqlite::Error;

/// A smaller difference may be only the time between reading two clocks.
pub const LEAST_CHANGE: SignedDuration = SignedDuration::from_secs(1);
/// This table is optional in the format: without it, the clock is taken not to have been set.
const TABLE: &str = "CREATE TABLE IF NOT EXISTS clock (
    boot TEXT NOT NULL, booted_at INTEGER NOT NULL, system_ahead INTEGER NOT NULL)";

/// Ties a run's clock to one that nobody sets: the time since the machine started.
pub struct BootTime {
    /// The id of this boot. Empty where the system has none.
    boot: String,
    /// When the machine booted, on the run's clock.
    booted_at: Time,
}

impl BootTime {
    /// `None` for a virtual clock.
    pub fn of(clock: &Clock) -> Option<BootTime> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let Clock::System(clock) = clock else { return None };
        Some(BootTime { boot: boot.trim().to_owned(), booted_at: clock.booted_at() })
    }

    /// Moves the times that the last run stored onto this run's clock.
    pub fn shift_stored_times(&self, transaction: &Transaction<'_>) -> Result<(), Error> {
        transaction.execute(TABLE, [])?;
        let last = transaction.query_row("DELETE FROM clock RETURNING *", [], |row| {
            Ok((row.get::<_, String>(0)?, row.get::<_, i64>(1)?, row.get(2)?))
        });
        let step = SignedDuration::from_micros(match last.optional()? {
            Some((boot, booted_at, _)) if boot == self.boot && !boot.is_empty() => {
                self.booted_at.micros().saturating_sub(booted_at)
            }
            // Across a reboot, only the changes that the last run saw are known.
            Some((_, _, system_ahead)) => system_ahead,
            None => 0,
        });
        if step.abs() >= LEAST_CHANGE {
            tracing::warn!(
                seconds = step.as_secs(),
                "the system's clock was set since the last start; spend and pauses keep the time that they had left"
            );
            shift(transaction, "meters", "meter", step, Meter::shift)?;
            shift(transaction, "gates", "gate", step, PauseState::shift)?;
            let by = step.as_micros() as i64;
            transaction.execute("UPDATE run SET crashed_at = crashed_at + ?", [by])?;
        }
        let boot_time = params![self.boot, self.booted_at.micros()];
        transaction.execute("INSERT INTO clock VALUES (?, ?, 0)", boot_time)?;
        Ok(())
    }
}

fn shift<T: Serialize + DeserializeOwned>(
    transaction: &Transaction<'_>,
    table: &str,
    column: &str,
    step: SignedDuration,
    shift: fn(&mut T, SignedDuration),
) -> Result<(), Error> {
    let mut select =
        transaction.prepare(&format!("SELECT rowid, {column}, idle_at FROM {table}"))?;
    let rows = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let rows: Vec<(i64, String, i64)> = rows.collect::<Result<_, _>>()?;
    let update = format!("UPDATE {table} SET {column} = ?, idle_at = ? WHERE rowid = ?");
    let mut update = transaction.prepare(&update)?;
    for (row, json, idle_at) in rows {
        let (mut state, mut idle_at) = (serde_json::from_str(&json)?, Time::from_micros(idle_at));
        shift(&mut state, step);
        idle_at.shift(step);
        update.execute(params![serde_json::to_string(&state)?, idle_at.micros(), row])?;
    }
    Ok(())
}
