//! Which waiting call goes next.
//!
//! The queue never sees a limit's state. It offers a [`Candidate`], is told whether that call was
//! admitted or what blocked it, and remembers the block until its time is up or it is told that
//! the resource has changed. A blocked call holds that one resource against later calls, so that
//! cheap calls cannot starve a costly one; calls that do not need it go past.

mod group;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use self::group::{Access, Group, Needs};
use super::turns::{Participant, Rank, Turns};
use super::{Block, Resource};
use crate::model::{Amount, BudgetRequest, ReserveId, Scope, Time};

pub struct Queue<T> {
    waiters: HashMap<Ticket, Waiter<T>>,
    groups: HashMap<Arc<Needs>, Party>,
    deadlines: BTreeSet<(Time, Ticket)>,
    turns: Turns,
    deferred: usize,
}

/// Sorts in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    pub arrived: Time,
    pub serial: u64,
}

/// The call to try next.
pub struct Candidate {
    pub ticket: Ticket,
    pub request: Arc<BudgetRequest>,
    pub deadline: Time,
    /// Limits whose shared part is held for an earlier call, so that only a reserve will do.
    reserve_only: SmallVec<[Resource; 1]>,
}

struct Waiter<T> {
    request: Arc<BudgetRequest>,
    needs: Arc<Needs>,
    deadline: Time,
    payload: T,
}

#[derive(Default)]
struct Party {
    group: Group,
    blocked: Option<Blocked>,
    /// What has blocked this ticket so far, in order.
    history: Option<(Ticket, SmallVec<[Resource; 2]>)>,
}

struct Blocked {
    resource: Resource,
    cost: Amount,
    until: Time,
    /// Only its reserve was tried, so the block lasts no longer than the hold that caused that.
    restricted: bool,
    /// It has come back to a resource that blocked it before: each time it waited for one, others
    /// took the other. It now holds them all.
    circling: bool,
}

type Holds<'a> = HashMap<&'a Resource, SmallVec<[((Rank, Ticket), Access); 1]>>;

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
    /// Deferred calls have a bound of their own, and take no live call's place.
    pub fn live(&self) -> usize {
        self.waiters.len() - self.deferred
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Ticket, &Arc<BudgetRequest>)> {
        self.waiters.iter().map(|(ticket, waiter)| (*ticket, &waiter.request))
    }

    pub fn push(
        &mut self,
        ticket: Ticket,
        request: Arc<BudgetRequest>,
        deadline: Time,
        payload: T,
    ) {
        let entry = self.groups.entry(Arc::new(Needs::of(&request)));
        let needs = entry.key().clone();
        self.deferred += usize::from(request.is_deferred());
        self.turns.join(request.priority, &Participant::of(&request));
        entry.or_default().group.insert(&request, ticket, &self.turns);
        self.deadlines.insert((deadline, ticket));
        self.waiters.insert(ticket, Waiter { request, needs, deadline, payload });
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let waiter = self.waiters.remove(&ticket)?;
        self.deadlines.remove(&(waiter.deadline, ticket));
        self.deferred -= usize::from(waiter.request.is_deferred());
        self.turns.leave(waiter.request.priority, &Participant::of(&waiter.request));
        let party = self.groups.get_mut(&waiter.needs)?;
        party.group.remove(&waiter.request, ticket);
        if party.group.len == 0 {
            self.groups.remove(&waiter.needs);
        }
        Some(waiter.payload)
    }

    /// Whether some waiting call is blocked on a resource that `request` needs.
    pub fn contests(&self, request: &BudgetRequest) -> bool {
        let needs = Needs::of(request);
        let mut held = self.groups.values().flat_map(Party::held);
        held.any(|resource| needs.access_to(resource).is_some())
    }

    /// The first call in turn that is neither known to be blocked nor behind one that is.
    pub fn next(&mut self, now: Time) -> Option<Candidate> {
        let mut holds = Holds::new();
        let mut free = Vec::new();
        let mut restricted = Vec::new();
        for (needs, party) in &mut self.groups {
            let Some(head) = party.group.head(&self.turns) else { continue };
            let request = &self.waiters.get(&head.1)?.request;
            party.blocked.take_if(|blocked| {
                blocked.until <= now || cost_of(request, &blocked.resource) < blocked.cost
            });
            match &party.blocked {
                None => free.push((head, needs)),
                Some(blocked) if blocked.restricted => restricted.push((head, needs)),
                Some(_) => {
                    for resource in party.held() {
                        let access = needs.access_to(resource).unwrap_or_default();
                        holds.entry(resource).or_default().push((head, access));
                    }
                }
            }
        }
        let offer = |(head, needs): ((Rank, Ticket), &Arc<Needs>)| {
            Some((head, reserve_only(needs, head, &holds)?))
        };
        let released = restricted.into_iter().filter_map(offer).filter(|(_, only)| only.is_empty());
        let offers = free.into_iter().filter_map(offer).chain(released);
        let ((_, ticket), reserve_only) = offers.min_by_key(|(head, _)| *head)?;
        let Waiter { request, deadline, .. } = self.waiters.get(&ticket)?;
        Some(Candidate { ticket, request: request.clone(), deadline: *deadline, reserve_only })
    }

    pub fn admitted(&mut self, candidate: &Candidate) -> Option<T> {
        self.turns.take_turn(candidate.request.priority, &Participant::of(&candidate.request));
        self.remove(candidate.ticket)
    }

    /// Returns the waiting calls that the block proves cannot go in time.
    pub fn blocked(&mut self, candidate: &Candidate, block: &Block, now: Time) -> Vec<T> {
        let resource = &block.resource;
        let cost = cost_of(&candidate.request, resource);
        let needs = Needs::of(&candidate.request);
        let restricted = candidate.reserve_only.contains(resource);
        if let Some(party) = self.groups.get_mut(&needs) {
            let circling = party.note(candidate.ticket, resource);
            let until = block.wait.ask_again_after().map_or(Time::NEVER, |wait| now + wait);
            let resource = resource.clone();
            party.blocked = Some(Blocked { resource, cost, until, restricted, circling });
        }
        let Some(access) = needs.access_to(resource).filter(|_| !restricted) else {
            return Vec::new();
        };
        let too_late = self.deadlines.iter().take_while(|(end, _)| block.outlasts(*end - now));
        let doomed = too_late.map(|(_, ticket)| *ticket).filter(|ticket| {
            self.waiters.get(ticket).is_some_and(|waiter| {
                waiter.needs.access_to(resource).is_some_and(|theirs| {
                    theirs.lane == access.lane && theirs.headroom >= access.headroom
                }) && cost_of(&waiter.request, resource) >= cost
            })
        });
        doomed.collect::<Vec<_>>().into_iter().filter_map(|ticket| self.remove(ticket)).collect()
    }

    /// Forgets the blocks that `is_stale` picks, by their resource and by all that the blocked
    /// calls need. Returns whether there were any.
    pub fn unblock(&mut self, is_stale: impl Fn(&Resource, &Needs) -> bool) -> bool {
        let cleared = self.groups.iter_mut().filter_map(|(needs, party)| {
            party.blocked.take_if(|blocked| is_stale(&blocked.resource, needs))
        });
        cleared.count() > 0
    }

    /// Removes the calls whose time is up.
    pub fn expire(&mut self, now: Time) -> Vec<T> {
        let mut expired = Vec::new();
        while let Some((deadline, ticket)) = self.deadlines.first().copied()
            && deadline <= now
        {
            expired.extend(self.remove(ticket));
        }
        expired
    }

    /// When a block or a deadline next runs out.
    pub fn wake_at(&self) -> Time {
        let blocks = self.groups.values().filter_map(|party| Some(party.blocked.as_ref()?.until));
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        blocks.chain(deadline).min().unwrap_or(Time::NEVER)
    }

    /// How many wait in the scope with the most waiting, and the call to shed from it.
    pub fn most_crowded(&self) -> Option<(usize, Ticket)> {
        let mut scopes = HashMap::<Vec<&Scope>, (usize, Option<_>)>::new();
        for (needs, party) in &self.groups {
            let gates = needs.iter().filter_map(|(resource, _)| match resource {
                Resource::Pause(scope) => Some(scope),
                Resource::Limit(..) => None,
            });
            let (waiting, tail) = scopes.entry(gates.collect()).or_default();
            *waiting += party.group.live;
            *tail = party.group.tail().max(*tail);
        }
        let (waiting, tail) = scopes.into_values().max()?;
        Some((waiting, tail?.2))
    }

    /// Empties the queue, oldest first.
    pub fn drain(&mut self) -> Vec<T> {
        let mut waiters: Vec<_> = std::mem::take(self).waiters.into_iter().collect();
        waiters.sort_by_key(|(ticket, _)| *ticket);
        waiters.into_iter().map(|(_, waiter)| waiter.payload).collect()
    }
}

impl Party {
    fn held(&self) -> impl Iterator<Item = &Resource> {
        let circling = self.blocked.as_ref().is_some_and(|blocked| blocked.circling);
        let earlier = self.history.iter().filter(move |_| circling).flat_map(|(_, all)| all);
        self.blocked.iter().map(|blocked| &blocked.resource).chain(earlier)
    }

    /// Returns whether the ticket has been blocked on `resource` before, with another between.
    fn note(&mut self, ticket: Ticket, resource: &Resource) -> bool {
        self.history.take_if(|(noted, _)| *noted != ticket);
        let (_, history) = self.history.get_or_insert_with(|| (ticket, SmallVec::new()));
        let circled = |history: &[Resource]| {
            (1..history.len()).any(|at| history[..at].contains(&history[at]))
        };
        let news = !history.contains(resource) || !circled(history);
        if matches!(resource, Resource::Limit(..)) && history.last() != Some(resource) && news {
            history.push(resource.clone());
        }
        circled(history) && matches!(resource, Resource::Limit(..))
    }
}

impl Candidate {
    /// The ask to put to the store.
    pub fn restricted_ask(&self) -> Arc<BudgetRequest> {
        let mut request = self.request.clone();
        for resource in &self.reserve_only {
            for claim in &mut Arc::make_mut(&mut request).claims {
                if matches!(resource, Resource::Limit(name, _) if *name == claim.limit.name) {
                    claim.headroom = Amount::MAX;
                }
            }
        }
        request
    }
}

/// `None` if an earlier call holds something that `needs` cannot do without. Otherwise the limits
/// of which it may take only its own reserve.
fn reserve_only(
    needs: &Needs,
    head: (Rank, Ticket),
    holds: &Holds<'_>,
) -> Option<SmallVec<[Resource; 1]>> {
    let mut reserve_only = SmallVec::new();
    for (resource, access) in needs.iter() {
        // What a call lacks only because it must leave headroom, it does not hold.
        let earlier = holds.get(resource).into_iter().flatten();
        let mut holders =
            earlier.filter(|(rank, held)| *rank < head && access.headroom >= held.headroom);
        if holders
            .clone()
            .any(|(_, held)| access.lane == ReserveId::SHARED || access.lane == held.lane)
        {
            return None;
        }
        if holders.next().is_some() {
            reserve_only.push(resource.clone());
        }
    }
    Some(reserve_only)
}

fn cost_of(request: &BudgetRequest, resource: &Resource) -> Amount {
    let Resource::Limit(name, _) = resource else { return Amount::ZERO };
    let claim = request.claims.iter().find(|claim| claim.limit.name == *name);
    claim.map_or(Amount::ZERO, |claim| claim.cost)
}
