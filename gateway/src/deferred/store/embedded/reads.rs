//! The steps that change nothing.

use outpace_core::model::Time;
use rusqlite::types::FromSql;
use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use super::disk::Error;
use crate::deferred::call::{Backlog, Cause, State, StoredCall};
use crate::deferred::store::interface::*;

/// The calls that `rest` picks, as in `WHERE state = ?`.
pub fn calls(db: &Connection, rest: &str, values: impl Params) -> Result<Vec<StoredCall>, Error> {
    let sql = format!(
        "SELECT reference, serial, provider, backlog, about, proof, submitted, eligible, deadline,
            ended, state, reason, detail, attempts, setbacks, status, size, review, credential,
            end_number
         FROM calls {rest}"
    );
    db.prepare_cached(&sql)?.query_and_then(values, call)?.collect()
}

pub fn value<T: FromSql>(
    db: &Connection,
    sql: &str,
    values: impl Params,
) -> Result<Option<T>, Error> {
    let found = db.prepare_cached(sql)?.query_row(values, |row| row.get::<_, Option<T>>(0));
    Ok(found.optional()?.flatten())
}

pub fn find(db: &Connection, reference: &str) -> Result<Option<StoredCall>, Error> {
    Ok(calls(db, "WHERE reference = ?", [reference])?.pop())
}

pub fn content(db: &Connection, reference: &str) -> Result<Option<Vec<u8>>, Error> {
    let sql = "SELECT sealed FROM calls JOIN contents USING (serial) WHERE reference = ?";
    value(db, sql, [reference])
}

pub fn window(
    db: &Connection,
    backlog: &Backlog,
    query: &WindowQuery,
) -> Result<Vec<WindowEntry>, Error> {
    let (mut window, mut bytes) = (Vec::new(), 0);
    for call in first_calls(db, &backlog.key, query.calls)? {
        bytes += call.size;
        window.push(if query.held.contains(&call.serial) {
            WindowEntry::Held(call.serial)
        } else {
            let request = call.is_small().then(|| content(db, &call.reference)).transpose()?;
            WindowEntry::New(Box::new(call), request.map(Option::unwrap_or_default))
        });
        if bytes > query.bytes {
            break;
        }
    }
    Ok(window)
}

pub fn list(
    db: &Connection,
    provider: &str,
    filter: ListFilter,
    after: i64,
    limit: usize,
) -> Result<Vec<StoredCall>, Error> {
    let which = match filter {
        ListFilter::State(state) => format!("state = '{}'", state.name()),
        ListFilter::Review => "review".into(),
    };
    let rest = format!("WHERE {which} AND provider = ? AND serial > ? ORDER BY serial LIMIT ?");
    calls(db, &rest, params![provider, after, limit as i64])
}

pub fn ended(
    db: &Connection,
    owner: &str,
    after: i64,
    limit: usize,
) -> Result<Vec<StoredCall>, Error> {
    let rest = "WHERE owner = ? AND end_number > ? ORDER BY end_number LIMIT ?";
    calls(db, rest, params![owner, after, limit as i64])
}

pub fn waiting_with(
    db: &Connection,
    credential: &str,
    after: i64,
    limit: usize,
) -> Result<Vec<StoredCall>, Error> {
    let rest = "INDEXED BY calls_by_credential
                WHERE state = 'waiting' AND credential = ? AND serial > ? ORDER BY serial LIMIT ?";
    calls(db, rest, params![credential, after, limit as i64])
}

pub fn backlog_size(db: &Connection, Backlog { provider, key }: &Backlog) -> Result<u64, Error> {
    let sql = "SELECT calls FROM backlogs WHERE provider = ? AND backlog = ?";
    let held = "SELECT count(*) FROM calls INDEXED BY calls_held WHERE state = 'waiting'
                AND reason = 'credential_rejected' AND provider = ? AND backlog = ?";
    let read = |sql| value(db, sql, [provider.as_str(), key]).map(count);
    Ok(read(sql)? - read(held)?)
}

/// How many of a provider's calls have not ended, and the bytes that all of them count for.
pub fn usage(db: &Connection, provider: &str) -> Result<(u64, u64), Error> {
    let sql = "SELECT total(calls * (state IN ('waiting', 'running'))), total(size + calls * ?)
               FROM tallies WHERE provider = ?";
    let read = |row: &Row<'_>| Ok((row.get::<_, f64>(0)? as u64, row.get::<_, f64>(1)? as u64));
    Ok(db.prepare_cached(sql)?.query_row(params![OVERHEAD as i64, provider], read)?)
}

pub fn totals(db: &Connection, backlogs: usize) -> Result<Vec<ProviderTotals>, Error> {
    let mut providers =
        db.prepare_cached("SELECT DISTINCT provider FROM tallies WHERE calls > 0")?;
    providers
        .query_and_then([], |row| provider_totals(db, &row.get::<_, String>(0)?, backlogs))?
        .collect()
}

fn provider_totals(
    db: &Connection,
    provider: &str,
    backlogs: usize,
) -> Result<ProviderTotals, Error> {
    let mut totals = ProviderTotals { provider: provider.into(), ..ProviderTotals::default() };
    for state in State::ALL {
        let sql = "SELECT calls FROM tallies WHERE provider = ? AND state = ?";
        totals.by_state[state as usize] = count(value(db, sql, [provider, state.name()])?);
    }
    let sql = "SELECT count(*) FROM calls WHERE review AND provider = ?";
    totals.review = count(value(db, sql, [provider])?);
    let sql = "SELECT count(*) FROM calls INDEXED BY calls_held
               WHERE state = 'waiting' AND reason = 'credential_rejected' AND provider = ?";
    totals.held = count(value(db, sql, [provider])?);
    totals.bytes = usage(db, provider)?.1;
    let oldest = list(db, provider, ListFilter::State(State::Waiting), 0, 1)?.pop();
    totals.oldest = oldest.map(|call| call.submitted);
    let sql = "SELECT backlog FROM backlogs WHERE provider = ? ORDER BY calls DESC LIMIT ?";
    let mut largest = db.prepare_cached(sql)?;
    let mut rows = largest.query(params![provider, backlogs as i64])?;
    while let Some(row) = rows.next()? {
        if let Some(first) = first_calls(db, &row.get::<_, String>(0)?, 1)?.pop() {
            totals.backlogs.push((backlog_size(db, &first.backlog)?, first));
        }
    }
    Ok(totals)
}

pub fn backlogs(db: &Connection) -> Result<Vec<Backlog>, Error> {
    let mut all = db.prepare("SELECT provider, backlog FROM backlogs")?;
    all.query_and_then([], |row| backlog(row, 0))?.collect()
}

pub fn count(number: Option<i64>) -> u64 {
    number.unwrap_or_default().unsigned_abs()
}

fn first_calls(db: &Connection, backlog: &str, limit: usize) -> Result<Vec<StoredCall>, Error> {
    let rest = "INDEXED BY calls_waiting WHERE state = 'waiting'
                AND reason != 'credential_rejected' AND backlog = ? ORDER BY serial LIMIT ?";
    calls(db, rest, params![backlog, limit as i64])
}

fn backlog(row: &Row<'_>, index: usize) -> Result<Backlog, Error> {
    let text = |index| row.get::<_, String>(index);
    Ok(Backlog { provider: text(index)?.into(), key: text(index + 1)?.into() })
}

fn call(row: &Row<'_>) -> Result<StoredCall, Error> {
    let text = |index| row.get::<_, String>(index);
    let time = |index| row.get(index).map(Time::from_micros);
    Ok(StoredCall {
        reference: text(0)?.into(),
        serial: row.get(1)?,
        backlog: backlog(row, 2)?,
        about: serde_json::from_str(&text(4)?)?,
        sealed_id: row.get(5)?,
        submitted: time(6)?,
        eligible: time(7)?,
        deadline: time(8)?,
        ended: row.get::<_, Option<i64>>(9)?.map(Time::from_micros),
        state: State::named(&text(10)?).ok_or_else(|| Error::Damaged("an unknown state".into()))?,
        cause: Cause { reason: text(11)?.into(), detail: text(12)? },
        attempts: row.get(13)?,
        requeues: row.get(14)?,
        status: row.get(15)?,
        size: count(row.get(16)?),
        review: row.get(17)?,
        credential: row.get::<_, Option<String>>(18)?.map(Into::into),
        end_number: row.get(19)?,
    })
}
