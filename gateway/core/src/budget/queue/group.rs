//! The waiters that need the same resources, in the order in which they take turns.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use crate::budget::Resource;
use crate::budget::turns::{Participant, Rank, Turns};
use crate::model::{Amount, BudgetRequest, Priority, ReserveId, Time, Timing};

/// Identifies a waiting call. Ids sort in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId {
    pub arrived: Time,
    /// Tells apart calls that arrived at the same time.
    pub serial: u64,
}

/// The enforced limits and the pause scopes that a call needs, with its access to each. Calls with
/// equal needs differ only in cost, so when the first is blocked the rest need not be tried.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Needs(pub SmallVec<[(Resource, Access); 4]>);

/// Which parts of a limit a call may spend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    /// The caller's reserve, which it may spend besides the shared part.
    pub reserve_id: ReserveId,
    /// How much of the shared part the call must leave to others.
    pub headroom: Amount,
}

/// The waiters that have the same [`Needs`].
#[derive(Default)]
pub struct Group {
    /// By priority.
    rotations: [Rotation; 3],
    pub len: usize,
    /// How many of the waiters are not deferred.
    pub live: usize,
    /// Why the group's first waiter could not go, while that is still believed.
    pub blocked: Option<Blocked>,
    /// The limits that have blocked one waiter so far, in order.
    history: Option<(WaiterId, SmallVec<[Resource; 2]>)>,
}

pub struct Blocked {
    pub resource: Resource,
    /// What the blocked call needed of `resource`. A cheaper call may still fit.
    pub cost: Amount,
    /// When to ask the store again.
    pub until: Time,
    /// Only the call's reserve was tried, since an earlier call was waiting for the shared part.
    /// The block therefore ends as soon as no earlier call waits for that.
    pub reserve_only: bool,
    /// The call was blocked on limit A, then on B, then on A again: while it waited for one, other
    /// calls spent the other. To end that, later calls now stay behind it on all those limits.
    pub alternating: bool,
}

/// A group's waiters of one priority.
#[derive(Default)]
struct Rotation {
    /// The participants, by the position that each had when it was last checked. A turn taken in
    /// any group moves a participant back, so [`Rotation::head`] corrects the first ones as it
    /// goes.
    order: BTreeSet<(u64, Participant)>,
    calls: HashMap<Participant, ParticipantCalls>,
}

struct ParticipantCalls {
    /// The position under which the participant is listed in [`Rotation::order`].
    position: u64,
    ids: BTreeSet<WaiterId>,
}

impl Needs {
    pub fn of(request: &BudgetRequest) -> Needs {
        let limits = request.claims.iter().filter(|claim| claim.limit.enforce).map(|claim| {
            let access = Access { reserve_id: claim.reserve_id, headroom: claim.headroom };
            (Resource::limit(claim), access)
        });
        let pauses = request.pause_scopes.iter().cloned().map(Resource::Pause);
        Needs(limits.chain(pauses.map(|pause| (pause, Access::default()))).collect())
    }

    /// `None` if `resource` is not needed.
    pub fn access_to(&self, resource: &Resource) -> Option<Access> {
        self.0.iter().find(|(needed, _)| needed == resource).map(|(_, access)| *access)
    }
}

impl Group {
    pub fn insert(&mut self, request: &BudgetRequest, id: WaiterId, turns: &Turns) {
        let Rotation { order, calls } = &mut self.rotations[request.priority as usize];
        let own = calls.entry(Participant::of(request)).or_insert_with_key(|participant| {
            let position = turns.position(participant);
            order.insert((position, participant.clone()));
            ParticipantCalls { position, ids: BTreeSet::new() }
        });
        own.ids.insert(id);
        self.len += 1;
        self.live += usize::from(!request.is_deferred());
    }

    pub fn remove(&mut self, request: &BudgetRequest, id: WaiterId) {
        let Rotation { order, calls } = &mut self.rotations[request.priority as usize];
        let Some(own) = calls.get_mut(&Participant::of(request)) else { return };
        let was_here = own.ids.remove(&id);
        self.len -= usize::from(was_here);
        self.live -= usize::from(was_here && !request.is_deferred());
        if own.ids.is_empty() {
            order.remove(&(own.position, Participant::of(request)));
            calls.remove(&Participant::of(request));
        }
    }

    /// The waiter whose turn it is in this group.
    pub fn head(&mut self, turns: &Turns) -> Option<(Rank, WaiterId)> {
        let rotations = Priority::ALL.into_iter().zip(&mut self.rotations);
        rotations.filter_map(|(priority, rotation)| rotation.head(priority, turns)).min()
    }

    /// The live waiter to refuse when the queue is full: within the lowest priority, the newest
    /// call of the caller that has the most waiting. Of several groups' results, refuse the
    /// greatest.
    pub fn first_to_shed(&self) -> Option<(Reverse<Priority>, usize, WaiterId)> {
        Priority::ALL.into_iter().zip(&self.rotations).find_map(|(priority, rotation)| {
            let live = rotation.calls.iter().filter(|(whose, _)| whose.timing == Timing::Live);
            let newest = live.filter_map(|(_, own)| Some((own.ids.len(), *own.ids.last()?)));
            newest.max().map(|(count, id)| (Reverse(priority), count, id))
        })
    }

    /// The resources on which later calls must stay behind this group's first waiter.
    pub fn awaited(&self) -> impl Iterator<Item = &Resource> {
        let alternating = self.blocked.as_ref().is_some_and(|blocked| blocked.alternating);
        let earlier = self.history.iter().filter(move |_| alternating).flat_map(|(_, all)| all);
        self.blocked.iter().map(|blocked| &blocked.resource).chain(earlier)
    }

    /// Records that `resource` blocked the waiter `id`. Returns whether that waiter is now
    /// [`Blocked::alternating`]. Only limits count for this, and pauses do not.
    pub fn record_block(&mut self, id: WaiterId, resource: &Resource) -> bool {
        self.history.take_if(|(recorded, _)| *recorded != id);
        let (_, history) = self.history.get_or_insert_with(|| (id, SmallVec::new()));
        let has_repeat = |all: &[Resource]| (1..all.len()).any(|n| all[..n].contains(&all[n]));
        // One repeat is proof enough. Leaving out further ones keeps the history short.
        let informative = !history.contains(resource) || !has_repeat(history);
        let is_limit = matches!(resource, Resource::Limit(..));
        if is_limit && history.last() != Some(resource) && informative {
            history.push(resource.clone());
        }
        is_limit && has_repeat(history)
    }
}

impl Rotation {
    fn head(&mut self, priority: Priority, turns: &Turns) -> Option<(Rank, WaiterId)> {
        loop {
            let (listed_at, participant) = self.order.first()?;
            let position = turns.position(participant);
            let own = self.calls.get_mut(participant)?;
            if *listed_at == position {
                return Some((turns.rank(priority, position), *own.ids.first()?));
            }
            own.position = position;
            let (_, participant) = self.order.pop_first()?;
            self.order.insert((position, participant));
        }
    }
}
