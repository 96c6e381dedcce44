//! The queue itself: calls join it, are offered to the store, and go, are blocked or leave.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::batch::{BatchBlocks, Candidate};
use super::crowds::Crowds;
use super::groups::{GroupKey, Groups};
use super::needs::{Needs, Passing, WaiterId, cost_of};
use super::pool::GroupId;
use super::resources::{Blocked, Resources};
use crate::budget::turns::{Participant, Turns};
use crate::budget::{Availability, Block, Resource};
use crate::model::{BudgetRequest, Reason, Time};

/// The search for calls that a block dooms gives up after this many that it does not doom. Any
/// that are missed are refused when they are tried, or at their deadline.
const MAX_SPARED: usize = 64;
/// When a pause changes, up to this many calls that are blocked on something else are tried again.
/// One is enough for the queue to learn of the pause.
const MAX_TRIED_FOR_PAUSE: usize = 16;

/// `T` is what the owner keeps with each waiter, such as a channel to wake it.
pub struct Queue<T> {
    waiters: HashMap<WaiterId, Waiter<T>>,
    groups: Groups,
    resources: Resources,
    crowds: Crowds,
    deadlines: BTreeSet<(Time, WaiterId)>,
    turns: Turns,
    /// The blocks that have been reported for the last batch.
    batch_blocks: BatchBlocks,
    /// How many of the waiters are deferred calls.
    deferred: usize,
    /// How many calls [`Queue::doomed_by`] has looked at.
    #[cfg(test)]
    searched: std::cell::Cell<u64>,
}

struct Waiter<T> {
    request: Arc<BudgetRequest>,
    group: GroupId,
    key: Arc<GroupKey>,
    deadline: Time,
    history: History,
    payload: T,
}

/// The limits that have blocked one call so far, in order.
#[derive(Default)]
struct History(Vec<Resource>);

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue {
            waiters: HashMap::new(),
            groups: Groups::default(),
            resources: Resources::default(),
            crowds: Crowds::default(),
            deadlines: BTreeSet::new(),
            turns: Turns::default(),
            batch_blocks: BatchBlocks::default(),
            deferred: 0,
            #[cfg(test)]
            searched: 0.into(),
        }
    }
}

/// Joining and leaving.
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

    /// Whether `request` needs a resource that a blocked call is waiting for.
    pub fn competes_with(&self, request: &BudgetRequest) -> bool {
        let needs = Needs::of(request);
        needs.0.iter().any(|(resource, _)| self.resources.awaiting(resource).next().is_some())
    }

    pub fn push(&mut self, id: WaiterId, request: Arc<BudgetRequest>, deadline: Time, payload: T) {
        let key = GroupKey { participant: Participant::of(&request), needs: Needs::of(&request) };
        let (group, key) = self.groups.open(key);
        self.deferred += usize::from(request.is_deferred());
        self.turns.join(key.participant.clone());
        let before = self.groups.newest(group);
        self.groups.insert(group, id, &self.turns);
        self.crowds.update(&request, [before, self.groups.newest(group)]);
        self.resources.join(&key.needs, deadline, id);
        self.deadlines.insert((deadline, id));
        let history = History::default();
        self.waiters.insert(id, Waiter { request, group, key, deadline, history, payload });
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<T> {
        let Waiter { request, group, key, deadline, payload, .. } = self.waiters.remove(&id)?;
        self.end_block(id);
        self.deadlines.remove(&(deadline, id));
        self.resources.leave(&key.needs, deadline, id);
        let before = self.groups.newest(group);
        self.groups.remove(group, id, &self.turns);
        self.crowds.update(&request, [before, self.groups.newest(group)]);
        self.groups.close_if_empty(group);
        self.turns.leave(&key.participant);
        self.deferred -= usize::from(request.is_deferred());
        Some(payload)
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
        let ends = self.resources.next_recheck().into_iter().chain(self.deadlines.first().copied());
        ends.map(|(time, _)| time).min().unwrap_or(Time::NEVER)
    }

    /// Finds the scope with the most live waiters. Returns their number, and the one to refuse if
    /// the queue is full.
    pub fn most_crowded(&self) -> Option<(usize, WaiterId)> {
        self.crowds.largest()
    }

    /// A count that grows with every look at a group or a call, for tests of how much work is done.
    #[cfg(test)]
    pub(super) fn work(&self) -> u64 {
        self.turns.lookups.get() + self.searched.get()
    }

    /// Empties the queue, oldest first.
    pub fn drain(&mut self) -> Vec<T> {
        let mut waiters: Vec<_> = std::mem::take(self).waiters.into_iter().collect();
        waiters.sort_by_key(|(id, _)| *id);
        waiters.into_iter().map(|(_, waiter)| waiter.payload).collect()
    }
}

/// Taking turns.
impl<T> Queue<T> {
    /// Up to `size` calls, in the order in which they go if the store admits each. None is known to
    /// be blocked, or is behind a blocked call. They stay in the queue, and what the store decides
    /// must be reported in the same order, with [`Queue::take_turn`] and [`Queue::mark_blocked`].
    pub fn next_batch(&mut self, size: usize, now: Time) -> Vec<Candidate> {
        self.batch_blocks = BatchBlocks::default();
        while let Some((until, id)) = self.resources.next_recheck()
            && until <= now
        {
            self.end_block(id);
        }
        if size <= 1 {
            return self.first().into_iter().collect();
        }

        // Each call is found by acting as if those before it had gone. All of that is then undone.
        let (mut batch, mut saved) = (Vec::new(), self.turns.save());
        while batch.len() < size
            && let Some(candidate) = self.first()
            && let Some(Waiter { group, key, history, .. }) = self.waiters.get(&candidate.id)
        {
            self.turns.take_turn_for_now(&key.participant, &mut saved);
            self.groups.remove(*group, candidate.id, &self.turns);
            for (resource, access) in &key.needs.0 {
                // The store does not know which further limits later calls must leave to this one.
                let is_last = history.alternating().contains(resource);
                self.resources
                    .portion(resource, *access)
                    .into_iter()
                    .for_each(|it| it.plan(is_last));
            }
            batch.push(candidate);
        }
        self.turns.restore(saved);
        self.groups.turns_restored(&self.turns);
        for candidate in &batch {
            let Some(Waiter { group, key, .. }) = self.waiters.get(&candidate.id) else { continue };
            self.groups.insert(*group, candidate.id, &self.turns);
            for (resource, access) in &key.needs.0 {
                let Some(portion) = self.resources.portion(resource, *access) else { continue };
                if portion.is_full() {
                    self.groups.release(resource, &self.turns);
                }
                portion.finish_planning();
            }
        }
        batch
    }

    /// Removes `candidate`, which has had its turn.
    pub fn take_turn(&mut self, candidate: &Candidate) -> Option<T> {
        self.turns.take_turn(&Participant::of(&candidate.request));
        for (resource, access) in &self.waiters.get(&candidate.id)?.key.needs.0 {
            self.resources.portion(resource, *access).into_iter().for_each(|it| it.note_admitted());
        }
        self.remove(candidate.id)
    }

    fn first(&mut self) -> Option<Candidate> {
        let (resources, turns) = (&self.resources, &self.turns);
        let turn = self.groups.first(turns, |resource, access, turn| {
            resources.passing(resource, access, turn, turns) == Passing::Forbidden
        })?;
        let Waiter { request, key, deadline, .. } = self.waiters.get(&turn.1)?;
        let in_reserve = key.needs.0.iter().filter(|(resource, access)| {
            resources.passing(resource, *access, turn, turns) == Passing::InReserve
        });
        let reserve_only = in_reserve.map(|(resource, _)| resource.clone()).collect();
        Some(Candidate { id: turn.1, request: request.clone(), deadline: *deadline, reserve_only })
    }
}

/// Blocks.
impl<T> Queue<T> {
    /// Records that the store, which was asked at `asked_at`, blocked `candidate`. Removes and
    /// returns the waiters for which that lasts past their deadline, so that they can be refused.
    ///
    /// The store is asked again once the wait has passed since `asked_at`. The next question takes
    /// as long to get there as this one did, and so arrives when the wait is over.
    pub fn mark_blocked(
        &mut self,
        candidate: &Candidate,
        availability: &Availability,
        asked_at: Time,
        now: Time,
    ) -> Vec<(T, Reason)> {
        let (request, asked) = (&candidate.request, candidate.store_request());
        let Some(block) = availability.block(request) else { return Vec::new() };
        let in_batch = self.batch_blocks.reserve_only(&asked).unwrap_or_default();
        self.batch_blocks.add(&asked, availability);
        let reserve_only =
            in_batch.iter().chain(&candidate.reserve_only).any(|it| *it == block.resource);
        let until = block.wait.recheck_after().map_or(Time::NEVER, |wait| asked_at + wait);
        self.start_block(candidate.id, &block.resource, until, reserve_only);

        let mut refused = Vec::new();
        let proven = Some(block).filter(|_| !reserve_only).into_iter();
        for block in proven.chain(availability.pause_blocks(request)) {
            let mut doomed = self.doomed_by(&block, request, now);
            // The search may have given up before it came to the call itself.
            doomed.extend(block.outlasts(candidate.deadline - now).then_some(candidate.id));
            for id in doomed {
                refused.extend(self.remove(id).map(|payload| (payload, block.reason)));
            }
        }
        refused
    }

    /// Has the calls that are blocked on `resource` tried again. Returns whether there were any.
    pub fn unblock(&mut self, resource: &Resource) -> bool {
        self.end_blocks_on(resource, |blocked| blocked.awaited.first() == Some(resource))
    }

    /// As [`Queue::unblock`], for every resource that `is_stale`. This looks at every block.
    pub fn unblock_all(&mut self, is_stale: impl Fn(&Resource) -> bool) -> bool {
        let blocks = self.resources.blocks();
        let stale = blocks.filter(|(_, blocked)| blocked.awaited.first().is_some_and(&is_stale));
        self.end_blocks(stale.map(|(id, _)| id).collect())
    }

    /// As [`Queue::unblock`], but calls that need `pause` and are blocked on a limit are tried too.
    /// If the scope is now paused past some calls' deadlines, those are then refused at once.
    pub fn pause_changed(&mut self, pause: &Resource) -> bool {
        let was_awaited = self.unblock(pause);
        let others = self.resources.blocked_under(pause).take(MAX_TRIED_FOR_PAUSE).collect();
        self.end_blocks(others) || was_awaited
    }

    fn start_block(&mut self, id: WaiterId, resource: &Resource, until: Time, reserve_only: bool) {
        self.end_block(id);
        // If nobody waits for the shared part any more, the call may try that at once.
        if reserve_only && self.resources.awaiting(resource).all(|(_, _, it)| it.reserve_only) {
            return;
        }
        let Some(Waiter { key, history, .. }) = self.waiters.get_mut(&id) else { return };
        let (group, mut awaited): (_, SmallVec<_>) = (key.clone(), smallvec![resource.clone()]);
        if let Resource::Limit(..) = resource {
            history.record(resource);
            let earlier = history.alternating().iter().filter(|_| !reserve_only);
            awaited.extend(earlier.filter(|other| *other != resource).cloned());
        }
        let needed = || group.needs.0.iter().filter(|(it, _)| awaited.contains(it));
        let alike = needed().flat_map(|(needed, access)| {
            self.resources.awaiting(needed).filter(move |(_, theirs, _)| theirs == access)
        });
        let alike: SmallVec<[_; 2]> =
            alike.map(|(id, _, it)| (self.turns.rank_of(&it.group.participant), id)).collect();
        // Of blocked calls with the same access, only the first needs a block. A batch can offer a
        // later one too, and if each took the other's place they would be tried for ever.
        let turn = (self.turns.rank_of(&group.participant), id);
        if alike.iter().any(|theirs| *theirs < turn) {
            return;
        }
        self.end_blocks(alike.into_iter().map(|(_, id)| id).collect());
        for (needed, access) in needed() {
            if needed == resource && !reserve_only {
                self.resources
                    .portion(needed, *access)
                    .into_iter()
                    .for_each(|it| it.note_blocked());
            }
        }
        self.resources.start_block(id, Blocked { group, awaited, until, reserve_only });
    }

    fn end_block(&mut self, id: WaiterId) {
        let Some(blocked) = self.resources.end_block(id) else { return };
        for resource in &blocked.awaited {
            self.groups.release(resource, &self.turns);
            if !blocked.reserve_only {
                self.end_blocks_on(resource, |other| other.reserve_only);
            }
        }
    }

    fn end_blocks_on(&mut self, resource: &Resource, pick: impl Fn(&Blocked) -> bool) -> bool {
        let picked = self.resources.awaiting(resource).filter(|(_, _, blocked)| pick(blocked));
        self.end_blocks(picked.map(|(id, ..)| id).collect())
    }

    /// Returns whether there were any.
    fn end_blocks(&mut self, ids: SmallVec<[WaiterId; 2]>) -> bool {
        ids.iter().for_each(|id| self.end_block(*id));
        !ids.is_empty()
    }

    /// The waiters that cannot go in time, given that `block` stopped `request`. It also stops any
    /// call that needs at least as much, with no better access.
    fn doomed_by(&self, block: &Block, request: &BudgetRequest, now: Time) -> Vec<WaiterId> {
        let resource = &block.resource;
        let too_soon = self.resources.deadlines(resource);
        let too_soon = too_soon.take_while(|(deadline, _)| block.outlasts(*deadline - now));
        let (access, cost) = (Needs::of(request).access_to(resource), cost_of(request, resource));
        let is_blocked_too = |waiter: &Waiter<T>| {
            waiter.key.needs.access_to(resource).zip(access).is_some_and(|(theirs, access)| {
                theirs.reserve_id == access.reserve_id && theirs.headroom >= access.headroom
            }) && cost_of(&waiter.request, resource) >= cost
        };
        let (mut doomed, mut spared) = (Vec::new(), 0);
        for (_, id) in too_soon {
            #[cfg(test)]
            self.searched.set(self.searched.get() + 1);
            match self.waiters.get(&id).is_some_and(is_blocked_too) {
                true => doomed.push(id),
                false if spared == MAX_SPARED => break,
                false => spared += 1,
            }
        }
        doomed
    }
}

impl History {
    fn record(&mut self, limit: &Resource) {
        // One repeat is proof enough. Leaving out further ones keeps the history short.
        let informative = !self.0.contains(limit) || self.alternating().is_empty();
        if informative && self.0.last() != Some(limit) {
            self.0.push(limit.clone());
        }
    }

    /// All the limits, if the call was blocked on limit A, then on B, then on A again: while it
    /// waited for one, other calls spent the other. To end that, later calls stay behind it on all.
    fn alternating(&self) -> &[Resource] {
        let has_repeat = (1..self.0.len()).any(|at| self.0[..at].contains(&self.0[at]));
        if has_repeat { &self.0 } else { &[] }
    }
}
