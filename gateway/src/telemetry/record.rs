//! The record of one call, which the metrics and the access log are made from.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use opentelemetry::trace::{SpanContext, SpanId, TraceId};
use outpace_admission::WouldHave;
use outpace_core::budget::Availability;
use outpace_core::model::{Amount, BudgetRequest, Label, Name, Priority, Reason, Time};
use outpace_core::model::{Origin, Scope};
use outpace_usage::{Measure, RowKey};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// One call, from its arrival to its end.
#[derive(Clone, Debug, Default)]
pub struct CallRecord {
    pub arrived: Time,
    pub request_id: Name,
    /// From its last reply. Empty if that had none.
    pub provider_request_id: Name,
    /// Of its own span, or else of its `traceparent`.
    pub trace_id: Option<TraceId>,
    /// `None` unless its spans are to be exported.
    pub trace: Option<Box<Trace>>,
    pub method: Method,
    pub host: Name,
    /// Empty for a host of no provider.
    pub provider: Name,
    pub account: Label,
    pub caller: Label,
    /// The caller's group, or empty.
    pub group: Name,
    pub priority: Priority,
    /// The route's name, or empty.
    pub route: Name,
    pub outcome: Outcome,
    /// The status that the caller got, if it got a reply.
    pub status: Option<u16>,
    pub attempts: u32,
    /// When its latest attempt was admitted. Set only for a provider with a breaker.
    pub attempt_began: Time,
    /// Time spent in a queue, or waiting for an equal call in the cache.
    pub waited: Duration,
    /// A limit's name, `pause:SCOPE` or `cache:equal_call`. Empty if nothing held the call.
    pub held_by: Name,
    /// When the first byte of the reply's body came.
    pub first_byte: Option<Time>,
    /// The time from sending each attempt to its end, added up.
    pub upstream: Duration,
    /// By limit, over all attempts.
    pub spent: SmallVec<[(Name, Amount); 2]>,
    /// The stored names of its provider and its account.
    pub stored_as: [Name; 2],
    /// Its shown values, in order of name.
    pub shown: Vec<(Name, Name)>,
    /// What it has used, over all attempts that have ended.
    pub used: Vec<(Measure, f64)>,
    /// What an attempt that is under way has used at the least. It counts if a stop cuts that off.
    pub using: Vec<(Measure, f64)>,
    /// It was admitted under `mode: watch`.
    pub is_watched: bool,
    pub would_have: Option<WouldHave>,
    /// Kept only for the access log.
    pub details: Option<Box<RequestDetails>>,
    /// What its limits had left when it was last admitted, for the RateLimit fields of its reply.
    pub availability: Availability,
}

/// How far a call got in a process that has since been taken over.
#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    request_id: Name,
    /// This keeps the call's place in its queue.
    arrived: Time,
    waited: Duration,
    held_by: Name,
    attempts: u32,
}

/// What a call's spans need, beside the rest of its record.
#[derive(Clone, Debug)]
pub struct Trace {
    pub context: SpanContext,
    pub parent: Option<SpanId>,
    /// The span that submitted a deferred call.
    pub link: Option<SpanContext>,
    pub is_deferred: bool,
    pub origin: Option<Origin>,
    /// The path of its route's pattern, as in `/items/{id}`.
    pub template: Option<String>,
    pub gen_ai: Option<GenAi>,
    /// Each lasts from its time until the next one's, or until the call ends.
    pub stages: Vec<(Time, Stage)>,
}

/// A call to a model, in the words of OpenTelemetry's conventions.
#[derive(Clone, Debug)]
pub struct GenAi {
    pub operation: &'static str,
    pub provider: Name,
    pub model: Name,
}

#[derive(Clone, Debug)]
pub enum Stage {
    Wait {
        held_by: Name,
    },
    /// `status` is `None` until a reply has come.
    Attempt {
        status: Option<u16>,
    },
}

/// What a call requested from its limits, whether or not it was admitted.
#[derive(Clone, Debug)]
pub struct RequestDetails {
    pub budget_request: Arc<BudgetRequest>,
    /// The scope of each claim, as it is shown.
    pub scopes: Vec<Scope>,
    pub values: BTreeMap<Name, Name>,
    pub max_wait: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Forwarded,
    Cached,
    Tunneled,
    /// Stored, to be sent later.
    Deferred,
    /// The gateway answered one of its own paths.
    LookedUp,
    Refused(Reason),
    #[default]
    CancelledBeforeSending,
    CancelledAfterSending,
    /// The provider's reply broke off after its head was passed on.
    Truncated,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Outcome::Refused(reason) => reason.name(),
            other => other.into(),
        }
    }
}

impl CallRecord {
    pub fn new(method: Method, arrived: Time) -> CallRecord {
        CallRecord { method, arrived, ..CallRecord::default() }
    }

    pub fn begin_stage(&mut self, stage: Stage, at: Time) {
        if let Some(trace) = &mut self.trace {
            trace.stages.push((at, stage));
        }
    }

    /// The call has waited from `began` until `now`. Of several waits, the longest gives `held_by`.
    pub fn add_wait(&mut self, held_by: Option<Name>, began: Time, now: Time) {
        if let Some(held_by) = held_by {
            if self.held_by.is_empty() || now - began > self.waited {
                self.held_by = held_by.clone();
            }
            self.begin_stage(Stage::Wait { held_by }, began);
        }
        self.waited += now - began;
    }

    pub fn note_reply(&mut self, status: u16, provider_request_id: Option<Name>) {
        (self.provider_request_id, self.first_byte) =
            (provider_request_id.unwrap_or_default(), None);
        if let Some((_, stage)) = self.trace.as_mut().and_then(|it| it.stages.last_mut()) {
            *stage = Stage::Attempt { status: Some(status) };
        }
    }

    pub fn cancel(&mut self) {
        self.outcome = match self.attempts {
            0 => Outcome::CancelledBeforeSending,
            _ => Outcome::CancelledAfterSending,
        };
    }

    /// Its row in the history, and what it adds there. `None` for a call that goes to no provider. A
    /// deferred call is counted when it is sent.
    pub fn usage(&self) -> Option<(RowKey, impl Iterator<Item = (Measure, f64)>)> {
        let [provider, account] = self.stored_as.clone();
        if provider.is_empty() || matches!(self.outcome, Outcome::Deferred | Outcome::LookedUp) {
            return None;
        }
        let (caller, group, route) =
            (self.caller.text.clone(), self.group.clone(), self.route.clone());
        let wait =
            (!self.waited.is_zero()).then(|| (Measure::WaitSeconds, self.waited.as_secs_f64()));
        let own =
            [(Measure::Outcome(Name::const_new(self.outcome.name())), 1.0)].into_iter().chain(wait);
        Some((
            RowKey { provider, account, caller, group, route, values: self.shown.clone() },
            own.chain(self.all_used().cloned()),
        ))
    }

    pub fn all_used(&self) -> impl Iterator<Item = &(Measure, f64)> {
        self.used.iter().chain(&self.using)
    }

    pub fn add_spend(&mut self, limit: &Name, amount: Amount) {
        match self.spent.iter_mut().find(|(name, _)| name == limit) {
            Some((_, spent)) => *spent += amount,
            None => self.spent.push((limit.clone(), amount)),
        }
    }
}

impl Progress {
    pub fn of(record: &CallRecord) -> Progress {
        let CallRecord { arrived, waited, attempts, .. } = *record;
        Progress {
            request_id: record.request_id.clone(),
            arrived,
            waited,
            held_by: record.held_by.clone(),
            attempts,
        }
    }

    pub fn restore(&self, record: &mut CallRecord) {
        let Progress { request_id, arrived, waited, held_by, attempts } = self.clone();
        (record.request_id, record.arrived, record.attempts) = (request_id, arrived, attempts);
        (record.waited, record.held_by) = (waited, held_by);
    }
}
