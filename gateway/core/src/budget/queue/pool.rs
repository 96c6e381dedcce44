//! The first calls of some groups, in the order in which they take turns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::needs::{Needs, WaiterId};
use crate::budget::turns::{Participant, Rank, Turns};
use crate::model::Priority;

pub type GroupId = u64;

/// Where a call stands among all that wait. The lowest goes first.
pub type Turn = (Rank, WaiterId);

#[derive(Default)]
pub struct Pool {
    /// What every group in the pool needs. If the first must wait for one of these, so must all.
    pub common: Needs,
    /// By priority.
    rotations: [Rotation; 3],
}

/// A pool's calls of one priority.
#[derive(Default)]
struct Rotation {
    /// The participants, by the position that each had when it was last checked. A turn taken in
    /// any pool moves a participant back, so [`Rotation::head`] corrects the first ones as it goes.
    order: BTreeMap<u64, Participant>,
    calls: HashMap<Participant, ParticipantCalls>,
}

struct ParticipantCalls {
    /// The position under which the participant is listed in [`Rotation::order`].
    position: u64,
    firsts: BTreeSet<(WaiterId, GroupId)>,
}

impl Pool {
    pub fn new(common: Needs) -> Pool {
        Pool { common, ..Pool::default() }
    }

    pub fn insert(&mut self, participant: &Participant, first: (WaiterId, GroupId), turns: &Turns) {
        let Rotation { order, calls } = &mut self.rotations[participant.priority as usize];
        let own = calls.entry(participant.clone()).or_insert_with(|| {
            let position = turns.position(participant);
            order.insert(position, participant.clone());
            ParticipantCalls { position, firsts: BTreeSet::new() }
        });
        own.firsts.insert(first);
    }

    pub fn remove(&mut self, participant: &Participant, first: (WaiterId, GroupId)) {
        let Rotation { order, calls } = &mut self.rotations[participant.priority as usize];
        let Some(own) = calls.get_mut(participant) else { return };
        own.firsts.remove(&first);
        if own.firsts.is_empty() {
            order.remove(&own.position);
            calls.remove(participant);
        }
    }

    /// The call whose turn it is in this pool, and its group.
    pub fn head(&mut self, turns: &Turns) -> Option<(Turn, GroupId)> {
        let rotations = Priority::ALL.into_iter().zip(&mut self.rotations);
        rotations.filter_map(|(priority, rotation)| rotation.head(priority, turns)).min()
    }

    /// Must follow [`Turns::restore`], which is the only thing that moves a participant forward.
    pub fn turns_restored(&mut self, turns: &Turns) {
        for Rotation { order, calls } in &mut self.rotations {
            for participant in order.split_off(&(turns.last_position() + 1)).into_values() {
                let Some(own) = calls.get_mut(&participant) else { continue };
                own.position = turns.position(&participant);
                order.insert(own.position, participant);
            }
        }
    }
}

impl Rotation {
    fn head(&mut self, priority: Priority, turns: &Turns) -> Option<(Turn, GroupId)> {
        loop {
            let (listed_at, participant) = self.order.first_key_value()?;
            let position = turns.position(participant);
            let own = self.calls.get_mut(participant)?;
            if *listed_at == position {
                let (id, group) = *own.firsts.first()?;
                return Some(((turns.rank(priority, position), id), group));
            }
            own.position = position;
            let (_, participant) = self.order.pop_first()?;
            self.order.insert(position, participant);
        }
    }
}
