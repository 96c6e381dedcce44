//! What a waiting call needs, and whether it may pass an earlier call that needs the same.

use smallvec::SmallVec;

use crate::budget::Resource;
use crate::model::{Amount, BudgetRequest, ReserveId, Time};

/// Identifies a waiting call. Ids sort in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId {
    pub arrived: Time,
    /// Tells apart calls that arrived at the same time.
    pub serial: u64,
}

/// The enforced limits and the pause scopes that a call needs, with its access to each. Calls with
/// equal needs differ only in cost, so when the first is blocked the rest need not be tried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs(pub SmallVec<[(Resource, Access); 4]>);

/// Which parts of a limit a call may spend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access {
    /// The caller's reserve, which it may spend besides the shared part.
    pub reserve_id: ReserveId,
    /// How much of the shared part the call must leave to others.
    pub headroom: Amount,
}

/// Whether a call may go while an earlier call waits for the same resource. With several earlier
/// calls, the greatest applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Passing {
    #[default]
    Allowed,
    /// It may spend only its own reserve, which the earlier call could not spend anyway.
    InReserve,
    Forbidden,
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

impl Access {
    /// Mirrored by `lua/in_order.lua` in the Redis store.
    pub fn passing(self, earlier: Access) -> Passing {
        // An earlier call that must leave more headroom does not hold this one up. If a low
        // priority call must leave 12 units and 12 are left, a normal call may take them.
        if self.headroom < earlier.headroom {
            Passing::Allowed
        } else if [ReserveId::SHARED, earlier.reserve_id].contains(&self.reserve_id) {
            Passing::Forbidden
        } else {
            Passing::InReserve
        }
    }
}

pub fn cost_of(request: &BudgetRequest, resource: &Resource) -> Amount {
    let Resource::Limit(limit, _) = resource else { return Amount::ZERO };
    let claim = request.claims.iter().find(|claim| claim.key.limit == *limit);
    claim.map_or(Amount::ZERO, |claim| claim.cost)
}
