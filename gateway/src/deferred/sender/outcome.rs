//! Decides a deferred call's next state from how its attempt ended.

use std::time::Duration;

use http::Method;
use outpace_core::model::{Reason, Refusal, Time};
use outpace_core::policy::Provider;

use super::context::STORE_RETRY;
use super::reply_buffer::{BufferedReply, Incomplete};
use crate::deferred::call::{Cause, State, StoredCall};
use crate::deferred::message::Message;
use crate::deferred::store::StateChange;
use crate::proxy::Failure;

const MIN_WAIT: Duration = Duration::from_millis(50);
/// A call that the provider did not process goes again at once, until it has gone back this often.
const REQUEUES_WITHOUT_WAIT: u32 = 3;

/// Why an attempt ended before the call was sent.
pub enum NotSent {
    Failed(Failure),
    /// The call has been sent before, and the policy does not allow it to be sent again.
    NotRepeatable,
    /// Sending it now would have broken the order, or it is no longer waiting.
    Withdrawn,
    /// The store returned an error while marking the call as running.
    StoreFailed,
}

pub enum SendResult {
    Sent {
        /// The reply, or why none came.
        reply: Result<BufferedReply, Cause>,
        /// The call may be sent once more.
        is_repeatable: bool,
        /// The call's host is down, so a failed attempt does not count and the call waits again.
        waits_out_outage: bool,
        /// The provider rejected the token, and the call is to go once more with another.
        has_new_token: bool,
    },
    /// The provider said that it did not process the call.
    Unprocessed,
}

pub enum Next {
    Change(StateChange),
    /// The call stays as it is, and its backlog is not tried again for this long.
    Wait(Duration),
}

/// `max_wait` is how long the call was allowed to wait in the admission queue.
pub fn if_not_sent(
    call: &StoredCall,
    why: NotSent,
    provider: Option<&Provider>,
    max_wait: Duration,
    now: Time,
) -> Next {
    let refusal = match why {
        NotSent::Failed(Failure::Refused(refused)) => refused.refusal,
        NotSent::NotRepeatable => {
            let to = if call.cause == Cause::THROTTLED { State::Failed } else { unanswered(call) };
            return Next::Change(StateChange::of(call, to, Cause::NOT_REPEATABLE));
        }
        NotSent::StoreFailed => return Next::Wait(STORE_RETRY),
        // The call may still be waiting, so the window starts over and none behind it can pass it.
        NotSent::Withdrawn | NotSent::Failed(_) => return Next::Wait(Duration::ZERO),
    };
    let wait = refusal.retry_after.unwrap_or_default();
    match refusal.reason {
        // The queue refuses every call at once while the allowance is exhausted.
        Reason::Exhausted => Next::Wait(wait),
        // It rejoins the queue before the limit has room, so that it shares the first turns with
        // the live calls that wait there.
        reason if reason.is_limited() => {
            Next::Wait(wait.saturating_sub(max_wait / 2).max(MIN_WAIT))
        }
        Reason::ProviderDown => Next::Wait(wait.max(MIN_WAIT)),
        Reason::NoToken => {
            let change = StateChange::of(call, State::Waiting, cause_of(refusal));
            Next::Change(StateChange { eligible: now + wait.max(MIN_WAIT), ..change })
        }
        Reason::StoreUnavailable | Reason::Overloaded => Next::Wait(STORE_RETRY),
        reason if reason.status().is_server_error() => {
            let change = StateChange::of(call, State::Waiting, cause_of(refusal));
            Next::Change(StateChange { eligible: now + backoff(call, provider), ..change })
        }
        _ => Next::Change(StateChange::of(call, State::Failed, cause_of(refusal))),
    }
}

/// `call` is as it was before the attempt. Also returns the reply, if that is to be kept.
pub fn if_sent(
    call: &StoredCall,
    result: SendResult,
    provider: Option<&Provider>,
    now: Time,
) -> (StateChange, Option<Message>) {
    let running = |to, cause| StateChange {
        from: State::Running,
        attempts: Some(call.attempts + 1),
        ..StateChange::of(call, to, cause)
    };
    let SendResult::Sent { reply, is_repeatable, waits_out_outage, has_new_token } = result else {
        let eligible =
            if call.requeues < REQUEUES_WITHOUT_WAIT { now } else { now + backoff(call, provider) };
        let change = running(State::Waiting, Cause::UNPROCESSED);
        return (StateChange { eligible, uncount_attempt_at: Some(call.requeues), ..change }, None);
    };
    let again_or = |state| if is_repeatable { State::Waiting } else { state };
    let is_rejected = reply
        .as_ref()
        .ok()
        .filter(|_| !has_new_token)
        .map(|it| it.status == 401 && !it.is_throttle);
    let (to, cause, status, pause, message) = match reply {
        Ok(BufferedReply { status, is_throttle, pause, message }) => {
            let (to, cause) = match &message {
                _ if is_throttle => (again_or(State::Failed), Cause::THROTTLED),
                _ if has_new_token => (State::Waiting, Cause::TOKEN_REJECTED),
                Ok(_) => (State::Done, Cause::ANSWERED),
                Err(Incomplete::TooLarge) => (State::Done, Cause::REPLY_TOO_LARGE),
                Err(Incomplete::CutOff) => (again_or(State::Done), Cause::REPLY_CUT_OFF),
            };
            (to, cause, Some(status), pause, message.ok().filter(|_| to.is_final()))
        }
        Err(cause) => (again_or(unanswered(call)), cause, None, Duration::ZERO, None),
    };
    let change = StateChange {
        status,
        is_rejected,
        // A pause already includes its scope's backoff.
        eligible: now + if pause.is_zero() { backoff(call, provider) } else { pause },
        max_total_size: provider.map_or(0, |it| it.deferral.max_size.saturating_mul(2)),
        ..running(to, cause)
    };
    if waits_out_outage
        && status.is_none_or(|status| status >= 500)
        && change.cause != Cause::THROTTLED
    {
        // It needs no backoff of its own, since the breaker says when it may go.
        let (to, cause) = (State::Waiting, Cause::PROVIDER_DOWN);
        return (
            StateChange {
                to,
                cause,
                eligible: now,
                uncount_attempt_at: Some(call.requeues),
                ..change
            },
            None,
        );
    }
    (change, message)
}

pub fn cause_of(refusal: Refusal) -> Cause {
    Cause { reason: refusal.reason.name().into(), detail: refusal.detail }
}

/// The final state of a call that may have reached the provider and got no reply.
fn unanswered(call: &StoredCall) -> State {
    let only_reads = call.about.method.parse().is_ok_and(|method: Method| method.is_safe());
    if only_reads { State::Failed } else { State::Unknown }
}

fn backoff(call: &StoredCall, provider: Option<&Provider>) -> Duration {
    let backoff = provider.map(|provider| provider.throttling.backoff);
    let doubled = 1 << call.requeues.min(30);
    backoff.map_or(STORE_RETRY, |backoff| backoff.first.saturating_mul(doubled).min(backoff.max))
}

impl From<Failure> for NotSent {
    fn from(failure: Failure) -> NotSent {
        NotSent::Failed(failure)
    }
}
