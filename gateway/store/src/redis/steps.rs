//! Takes for calls whose limits and pauses are in more than one place.
//!
//! One run of the script covers one partition in one shard. Top-level limits have a partition of their
//! own, and in a cluster an account is in another shard than what its provider's accounts share. Such
//! a call takes in steps, the widest first. If one is refused, the earlier ones are given back. A
//! failure in between leaves too much counted, never too little.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use outpace_core::budget::{Availability, Correction, LimitStatus, PauseUpdate};
use outpace_core::model::{Amount, BudgetRequest, Partition, Scope};
use smallvec::{SmallVec, smallvec};

use super::keys::shard_of;
use super::reservation::Undelivered;
use super::store::Redis;
use super::wire::Intent;
use crate::{Decision, Grant, Reservation, StoreResult, TakeOutcome, WaitingCall};

/// Where a step is taken. The order of these is that of the steps.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_own_partition: bool,
    is_of_account: bool,
    shard: usize,
}

struct Step {
    shard: usize,
    request: Arc<BudgetRequest>,
    /// The index in the whole request of each of this step's claims.
    claims: SmallVec<[usize; 2]>,
}

/// A call on its way through its steps. Dropping it gives back what it has taken.
struct Progress {
    whole: Arc<BudgetRequest>,
    steps: SmallVec<[Step; 2]>,
    grants: SmallVec<[Undelivered; 2]>,
    delay: Duration,
}

/// Each step's reservation, with the pause scopes in whose recovery it has a part.
struct Reservations(Vec<(Step, Box<dyn Reservation>, Vec<usize>)>);

impl Redis {
    pub(super) async fn take_or_peek(
        &self,
        request: &Arc<BudgetRequest>,
        intent: Intent,
    ) -> StoreResult<TakeOutcome> {
        match &self.places(request)[..] {
            [only] if only.is_own_partition => self.shards[only.shard].take(request, intent).await,
            places => Box::pin(self.take_in_steps(self.split(request, places), intent)).await,
        }
    }

    /// What the request's limits have left, without a round trip. `None` if one of its shards is down.
    pub(super) fn estimate_in_steps(&self, request: &BudgetRequest) -> Option<Availability> {
        let limits = request.claims.iter().map(|claim| {
            let shard = self.shard(&claim.key.partition, &claim.key.scope);
            shard.state.lock().estimate(claim, shard.clock.now())
        });
        Some(Availability { limits: limits.collect::<Option<_>>()?, pauses: Vec::new() })
    }

    /// Decides `calls` with one run of the script for each step. Empty if not even the first was decided.
    pub(super) async fn take_batch(
        &self,
        calls: &[WaitingCall],
        round_trip: Duration,
    ) -> Vec<Decision> {
        let places: Vec<_> = calls.iter().map(|call| self.places(&call.request)).collect();
        if let Some([only]) = places.first().map(|it| &it[..])
            && only.is_own_partition
            && places.iter().all(|it| *it == places[0])
        {
            return self.shards[only.shard].take_in_one_run(calls, round_trip).await;
        }
        let split =
            |(call, places): (&WaitingCall, &SmallVec<_>)| Some(self.split(&call.request, places));
        let mut all: Vec<_> = calls.iter().zip(&places).map(split).collect();
        let mut rounds: Vec<_> = places.iter().flatten().map(Place::round).collect();
        rounds.sort_unstable();
        rounds.dedup();
        let mut decisions = Vec::new();
        for round in rounds {
            let mut groups = vec![Vec::new(); self.shards.len()];
            for index in (0..calls.len()).filter(|index| all[*index].is_some()) {
                let step = places[index].iter().position(|place| place.round() == round);
                step.into_iter()
                    .for_each(|step| groups[places[index][step].shard].push((index, step)));
            }
            let runs = groups.iter().zip(&self.shards).map(|(group, shard)| {
                let waiting = group.iter().filter_map(|&(index, step)| {
                    let request = all[index].as_ref()?.steps[step].request.clone();
                    Some(WaitingCall { request, ..calls[index] })
                });
                let waiting: Vec<_> = waiting.collect();
                async move { shard.take_in_one_run(&waiting, round_trip).await }
            });
            let decided = join_all(runs).await;
            let mut gave_back = false;
            for (group, decided) in groups.iter().zip(decided) {
                let mut pending: Vec<_> =
                    group.iter().map(|(index, _)| all[*index].take()).collect();
                for Decision { index: at, outcome, delay } in decided {
                    let (index, Some(mut progress)) = (group[at].0, pending[at].take()) else {
                        continue;
                    };
                    match outcome {
                        TakeOutcome::Granted(grant) => {
                            progress.add(grant, delay);
                            all[index] = Some(progress);
                        }
                        TakeOutcome::Blocked(found) => {
                            gave_back |= !progress.grants.is_empty();
                            let rest = self.estimate_in_steps(&progress.whole);
                            let outcome = TakeOutcome::Blocked(progress.blocked([found], rest));
                            decisions.push((round, Decision { index, outcome, delay }));
                        }
                    }
                }
                gave_back |= pending.iter().flatten().any(|it| !it.grants.is_empty());
            }
            // A call that an earlier step blocked may fit in what has now been given back.
            decisions.retain(|(at, it)| !gave_back || *at == round || it.index == 0);
        }
        let granted = all.into_iter().enumerate().filter_map(|(index, progress)| {
            let delay = progress.as_ref()?.delay;
            Some(Decision { index, outcome: TakeOutcome::Granted(progress?.finish()?), delay })
        });
        let mut decisions: Vec<_> =
            decisions.into_iter().map(|(_, it)| it).chain(granted).collect();
        decisions.sort_by_key(|decision| decision.index);
        decisions
    }

    async fn take_in_steps(
        &self,
        mut progress: Progress,
        intent: Intent,
    ) -> StoreResult<TakeOutcome> {
        let mut found = Vec::new();
        for index in 0..progress.steps.len() {
            let Step { shard, request, .. } = &progress.steps[index];
            let intent = if found.is_empty() { intent } else { Intent::Peek };
            match self.shards[*shard].take(request, intent).await? {
                TakeOutcome::Granted(grant) => progress.add(grant, Duration::ZERO),
                TakeOutcome::Blocked(availability) => found.push(availability),
            }
        }
        if !found.is_empty() {
            return Ok(TakeOutcome::Blocked(progress.blocked(found, None)));
        }
        let lost = || crate::StoreError("a step of the take was lost".into());
        progress.finish().map(TakeOutcome::Granted).ok_or_else(lost)
    }

    fn place(&self, request: &BudgetRequest, partition: &Partition, scope: &Scope) -> Place {
        let shard = shard_of(self.shards.len(), partition, scope);
        let is_of_account = shard != shard_of(self.shards.len(), partition, &Scope::PROVIDER);
        Place { is_own_partition: *partition == request.partition, is_of_account, shard }
    }

    /// A pause of more than one account is looked up only while this node has heard of it. So a call
    /// whose limits are all its account's needs no other shard.
    fn places(&self, request: &BudgetRequest) -> SmallVec<[Place; 2]> {
        let partition = &request.partition;
        let home = self.place(request, partition, &Scope::PROVIDER);
        if self.shards.len() == 1 && request.shared_claims() == 0 {
            return smallvec![home];
        }
        let of_claims =
            request.claims.iter().map(|it| self.place(request, &it.key.partition, &it.key.scope));
        let of_pauses = request.pause_scopes.iter().filter_map(|scope| {
            let place = self.place(request, partition, scope);
            let shard = &self.shards[place.shard];
            let may_bind = || {
                shard.state.lock().may_be_paused(&partition.pause(scope.clone()), shard.clock.now())
            };
            (self.shards.len() == 1 || scope.account().is_some() || may_bind()).then_some(place)
        });
        let mut places: SmallVec<[_; 2]> = of_claims.chain(of_pauses).collect();
        if !places.iter().any(|place| place.is_own_partition) {
            places.push(home);
        }
        places.sort_unstable();
        places.dedup();
        places
    }

    /// Each step in the call's own partition has all its pause scopes, and finds those of its shard.
    fn split(&self, whole: &Arc<BudgetRequest>, places: &[Place]) -> Progress {
        let step = |place: &Place| {
            let is_here = |index: &usize| {
                let key = &whole.claims[*index].key;
                self.place(whole, &key.partition, &key.scope) == *place
            };
            let claims: SmallVec<[_; 2]> = (0..whole.claims.len()).filter(is_here).collect();
            let mut request = BudgetRequest::clone(whole);
            request.claims = claims.iter().map(|index| whole.claims[*index].clone()).collect();
            if !place.is_own_partition {
                (request.partition, request.pause_scopes) = (Partition::SHARED, SmallVec::new());
            }
            Step { shard: place.shard, request: Arc::new(request), claims }
        };
        let (whole, steps) = (whole.clone(), places.iter().map(step).collect());
        Progress { whole, steps, grants: SmallVec::new(), delay: Duration::ZERO }
    }
}

impl Place {
    /// A batch takes the steps of one round together.
    fn round(&self) -> (bool, bool) {
        (self.is_own_partition, self.is_of_account)
    }
}

impl Progress {
    fn add(&mut self, grant: Grant, delay: Duration) {
        let request =
            grant.request.as_ref().unwrap_or(&self.steps[self.grants.len()].request).clone();
        self.grants.push(Undelivered(Some(grant), request));
        self.delay = self.delay.max(delay);
    }

    fn unknown(&self) -> Availability {
        let status = LimitStatus {
            remaining: Amount::ZERO,
            reset: Duration::ZERO,
            wait: None,
            observed: false,
        };
        let limits =
            self.whole.claims.iter().map(|it| LimitStatus { remaining: it.ceiling(), ..status });
        Availability { limits: limits.collect(), pauses: Vec::new() }
    }

    /// `found` is what the steps after the granted ones found. `rest` stands for any steps after those.
    fn blocked(
        self,
        found: impl IntoIterator<Item = Availability>,
        rest: Option<Availability>,
    ) -> Availability {
        let mut whole = rest.unwrap_or_else(|| self.unknown());
        let given_back = self.grants.iter().filter_map(|Undelivered(grant, request)| {
            let mut before = grant.as_ref()?.availability.clone();
            before
                .limits
                .iter_mut()
                .zip(&request.claims)
                .for_each(|(it, claim)| it.remaining += claim.cost);
            Some(before)
        });
        for (step, part) in self.steps.iter().zip(given_back.chain(found)) {
            step.claims.iter().zip(part.limits).for_each(|(index, it)| whole.limits[*index] = it);
            whole.pauses.extend(part.pauses);
        }
        whole
    }

    /// Joins the grants of all steps.
    fn finish(self) -> Option<Grant> {
        let mut availability = self.unknown();
        let (mut changed, mut charges, mut parts) = (None, Vec::new(), Vec::new());
        let (mut at, mut recoveries, mut overflowed) = (None, Vec::new(), false);
        for (mut step, grant) in self.steps.into_iter().zip(self.grants) {
            let grant = grant.deliver()?;
            step.request = grant.request.clone().unwrap_or(step.request);
            for (own, index) in step.claims.iter().copied().enumerate() {
                availability.limits[index] = grant.availability.limits[own];
                charges.push((index, grant.charges[own]));
                if grant.request.is_some() {
                    let whole = changed.get_or_insert_with(|| BudgetRequest::clone(&self.whole));
                    whole.claims[index] = step.request.claims[own].clone();
                }
            }
            (at, overflowed) = (at.max(Some(grant.at)), overflowed || grant.overflowed);
            parts.push((
                step,
                grant.reservation,
                grant.recoveries.iter().map(|(index, _)| *index).collect(),
            ));
            recoveries.extend(grant.recoveries);
        }
        charges.sort_by_key(|(index, _)| *index);
        Some(Grant {
            at: at?,
            charges: charges.into_iter().map(|(_, charge)| charge).collect(),
            recoveries,
            availability,
            overflowed,
            request: changed.map(Arc::new),
            reservation: Box::new(Reservations(parts)),
        })
    }
}

impl Reservation for Reservations {
    fn revise(
        &mut self,
        _: &BudgetRequest,
        corrections: &[(usize, Correction)],
        updates: &[(usize, PauseUpdate)],
    ) {
        for (step, reservation, recovering) in &mut self.0 {
            let own = |(index, it): &(usize, Correction)| {
                Some((step.claims.iter().position(|at| at == index)?, *it))
            };
            let corrections: SmallVec<[_; 2]> = corrections.iter().filter_map(own).collect();
            let updates: Vec<_> =
                updates.iter().filter(|(index, _)| recovering.contains(index)).cloned().collect();
            reservation.revise(&step.request, &corrections, &updates);
        }
    }
}
