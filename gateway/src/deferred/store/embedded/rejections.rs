//! Holds the calls whose credential the provider keeps rejecting, probes it, and releases them.
//! `redis/lua/rejections.lua` does the same.

use outpace_core::model::Time;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::disk::Error;
use super::reads::{value, waiting_with};
use crate::deferred::call::{Backlog, Cause, StoredCall};
use crate::deferred::store::interface::*;

/// One credential's 401s in a row.
#[derive(Default)]
struct Rejections {
    credential: String,
    count: u32,
    /// While its calls are being held or released in batches, the serial up to which that is done.
    swept_to: Option<i64>,
    /// The serial of the call that was last let go while the others are held. Each is tried in turn, since
    /// the provider may reject only some of them.
    probe: Option<i64>,
    /// When to probe, or to see whether this can be forgotten.
    next_check: Time,
    kept_until: Time,
}

/// Counts a reply. Returns whether its call is to be held, in place of ending.
pub fn note_reply(
    db: &Connection,
    credential: &str,
    is_rejected: bool,
    now: Time,
) -> Result<bool, Error> {
    let known = find(db, credential)?;
    if known.is_none() && !is_rejected {
        return Ok(false);
    }
    let mut it =
        known.unwrap_or(Rejections { credential: credential.into(), ..Rejections::default() });
    let was_holding = it.is_holding();
    it.count = if is_rejected { (it.count + 1).min(REJECTIONS_TO_HOLD) } else { 0 };
    it.kept_until = now + REMEMBER_REJECTIONS;
    if it.is_holding() != was_holding {
        (it.swept_to, it.probe) = (Some(0), None);
    }
    if !(was_holding && is_rejected) {
        it.next_check = now + PROBE_EVERY;
    }
    it.save(db, now)?;
    Ok(was_holding && is_rejected)
}

/// Holds a waiting call if its credential's calls are held. Returns whether it is held.
pub fn hold_if_rejected(db: &Connection, call: &StoredCall) -> Result<bool, Error> {
    let known = call.credential.as_deref().map(|it| find(db, it)).transpose()?.flatten();
    let must_wait = known.is_some_and(|it| it.is_holding() && it.probe != Some(call.serial));
    if must_wait {
        set_held(db, call, true)?;
    }
    Ok(must_wait || call.is_held())
}

/// Takes the next step for one credential that is due. Returns the backlogs that have changed, and when
/// the next step is due.
pub fn maintain(db: &Connection, now: Time) -> Result<(Vec<Backlog>, Time), Error> {
    let sql = "SELECT credential FROM rejections WHERE due <= ? ORDER BY due, credential LIMIT 1";
    let due: Option<String> = value(db, sql, [now.micros()])?;
    let mut changed = Vec::new();
    if let Some(mut it) = due.map(|credential| find(db, &credential)).transpose()?.flatten() {
        let waiting = |after, most| waiting_with(db, &it.credential, after, most);
        if let Some(after) = it.swept_to {
            let calls = waiting(after, BATCH)?;
            it.swept_to = calls.get(BATCH - 1).map(|call| call.serial);
            for call in calls {
                changed.extend(set_held(db, &call, it.is_holding())?);
            }
            it.save(db, now)?;
        } else if let first = waiting(0, 1)?.pop()
            && it.count > 0
            && (first.is_some() || now < it.kept_until)
        {
            // The last probe stays one until it has been sent.
            let mut later = waiting(it.probe.map_or(0, |serial| serial - 1), 2)?.into_iter();
            let next =
                later.find(|call| Some(call.serial) != it.probe || !call.is_held()).or(first);
            (it.probe, it.next_check) = (next.as_ref().map(|call| call.serial), now + PROBE_EVERY);
            changed.extend(next.map(|call| set_held(db, &call, false)).transpose()?.flatten());
            it.save(db, now)?;
        } else {
            db.prepare_cached("DELETE FROM rejections WHERE credential = ?")?
                .execute([&it.credential])?;
        }
    }
    let next = value(db, "SELECT min(due) FROM rejections", [])?;
    Ok((changed, next.map_or(Time::NEVER, Time::from_micros)))
}

/// Returns the call's backlog if that has changed it.
fn set_held(db: &Connection, call: &StoredCall, is_held: bool) -> Result<Option<Backlog>, Error> {
    if call.is_held() == is_held {
        return Ok(None);
    }
    let cause = if is_held { Cause::CREDENTIAL_REJECTED } else { Cause::QUEUED };
    let sql = "UPDATE calls SET reason = ?, detail = '', review = ? WHERE serial = ?";
    db.prepare_cached(sql)?.execute(params![cause.reason.as_str(), is_held, call.serial])?;
    Ok(Some(call.backlog.clone()))
}

fn find(db: &Connection, credential: &str) -> Result<Option<Rejections>, Error> {
    let read = |row: &Row<'_>| {
        let (count, swept_to, probe, next_check, kept_until) = row.try_into()?;
        Ok(Rejections {
            credential: credential.into(),
            count,
            swept_to,
            probe,
            next_check: Time::from_micros(next_check),
            kept_until: Time::from_micros(kept_until),
        })
    };
    let sql = "SELECT count, swept_to, probe, next_check, kept_until FROM rejections WHERE credential = ?";
    Ok(db.prepare_cached(sql)?.query_row([credential], read).optional()?)
}

impl Rejections {
    fn is_holding(&self) -> bool {
        self.count >= REJECTIONS_TO_HOLD
    }

    fn save(&self, db: &Connection, now: Time) -> Result<(), Error> {
        let Rejections { credential, count, swept_to, probe, next_check, kept_until } = self;
        let due = if swept_to.is_some() || *count == 0 { now } else { *next_check };
        let values = params![
            credential,
            count,
            swept_to,
            probe,
            next_check.micros(),
            kept_until.micros(),
            due.micros()
        ];
        db.prepare_cached("REPLACE INTO rejections VALUES (?, ?, ?, ?, ?, ?, ?)")?
            .execute(values)?;
        Ok(())
    }
}
