use std::time::Duration;

use super::Denial;
use outpace_core::budget::{Availability, PauseReason};
use outpace_core::model::{BudgetRequest, Reason, Refusal};
use outpace_store::StoreError;

/// What to tell a caller whose scope is paused until a person acts.
const OPEN_ENDED_WAIT: Duration = Duration::from_secs(300);

/// A refusal, and where the call stood with its limits.
pub struct Refused {
    pub refusal: Refusal,
    pub availability: Availability,
}

impl Refused {
    pub(super) fn new(
        request: &BudgetRequest,
        reason: Reason,
        availability: Availability,
    ) -> Refused {
        let violated: Vec<_> = availability
            .violated(request)
            .map(|(at, _)| request.claims[at].limit.name.clone())
            .collect();
        let open_ended = |why| matches!(why, PauseReason::Operator | PauseReason::Held);
        let by_operator = availability.pauses.iter().any(|(_, stop)| open_ended(stop.why));
        let mut wait = availability.longest_wait(request);
        if by_operator && wait > Duration::from_secs(366 * 86_400) {
            wait = OPEN_ENDED_WAIT;
        }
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
            _ => format!("{provider} has no room under its limit {}", violated.join(", ")),
        };
        let retry_after = Some(wait.max(Duration::from_secs(1)));
        Refused {
            refusal: Refusal { retry_after, violated, ..Refusal::new(reason, detail) },
            availability,
        }
    }
}

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Refused {
        Refused { refusal, availability: Availability::default() }
    }
}

impl From<Refused> for Denial {
    fn from(refused: Refused) -> Denial {
        Denial::Refused(Box::new(refused))
    }
}

impl From<StoreError> for Denial {
    fn from(error: StoreError) -> Denial {
        let detail = format!("the gateway cannot keep count: {error}");
        Refused::from(Refusal::new(Reason::StoreUnavailable, detail)).into()
    }
}
