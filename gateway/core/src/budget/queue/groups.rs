//! Finds the first call that need not wait behind another, without looking at those that must.
//!
//! One participant's calls with the same needs form a group, and only the first call of each group
//! is considered. A group that must wait for a resource is parked, and is not looked at again until
//! that resource is released.
//!
//! That alone would be slow for a limit that 50,000 accounts share: each release would bring back
//! 50,000 groups, for one to go and the rest to be parked again. So when a release brings back many
//! groups, they are put into a pool of their own. From then on, one look at the pool's first call
//! shows whether all of them must wait.
//!
//! A turn looks once at each pool. There are few, because a new pool must start with more groups
//! than there are pools.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::needs::{Access, Needs, WaiterId};
use super::pool::{GroupId, Pool, Turn};
use crate::budget::Resource;
use crate::budget::turns::{Participant, Turns};

/// The pool in which every group starts. Its groups need have nothing in common.
const FIRST_POOL: PoolId = 0;
/// Fewer groups than this cost less to park again and again than a pool costs on every turn.
const MIN_POOL_SIZE: usize = 8;

type PoolId = u64;

#[derive(Default)]
pub struct Groups {
    groups: HashMap<GroupId, Group>,
    group_ids: HashMap<Arc<GroupKey>, GroupId>,
    pools: BTreeMap<PoolId, Pool>,
    /// By [`Pool::common`].
    pool_ids: HashMap<Needs, PoolId>,
    parked: HashMap<Resource, BTreeSet<GroupId>>,
    last_id: u64,
}

/// What the calls of a group have in common.
#[derive(PartialEq, Eq, Hash)]
pub struct GroupKey {
    pub participant: Participant,
    pub needs: Needs,
}

struct Group {
    key: Arc<GroupKey>,
    calls: BTreeSet<WaiterId>,
    /// The pool that lists the group's first call, or that did so before the group was parked.
    pool: PoolId,
    parked_on: Option<Resource>,
}

impl Groups {
    /// Finds or makes the group. Returns it with the copy of the key that its calls share.
    pub fn open(&mut self, key: GroupKey) -> (GroupId, Arc<GroupKey>) {
        if let Some((key, id)) = self.group_ids.get_key_value(&key) {
            return (*id, key.clone());
        }
        self.last_id += 1;
        let (id, key, calls) = (self.last_id, Arc::new(key), BTreeSet::new());
        self.groups
            .insert(id, Group { key: key.clone(), calls, pool: FIRST_POOL, parked_on: None });
        self.group_ids.insert(key.clone(), id);
        (id, key)
    }

    pub fn close_if_empty(&mut self, id: GroupId) {
        if self.newest(id).is_none()
            && let Some(group) = self.groups.remove(&id)
        {
            self.group_ids.remove(&group.key);
        }
    }

    /// How many calls the group has, and the newest of them.
    pub fn newest(&self, id: GroupId) -> Option<(usize, WaiterId)> {
        let calls = &self.groups.get(&id)?.calls;
        Some((calls.len(), *calls.last()?))
    }

    pub fn insert(&mut self, id: GroupId, call: WaiterId, turns: &Turns) {
        self.edit_calls(id, call, turns, |calls| calls.insert(call));
    }

    pub fn remove(&mut self, id: GroupId, call: WaiterId, turns: &Turns) {
        self.edit_calls(id, call, turns, |calls| calls.remove(&call));
    }

    /// The first call for which `must_wait` is false of everything that it needs. Once that is
    /// true of a resource, it is taken to stay true until [`Groups::release`].
    pub fn first(
        &mut self,
        turns: &Turns,
        must_wait: impl Fn(&Resource, Access, Turn) -> bool,
    ) -> Option<Turn> {
        let (mut best, mut from) = (None, FIRST_POOL);
        while let Some((&pool_id, pool)) = self.pools.range_mut(from..).next() {
            from = pool_id + 1;
            let Some((turn, id)) = pool.head(turns) else {
                self.pool_ids.remove(&pool.common);
                self.pools.remove(&pool_id);
                continue;
            };
            let awaited = |needs: &Needs| {
                let mut needs = needs.0.iter();
                Some(needs.find(|(resource, access)| must_wait(resource, *access, turn))?.0.clone())
            };
            if best.is_some_and(|best| best < turn) || awaited(&pool.common).is_some() {
                continue;
            }
            match awaited(&self.groups.get(&id)?.key.needs) {
                None => best = Some(turn),
                Some(resource) => {
                    self.set_aside(id, resource, turns);
                    from = pool_id;
                }
            }
        }
        best
    }

    /// Brings back the groups that are parked on `resource`.
    pub fn release(&mut self, resource: &Resource, turns: &Turns) {
        let Some(parked) = self.parked.remove(resource) else { return };
        let mut by_common = HashMap::<_, Vec<_>>::new();
        for id in parked {
            if let Some(common) = self.common_with(id, resource) {
                by_common.entry(common).or_default().push(id);
            }
        }
        for (common, ids) in by_common {
            if ids.len() >= MIN_POOL_SIZE + self.pools.len() && !self.pool_ids.contains_key(&common)
            {
                self.last_id += 1;
                self.pool_ids.insert(common.clone(), self.last_id);
                self.pools.insert(self.last_id, Pool::new(common.clone()));
            }
            let pool = self.pool_ids.get(&common).copied();
            ids.into_iter().for_each(|id| self.list(id, pool, turns));
        }
    }

    /// See [`Pool::turns_restored`].
    pub fn turns_restored(&mut self, turns: &Turns) {
        self.pools.values_mut().for_each(|pool| pool.turns_restored(turns));
    }

    /// `change` adds or removes `call`. A group whose first call changes is considered afresh.
    fn edit_calls(
        &mut self,
        id: GroupId,
        call: WaiterId,
        turns: &Turns,
        change: impl FnOnce(&mut BTreeSet<WaiterId>) -> bool,
    ) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if group.calls.first().is_some_and(|first| *first < call) {
            change(&mut group.calls);
            return;
        }
        self.unlist(id);
        if let Some(group) = self.groups.get_mut(&id) {
            change(&mut group.calls);
        }
        self.list(id, None, turns);
    }

    /// Moves a group that must wait for `resource` to a pool that waits for it, or else parks it.
    fn set_aside(&mut self, id: GroupId, resource: Resource, turns: &Turns) {
        let common = self.common_with(id, &resource);
        self.unlist(id);
        if let Some(pool) = common.and_then(|common| self.pool_ids.get(&common).copied()) {
            self.list(id, Some(pool), turns);
        } else if let Some(group) = self.groups.get_mut(&id) {
            group.parked_on = Some(resource.clone());
            self.parked.entry(resource).or_default().insert(id);
        }
    }

    /// What the group's pool has in common, with the group's need of `resource` added.
    fn common_with(&self, id: GroupId, resource: &Resource) -> Option<Needs> {
        let group = self.groups.get(&id)?;
        let common = self.pools.get(&group.pool).map_or(&[][..], |pool| &pool.common.0);
        let needs = group.key.needs.0.iter();
        let kept = needs.filter(|need| need.0 == *resource || common.contains(need));
        Some(Needs(kept.cloned().collect()))
    }

    /// Lists the group's first call in `pool`, or else in the pool that last listed the group.
    fn list(&mut self, id: GroupId, pool: Option<PoolId>, turns: &Turns) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let pool = pool.unwrap_or(group.pool);
        group.pool = if self.pools.contains_key(&pool) { pool } else { FIRST_POOL };
        group.parked_on = None;
        if let Some(first) = group.calls.first() {
            let pool = self.pools.entry(group.pool).or_default();
            pool.insert(&group.key.participant, (*first, id), turns);
        }
    }

    /// Takes the group out of its pool, or out of those that are parked.
    fn unlist(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Some(resource) = group.parked_on.take() {
            let Some(parked) = self.parked.get_mut(&resource) else { return };
            parked.remove(&id);
            if parked.is_empty() {
                self.parked.remove(&resource);
            }
        } else if let Some((pool, first)) = self.pools.get_mut(&group.pool).zip(group.calls.first())
        {
            pool.remove(&group.key.participant, (*first, id));
        }
    }
}
