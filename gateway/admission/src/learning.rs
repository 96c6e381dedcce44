//! A call's part in finding the amounts of its limits.
//!
//! A request holds the limits as the policy declares them, and waits in a queue like that. Each time
//! it is put to the store, it gets the amounts that are known at that moment.

use std::sync::Arc;
use std::time::Duration;

use outpace_core::budget::{Availability, LimitStatus, Resource, Wait};
use outpace_core::learn::{Control, EPISODE_LENGTH, POOL, Statement, Ticket};
use outpace_core::model::{
    Amount, BudgetKey, BudgetRequest, Claim, Limit, LocalArc, Method, Priority, Scope, Time,
};
use outpace_store::{Learner, Store};
use smallvec::SmallVec;

use crate::partition::PartitionState;

/// What a request's limits allow it, before the store is asked.
pub enum Prepared<P> {
    /// With the amounts that are known. It has no [`Learning`] if all of them are fixed.
    Ready(Arc<BudgetRequest>, Option<Box<Learning<P>>>),
    /// A slow start has no place for it yet.
    Held(Availability),
    /// It is now expected to fall in another pool. See [`in_pools`].
    Moved,
}

/// Dropping it gives back the call's places in slow starts.
pub struct Learning<P> {
    state: LocalArc<PartitionState<P>>,
    declared: Arc<BudgetRequest>,
    claims: SmallVec<[LearningClaim; 2]>,
}

struct LearningClaim {
    index: usize,
    learner: Learner,
    /// The learner that knows the pools and the slow starts, if that is another. It is that of the
    /// claim's scope without its pool.
    own_pool: Option<(BudgetKey, Learner)>,
    is_starting: bool,
    /// For a limit that is inferred, once the call is admitted.
    ticket: Option<Ticket>,
}

/// `request` with each claim in the pool that it is expected to fall in. `None` if they all are.
pub fn in_pools(store: &dyn Store, request: &BudgetRequest) -> Option<BudgetRequest> {
    let mut moved = None;
    for (index, claim) in
        request.claims.iter().enumerate().filter(|(_, it)| it.limit.learns_pools())
    {
        let own = own_pool(claim);
        let own = own.as_ref().unwrap_or(&claim.key);
        let pool =
            store.learners().find(own).and_then(|it| it.lock().pool_of(&request.endpoint).cloned());
        let scope = pool.map_or(own.scope.clone(), |pool| own.scope.with(POOL, Some(&pool)));
        if scope != claim.key.scope {
            moved.get_or_insert_with(|| request.clone()).claims[index].key.scope = scope;
        }
    }
    moved
}

/// `request` with the pools and the amounts that are known, for a look that admits nothing. `None` if
/// all its amounts are fixed.
pub fn as_known(store: &dyn Store, request: &BudgetRequest) -> Option<BudgetRequest> {
    if request.claims.iter().all(|claim| claim.limit.auto.is_none()) {
        return None;
    }
    let mut known = in_pools(store, request).unwrap_or_else(|| request.clone());
    for claim in &mut known.claims {
        set_limit(claim, store.learners().limit(&claim.key, &claim.limit), request.priority);
    }
    Some(known)
}

pub fn prepare<P>(
    state: &LocalArc<PartitionState<P>>,
    declared: &Arc<BudgetRequest>,
) -> Prepared<P> {
    if declared.claims.iter().all(|claim| claim.limit.auto.is_none()) {
        return Prepared::Ready(declared.clone(), None);
    }
    let (store, mut request) = (&*state.store, declared.clone());
    if in_pools(store, declared).is_some() {
        return Prepared::Moved;
    }
    let mut learning =
        Learning { state: state.clone(), declared: declared.clone(), claims: SmallVec::new() };
    let now = store.now();
    for (index, claim) in
        declared.claims.iter().enumerate().filter(|(_, it)| it.limit.auto.is_some())
    {
        let learner = store.learner(&claim.key, declared.max_scopes);
        let own_pool = own_pool(claim).map(|key| (store.learner(&key, declared.max_scopes), key));
        let own_pool = own_pool.map(|(learner, key)| (key, learner));
        let limit = {
            let mut learner = learner.lock();
            learner.last_used = now;
            learner.limit(&claim.limit)
        };
        let mut part = LearningClaim { index, learner, own_pool, is_starting: false, ticket: None };
        if limit.enforce {
            let mut learner = part.starter().lock();
            learner.last_used = now;
            let entered =
                learner.slow_start(&limit, &declared.endpoint).map(|start| start.enter(now));
            drop(learner);
            match entered {
                Some(Err(wait)) => return Prepared::Held(held(declared, index, wait)),
                entered => part.is_starting = entered.is_some(),
            }
        }
        learning.claims.push(part);
        if !Arc::ptr_eq(&limit, &claim.limit) || claim.cost > claim.ceiling() {
            set_limit(&mut Arc::make_mut(&mut request).claims[index], limit, declared.priority);
        }
    }
    Prepared::Ready(request, Some(Box::new(learning)))
}

impl<P: Send + 'static> Learning<P> {
    /// `request` and `availability` are the grant's. `has_waited` says that the call was in a queue.
    pub fn admit(
        &mut self,
        request: &BudgetRequest,
        availability: &Availability,
        has_waited: bool,
    ) {
        for at in 0..self.claims.len() {
            let index = self.claims[at].index;
            let limit = &request.claims[index].limit;
            if !limit.auto.as_ref().is_some_and(|auto| matches!(auto.method, Method::Throttles)) {
                continue;
            }
            let (store, remaining) = (&self.state.store, availability.limits[index].remaining);
            let (nodes, now) = (store.nodes() as f64, store.now());
            let mut learner = self.claims[at].learner.lock();
            let fills = if learner.control() == Control::Cap {
                remaining < Amount::ONE
            } else {
                has_waited
            };
            let used = (limit.capacity - remaining).as_f64();
            let (ticket, has_changed) = learner.admit((used, fills && limit.enforce), nodes, now);
            drop(learner);
            self.claims[at].ticket = Some(ticket);
            if has_changed {
                self.save(&request.claims[index].key, &self.claims[at].learner);
            }
        }
    }

    /// Takes what a reply states of the claim at `index`, for a call that was admitted at `admitted`.
    /// Returns the claim as it applies from now on, which may be in another pool.
    pub fn note_statement(
        &mut self,
        index: usize,
        statement: &Statement,
        admitted: Time,
    ) -> Option<Claim> {
        let part = self.claims.iter().find(|part| part.index == index)?;
        let (store, request) = (&*self.state.store, &self.declared);
        let (mut claim, now) = (request.claims[index].clone(), store.now());
        let own_key = part.own_pool.as_ref().map_or(&claim.key, |(key, _)| key).clone();
        if part.starter().lock().note_pool(&request.endpoint, statement, now) {
            self.save(&own_key, part.starter());
        }
        let mut learner = part.learner.clone();
        if let Some(moved) = statement.pool.as_ref().and_then(|_| in_pools(store, request)) {
            claim.key = moved.claims[index].key.clone();
            learner = store.learner(&claim.key, request.max_scopes);
            learner.lock().last_used = now;
        }
        if learner.lock().note_statement(statement, admitted, now) {
            self.save(&claim.key, &learner);
        }
        let limit = learner.lock().limit(&claim.limit);
        set_limit(&mut claim, limit, request.priority);
        Some(claim)
    }

    pub fn is_starting(&self, index: usize) -> bool {
        self.claims.iter().any(|part| part.index == index && part.is_starting)
    }

    /// The store knows all that the reply stated of the claim at `index`, so more calls may go.
    pub fn leave_slow_start(&mut self, index: usize, statement: Option<&Statement>) {
        leave_slow_start(self, index, statement);
    }

    /// Moves the claim's place in its slow start to a value of its own, which gives it back when dropped.
    pub fn take_slow_start(&mut self, index: usize) -> Learning<P> {
        let taken =
            self.claims.iter_mut().filter(|part| part.index == index).map(|part| LearningClaim {
                index,
                learner: part.learner.clone(),
                own_pool: part.own_pool.clone(),
                is_starting: std::mem::take(&mut part.is_starting),
                ticket: None,
            });
        Learning {
            claims: taken.collect(),
            state: self.state.clone(),
            declared: self.declared.clone(),
        }
    }

    /// Whether calls are held to a limit that was inferred, which makes a ramp after a pause needless.
    pub fn is_inferring(&self) -> bool {
        self.tickets().any(|(part, _)| part.learner.lock().control() != Control::None)
    }

    pub fn accept(&self) {
        self.tickets().for_each(|(part, ticket)| part.learner.lock().accept(ticket));
    }

    /// The provider throttled the call, and `scope` is paused for `wait`.
    pub fn throttle(&self, scope: &Scope, wait: Duration) {
        for (part, ticket) in self.tickets() {
            let (claim, now) = (&self.declared.claims[part.index], self.state.store.now());
            if claim.key.scope != *scope || !part.learner.lock().throttle(ticket, now + wait, now) {
                continue;
            }
            let (state, learner, claim) = (self.state.clone(), part.learner.clone(), claim.clone());
            let max_scopes = self.declared.max_scopes;
            tokio::spawn(async move {
                state.clock.sleep(EPISODE_LENGTH).await;
                if learner.lock().close_episode(claim.limit.enforce, state.store.now()) {
                    save(&state, &claim.key, &learner, max_scopes);
                }
            });
        }
    }

    pub fn end(&mut self, was_sent: bool) {
        self.tickets().for_each(|(part, _)| part.learner.lock().end_call(was_sent));
    }

    fn tickets(&self) -> impl Iterator<Item = (&LearningClaim, Ticket)> {
        self.claims.iter().filter_map(|part| Some((part, part.ticket?)))
    }

    fn save(&self, key: &BudgetKey, learner: &Learner) {
        save(&self.state, key, learner, self.declared.max_scopes);
    }
}

impl<P> Drop for Learning<P> {
    fn drop(&mut self) {
        for at in 0..self.claims.len() {
            leave_slow_start(self, self.claims[at].index, None);
        }
    }
}

impl LearningClaim {
    fn starter(&self) -> &Learner {
        self.own_pool.as_ref().map_or(&self.learner, |(_, learner)| learner)
    }
}

/// Stores what `learner` knows, and has the calls that wait for its limit tried again.
pub fn save<P>(state: &PartitionState<P>, key: &BudgetKey, learner: &Learner, max_scopes: usize) {
    let learned = learner.lock().learned().clone();
    state.store.save_learned(key, learned, max_scopes);
    state.unblock([Resource::Limit(key.limit.clone(), key.scope.clone())]);
}

fn leave_slow_start<P>(learning: &mut Learning<P>, index: usize, statement: Option<&Statement>) {
    let Learning { state, declared, claims } = learning;
    let Some(part) = claims.iter_mut().find(|part| part.index == index && part.is_starting) else {
        return;
    };
    part.is_starting = false;
    let claim = &declared.claims[index];
    let limit = part.learner.lock().limit(&claim.limit);
    part.starter().lock().leave_slow_start(
        &limit,
        &declared.endpoint,
        statement,
        state.store.now(),
    );
    // Calls that joined the queue before the endpoint's pool was known wait under the limit's own.
    let own =
        part.own_pool.iter().map(|(key, _)| Resource::Limit(key.limit.clone(), key.scope.clone()));
    state.unblock(own.chain([Resource::limit(claim)]));
}

/// The key of the limit's own pool, if the claim is in another.
fn own_pool(claim: &Claim) -> Option<BudgetKey> {
    let BudgetKey { partition, limit, scope } = &claim.key;
    let is_other = claim.limit.learns_pools()
        && scope.as_str().split(',').any(|pair| pair.starts_with("pool="));
    is_other.then(|| partition.budget(limit, scope.with(POOL, None)))
}

fn set_limit(claim: &mut Claim, limit: Arc<Limit>, priority: Priority) {
    let Some(auto) = &limit.auto else { return };
    // The queue uses the greatest headroom to confine a call to its reserve.
    if claim.headroom != Amount::MAX {
        let (shared, headroom) = (limit.shared(), auto.parts.headroom(limit.shared()));
        // The amount may have fallen below a headroom that was typed as a number.
        let most =
            if headroom[0] > shared { Amount::from_micros(shared.micros() / 2) } else { shared };
        claim.headroom = headroom[priority as usize].min(most);
    }
    claim.limit = limit;
    // A call that could never fit takes all there is instead. Only the provider can say whether it is
    // too large, and its reply may state a higher amount.
    if claim.headroom != Amount::MAX && claim.ceiling() > Amount::ZERO {
        claim.cost = claim.cost.min(claim.ceiling());
    }
}

fn held(request: &BudgetRequest, index: usize, recheck: Duration) -> Availability {
    let status = |at: usize| LimitStatus {
        remaining: if at == index { Amount::ZERO } else { request.claims[at].ceiling() },
        reset: Duration::ZERO,
        wait: (at == index).then_some(Wait::Unknown(Some(recheck))),
        observed: false,
    };
    Availability { limits: (0..request.claims.len()).map(status).collect(), pauses: Vec::new() }
}
