//! Judging a call: by the store while that is up, and otherwise on this node's share.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use compact_str::format_compact;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::link::too_slow;
use super::pump::{Job, Then};
use super::reservation::Unclaimed;
use super::session::WAIT_FOR_PEERS;
use super::share::Taken;
use super::wire::{self, Judgement, Step, Terms};
use super::{Mode, Redis, State};
use crate::{SHORT_WINDOW, StoreError, TakeOutcome};
use outpace_core::budget::{Availability, LimitStatus, Wait};
use outpace_core::model::{Amount, BudgetRequest, Kind, Limit, Name, ReserveId, Time};

pub const OTHER_SECRET: &str = "this node's server.secret is not that of the nodes before it";

#[derive(Clone, Copy, PartialEq)]
pub enum Wish {
    Look,
    /// With how long the call will wait, if it is waiting.
    Take(Option<Duration>),
}

enum Answer {
    Granted(Unclaimed),
    Blocked(Availability),
    InForce(usize, Terms),
}

#[expect(clippy::large_enum_variant, reason = "boxing would cost every call an allocation")]
enum Attempt {
    Decided(TakeOutcome),
    /// With what must be added to a blocked call's outlook.
    Sent(oneshot::Receiver<Result<Answer, StoreError>>, Vec<(usize, LimitStatus)>),
    Joining,
}

impl Redis {
    pub(super) async fn judge(
        &self,
        own: &Arc<BudgetRequest>,
        wish: Wish,
    ) -> Result<TakeOutcome, StoreError> {
        let store = self.me.upgrade().ok_or_else(|| too_slow(self.timeout))?;
        let (mut request, mut failures) = (own.clone(), Vec::new());
        // Each claim may have to be made under other terms, and the store may fail or come back.
        for _ in 0..own.claims.len() + 5 {
            let (answer, forgotten) = match store.attempt(&request, wish, failures.get(1))? {
                Attempt::Decided(verdict) => return Ok(as_made(verdict, own, request)),
                Attempt::Sent(answer, forgotten) => (answer, forgotten),
                Attempt::Joining => {
                    self.joined().await?;
                    continue;
                }
            };
            match answer.await.map_err(|_| too_slow(self.timeout))? {
                Ok(Answer::Granted(grant)) => {
                    let grant = grant.claim().ok_or_else(|| too_slow(self.timeout))?;
                    return Ok(as_made(TakeOutcome::Granted(grant), own, request));
                }
                Ok(Answer::Blocked(mut availability)) => {
                    for (at, full) in forgotten {
                        let standing = &mut availability.limits[at];
                        *standing = LimitStatus { wait: standing.wait.max(full.wait), ..full };
                    }
                    return Ok(TakeOutcome::Blocked(availability));
                }
                Ok(Answer::InForce(at, terms)) => adopt(Arc::make_mut(&mut request), at, &terms)?,
                Err(error) => failures.push(error),
            }
        }
        Err(failures.pop().unwrap_or_else(|| too_slow(self.timeout)))
    }

    async fn joined(&self) -> Result<(), StoreError> {
        let mut mode = self.state.lock().mode.subscribe();
        let joined = mode.wait_for(|mode| *mode != Mode::Joining);
        let in_time = tokio::time::timeout(WAIT_FOR_PEERS + self.timeout, joined).await.is_ok();
        in_time.then_some(()).ok_or_else(|| StoreError("the store is still coming back".into()))
    }

    /// After a second `failure` the store is not asked again, even if it seems to be back.
    fn attempt(
        self: &Arc<Self>,
        request: &Arc<BudgetRequest>,
        mut wish: Wish,
        failure: Option<&StoreError>,
    ) -> Result<Attempt, StoreError> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let (lease, now) = (format_compact!("{}{serial:x}", self.node), self.clock.now());
        let mut state = self.state.lock();
        // Its hashes name other scopes than theirs, so it would spend each budget a second time.
        if state.roster.outranked && request.claims.iter().any(|claim| !claim.listed) {
            return Err(StoreError(OTHER_SECRET.into()));
        }
        let mode = *state.mode.borrow();
        match (mode, failure) {
            (Mode::Up, None) => {}
            (Mode::Up, Some(failure)) => return Err(failure.clone()),
            (Mode::Joining, _) => return Ok(Attempt::Joining),
            (Mode::Down, _) if !self.shares => return Err(state.down()),
            (Mode::Down, _) => {
                let verdict = match state.judge_on_share(request, wish != Wish::Look, now)? {
                    (availability, None) => TakeOutcome::Blocked(availability),
                    (availability, Some(taken)) => {
                        let taken = (availability, taken);
                        TakeOutcome::Granted(self.grant(
                            &mut state,
                            (request, lease),
                            taken,
                            (now, true),
                        ))
                    }
                };
                return Ok(Attempt::Decided(verdict));
            }
        }
        let forgotten = state.forgotten_windows(request, now);
        if !forgotten.is_empty() {
            wish = Wish::Look;
        }
        let disputed =
            |at: usize| state.roster.disputes(&request.partition, &request.claims[at].limit.name);
        let step = self.step(request, (wish, &lease), disputed, now);
        let (sender, answer) = oneshot::channel();
        let (store, asked, name) = (self.clone(), request.clone(), lease.clone());
        let then = move |result: Result<&[u8], StoreError>| {
            let judgement = result.and_then(wire::decode);
            drop(sender.send(judgement.and_then(|judged| store.answer(asked, name, judged))));
        };
        state.send(Job::new(&request.partition, &step, Then::Call(Box::new(then))));
        Ok(Attempt::Sent(answer, forgotten))
    }

    fn step<'a>(
        &self,
        request: &'a BudgetRequest,
        (wish, lease): (Wish, &'a str),
        disputed: impl Fn(usize) -> bool,
        now: Time,
    ) -> Step<'a> {
        let claims = request.claims.iter().enumerate().map(|(at, claim)| {
            let mut sent = wire::Claim::new(claim, &claim.key.scope);
            sent.keep_shape = disputed(at);
            let (from, to) = (now - self.timeout, now + self.timeout + request.reach);
            sent.boundaries = boundaries(&claim.limit, from, to);
            sent
        });
        let (lease, patience) = match wish {
            Wish::Look => (None, None),
            Wish::Take(patience) => (Some(lease), patience.map(Into::into)),
        };
        Step::Take {
            claims: claims.collect(),
            gates: &request.pause_scopes,
            gap: request.steady_gap().map(Into::into),
            reach: request.reach.into(),
            max_scopes: request.max_scopes,
            lease,
            patience,
        }
    }

    fn answer(
        self: &Arc<Self>,
        request: Arc<BudgetRequest>,
        lease: Name,
        judgement: Judgement,
    ) -> Result<Answer, StoreError> {
        let availability = judgement.availability();
        let Judgement { granted, holds, scopes, passes, in_force, .. } = judgement;
        if let Some((at, terms)) = in_force {
            return Ok(Answer::InForce(at, terms));
        }
        let taken = if granted.is_some() { request.claims.len() } else { 0 };
        let mut gates =
            passes.iter().map(|pass| pass.0).chain(availability.pauses.iter().map(|stop| stop.0));
        if [availability.limits.len(), holds.len(), scopes.len()]
            != [request.claims.len(), taken, taken]
            || gates.any(|at| at >= request.pause_scopes.len())
        {
            return Err(StoreError("the store's reply is for another call".into()));
        }
        let Some(at) = granted else { return Ok(Answer::Blocked(availability)) };
        let mut state = self.state.lock();
        for (claim, _) in
            request.claims.iter().zip(&scopes).filter(|(claim, scope)| claim.key.scope != **scope)
        {
            let (provider, limit, max_scopes) =
                (&request.partition, &claim.limit.name, request.max_scopes);
            if state.overflowing.insert((provider.clone(), limit.clone())) {
                tracing::warn!(%provider, %limit, max_scopes, "more scopes than max_scopes: the rest share one budget");
            }
        }
        let taken = (availability, Taken { holds, scopes, passes });
        let grant = self.grant(&mut state, (&request, lease), taken, (at, false));
        Ok(Answer::Granted(Unclaimed::new(grant, request)))
    }
}

impl State {
    /// No node knows what was in a short window when the store failed, so it counts as full.
    fn forgotten_windows(&self, request: &BudgetRequest, now: Time) -> Vec<(usize, LimitStatus)> {
        let Some(lost_at) = self.lost_at else { return Vec::new() };
        let full = request.claims.iter().enumerate().filter_map(|(at, claim)| {
            let window = claim.limit.window().filter(|window| *window <= SHORT_WINDOW)?;
            let reset = lost_at + request.margin + window - now;
            let standing =
                LimitStatus { remaining: Amount::ZERO, reset, wait: Some(Wait::AtLeast(reset)) };
            (claim.limit.enforce && !reset.is_zero()).then_some((at, standing))
        });
        full.collect()
    }
}

/// Has the claim at `at` made under the terms that its meter keeps.
fn adopt(request: &mut BudgetRequest, at: usize, terms: &Terms) -> Result<(), StoreError> {
    let unknown = || StoreError("another node has a limit that this one cannot follow".into());
    let claim = request.claims.get_mut(at).ok_or_else(unknown)?;
    claim.limit = terms.laid_over(&claim.limit).ok_or_else(unknown)?;
    if claim.limit.reserve_of(claim.reserve_id) == Amount::ZERO {
        claim.reserve_id = ReserveId::SHARED;
    }
    Ok(())
}

fn as_made(
    mut verdict: TakeOutcome,
    own: &Arc<BudgetRequest>,
    made: Arc<BudgetRequest>,
) -> TakeOutcome {
    if let TakeOutcome::Granted(grant) = &mut verdict {
        grant.request = (!Arc::ptr_eq(own, &made)).then_some(made);
    }
    verdict
}

/// A quota's boundaries after `from`, up to the first after `to`.
fn boundaries(limit: &Limit, from: Time, to: Time) -> SmallVec<[Time; 2]> {
    let Kind::Quota(calendar) = &limit.kind else { return SmallVec::new() };
    let next =
        |last: &Time| (*last <= to && *last < Time::NEVER).then(|| calendar.end_of((*last).into()));
    std::iter::successors(Some(calendar.end_of(from.into())), next).collect()
}
