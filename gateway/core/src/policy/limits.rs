//! A limit with its variants: the overrides, and the plans of named accounts.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::Caller;
use super::scopes::Shape;
use crate::model::{Amount, Claim, Label, Limit, Name, Partition, Priority, ReserveId, Scope};

pub(super) struct ScopedLimit {
    pub by: Shape,
    pub declared: Variant,
    /// Each is keyed by the values of some of the names in `by`.
    pub variants: Vec<(Shape, HashMap<Scope, Variant>)>,
}

pub(super) struct Variant {
    pub limit: Arc<Limit>,
    /// The callers that have a reserve.
    pub lanes: HashMap<Name, ReserveId>,
    /// For each priority, lowest first.
    pub headroom: [Amount; 3],
}

impl ScopedLimit {
    pub fn claim(
        &self,
        partition: &Partition,
        caller: &Caller,
        priority: Priority,
        values: &[Label],
        cost: Amount,
    ) -> Claim {
        let variant = self.variant(|shape| shape.scope(values));
        Claim {
            limit: variant.limit.clone(),
            key: partition.budget(&variant.limit.name, self.by.scope(values)),
            listed: self.by.is_listed(values),
            cost,
            reserve_id: variant.lanes.get(&caller.name.text).copied().unwrap_or(ReserveId::SHARED),
            headroom: variant.headroom[priority as usize],
        }
    }

    pub fn for_scope(&self, scope: &Scope) -> &Arc<Limit> {
        let pairs: Vec<_> = scope.pairs().collect();
        let part = |shape: &Shape| {
            let kept = pairs.iter().filter(|(name, _)| shape.0.iter().any(|(own, _)| own == name));
            Scope::new(kept.map(|(name, value)| (*name, value.as_ref())))
        };
        &self.variant(part).limit
    }

    /// The one that names the most of the scope; of equals, the smallest.
    fn variant(&self, part: impl Fn(&Shape) -> Scope) -> &Variant {
        let fitting = self.variants.iter().filter_map(|(shape, variants)| {
            variants.get(&part(shape)).map(|variant| (shape.0.len(), variant))
        });
        let best = fitting.max_by_key(|(names, variant)| (*names, Reverse(variant.limit.capacity)));
        best.map_or(&self.declared, |(_, variant)| variant)
    }
}
