//! One stored call, from its place in a window to the record of how its attempt ended.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::escort::Escort;
use super::seats::Seat;
use super::verdict::{self, Verdict};
use crate::deferred::{Cause, Change, Deferred, State, StoredCall};
use crate::proxy::{self, Courier};
use outpace_core::model::Time;

pub const STORE_RETRY: Duration = Duration::from_secs(1);

/// How a call left its window.
pub enum Left {
    /// It is with the provider, and goes on in a task of its own.
    Handed,
    /// It cannot go before this time, nor can those behind it.
    Blocked(Time),
    /// It has ended, or was called back.
    Gone,
}

pub async fn start(escort: Arc<Escort>, request: Vec<u8>, turn: Time, seat: Seat) -> Left {
    let progress = &escort.progress;
    let _make_way = [&progress.admitted, &progress.connected, &progress.handed]
        .map(CancellationToken::drop_guard_ref);
    let mut trip = Box::pin(travel(escort.clone(), request, turn, seat));
    tokio::select! {
        biased;
        left = &mut trip => left,
        () = progress.handed.cancelled() => {
            escort.shared.flights.spawn(trip);
            Left::Handed
        }
        () = escort.recalled() => Left::Gone,
    }
}

async fn travel(escort: Arc<Escort>, request: Vec<u8>, turn: Time, _seat: Seat) -> Left {
    let (gateway, call) = (&escort.shared.gateway, &escort.call);
    let deferred = &gateway.deferred;
    let Some(request) = deferred.open_request(call, request) else {
        return record_unsent(deferred, Change::of(call, State::Failed, Cause::UNREADABLE)).await;
    };
    let delivery = proxy::deliver(gateway, call, request, turn, escort.clone()).await;
    let now = deferred.now();
    if escort.progress.handed.is_cancelled() {
        let running =
            StoredCall { state: State::Running, attempts: call.attempts + 1, ..call.clone() };
        let wait = escort.wait.get().copied().unwrap_or_default();
        let (mut change, reply) = verdict::after_sending(&running, delivery, wait, now);
        change.reply = reply.and_then(|reply| deferred.seal_reply(call, &reply).ok());
        let goes_again = change.to == State::Waiting;
        record_sent(deferred, change).await;
        if goes_again {
            escort.convoy.lane.setbacks.send_replace(());
        }
        return Left::Handed;
    }
    match verdict::before_sending(call, delivery, escort.max_wait(), now) {
        Verdict::Change(change) => record_unsent(deferred, change).await,
        Verdict::Wait(span) => Left::Blocked(now + span),
        Verdict::Nothing if escort.shelf_failed.load(Ordering::SeqCst) => {
            Left::Blocked(now + STORE_RETRY)
        }
        // It may still wait, and those behind it must not pass it.
        Verdict::Nothing => Left::Blocked(now),
    }
}

async fn record_unsent(deferred: &Deferred, change: Change) -> Left {
    match deferred.change(change).await {
        Ok(Some(call)) if call.state == State::Waiting => Left::Blocked(call.eligible),
        Ok(call) => {
            call.iter().for_each(tell);
            Left::Gone
        }
        Err(_) => Left::Blocked(deferred.now() + STORE_RETRY),
    }
}

/// Nothing else knows how the call went, so this does not give up.
async fn record_sent(deferred: &Deferred, change: Change) {
    let mut has_failed = false;
    loop {
        match deferred.change(change.clone()).await {
            Ok(call) => return call.iter().for_each(tell),
            Err(error) if !std::mem::replace(&mut has_failed, true) => {
                let reference = &change.reference;
                tracing::error!(%reference, %error, "a deferred call's result cannot be stored yet");
            }
            Err(_) => {}
        }
        tokio::time::sleep(STORE_RETRY).await;
    }
}

fn tell(call: &StoredCall) {
    if call.review {
        tracing::warn!(
            reference = %call.reference,
            provider = %call.backlog.provider,
            state = call.state.name(),
            reason = %call.cause.reason,
            "a deferred call needs a person"
        );
    }
}
