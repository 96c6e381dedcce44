use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use super::Ticket;
use crate::budget::Resource;
use crate::budget::turns::{Rank, Turns};
use crate::model::{Amount, Ask, Lane, Name, Priority};

/// The limits and gates that a call needs, and its rights to them. Calls with equal needs differ
/// only in cost, so when one is blocked the rest need not be tried.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Needs(SmallVec<[(Resource, Access); 4]>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    pub lane: Lane,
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
    order: BTreeSet<(u64, Name)>,
    lines: HashMap<Name, Line>,
}

struct Line {
    place: u64,
    tickets: BTreeSet<Ticket>,
}

impl Needs {
    pub fn of(ask: &Ask) -> Needs {
        let limits = ask.claims.iter().filter(|claim| claim.limit.enforce).map(|claim| {
            (Resource::limit(claim), Access { lane: claim.lane, headroom: claim.headroom })
        });
        let gates = ask.gates.iter().map(|gate| (Resource::Gate(gate.clone()), Access::default()));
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
    pub fn insert(&mut self, ask: &Ask, ticket: Ticket, turns: &Turns) {
        let Round { order, lines } = &mut self.rounds[ask.priority as usize];
        let line = lines.entry(ask.caller.clone()).or_insert_with(|| {
            let place = turns.place(ask.priority, &ask.caller);
            order.insert((place, ask.caller.clone()));
            Line { place, tickets: BTreeSet::new() }
        });
        line.tickets.insert(ticket);
        self.len += 1;
        self.live += usize::from(!ask.is_deferred());
    }

    pub fn remove(&mut self, ask: &Ask, ticket: Ticket) {
        let Round { order, lines } = &mut self.rounds[ask.priority as usize];
        let Some(line) = lines.get_mut(&ask.caller) else { return };
        let was_here = line.tickets.remove(&ticket);
        self.len -= usize::from(was_here);
        self.live -= usize::from(was_here && !ask.is_deferred());
        if line.tickets.is_empty() {
            order.remove(&(line.place, ask.caller.clone()));
            lines.remove(&ask.caller);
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
            let live = round.lines.iter().filter(|(caller, _)| !Ask::stands_for_backlog(caller));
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
