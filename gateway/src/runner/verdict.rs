//! What the end of an attempt makes of a stored call.

use std::time::Duration;

use http::Method;

use super::trip::STORE_RETRY;
use crate::deferred::{Cause, Change, Message, State, StoredCall};
use crate::proxy::{Delivery, Ending, Loss};
use outpace_core::model::{Reason, Refusal, Time};

const LEAST_WAIT: Duration = Duration::from_millis(50);

pub enum Verdict {
    Change(Change),
    /// The call stays as it is, and has no turn for this long.
    Wait(Duration),
    Nothing,
}

/// `max_wait` is how long the call was ready to wait in the queue.
pub fn before_sending(
    call: &StoredCall,
    delivery: Delivery,
    max_wait: Duration,
    now: Time,
) -> Verdict {
    let eligible = now + backoff(call, &delivery);
    let refusal = match delivery.ending {
        Ending::Refused(refusal) => refusal,
        Ending::NotRepeatable => {
            let to = if call.cause == Cause::THROTTLED { State::Failed } else { in_doubt(call) };
            return Verdict::Change(Change::of(call, to, Cause::NOT_REPEATABLE));
        }
        Ending::Withheld | Ending::Replied { .. } => return Verdict::Nothing,
    };
    let wait = refusal.retry_after.unwrap_or_default();
    match refusal.reason {
        // No call waits in the queue for an exhausted allowance.
        Reason::Exhausted => Verdict::Wait(wait),
        // Back in the queue early, so as to share the first turns with live calls.
        reason if reason.is_limited() => {
            Verdict::Wait(wait.saturating_sub(max_wait / 2).max(LEAST_WAIT))
        }
        Reason::StoreUnavailable | Reason::Overloaded => Verdict::Wait(STORE_RETRY),
        reason if reason.status().is_server_error() => {
            Verdict::Change(Change { eligible, ..Change::of(call, State::Waiting, cause(refusal)) })
        }
        _ => Verdict::Change(Change::of(call, State::Failed, cause(refusal))),
    }
}

/// Also gives the reply that is to be kept. `wait` is what a throttle asked for.
pub fn after_sending(
    call: &StoredCall,
    delivery: Delivery,
    wait: Duration,
    now: Time,
) -> (Change, Option<Message>) {
    let backoff = backoff(call, &delivery);
    let room = delivery.provider.map_or(0, |provider| provider.deferral.max_size.saturating_mul(2));
    let again_or = |state| if delivery.repeatable { State::Waiting } else { state };
    let (to, cause, status, reply) = match delivery.ending {
        Ending::Replied { status, throttled, reply } => {
            let (to, cause) = match &reply {
                _ if throttled => (again_or(State::Failed), Cause::THROTTLED),
                Ok(_) => (State::Done, Cause::ANSWERED),
                Err(Loss::TooLarge) => (State::Done, Cause::REPLY_TOO_LARGE),
                Err(Loss::CutOff) => (again_or(State::Done), Cause::REPLY_CUT_OFF),
            };
            (to, cause, Some(status), reply.ok().filter(|_| to.is_final()))
        }
        Ending::Refused(refusal) => (again_or(in_doubt(call)), cause(refusal), None, None),
        Ending::Withheld | Ending::NotRepeatable => {
            (again_or(in_doubt(call)), Cause::INTERRUPTED, None, None)
        }
    };
    // A throttle's wait has the scope's backoff in it.
    let eligible = now + if wait.is_zero() { backoff } else { wait };
    (Change { status, eligible, room, ..Change::of(call, to, cause) }, reply)
}

/// For a call that may have arrived, and got no reply.
fn in_doubt(call: &StoredCall) -> State {
    let only_reads = call.about.method.parse().is_ok_and(|method: Method| method.is_safe());
    if only_reads { State::Failed } else { State::Unknown }
}

fn backoff(call: &StoredCall, delivery: &Delivery) -> Duration {
    let backoff = delivery.provider.as_ref().map(|provider| provider.throttling.backoff);
    let doubled = 1 << call.setbacks.min(30);
    backoff.map_or(STORE_RETRY, |backoff| backoff.first.saturating_mul(doubled).min(backoff.max))
}

fn cause(refusal: Refusal) -> Cause {
    Cause { reason: refusal.reason.name().into(), detail: refusal.detail }
}
