//! The steps that change calls.

use outpace_core::model::Time;
use rusqlite::{Connection, Params, params};

use super::disk::Error;
use super::reads::{self, calls, find, usage, value};
use super::rejections;
use crate::deferred::call::{Cause, State, StoredCall};
use crate::deferred::store::interface::*;

fn run(db: &Connection, sql: &str, values: impl Params) -> Result<usize, Error> {
    Ok(db.prepare_cached(sql)?.execute(values)?)
}

pub fn check_secret(db: &Connection, secret: &str) -> Result<(), Error> {
    let sql =
        "SELECT sum(calls) FROM tallies, secret WHERE state IN ('waiting', 'running') AND id != ?";
    match reads::count(value(db, sql, [secret])?) {
        0 => Ok(()),
        calls => Err(Error::Other(other_secret(calls))),
    }
}

/// The calls that the last run was sending wait again if they are safe to repeat, and otherwise
/// end as unknown.
pub fn recover(db: &Connection, now: Time) -> Result<(), Error> {
    for call in calls(db, "WHERE state = 'running'", [])? {
        let repeatable = value(db, "SELECT repeatable FROM calls WHERE serial = ?", [call.serial])?;
        let to = if repeatable == Some(true) { State::Waiting } else { State::Unknown };
        apply(db, &call, &StateChange::of(&call, to, Cause::INTERRUPTED), now)?;
    }
    Ok(())
}

pub fn submit(db: &Connection, new: &NewCall, secret: &str, now: Time) -> Result<Submitted, Error> {
    let (idempotency_key, supersede_key) =
        (new.idempotency_key.as_deref(), new.supersede_key.as_deref());
    if let Some(known) = calls(db, "WHERE idempotency_key = ?", [idempotency_key])?.pop() {
        return Ok(Submitted::Known(known));
    }
    let older = calls(db, "WHERE supersede_key = ?", [supersede_key])?.pop();
    let replaced = older.as_ref().filter(|older| older.state == State::Waiting);
    let (open, bytes) = usage(db, &new.backlog.provider)?;
    if open >= new.max_calls + u64::from(replaced.is_some()) {
        return Ok(Submitted::TooMany);
    }
    let size = new.request.len() as u64;
    if bytes + size + OVERHEAD > new.max_size + replaced.map_or(0, |older| older.size) {
        return Ok(Submitted::TooLarge);
    }
    if let Some(older) = replaced {
        apply(db, older, &StateChange::of(older, State::Superseded, Cause::NEWER_CALL), now)?;
    } else if let Some(running) = &older {
        let sql = "UPDATE calls SET outdated = 1, supersede_key = NULL WHERE serial = ?";
        run(db, sql, [running.serial])?;
    }
    run(db, "UPDATE secret SET id = ?1 WHERE id != ?1", [secret])?;
    run(
        db,
        "INSERT INTO calls (reference, provider, backlog, about, proof, idempotency_key,
            supersede_key, submitted, eligible, deadline, due, keep, size, state, reason, owner,
            credential)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?8, ?9, ?9, ?10, ?11, 'waiting', ?12, ?13, ?14)",
        params![
            new.reference.as_str(),
            new.backlog.provider.as_str(),
            new.backlog.key.as_str(),
            serde_json::to_string(&new.about)?,
            new.sealed_id,
            idempotency_key,
            supersede_key,
            now.micros(),
            new.deadline.micros(),
            new.keep.as_micros() as i64,
            size as i64,
            Cause::QUEUED.reason.as_str(),
            new.owner.as_deref(),
            new.credential.as_deref(),
        ],
    )?;
    run(db, "INSERT INTO contents VALUES (?, ?)", params![db.last_insert_rowid(), new.request])?;
    let read = || find(db, &new.reference)?.ok_or_else(|| Error::Damaged("a row is lost".into()));
    let mut stored = read()?;
    if rejections::hold_if_rejected(db, &stored)? {
        stored = read()?;
    }
    Ok(Submitted::Stored(stored, replaced.map(|older| older.backlog.clone())))
}

pub fn mark_running(
    db: &Connection,
    read: &StoredCall,
    repeatable: bool,
    now: Time,
) -> Result<bool, Error> {
    let may_go = |call: &StoredCall| {
        call.state == State::Waiting
            && (call.attempts, call.requeues) == (read.attempts, read.requeues)
            && call.deadline > now
    };
    let Some(call) = find(db, &read.reference)?.filter(may_go) else { return Ok(false) };
    if rejections::hold_if_rejected(db, &call)? {
        return Ok(false);
    }
    let sql = "UPDATE calls SET state = 'running', reason = ?, detail = '', due = NULL,
                   attempts = attempts + 1, repeatable = ?
               WHERE serial = ?";
    run(db, sql, params![Cause::SENT.reason.as_str(), repeatable, call.serial]).map(|_| true)
}

pub fn rewrite(db: &Connection, rewrite: &Rewrite) -> Result<bool, Error> {
    let Rewrite { reference, owner, credential, request } = rewrite;
    let Some(call) = find(db, reference)?.filter(|it| it.state == State::Waiting) else {
        return Ok(false);
    };
    let sql =
        "UPDATE calls SET owner = ?, credential = ?, size = ?, reason = 'queued', detail = '',
                   review = 0, setbacks = setbacks + 1
               WHERE serial = ?";
    run(db, sql, params![owner.as_str(), credential.as_str(), request.len() as i64, call.serial])?;
    run(db, "UPDATE contents SET sealed = ? WHERE serial = ?", params![request, call.serial])
        .map(|_| true)
}

pub fn change(
    db: &Connection,
    change: &StateChange,
    now: Time,
) -> Result<Option<StoredCall>, Error> {
    let is_expected = |call: &StoredCall| {
        call.state == change.from
            && change.attempts.is_none_or(|count| count == call.attempts)
            && change.uncount_attempt_at.is_none_or(|count| count == call.requeues)
    };
    let Some(call) = find(db, &change.reference)?.filter(is_expected) else { return Ok(None) };
    let is_held = match call.credential.as_ref().zip(change.is_rejected) {
        Some((credential, is_rejected)) => {
            rejections::note_reply(db, credential, is_rejected, now)?
        }
        None => false,
    };
    if change.uncount_attempt_at.is_some() || is_held {
        run(db, "UPDATE calls SET attempts = attempts - 1 WHERE serial = ?", [call.serial])?;
    }
    let held = StateChange {
        status: change.status,
        ..StateChange::of(&call, State::Waiting, Cause::CREDENTIAL_REJECTED)
    };
    apply(db, &call, if is_held { &held } else { change }, now)?;
    find(db, &change.reference)
}

fn apply(db: &Connection, call: &StoredCall, change: &StateChange, now: Time) -> Result<(), Error> {
    let StateChange { to, cause, status, .. } = change;
    if *to == State::Waiting {
        let sql = "UPDATE calls SET state = 'waiting', reason = ?, detail = ?, status = ?,
                       eligible = ?, review = ?, due = deadline, setbacks = setbacks + 1
                   WHERE serial = ? AND NOT outdated";
        let (eligible, review) = (change.eligible.micros(), *cause == Cause::CREDENTIAL_REJECTED);
        let values =
            params![cause.reason.as_str(), cause.detail, status, eligible, review, call.serial];
        if run(db, sql, values)? == 0 {
            let superseded = StateChange::of(call, State::Superseded, Cause::NEWER_CALL);
            return apply(db, call, &StateChange { status: *status, ..superseded }, now);
        }
        return Ok(());
    }
    run(db, "DELETE FROM contents WHERE serial = ?", [call.serial])?;
    let (mut size, mut cause) = (0, cause.clone());
    if let Some(reply) = &change.reply {
        if usage(db, &call.backlog.provider)?.1 + reply.len() as u64
            <= change.max_total_size + call.size
        {
            size = reply.len() as i64;
            run(db, "INSERT INTO contents VALUES (?, ?)", params![call.serial, reply])?;
        } else if *to == State::Done {
            cause = Cause::REPLY_TOO_LARGE;
        }
    }
    // It follows the clock, so that a caller's cursor stays good even if this file is replaced.
    run(db, "UPDATE ends SET last = max(last + 1, ?)", [now.micros()])?;
    let sql = "UPDATE calls SET state = ?1, reason = ?2, detail = ?3, status = ?4, size = ?5,
                   review = ?6, ended = ?7, due = ?7 + keep, supersede_key = NULL,
                   end_number = (SELECT last FROM ends)
               WHERE serial = ?8";
    let (reason, review, now) = (cause.reason.as_str(), to.needs_review(), now.micros());
    run(db, sql, params![to.name(), reason, cause.detail, status, size, review, now, call.serial])?;
    Ok(())
}

pub fn make_eligible(db: &Connection, provider: &str, now: Time) -> Result<(), Error> {
    let sql = "UPDATE calls SET eligible = ?1 WHERE state = 'waiting' AND provider = ?2 AND eligible > ?1";
    run(db, sql, params![now.micros(), provider]).map(drop)
}

pub fn dismiss(db: &Connection, provider: &str, only: Option<&str>) -> Result<usize, Error> {
    let sql = "UPDATE calls SET review = 0 WHERE serial IN (
        SELECT serial FROM calls WHERE review AND provider = ?1 AND (?2 IS NULL OR reference = ?2)
        LIMIT ?3)";
    run(db, sql, params![provider, only, BATCH as i64])
}

pub fn maintain(db: &Connection, now: Time) -> Result<Maintenance, Error> {
    let (mut backlogs, next_rejection) = rejections::maintain(db, now)?;
    for call in calls(db, "WHERE due <= ? ORDER BY due LIMIT ?", [now.micros(), BATCH as i64])? {
        if call.state == State::Waiting {
            apply(db, &call, &StateChange::of(&call, State::Expired, Cause::DEADLINE), now)?;
            backlogs.push(call.backlog);
        } else {
            run(db, "DELETE FROM calls WHERE serial = ?", [call.serial])?;
        }
    }
    let next = value(db, "SELECT min(due) FROM calls WHERE due IS NOT NULL", [])?;
    Ok(Maintenance {
        backlogs,
        next: next.map_or(Time::NEVER, Time::from_micros).min(next_rejection),
    })
}
