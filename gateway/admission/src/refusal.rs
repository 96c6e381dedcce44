//! What a call is told when it is not admitted.

use std::time::Duration;

use outpace_core::budget::{Availability, LimitStatus, PauseReason};
use outpace_core::model::{BudgetRequest, Claim, Kind, Reason, Refusal, Time};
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
    pub(crate) fn new(
        request: &BudgetRequest,
        reason: Reason,
        availability: Availability,
        now: Time,
    ) -> Self {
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
        let is_ours =
            |claim: &Claim| claim.limit.is_money_cap || claim.key.partition != request.partition;
        let budget = availability
            .violated(request)
            .filter(|(index, _)| is_ours(&request.claims[*index]))
            .max_by_key(|(_, wait)| *wait);
        let budget = budget.map(|(index, _)| {
            spent_budget(&request.claims[index], &availability.limits[index], now)
        });
        let detail = match reason {
            Reason::Exhausted => format!(
                "{provider} says that the quota or credit is exhausted; an operator can top it \
                 up, and then resume it"
            ),
            Reason::Paused if by_operator => {
                format!(
                    "calls to {provider} are paused, and an operator can resume them; \
                     `outpace status` shows why"
                )
            }
            Reason::Paused => {
                format!("calls to {provider} are paused, because it asked the gateway to wait")
            }
            Reason::QueueFull => {
                format!("too many calls are waiting for {provider}, so its queue is full")
            }
            Reason::Deadline => format!(
                "the call to {provider} waited as long as it may, and its turn did not come"
            ),
            _ if let Some(budget) = budget => budget,
            _ if violated.is_empty() => format!(
                "earlier calls are waiting for {provider}, and this call may not wait that long"
            ),
            _ => match observed {
                Some(limit) => format!(
                    "by its own count, {provider} has no room under its limit {limit}; if that \
                     count is out of date, `outpace resume --force` clears it"
                ),
                None => format!(
                    "the limit {} of {provider} has no room for this call within the time that it \
                     may wait",
                    violated.join(", ")
                ),
            },
        };
        let retry_after = Some(wait.max(Duration::from_secs(1)));
        let refusal = Refusal { retry_after, violated, ..Refusal::new(reason, detail) };
        DetailedRefusal { refusal, availability }
    }
}

/// Names a budget of our own, what has been spent of it, and when it resets.
fn spent_budget(claim: &Claim, status: &LimitStatus, now: Time) -> String {
    let (limit, scope, most) = (&claim.limit, claim.key.scope.as_str(), claim.ceiling());
    let whose = if scope.is_empty() { String::new() } else { format!(" for {scope}") };
    let (name, spent) = (&limit.name, most - status.remaining);
    if limit.kind == Kind::Concurrency {
        return format!("the budget {name}{whose} has {spent} of {most} calls in flight");
    }
    let (unit, cost, when) = (
        limit.unit.name(),
        claim.cost,
        (now + status.reset + Duration::from_millis(500)).timestamp(),
    );
    let resets = if matches!(limit.kind, Kind::Quota(_)) { "resets" } else { "has more" };
    format!(
        "the budget {name}{whose} has spent {spent} of {most} {unit}, and this call may cost {cost}; it {resets} at {when:.0}"
    )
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
        let detail = format!(
            "the gateway cannot keep count of its limits, because its store failed: {error}"
        );
        DetailedRefusal::from(Refusal::new(Reason::StoreUnavailable, detail)).into()
    }
}
