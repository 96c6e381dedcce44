//! How long each limit and pause has blocked waiting calls, from which a call learns what held it.

use std::collections::HashMap;
use std::time::Duration;

use outpace_core::budget::Resource;
use outpace_core::model::{BudgetRequest, Time};

/// Only the first call of a queue is put to the store, so the time is counted for the resource and not
/// for each call. What a call has waited for is the growth of those counts while it was queued.
#[derive(Default)]
pub struct BlockedTimes(HashMap<Resource, Blocked>);

#[derive(Default)]
struct Blocked {
    before: Duration,
    since: Option<Time>,
}

impl BlockedTimes {
    /// The store has answered for `request`, and found it blocked by this or by nothing.
    pub fn note_answer(
        &mut self,
        request: &BudgetRequest,
        blocked_by: Option<Resource>,
        now: Time,
    ) {
        if !self.0.is_empty() {
            for resource in Resource::all_of(request) {
                if let Some(blocked) = self.0.get_mut(&resource) {
                    *blocked = Blocked { before: blocked.total(now), since: None };
                }
            }
        }
        if let Some(resource) = blocked_by {
            self.0.entry(resource).or_default().since = Some(now);
        }
    }

    /// No waiting call needs `resource` any more.
    pub fn forget(&mut self, resource: &Resource) {
        self.0.remove(resource);
    }

    /// The count for each of the request's resources.
    pub fn totals(&self, request: &BudgetRequest, now: Time) -> Box<[Duration]> {
        let total = |it| self.0.get(&it).map(|it| it.total(now)).unwrap_or_default();
        Resource::all_of(request).map(total).collect()
    }

    /// The resource that has blocked calls for longest since [`BlockedTimes::totals`] gave `before`.
    pub fn longest(
        &self,
        request: &BudgetRequest,
        before: &[Duration],
        now: Time,
    ) -> Option<Resource> {
        let grown = Resource::all_of(request).zip(before).filter_map(|(resource, before)| {
            Some((self.0.get(&resource)?.total(now).checked_sub(*before)?, resource))
        });
        let longest = grown.filter(|(span, _)| !span.is_zero()).max_by_key(|(span, _)| *span);
        longest.map(|(_, resource)| resource)
    }
}

impl Blocked {
    fn total(&self, now: Time) -> Duration {
        self.before + self.since.map(|since| now - since).unwrap_or_default()
    }
}
