//! Which call to refuse when the queue is full.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use super::needs::WaiterId;
use crate::model::{BudgetRequest, Priority, Scope};

/// A group's priority, its number of calls and its newest call. The greatest is refused first.
type ToShed = (Reverse<Priority>, usize, WaiterId);

/// A crowd is the live calls that have the same throttle scopes: in most policies, one account's.
#[derive(Default)]
pub struct Crowds {
    by_scopes: HashMap<SmallVec<[Scope; 4]>, Crowd>,
    by_size: BTreeSet<(usize, ToShed)>,
}

#[derive(Default)]
struct Crowd {
    calls: usize,
    groups: BTreeSet<ToShed>,
}

impl Crowds {
    /// `request` has joined or left its group. `before` and `after` are the group's number of
    /// calls and its newest call, if it has any.
    pub fn update(
        &mut self,
        request: &BudgetRequest,
        [before, after]: [Option<(usize, WaiterId)>; 2],
    ) {
        if request.is_deferred() {
            return;
        }
        let crowd = self.by_scopes.entry(request.throttle_scopes().into()).or_default();
        if let Some(listed) = crowd.listing() {
            self.by_size.remove(&listed);
        }
        if let Some((calls, newest)) = before {
            crowd.calls -= calls;
            crowd.groups.remove(&(Reverse(request.priority), calls, newest));
        }
        if let Some((calls, newest)) = after {
            crowd.calls += calls;
            crowd.groups.insert((Reverse(request.priority), calls, newest));
        }
        match crowd.listing() {
            Some(listing) => drop(self.by_size.insert(listing)),
            None => drop(self.by_scopes.remove(request.throttle_scopes())),
        }
    }

    /// The size of the largest crowd, and the call of it to refuse: within its lowest priority, the
    /// newest call of the caller that has the most waiting.
    pub fn largest(&self) -> Option<(usize, WaiterId)> {
        self.by_size.last().map(|(calls, (_, _, id))| (*calls, *id))
    }
}

impl Crowd {
    fn listing(&self) -> Option<(usize, ToShed)> {
        Some((self.calls, *self.groups.last()?))
    }
}
