//! What a call is told when it is not admitted.

use std::time::Duration;

use outpace_core::budget::{Availability, PauseReason};
use outpace_core::model::{BudgetRequest, Reason, Refusal};
use outpace_store::StoreError;

/// The `Retry-After` for a call whose scope is paused until an operator resumes it.
const OPEN_ENDED_WAIT: Duration = Duration::from_secs(300);

/// Why a call got no permit.
pub enum AdmitError {
    Refused(Box<DetailedRefusal>),
    /// The policy changed while the call waited. It must be matched against the new one.
    Replan,
}

/// A refusal, with the state of the call's limits and pauses at that time.
pub struct DetailedRefusal {
    pub refusal: Refusal,
    pub availability: Availability,
}

impl DetailedRefusal {
    pub(crate) fn new(request: &BudgetRequest, reason: Reason, availability: Availability) -> Self {
        let claims = availability.violated(request).map(|(index, _)| &request.claims[index]);
        let violated: Vec<_> = claims.map(|claim| claim.limit.name.clone()).collect();
        let open_ended = |reason| matches!(reason, PauseReason::Operator | PauseReason::Held);
        let by_operator = availability.pauses.iter().any(|(_, pause)| open_ended(pause.reason));
        let mut wait = availability.longest_wait(request);
        if by_operator && wait > Duration::from_secs(366 * 86_400) {
            wait = OPEN_ENDED_WAIT;
        }
        let observed = availability.violated(request).find(|it| availability.limits[it.0].observed);
        let observed = observed.map(|(index, _)| &request.claims[index].limit.name);
        let provider = &request.provider;
        let detail = match reason {
            Reason::Exhausted => format!("{provider} says that this allowance is exhausted"),
            Reason::Paused if by_operator => {
                format!("calls to {provider} are paused, and an operator can resume them")
            }
            Reason::Paused => format!("calls to {provider} are paused, since it asked for that"),
            Reason::QueueFull => format!("too many calls are waiting for {provider}"),
            Reason::Deadline => format!("the call to {provider} waited as long as it may"),
            _ if violated.is_empty() => format!("earlier calls are waiting for {provider}"),
            _ => match observed {
                Some(limit) => format!(
                    "by its own count, {provider} has no room under its limit {limit}; if that \
                     count is out of date, `outpace resume --force` clears it"
                ),
                None => format!("{provider} has no room under its limit {}", violated.join(", ")),
            },
        };
        let retry_after = Some(wait.max(Duration::from_secs(1)));
        let refusal = Refusal { retry_after, violated, ..Refusal::new(reason, detail) };
        DetailedRefusal { refusal, availability }
    }
}

impl From<Refusal> for DetailedRefusal {
    fn from(refusal: Refusal) -> DetailedRefusal {
        DetailedRefusal { refusal, availability: Availability::default() }
    }
}

impl From<DetailedRefusal> for AdmitError {
    fn from(refused: DetailedRefusal) -> AdmitError {
        AdmitError::Refused(Box::new(refused))
    }
}

impl From<StoreError> for AdmitError {
    fn from(error: StoreError) -> AdmitError {
        let detail = format!("the gateway cannot keep count: {error}");
        DetailedRefusal::from(Refusal::new(Reason::StoreUnavailable, detail)).into()
    }
}
