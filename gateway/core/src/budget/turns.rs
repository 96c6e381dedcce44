//! Whose turn is next among waiting calls.
//!
//! The priorities high, normal and low share turns 16:4:1. Within one priority, callers take turns
//! in rotation. If caller A has queued a1, a2 and a3, and caller B then queues b1, the order is a1,
//! b1, a2, a3.

use std::collections::HashMap;

use crate::model::{BudgetRequest, Name, Priority, Timing};

/// Priorities are ordered by stride scheduling. Each has a virtual time, and the one with the
/// earliest goes next. A turn adds the priority's [`stride`] to its virtual time.
#[derive(Default)]
pub struct Turns {
    /// By priority.
    virtual_times: [u64; 3],
    /// The virtual time of the last turn. A priority that has been idle starts from here, so it
    /// cannot save up turns.
    virtual_now: u64,
    participants: HashMap<Participant, Membership>,
    last_position: u64,
    /// How often a position has been looked up, which every look at a group does.
    #[cfg(test)]
    pub lookups: std::cell::Cell<u64>,
}

/// What [`Turns::restore`] needs to undo some turns.
pub struct SavedTurns {
    virtual_times: [u64; 3],
    virtual_now: u64,
    last_position: u64,
    /// Who took each turn, and from which position.
    positions: Vec<(Participant, u64)>,
}

/// Who takes turns: one caller's live calls of one priority, or its deferred calls of one priority.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Participant {
    caller: Name,
    timing: Timing,
    pub priority: Priority,
}

struct Membership {
    /// See [`Turns::position`].
    position: u64,
    /// How many of the participant's calls are in the queue.
    waiting: usize,
}

/// The lowest rank goes first. At equal virtual times, that is the higher priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    virtual_time: u64,
    stride: u64,
    position: u64,
}

impl Participant {
    /// About how many turns this one gets while one of `priority` gets one.
    pub fn turns_for_each_of(&self, priority: Priority) -> f64 {
        stride(priority) as f64 / stride(self.priority) as f64
    }
    pub fn of(request: &BudgetRequest) -> Participant {
        let (timing, priority) = (request.timing, request.priority);
        Participant { caller: request.caller.clone(), timing, priority }
    }
}

impl Turns {
    /// Counts one more waiting call. A participant that had none starts at the back.
    pub fn join(&mut self, participant: Participant) {
        self.last_position += 1;
        let newcomer = Membership { position: self.last_position, waiting: 0 };
        self.participants.entry(participant).or_insert(newcomer).waiting += 1;
    }

    pub fn leave(&mut self, participant: &Participant) {
        let Some(membership) = self.participants.get_mut(participant) else { return };
        membership.waiting -= 1;
        if membership.waiting == 0 {
            self.participants.remove(participant);
        }
    }

    /// Advances the virtual time of the participant's priority, and moves it to the back.
    pub fn take_turn(&mut self, participant: &Participant) {
        let priority = participant.priority;
        self.virtual_now = self.virtual_time(priority);
        self.virtual_times[priority as usize] = self.virtual_now + stride(priority);
        self.last_position += 1;
        if let Some(membership) = self.participants.get_mut(participant) {
            membership.position = self.last_position;
        }
    }

    /// Until [`Turns::restore`], no participant may join or leave.
    pub fn save(&self) -> SavedTurns {
        let Turns { virtual_times, virtual_now, last_position, .. } = *self;
        SavedTurns { virtual_times, virtual_now, last_position, positions: Vec::new() }
    }

    /// As [`Turns::take_turn`], for a turn that is to be undone.
    pub fn take_turn_for_now(&mut self, participant: &Participant, saved: &mut SavedTurns) {
        saved.positions.push((participant.clone(), self.position(participant)));
        self.take_turn(participant);
    }

    pub fn restore(&mut self, saved: SavedTurns) {
        (self.virtual_times, self.virtual_now) = (saved.virtual_times, saved.virtual_now);
        self.last_position = saved.last_position;
        for (participant, position) in saved.positions.into_iter().rev() {
            self.participants.entry(participant).and_modify(|it| it.position = position);
        }
    }

    /// No participant's position is greater.
    pub fn last_position(&self) -> u64 {
        self.last_position
    }

    pub fn rank_of(&self, participant: &Participant) -> Rank {
        self.rank(participant.priority, self.position(participant))
    }

    /// Orders the participants of one priority: the lowest goes first. No two have the same
    /// position, and only [`Turns::restore`] lowers one.
    pub fn position(&self, participant: &Participant) -> u64 {
        #[cfg(test)]
        self.lookups.set(self.lookups.get() + 1);
        self.participants.get(participant).map_or(u64::MAX, |membership| membership.position)
    }

    pub fn rank(&self, priority: Priority, position: u64) -> Rank {
        Rank { virtual_time: self.virtual_time(priority), stride: stride(priority), position }
    }

    fn virtual_time(&self, priority: Priority) -> u64 {
        self.virtual_times[priority as usize].max(self.virtual_now)
    }
}

/// The inverse of a priority's share of turns.
fn stride(priority: Priority) -> u64 {
    match priority {
        Priority::High => 1,
        Priority::Normal => 4,
        Priority::Low => 16,
    }
}
