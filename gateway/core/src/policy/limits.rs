//! A limit with its variants: the overrides, and the plans of named accounts.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::Caller;
use super::scopes::ScopeNames;
use crate::model::{Amount, Claim, Label, Limit, Name, Partition, Priority, ReserveId, Scope};

pub(super) struct ScopedLimit {
    pub by: ScopeNames,
    /// A call claims from the limit only if it has one of these values for each of these dimensions.
    pub only: Vec<(usize, Vec<Name>)>,
    pub declared: Variant,
    /// Grouped by which of the names in `by` they select on, and then by the values of those names.
    pub variants: Vec<(ScopeNames, HashMap<Scope, Variant>)>,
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
    pub fn claim(
        &self,
        partition: &Partition,
        caller: &Caller,
        priority: Priority,
        values: &[Label],
        cost: Amount,
    ) -> Claim {
        let variant = self.variant(|names| names.scope(values));
        let reserve_id = variant.reserve_ids.get(&caller.name.text);
        Claim {
            limit: variant.limit.clone(),
            key: partition.budget(&variant.limit.name, self.by.scope(values)),
            listed: self.by.is_listed(values),
            cost,
            reserve_id: reserve_id.copied().unwrap_or(ReserveId::SHARED),
            headroom: variant.headroom[priority as usize],
        }
    }

    pub fn for_scope(&self, scope: &Scope) -> &Arc<Limit> {
        let pairs: Vec<_> = scope.pairs().collect();
        let part = |wanted: &ScopeNames| {
            let kept = pairs.iter().filter(|(name, _)| wanted.0.iter().any(|(own, _)| own == name));
            Scope::new(kept.map(|(name, value)| (*name, value.as_ref())))
        };
        &self.variant(part).limit
    }

    /// The variant that matches the most names of the scope, and of those the one with the least
    /// capacity. `part` gives the scope cut down to some of its names.
    fn variant(&self, part: impl Fn(&ScopeNames) -> Scope) -> &Variant {
        let matching = self.variants.iter().filter_map(|(names, variants)| {
            variants.get(&part(names)).map(|variant| (names.0.len(), variant))
        });
        let best =
            matching.max_by_key(|(count, variant)| (*count, Reverse(variant.limit.capacity)));
        best.map_or(&self.declared, |(_, variant)| variant)
    }
}
