//! What the scripts are asked and what they answer, as MessagePack. A [`Record`] is also how a call
//! is stored.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outpace_core::model::{Name, Time};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::deferred::call::{Backlog, Cause, State, StoredCall};
use crate::deferred::store::interface::{NewCall, Rewrite, StateChange};

#[derive(Serialize)]
pub struct Request<'a> {
    pub node: &'a str,
    pub secret: &'a str,
    pub now: Time,
    /// In microseconds.
    pub lease: u64,
    pub overhead: u64,
    pub batch: usize,
    pub rejections_to_hold: u32,
    /// This and the next are in microseconds.
    pub probe_every: u64,
    pub remember_rejections: u64,
    pub step: &'a Step<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step<'a> {
    Submit {
        call: &'a Record,
        max_calls: u64,
        max_size: u64,
    },
    Find {
        reference: &'a str,
    },
    Content {
        reference: &'a str,
    },
    Window {
        provider: &'a str,
        backlog: &'a str,
        calls: usize,
        bytes: u64,
        held: &'a [i64],
    },
    MarkRunning {
        reference: &'a str,
        attempts: u32,
        requeues: u32,
        repeatable: bool,
        ticket: u64,
    },
    Change(&'a StateChange),
    Rewrite(&'a Rewrite),
    Ended {
        owner: &'a str,
        after: i64,
        limit: usize,
    },
    WaitingWith {
        credential: &'a str,
        after: i64,
        limit: usize,
    },
    BacklogSize {
        backlog: &'a str,
    },
    MakeEligible {
        provider: &'a str,
    },
    Dismiss {
        provider: &'a str,
        only: Option<&'a str>,
    },
    Maintain {
        unsent: &'a [Unsent],
        may_have_missed_notices: bool,
        may_expire_leases: bool,
        /// The calls whose content the last round found discarded.
        discard: &'a [Name],
    },
    Leave {
        unsent: &'a [Unsent],
    },
    /// Moves these calls from format 1.
    Import {
        references: &'a [&'a str],
    },
    FinishImport {},
    Totals {
        backlogs: usize,
    },
    List {
        provider: &'a str,
        /// `None` for the calls that need a person.
        state: Option<State>,
        after: i64,
        limit: usize,
    },
}

/// A call that was not sent, because the answer to its `mark_running` was lost. The store may
/// still have it as running.
#[derive(Clone, Serialize)]
pub struct Unsent {
    pub reference: Name,
    pub ticket: u64,
}

/// The scripts add members of their own while the call runs.
#[derive(Serialize, Deserialize)]
pub struct Record {
    reference: Name,
    serial: i64,
    provider: Name,
    backlog: Name,
    /// JSON.
    about: String,
    /// Base64.
    #[serde(rename = "proof")]
    sealed_id: String,
    idempotency_key: Option<Name>,
    supersede_key: Option<Name>,
    submitted: Time,
    eligible: Time,
    deadline: Time,
    /// In microseconds.
    keep: u64,
    ended: Option<Time>,
    state: State,
    reason: Name,
    detail: String,
    attempts: u32,
    #[serde(rename = "setbacks")]
    requeues: u32,
    status: Option<u16>,
    size: u64,
    review: bool,
    /// Empty if the call has none. A call from an earlier release lacks this and the next two.
    owner: Option<Name>,
    credential: Option<Name>,
    end_number: Option<i64>,
}

#[derive(Deserialize)]
pub struct Maintenance {
    /// Each is a provider, a space and a backlog's key.
    pub notices: Vec<String>,
    /// Calls whose content is no longer needed.
    pub discarded: Vec<Name>,
    pub next: Option<Time>,
}

impl Step<'_> {
    /// The calls whose content it may use.
    pub fn references(&self) -> Vec<&str> {
        match self {
            Step::Submit { call, .. } => vec![&call.reference],
            Step::Content { reference } => vec![reference],
            Step::Change(StateChange { reference, .. })
            | Step::Rewrite(Rewrite { reference, .. }) => vec![reference],
            Step::Maintain { discard, .. } => discard.iter().map(Name::as_str).collect(),
            Step::Import { references } => references.to_vec(),
            _ => Vec::new(),
        }
    }
}

impl Record {
    pub fn new(call: &NewCall, now: Time) -> Record {
        Record {
            reference: call.reference.clone(),
            serial: 0,
            provider: call.backlog.provider.clone(),
            backlog: call.backlog.key.clone(),
            about: serde_json::json!(call.about).to_string(),
            sealed_id: STANDARD.encode(&call.sealed_id),
            idempotency_key: call.idempotency_key.clone(),
            supersede_key: call.supersede_key.clone(),
            submitted: now,
            eligible: now,
            deadline: call.deadline,
            keep: call.keep.as_micros() as u64,
            ended: None,
            state: State::Waiting,
            reason: Cause::QUEUED.reason,
            detail: String::new(),
            attempts: 0,
            requeues: 0,
            status: None,
            size: call.request.len() as u64,
            review: false,
            owner: Some(call.owner.clone().unwrap_or_default()),
            credential: call.credential.clone(),
            end_number: None,
        }
    }
}

impl<'de> Deserialize<'de> for StoredCall {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<StoredCall, D::Error> {
        let record = Record::deserialize(deserializer)?;
        let damaged = || D::Error::custom("a deferred call in the store is damaged");
        Ok(StoredCall {
            reference: record.reference,
            serial: record.serial,
            backlog: Backlog { provider: record.provider, key: record.backlog },
            about: serde_json::from_str(&record.about).map_err(|_| damaged())?,
            sealed_id: STANDARD.decode(record.sealed_id).map_err(|_| damaged())?,
            submitted: record.submitted,
            eligible: record.eligible,
            deadline: record.deadline,
            ended: record.ended,
            state: record.state,
            cause: Cause { reason: record.reason, detail: record.detail },
            attempts: record.attempts,
            requeues: record.requeues,
            status: record.status,
            size: record.size,
            review: record.review,
            credential: record.credential,
            end_number: record.end_number,
        })
    }
}
