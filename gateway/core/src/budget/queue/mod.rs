//! Which waiting call goes next.
//!
//! The queue never sees how much of a limit is left. It offers a [`Candidate`], and its owner puts
//! that to the store and reports back: the call went, or one resource (a budget or a pause) blocked
//! it. The queue remembers a block until its time is up or it is told that the resource has
//! changed, so nothing polls.
//!
//! Later calls that need the blocking resource stay behind the blocked call, and calls that do not
//! need it go past. For example, a call that costs 10 tokens is blocked while 3 are left. A later
//! call that costs 1 token would fit, but it waits, or else a stream of cheap calls would starve
//! the costly one. A later call that needs no tokens goes at once.
//!
//! Waiters with the same needs form a group, and only the first of each group is ever offered. So
//! 1,000 equal calls that are blocked cost one question to the store.

mod group;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use self::group::{Access, Blocked, Group, Needs};
use super::turns::{Participant, Rank, Turns};
use super::{Block, Resource};
use crate::model::{Amount, BudgetRequest, ReserveId, Scope, Time};

pub use self::group::WaiterId;

/// `T` is what the owner keeps with each waiter, such as a channel to wake it.
pub struct Queue<T> {
    waiters: HashMap<WaiterId, Waiter<T>>,
    groups: HashMap<Arc<Needs>, Group>,
    deadlines: BTreeSet<(Time, WaiterId)>,
    turns: Turns,
    /// How many of the waiters are deferred calls.
    deferred: usize,
}

/// The call to try next.
pub struct Candidate {
    pub id: WaiterId,
    pub request: Arc<BudgetRequest>,
    pub deadline: Time,
    /// The limits on which an earlier call waits for the shared part, so that this call may spend
    /// only its own reserve.
    reserve_only: SmallVec<[Resource; 1]>,
}

struct Waiter<T> {
    request: Arc<BudgetRequest>,
    needs: Arc<Needs>,
    deadline: Time,
    payload: T,
}

/// For each resource, the blocked waiters that wait for it: the turn of each, and its access.
type AwaitedResources<'a> = HashMap<&'a Resource, SmallVec<[((Rank, WaiterId), Access); 1]>>;

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue {
            waiters: HashMap::new(),
            groups: HashMap::new(),
            deadlines: BTreeSet::new(),
            turns: Turns::default(),
            deferred: 0,
        }
    }
}

impl<T> Queue<T> {
    /// How many live calls wait. Deferred calls are bounded elsewhere, and do not count towards
    /// `max_queue`.
    pub fn live(&self) -> usize {
        self.waiters.len() - self.deferred
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn waiting(&self) -> impl Iterator<Item = (WaiterId, &Arc<BudgetRequest>)> {
        self.waiters.iter().map(|(id, waiter)| (*id, &waiter.request))
    }

    pub fn push(&mut self, id: WaiterId, request: Arc<BudgetRequest>, deadline: Time, payload: T) {
        let entry = self.groups.entry(Arc::new(Needs::of(&request)));
        let needs = entry.key().clone();
        self.deferred += usize::from(request.is_deferred());
        self.turns.join(Participant::of(&request));
        entry.or_default().insert(&request, id, &self.turns);
        self.deadlines.insert((deadline, id));
        self.waiters.insert(id, Waiter { request, needs, deadline, payload });
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<T> {
        let waiter = self.waiters.remove(&id)?;
        self.deadlines.remove(&(waiter.deadline, id));
        self.deferred -= usize::from(waiter.request.is_deferred());
        self.turns.leave(&Participant::of(&waiter.request));
        let group = self.groups.get_mut(&waiter.needs)?;
        group.remove(&waiter.request, id);
        if group.len == 0 {
            self.groups.remove(&waiter.needs);
        }
        Some(waiter.payload)
    }

    /// Whether `request` needs a resource that a blocked call is waiting for.
    pub fn competes_with(&self, request: &BudgetRequest) -> bool {
        let needs = Needs::of(request);
        let mut awaited = self.groups.values().flat_map(Group::awaited);
        awaited.any(|resource| needs.access_to(resource).is_some())
    }

    /// The waiter whose turn comes first, of those that are neither known to be blocked nor behind
    /// a blocked call.
    pub fn next(&mut self, now: Time) -> Option<Candidate> {
        let mut awaited = AwaitedResources::new();
        let mut unblocked = Vec::new();
        let mut blocked_in_reserve = Vec::new();
        for (needs, group) in &mut self.groups {
            let Some(head) = group.head(&self.turns) else { continue };
            let request = &self.waiters.get(&head.1)?.request;
            group.blocked.take_if(|blocked| {
                blocked.until <= now || cost_of(request, &blocked.resource) < blocked.cost
            });
            match &group.blocked {
                None => unblocked.push((head, needs)),
                Some(blocked) if blocked.reserve_only => blocked_in_reserve.push((head, needs)),
                Some(_) => {
                    for resource in group.awaited() {
                        let access = needs.access_to(resource).unwrap_or_default();
                        awaited.entry(resource).or_default().push((head, access));
                    }
                }
            }
        }
        let offer = |(head, needs): ((Rank, WaiterId), &Arc<Needs>)| {
            Some((head, reserve_only_limits(needs, head, &awaited)?))
        };
        // A group that was blocked in its reserve is tried again once it may use the shared part.
        let released =
            blocked_in_reserve.into_iter().filter_map(offer).filter(|(_, only)| only.is_empty());
        let offers = unblocked.into_iter().filter_map(offer).chain(released);
        let ((_, id), reserve_only) = offers.min_by_key(|(head, _)| *head)?;
        let Waiter { request, deadline, .. } = self.waiters.get(&id)?;
        Some(Candidate { id, request: request.clone(), deadline: *deadline, reserve_only })
    }

    /// Removes `candidate`, which has had its turn.
    pub fn take_turn(&mut self, candidate: &Candidate) -> Option<T> {
        self.turns.take_turn(&Participant::of(&candidate.request));
        self.remove(candidate.id)
    }

    /// Records that the store blocked `candidate`. Removes and returns the waiters for which the
    /// block lasts past their deadline, so that they can be refused now.
    pub fn mark_blocked(&mut self, candidate: &Candidate, block: &Block, now: Time) -> Vec<T> {
        let resource = &block.resource;
        let cost = cost_of(&candidate.request, resource);
        let needs = Needs::of(&candidate.request);
        let reserve_only = candidate.reserve_only.contains(resource);
        if let Some(group) = self.groups.get_mut(&needs) {
            let alternating = group.record_block(candidate.id, resource);
            let until = block.wait.recheck_after().map_or(Time::NEVER, |wait| now + wait);
            let resource = resource.clone();
            group.blocked = Some(Blocked { resource, cost, until, reserve_only, alternating });
        }
        let Some(access) = needs.access_to(resource).filter(|_| !reserve_only) else {
            return Vec::new();
        };
        // The block also holds for any waiter that needs at least as much, with no better access.
        let is_blocked_too = |waiter: &Waiter<T>| {
            waiter.needs.access_to(resource).is_some_and(|theirs| {
                theirs.reserve_id == access.reserve_id && theirs.headroom >= access.headroom
            }) && cost_of(&waiter.request, resource) >= cost
        };
        let too_soon = self.deadlines.iter().take_while(|(end, _)| block.outlasts(*end - now));
        let ids = too_soon.map(|(_, id)| *id);
        let ids: Vec<_> =
            ids.filter(|id| self.waiters.get(id).is_some_and(is_blocked_too)).collect();
        ids.into_iter().filter_map(|id| self.remove(id)).collect()
    }

    /// Forgets the blocks for which `is_stale` is true, so that their groups are tried again. It is
    /// given the blocking resource and all that the group needs. Returns whether any was forgotten.
    pub fn unblock(&mut self, is_stale: impl Fn(&Resource, &Needs) -> bool) -> bool {
        let cleared = self.groups.iter_mut().filter_map(|(needs, group)| {
            group.blocked.take_if(|blocked| is_stale(&blocked.resource, needs))
        });
        cleared.count() > 0
    }

    /// Removes the calls whose time is up.
    pub fn expire(&mut self, now: Time) -> Vec<T> {
        let mut expired = Vec::new();
        while let Some((deadline, id)) = self.deadlines.first().copied()
            && deadline <= now
        {
            expired.extend(self.remove(id));
        }
        expired
    }

    /// When a block or a deadline next runs out.
    pub fn wake_at(&self) -> Time {
        let blocks = self.groups.values().filter_map(|group| Some(group.blocked.as_ref()?.until));
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        blocks.chain(deadline).min().unwrap_or(Time::NEVER)
    }

    /// Finds the scope with the most live waiters. Returns their number, and the one to refuse if
    /// the queue is full.
    pub fn most_crowded(&self) -> Option<(usize, WaiterId)> {
        // Calls with the same pause scopes count as one scope: in most policies, one account.
        let mut scopes = HashMap::<Vec<&Scope>, (usize, Option<_>)>::new();
        for (needs, group) in &self.groups {
            let pause_scopes = needs.0.iter().filter_map(|(resource, _)| match resource {
                Resource::Pause(scope) => Some(scope),
                Resource::Limit(..) => None,
            });
            let (waiting, to_shed) = scopes.entry(pause_scopes.collect()).or_default();
            *waiting += group.live;
            *to_shed = group.first_to_shed().max(*to_shed);
        }
        let (waiting, to_shed) = scopes.into_values().max()?;
        Some((waiting, to_shed?.2))
    }

    /// Empties the queue, oldest first.
    pub fn drain(&mut self) -> Vec<T> {
        let mut waiters: Vec<_> = std::mem::take(self).waiters.into_iter().collect();
        waiters.sort_by_key(|(id, _)| *id);
        waiters.into_iter().map(|(_, waiter)| waiter.payload).collect()
    }
}

impl Candidate {
    /// The request to put to the store. Where the call may spend only its reserve, the headroom is
    /// raised so that the store gives it none of the shared part.
    pub fn store_request(&self) -> Arc<BudgetRequest> {
        let mut request = self.request.clone();
        for resource in &self.reserve_only {
            for claim in &mut Arc::make_mut(&mut request).claims {
                if matches!(resource, Resource::Limit(limit, _) if *limit == claim.key.limit) {
                    claim.headroom = Amount::MAX;
                }
            }
        }
        request
    }
}

/// Checks a group, whose first waiter is `head`, against the blocked calls that are ahead of it.
///
/// `None` if the group must stay behind one of them. Otherwise the limits on which it may pass them
/// by spending only its own reserve, which they could not spend anyway.
fn reserve_only_limits(
    needs: &Needs,
    head: (Rank, WaiterId),
    awaited: &AwaitedResources<'_>,
) -> Option<SmallVec<[Resource; 1]>> {
    let mut reserve_only = SmallVec::new();
    for (resource, access) in &needs.0 {
        // An earlier call that must leave more headroom does not hold this one up. If a low
        // priority call must leave 12 units and 12 are left, a normal call may take them.
        let earlier = awaited.get(resource).into_iter().flatten();
        let mut ahead =
            earlier.filter(|(turn, theirs)| *turn < head && access.headroom >= theirs.headroom);
        let has_no_reserve = access.reserve_id == ReserveId::SHARED;
        if ahead.clone().any(|(_, theirs)| has_no_reserve || access.reserve_id == theirs.reserve_id)
        {
            return None;
        }
        if ahead.next().is_some() {
            reserve_only.push(resource.clone());
        }
    }
    Some(reserve_only)
}

fn cost_of(request: &BudgetRequest, resource: &Resource) -> Amount {
    let Resource::Limit(limit, _) = resource else { return Amount::ZERO };
    let claim = request.claims.iter().find(|claim| claim.key.limit == *limit);
    claim.map_or(Amount::ZERO, |claim| claim.cost)
}
