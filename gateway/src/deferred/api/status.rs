//! A deferred call's state, as its caller is told it.

use outpace_core::model::Time;
use outpace_core::policy::Policy;
use serde_json::{Value, json};

use crate::deferred::call::{State, StoredCall};
use crate::proxy::OWN_PATH;

pub fn location(id: &str) -> String {
    format!("{OWN_PATH}calls/{id}")
}

/// `id` is `None` for a call that was stored under a secret which this node lacks.
pub fn state_json(policy: &Policy, id: Option<&str>, call: &StoredCall) -> Value {
    json!({
        "id": id,
        "reference": call.reference,
        "provider": policy.shown_provider(&call.backlog.provider),
        "state": call.state,
        "reason": call.cause.reason,
        "detail": call.cause.explained(),
        "attempts": call.attempts,
        "status": call.status,
        "response": id.filter(|_| call.has_reply()).map(|id| location(id) + "/response"),
        "submitted_at": call.submitted.timestamp(),
        "eligible_at": (call.state == State::Waiting).then(|| call.eligible.timestamp()),
        "deadline": call.deadline.timestamp(),
        "ended_at": call.ended.map(Time::timestamp),
    })
}
