use std::collections::HashMap;

use crate::model::{BudgetRequest, Name, Priority, Timing};

/// Whose turn is next: priorities share 16:4:1, and within one the callers go round.
#[derive(Default)]
pub struct Turns {
    /// Stride scheduling: each turn moves its priority on by the inverse of its share.
    passes: [u64; 3],
    /// The pass of the last turn. A priority that has been idle starts from here, with no credit.
    current_pass: u64,
    callers: HashMap<(Priority, Participant), Place>,
    next_place: u64,
}

/// Who takes turns: a caller's live calls, or its deferred calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Participant {
    pub caller: Name,
    pub timing: Timing,
}

struct Place {
    place: u64,
    waiting: usize,
}

/// Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pass: u64,
    stride: u64,
    place: u64,
}

impl Participant {
    pub fn of(request: &BudgetRequest) -> Participant {
        Participant { caller: request.caller.clone(), timing: request.timing }
    }
}

impl Turns {
    pub fn join(&mut self, priority: Priority, caller: &Participant) {
        let place = self.back_of_the_round();
        let newcomer = Place { place, waiting: 0 };
        self.callers.entry((priority, caller.clone())).or_insert(newcomer).waiting += 1;
    }

    pub fn leave(&mut self, priority: Priority, caller: &Participant) {
        let key = (priority, caller.clone());
        if let Some(place) = self.callers.get_mut(&key) {
            place.waiting -= 1;
            if place.waiting == 0 {
                self.callers.remove(&key);
            }
        }
    }

    pub fn take_turn(&mut self, priority: Priority, caller: &Participant) {
        self.current_pass = self.pass(priority);
        self.passes[priority as usize] = self.current_pass + stride(priority);
        let back = self.back_of_the_round();
        if let Some(place) = self.callers.get_mut(&(priority, caller.clone())) {
            place.place = back;
        }
    }

    /// The caller's place in its priority's round. It only ever grows.
    pub fn place(&self, priority: Priority, caller: &Participant) -> u64 {
        self.callers.get(&(priority, caller.clone())).map_or(u64::MAX, |caller| caller.place)
    }

    pub fn rank(&self, priority: Priority, place: u64) -> Rank {
        Rank { pass: self.pass(priority), stride: stride(priority), place }
    }

    fn pass(&self, priority: Priority) -> u64 {
        self.passes[priority as usize].max(self.current_pass)
    }

    fn back_of_the_round(&mut self) -> u64 {
        self.next_place += 1;
        self.next_place
    }
}

fn stride(priority: Priority) -> u64 {
    match priority {
        Priority::High => 1,
        Priority::Normal => 4,
        Priority::Low => 16,
    }
}
