//! Calls that are put to the store together, so that they share a round trip.
//!
//! A batch has the calls in the order in which they would go if the store admitted each one. The
//! store decides them in that order. Once it has blocked one, it skips the later calls that would
//! have stayed behind that one in the queue.

use std::sync::Arc;

use smallvec::SmallVec;

use super::needs::{Access, Needs, Passing, WaiterId};
use crate::budget::{Availability, Resource};
use crate::model::{Amount, BudgetRequest, Time};

/// How many calls that need one resource a batch may have, until the store has decided some.
const FIRST_PORTION: usize = 8;

/// The limits on which an earlier call waits for the shared part, so that a call may spend only its
/// own reserve.
pub type ReserveOnly = SmallVec<[Resource; 1]>;

/// A call to put to the store.
pub struct Candidate {
    pub id: WaiterId,
    pub request: Arc<BudgetRequest>,
    pub deadline: Time,
    pub(super) reserve_only: ReserveOnly,
}

/// What has blocked the earlier calls of a batch. Mirrored by `lua/in_order.lua` in the Redis store.
#[derive(Default)]
pub struct BatchBlocks(Vec<(Resource, Access)>);

/// How much of a batch the calls with one access to one resource may fill.
///
/// It follows what the store admits. Otherwise the calls of an account that is at its own limit
/// could fill every batch, only to be skipped, and its caller would lose those turns.
pub struct Portion {
    pub access: Access,
    most: usize,
    /// In the batch that is being made.
    planned: usize,
    /// In the last batch.
    admitted: usize,
}

impl Candidate {
    /// The request to put to the store.
    pub fn store_request(&self) -> Arc<BudgetRequest> {
        confine(&self.request, &self.reserve_only)
    }
}

impl BatchBlocks {
    /// The request to decide in place of `request`, or `None` if the call is to be skipped.
    pub fn request_for(&self, request: &Arc<BudgetRequest>) -> Option<Arc<BudgetRequest>> {
        Some(confine(request, &self.reserve_only(request)?))
    }

    /// `request` is the one in the batch, and not the one from [`BatchBlocks::request_for`].
    pub fn add(&mut self, request: &BudgetRequest, availability: &Availability) {
        let limits =
            availability.violated(request).map(|(at, _)| Resource::limit(&request.claims[at]));
        let pauses = availability.pauses.iter().map(|(at, _)| request.pause_scopes[*at].clone());
        let needs = Needs::of(request);
        for resource in limits.chain(pauses.map(Resource::Pause)) {
            self.0.extend(needs.access_to(&resource).map(|access| (resource, access)));
        }
    }

    /// `None` if the call is to be skipped.
    pub(super) fn reserve_only(&self, request: &BudgetRequest) -> Option<ReserveOnly> {
        let mut reserve_only = ReserveOnly::new();
        if self.0.is_empty() {
            return Some(reserve_only);
        }
        let needs = Needs::of(request);
        for (resource, earlier) in &self.0 {
            match needs.access_to(resource).map(|access| access.passing(*earlier)) {
                Some(Passing::Forbidden) => return None,
                Some(Passing::InReserve) => reserve_only.push(resource.clone()),
                Some(Passing::Allowed) | None => {}
            }
        }
        Some(reserve_only)
    }
}

impl Portion {
    pub fn new(access: Access) -> Portion {
        Portion { access, most: FIRST_PORTION, planned: 0, admitted: 0 }
    }

    /// Counts one more call in the batch that is being made. After the `last`, none may follow.
    pub fn plan(&mut self, last: bool) {
        self.planned = if last { self.most } else { self.planned + 1 };
    }

    pub fn is_full(&self) -> bool {
        self.planned >= self.most
    }

    pub fn finish_planning(&mut self) {
        (self.planned, self.admitted) = (0, 0);
    }

    pub fn note_admitted(&mut self) {
        self.admitted += 1;
        self.most = self.most.max(2 * self.admitted);
    }

    /// It shrinks slowly, because the units of a rate come back in bursts.
    pub fn note_blocked(&mut self) {
        self.most = (self.most * 3 / 4).max(self.admitted * 3 / 2 + 2);
    }
}

/// Raises the headroom on the `reserve_only` limits, so that the store gives the call none of their
/// shared part.
fn confine(request: &Arc<BudgetRequest>, reserve_only: &[Resource]) -> Arc<BudgetRequest> {
    let mut request = request.clone();
    for resource in reserve_only {
        for claim in &mut Arc::make_mut(&mut request).claims {
            if matches!(resource, Resource::Limit(limit, _) if *limit == claim.key.limit) {
                claim.headroom = Amount::MAX;
            }
        }
    }
    request
}
