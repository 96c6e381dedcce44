//! A limit with its variants: the overrides, and the plans of named accounts.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::Caller;
use super::scopes::ScopeNames;
use crate::model::{Amount, Claim, Label, Limit, Name, Partition, Priority, ReserveId, Scope};

pub(super) struct ScopedLimit {
    /// The name that its budgets are stored under.
    pub stored_name: Name,
    /// The name that the policy says it had before.
    pub was: Option<Name>,
    pub by: ScopeNames,
    /// A call claims from the limit only if it has one of these values for each of these dimensions.
    pub only: Vec<(usize, Vec<Name>)>,
    pub declared: Variant,
    /// Grouped by which of the names in `by` they select on, and then by the values of those names.
    pub variants: Vec<(ScopeNames, HashMap<Scope, Variant>)>,
    /// By name, if requests can name a plan.
    pub plans: HashMap<Name, Variant>,
}

pub(super) struct Variant {
    pub limit: Arc<Limit>,
    /// The callers that have a reserve.
    pub reserve_ids: HashMap<Name, ReserveId>,
    /// How much of the shared part a call must leave, for each priority from low to high.
    pub headroom: [Amount; 3],
}

impl ScopedLimit {
    /// The dimensions whose values it needs.
    pub fn dimensions(&self) -> impl Iterator<Item = usize> {
        self.by.dimensions().chain(self.only.iter().map(|(index, _)| *index))
    }

    pub fn applies_to(&self, values: &[Label]) -> bool {
        self.only.iter().all(|(index, wanted)| wanted.contains(&values[*index].text))
    }

    /// `scope` is the call's scope under this limit, as it is stored.
    pub fn claim(
        &self,
        (partition, scope): (&Partition, Scope),
        (caller, priority): (&Caller, Priority),
        (values, plan): (&[Label], Option<&str>),
        cost: Amount,
    ) -> Claim {
        let variant = self.variant(|names| names.scope(values), plan);
        let reserve_id = variant.reserve_ids.get(&caller.name.text);
        Claim {
            limit: variant.limit.clone(),
            key: partition.budget(&self.stored_name, scope),
            listed: self.by.is_listed(values),
            cost,
            reserve_id: reserve_id.copied().unwrap_or(ReserveId::SHARED),
            headroom: variant.headroom[priority as usize],
        }
    }

    pub fn for_scope(&self, scope: &Scope, plan: Option<&str>) -> &Arc<Limit> {
        let pairs: Vec<_> = scope.pairs().collect();
        let part = |wanted: &ScopeNames| {
            let kept = pairs.iter().filter(|(name, _)| wanted.0.iter().any(|(own, _)| own == name));
            Scope::new(kept.map(|(name, value)| (*name, value.as_ref())))
        };
        &self.variant(part, plan).limit
    }

    /// The variant that matches the most names of the scope, and of those the one with the least
    /// capacity. `part` gives the scope cut down to some of its names. A requested `plan` matches one
    /// name, unless the policy gives this very account a variant.
    fn variant(&self, part: impl Fn(&ScopeNames) -> Scope, plan: Option<&str>) -> &Variant {
        let matching = self
            .variants
            .iter()
            .filter_map(|(names, variants)| Some((names, variants.get(&part(names))?)));
        let has_own = || matching.clone().any(|(names, _)| names.dimensions().eq([0]));
        let planned = plan.and_then(|plan| self.plans.get(plan)).filter(|_| !has_own());
        let all = matching
            .map(|(names, variant)| (names.0.len(), variant))
            .chain(planned.map(|it| (1, it)));
        let best = all.max_by_key(|(count, variant)| (*count, Reverse(variant.limit.capacity)));
        best.map_or(&self.declared, |(_, variant)| variant)
    }
}
