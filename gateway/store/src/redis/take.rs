//! Drives takes: gives each to the state machine, waits for Redis, and tries again if need be.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use outpace_core::budget::{LimitStatus, Micros};
use outpace_core::model::{Amount, BudgetRequest, ReserveId};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::limit_spec::LimitSpec;
use super::link::too_slow;
use super::reservation::Undelivered;
use super::session::WAIT_FOR_PEERS;
use super::shard::Shard;
use super::state::{RedisCall, SILENT_AFTER, TakeStatus};
use super::wire::{self, Intent, TakeReply};
use crate::{Decision, StoreError, StoreResult, TakeOutcome, WaitingCall};

/// A take that waits for the other nodes' confirmation tries again this often, since one of them may
/// have fallen silent.
const RETRY_UNCONFIRMED: Duration = Duration::from_millis(250);
const WAIT_FOR_CONFIRMATION: Duration = SILENT_AFTER.saturating_mul(2);

impl Shard {
    /// All of the request's claims must be in its partition.
    pub(super) async fn take(
        &self,
        own: &Arc<BudgetRequest>,
        intent: Intent,
    ) -> StoreResult<TakeOutcome> {
        let timed_out = || too_slow(self.timeout);
        let store = self.me.upgrade().ok_or_else(timed_out)?;
        let (mut request, mut failures) = (own.clone(), Vec::new());
        // Each claim may have to adopt another node's limit, and the store may fail or come back.
        let (mut tries_left, started) = (own.claims.len() + 5, Instant::now());
        while tries_left > 0 {
            tries_left -= 1;
            let mut confirmed = self.confirmed.subscribe();
            let (sender, reply) = oneshot::channel();
            let mut call = self.new_call(&request);
            let (receiver, sent) = (store.clone(), call.clone());
            let on_reply = Box::new(move |bytes: StoreResult<&[u8]>| {
                let reply = bytes.and_then(wire::decode);
                drop(sender.send(reply.and_then(|reply| receiver.receive(sent, reply))));
            });
            let status = self.update(|state, now| {
                state.handle_take(&mut call, intent, failures.get(1), on_reply, now)
            });
            let mut grant = match status? {
                TakeStatus::Blocked(availability) => {
                    return Ok(TakeOutcome::Blocked(availability));
                }
                TakeStatus::Granted(granted) => {
                    request = call.request.clone();
                    store.grant(call, granted)
                }
                TakeStatus::Joining => {
                    self.joined().await?;
                    continue;
                }
                TakeStatus::Sent { full_windows } => match reply.await.map_err(|_| timed_out())? {
                    Ok(TakeReply::Granted(grant)) => grant.deliver().ok_or_else(timed_out)?,
                    Ok(TakeReply::Blocked(mut availability)) => {
                        for (index, full) in full_windows {
                            let limit = &mut availability.limits[index];
                            *limit = LimitStatus { wait: limit.wait.max(full.wait), ..full };
                        }
                        return Ok(TakeOutcome::Blocked(availability));
                    }
                    Ok(TakeReply::OtherLimit(index, limit)) => {
                        adopt(Arc::make_mut(&mut request), index, &limit.0)?;
                        continue;
                    }
                    Ok(TakeReply::Unconfirmed)
                        if started.elapsed() > WAIT_FOR_CONFIRMATION + self.timeout =>
                    {
                        return Err(StoreError(
                            "other nodes have not confirmed what is spent".into(),
                        ));
                    }
                    Ok(TakeReply::Unconfirmed) => {
                        let _ = timeout(RETRY_UNCONFIRMED, confirmed.changed()).await;
                        tries_left += 1;
                        continue;
                    }
                    Err(error) => {
                        failures.push(error);
                        continue;
                    }
                },
            };
            grant.request = (!Arc::ptr_eq(own, &request)).then_some(request);
            return Ok(TakeOutcome::Granted(grant));
        }
        Err(failures.pop().unwrap_or_else(timed_out))
    }

    /// Decides `calls` in one run of the script. Empty if not even the first was decided, as when
    /// Redis is not up. [`Shard::take`] deals with all such cases.
    pub(super) async fn take_in_one_run(
        &self,
        calls: &[WaitingCall],
        round_trip: Duration,
    ) -> Vec<Decision> {
        self.try_in_one_run(calls, round_trip).await.unwrap_or_default()
    }

    async fn try_in_one_run(
        &self,
        own: &[WaitingCall],
        round_trip: Duration,
    ) -> Option<Vec<Decision>> {
        let mut requests: Vec<_> = own.iter().map(|call| call.request.clone()).collect();
        // Each claim of the first call may have to adopt another node's limit.
        for _ in 0..=own.first()?.request.claims.len() {
            let calls: Vec<_> = requests.iter().map(|request| self.new_call(request)).collect();
            let (sender, reply) = oneshot::channel();
            let (store, sent) = (self.me.upgrade()?, calls.clone());
            let on_reply = Box::new(move |bytes: StoreResult<&[u8]>| {
                drop(sender.send(bytes.ok().and_then(|bytes| store.receive_all(&sent, bytes))));
            });
            let calls = calls.iter().zip(own.iter().map(|call| call.max_wait));
            self.update(|state, now| state.handle_takes(calls, round_trip, on_reply, now));
            let replies = reply.await.ok()??;
            if let (0, TakeReply::OtherLimit(index, limit), _) = replies.first()? {
                let key = requests[0].claims.get(*index)?.key.clone();
                for request in &mut requests {
                    if let Some(index) = request.claims.iter().position(|claim| claim.key == key) {
                        adopt(Arc::make_mut(request), index, &limit.0).ok()?;
                    }
                }
                continue;
            }
            let decisions = replies.into_iter().filter_map(|(index, reply, delay)| {
                let outcome = match reply {
                    TakeReply::Granted(grant) => {
                        let (mut grant, request) = (grant.deliver()?, &requests[index]);
                        let is_own = Arc::ptr_eq(&own[index].request, request);
                        grant.request = (!is_own).then(|| request.clone());
                        TakeOutcome::Granted(grant)
                    }
                    TakeReply::Blocked(availability) => TakeOutcome::Blocked(availability),
                    TakeReply::OtherLimit(..) | TakeReply::Unconfirmed => return None,
                };
                Some(Decision { index, outcome, delay })
            });
            return Some(decisions.collect());
        }
        None
    }

    fn new_call(&self, request: &Arc<BudgetRequest>) -> RedisCall {
        RedisCall::new(request.clone(), self.serial.fetch_add(1, Ordering::Relaxed))
    }

    async fn joined(&self) -> StoreResult<()> {
        let mut joining = self.joining.subscribe();
        let joined = joining.wait_for(|joining| !joining);
        let in_time = timeout(WAIT_FOR_PEERS + self.timeout, joined).await.is_ok();
        in_time.then_some(()).ok_or_else(|| StoreError("the store is still coming back".into()))
    }

    /// Runs on the sender's task, so a grant is recorded, and undone, even if its caller has left.
    fn receive(
        self: Arc<Self>,
        mut call: RedisCall,
        reply: TakeReply,
    ) -> StoreResult<TakeReply<Undelivered>> {
        Ok(match reply.checked(&call.request)? {
            TakeReply::Granted(granted) => {
                self.state.lock().handle_grant(&mut call, &granted);
                let request = call.request.clone();
                TakeReply::Granted(Undelivered(Some(self.grant(call, granted)), request))
            }
            TakeReply::Blocked(availability) => {
                self.state.lock().last_seen.note(&call.request, &availability, self.clock.now());
                TakeReply::Blocked(availability)
            }
            TakeReply::OtherLimit(index, limit) => TakeReply::OtherLimit(index, limit),
            TakeReply::Unconfirmed => TakeReply::Unconfirmed,
        })
    }

    /// As [`Shard::receive`], for the reply to a batch of `calls`.
    fn receive_all(
        self: Arc<Self>,
        calls: &[RedisCall],
        bytes: &[u8],
    ) -> Option<Vec<(usize, TakeReply<Undelivered>, Duration)>> {
        let replies: Vec<(usize, TakeReply, Micros)> = wire::decode(bytes).ok()?;
        let replies = replies.into_iter().map(|(index, reply, delay)| {
            let reply = self.clone().receive(calls.get(index)?.clone(), reply).ok()?;
            Some((index, reply, delay.into()))
        });
        replies.collect()
    }
}

/// Puts the claim at `index` under the limit that its meter in Redis has.
fn adopt(request: &mut BudgetRequest, index: usize, limit: &LimitSpec) -> StoreResult<()> {
    let unknown = || StoreError("another node has a limit that this one cannot follow".into());
    let claim = request.claims.get_mut(index).ok_or_else(unknown)?;
    claim.limit = limit.applied_to(&claim.limit).ok_or_else(unknown)?;
    if claim.limit.reserve_of(claim.reserve_id) == Amount::ZERO {
        claim.reserve_id = ReserveId::SHARED;
    }
    Ok(())
}
