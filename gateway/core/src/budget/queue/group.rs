use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use super::Ticket;
use crate::budget::Resource;
use crate::budget::turns::{Participant, Rank, Turns};
use crate::model::{Amount, BudgetRequest, Priority, ReserveId, Timing};

/// The limits and gates that a call needs, and its rights to them. Calls with equal needs differ
/// only in cost, so when one is blocked the rest need not be tried.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Needs(SmallVec<[(Resource, Access); 4]>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    pub lane: ReserveId,
    pub headroom: Amount,
}

/// The waiting calls that have the same needs.
#[derive(Default)]
pub struct Group {
    /// By priority.
    rounds: [Round; 3],
    pub len: usize,
    /// Those that are not deferred.
    pub live: usize,
}

#[derive(Default)]
struct Round {
    /// Callers by their place when last looked at; [`Group::head`] brings that up to date.
    order: BTreeSet<(u64, Participant)>,
    lines: HashMap<Participant, Line>,
}

struct Line {
    place: u64,
    tickets: BTreeSet<Ticket>,
}

impl Needs {
    pub fn of(request: &BudgetRequest) -> Needs {
        let limits = request.claims.iter().filter(|claim| claim.limit.enforce).map(|claim| {
            (Resource::limit(claim), Access { lane: claim.reserve_id, headroom: claim.headroom })
        });
        let gates = request
            .pause_scopes
            .iter()
            .map(|gate| (Resource::Pause(gate.clone()), Access::default()));
        Needs(limits.chain(gates).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Resource, Access)> {
        self.0.iter()
    }

    pub fn access_to(&self, resource: &Resource) -> Option<Access> {
        self.iter().find(|(needed, _)| needed == resource).map(|(_, access)| *access)
    }
}

impl Group {
    pub fn insert(&mut self, request: &BudgetRequest, ticket: Ticket, turns: &Turns) {
        let Round { order, lines } = &mut self.rounds[request.priority as usize];
        let line = lines.entry(Participant::of(request)).or_insert_with(|| {
            let place = turns.place(request.priority, &Participant::of(request));
            order.insert((place, Participant::of(request)));
            Line { place, tickets: BTreeSet::new() }
        });
        line.tickets.insert(ticket);
        self.len += 1;
        self.live += usize::from(!request.is_deferred());
    }

    pub fn remove(&mut self, request: &BudgetRequest, ticket: Ticket) {
        let Round { order, lines } = &mut self.rounds[request.priority as usize];
        let Some(line) = lines.get_mut(&Participant::of(request)) else { return };
        let was_here = line.tickets.remove(&ticket);
        self.len -= usize::from(was_here);
        self.live -= usize::from(was_here && !request.is_deferred());
        if line.tickets.is_empty() {
            order.remove(&(line.place, Participant::of(request)));
            lines.remove(&Participant::of(request));
        }
    }

    /// The call whose turn it is in this group.
    pub fn head(&mut self, turns: &Turns) -> Option<(Rank, Ticket)> {
        let rounds = Priority::ALL.into_iter().zip(&mut self.rounds);
        rounds.filter_map(|(priority, round)| round.head(priority, turns)).min()
    }

    /// The call to shed: of the lowest priority, the newest of the caller with the most waiting.
    /// Sorts the best one to shed last.
    pub fn tail(&self) -> Option<(std::cmp::Reverse<Priority>, usize, Ticket)> {
        Priority::ALL.into_iter().zip(&self.rounds).find_map(|(priority, round)| {
            let live = round.lines.iter().filter(|(caller, _)| caller.timing == Timing::Live);
            let tails = live.filter_map(|(_, line)| {
                Some((std::cmp::Reverse(priority), line.tickets.len(), *line.tickets.last()?))
            });
            tails.max()
        })
    }
}

impl Round {
    fn head(&mut self, priority: Priority, turns: &Turns) -> Option<(Rank, Ticket)> {
        loop {
            let (noted, caller) = self.order.first()?;
            let place = turns.place(priority, caller);
            let line = self.lines.get_mut(caller)?;
            if *noted == place {
                return Some((turns.rank(priority, place), *line.tickets.first()?));
            }
            line.place = place;
            let (_, caller) = self.order.pop_first()?;
            self.order.insert((place, caller));
        }
    }
}
