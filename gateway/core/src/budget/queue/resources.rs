//! For each resource, the calls that need it and the blocked calls that others must stay behind.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::Portion;
use super::groups::GroupKey;
use super::needs::{Access, Needs, Passing, WaiterId};
use super::pool::Turn;
use crate::budget::Resource;
use crate::budget::turns::Turns;
use crate::model::Time;

#[derive(Default)]
pub struct Resources {
    demands: HashMap<Resource, Demand>,
    blocks: HashMap<WaiterId, Blocked>,
    /// The blocks by [`Blocked::until`].
    rechecks: BTreeSet<(Time, WaiterId)>,
}

/// The calls that need one resource.
#[derive(Default)]
struct Demand {
    deadlines: BTreeSet<(Time, WaiterId)>,
    /// The blocked calls that wait for this resource. There is at most one for each access, since
    /// any other with that access stays behind it.
    awaited_by: SmallVec<[(Access, WaiterId); 1]>,
    /// For a pause, the calls that need it and are blocked on anything at all.
    blocked: BTreeSet<WaiterId>,
    portions: SmallVec<[Portion; 1]>,
}

/// Why a call could not go, while that is still believed.
pub struct Blocked {
    pub group: Arc<GroupKey>,
    /// The resources on which later calls stay behind this one. The first is what blocked it.
    pub awaited: SmallVec<[Resource; 1]>,
    /// When to ask the store again.
    pub until: Time,
    /// Only the call's reserve was tried, since an earlier call was waiting for the shared part.
    /// The block therefore ends when such a call's does.
    pub reserve_only: bool,
}

impl Resources {
    pub fn join(&mut self, needs: &Needs, deadline: Time, id: WaiterId) {
        for (resource, _) in &needs.0 {
            self.demands.entry(resource.clone()).or_default().deadlines.insert((deadline, id));
        }
    }

    /// The call's block must have been ended first.
    pub fn leave(&mut self, needs: &Needs, deadline: Time, id: WaiterId) {
        for (resource, _) in &needs.0 {
            let Some(demand) = self.demands.get_mut(resource) else { continue };
            demand.deadlines.remove(&(deadline, id));
            if demand.deadlines.is_empty() {
                self.demands.remove(resource);
            }
        }
    }

    /// The calls that need `resource`, soonest deadline first.
    pub fn deadlines(&self, resource: &Resource) -> impl Iterator<Item = (Time, WaiterId)> {
        self.demands.get(resource).into_iter().flat_map(|demand| &demand.deadlines).copied()
    }

    /// The blocked calls that wait for `resource`, with their access to it.
    pub fn awaiting(
        &self,
        resource: &Resource,
    ) -> impl Iterator<Item = (WaiterId, Access, &Blocked)> {
        let calls = self.demands.get(resource).into_iter().flat_map(|demand| &demand.awaited_by);
        calls.filter_map(|(access, id)| Some((*id, *access, self.blocks.get(id)?)))
    }

    /// The blocked calls that need `pause`, oldest first.
    pub fn blocked_under(&self, pause: &Resource) -> impl Iterator<Item = WaiterId> {
        self.demands.get(pause).into_iter().flat_map(|demand| &demand.blocked).copied()
    }

    pub fn blocks(&self) -> impl Iterator<Item = (WaiterId, &Blocked)> {
        self.blocks.iter().map(|(id, blocked)| (*id, blocked))
    }

    pub fn next_recheck(&self) -> Option<(Time, WaiterId)> {
        self.rechecks.first().copied()
    }

    /// Whether the call at `turn` may pass the earlier calls that wait for `resource`. A blocked
    /// call may not pass itself. A full [`Portion`] counts as an earlier call that is blocked.
    pub fn passing(
        &self,
        resource: &Resource,
        access: Access,
        turn: Turn,
        turns: &Turns,
    ) -> Passing {
        let Some(demand) = self.demands.get(resource) else { return Passing::Allowed };
        let blocked = demand.awaited_by.iter().filter(|(theirs, id)| {
            self.blocks.get(id).is_some_and(|blocked| {
                let is_ahead = (turns.rank_of(&blocked.group.participant), *id) <= turn;
                is_ahead && (!blocked.reserve_only || *theirs == access)
            })
        });
        let full = demand.portions.iter().filter(|portion| portion.is_full());
        let earlier = blocked.map(|(theirs, _)| *theirs).chain(full.map(|portion| portion.access));
        earlier.map(|theirs| access.passing(theirs)).max().unwrap_or_default()
    }

    pub fn portion(&mut self, resource: &Resource, access: Access) -> Option<&mut Portion> {
        let portions = &mut self.demands.get_mut(resource)?.portions;
        if !portions.iter().any(|portion| portion.access == access) {
            portions.push(Portion::new(access));
        }
        portions.iter_mut().find(|portion| portion.access == access)
    }

    pub fn start_block(&mut self, id: WaiterId, blocked: Blocked) {
        for (resource, access) in &blocked.group.needs.0 {
            let Some(demand) = self.demands.get_mut(resource) else { continue };
            if blocked.awaited.contains(resource) {
                demand.awaited_by.push((*access, id));
            }
            if let Resource::Pause(_) = resource {
                demand.blocked.insert(id);
            }
        }
        self.rechecks.insert((blocked.until, id));
        self.blocks.insert(id, blocked);
    }

    pub fn end_block(&mut self, id: WaiterId) -> Option<Blocked> {
        let blocked = self.blocks.remove(&id)?;
        self.rechecks.remove(&(blocked.until, id));
        for (resource, _) in &blocked.group.needs.0 {
            let Some(demand) = self.demands.get_mut(resource) else { continue };
            demand.awaited_by.retain(|(_, other)| *other != id);
            demand.blocked.remove(&id);
        }
        Some(blocked)
    }
}
