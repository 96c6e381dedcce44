use std::time::Duration;

use super::Denial;
use crate::budget::{Outlook, Why};
use crate::model::{Ask, Reason, Refusal};
use crate::store::StoreError;

/// What to tell a caller whose scope is paused until a person acts.
const OPEN_ENDED_WAIT: Duration = Duration::from_secs(300);

/// A refusal, and where the call stood with its limits.
pub struct Refused {
    pub refusal: Refusal,
    pub outlook: Outlook,
}

impl Refused {
    pub(super) fn new(ask: &Ask, reason: Reason, outlook: Outlook) -> Refused {
        let violated: Vec<_> =
            outlook.violated(ask).map(|(at, _)| ask.claims[at].limit.name.clone()).collect();
        let open_ended = |why| matches!(why, Why::Operator | Why::Held);
        let by_operator = outlook.stops.iter().any(|(_, stop)| open_ended(stop.why));
        let mut wait = outlook.longest_wait(ask);
        if by_operator && wait > Duration::from_secs(366 * 86_400) {
            wait = OPEN_ENDED_WAIT;
        }
        let provider = &ask.provider;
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
            outlook,
        }
    }
}

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Refused {
        Refused { refusal, outlook: Outlook::default() }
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
