//! A limit with its variants: the overrides, and the plans of named accounts.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Caller;
use super::scopes::{ScopeNames, Wanted};
use crate::model::{
    Amount, BudgetKey, Claim, Label, Limit, Name, Partition, Priority, ReserveId, Scope,
};

/// The scopes that an override applies to: names, each with its dimension's index and a value.
pub(super) type Selector = Vec<((Name, usize), Wanted)>;

#[derive(Clone)]
pub(super) struct ScopedLimit {
    /// It is a top-level limit, which several providers share.
    pub is_shared: bool,
    /// The routes that it applies to.
    pub routes: RouteFilter,
    /// The name that its budgets are stored under.
    pub stored_name: Name,
    /// What that would be if it had never been renamed.
    pub own_name: Name,
    /// The name that the policy says it had before.
    pub was: Option<Name>,
    pub by: ScopeNames,
    /// A call claims from the limit only if it has one of these values for each of these dimensions.
    pub only: Vec<(usize, Vec<Wanted>)>,
    pub declared: Variant,
    /// Grouped by which of the names in `by` they select on, and then by the values of those names.
    pub variants: Vec<(ScopeNames, HashMap<Scope, Variant>)>,
    /// The overrides that have a wildcard.
    pub wildcards: Vec<(Selector, Variant)>,
    /// By name, if requests can name a plan.
    pub plans: HashMap<Name, Variant>,
}

#[derive(Clone)]
pub(super) struct RouteFilter {
    pub names: HashSet<Name>,
    /// The limit applies to `names` alone. Otherwise it applies to every route but them.
    pub only: bool,
}

#[derive(Clone)]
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
        self.only
            .iter()
            .all(|(index, wanted)| wanted.iter().any(|it| it.fits(&values[*index].text)))
    }

    /// `scope` is the call's scope under this limit, as it is stored.
    pub fn claim(
        &self,
        (partition, scope): (&Partition, Scope),
        (caller, priority): (&Caller, Priority),
        (values, plan): (&[Label], Option<&str>),
        cost: Amount,
    ) -> Claim {
        let variant = self.variant(|(_, index)| Some(&values[*index].text), plan);
        let reserve_id = variant.reserve_ids.get(&caller.name.text);
        Claim {
            limit: variant.limit.clone(),
            key: BudgetKey {
                partition: if self.is_shared { Partition::SHARED } else { partition.clone() },
                limit: self.stored_name.clone(),
                scope,
            },
            listed: self.by.is_listed(values),
            cost,
            reserve_id: reserve_id.copied().unwrap_or(ReserveId::SHARED),
            headroom: variant.headroom[priority as usize],
        }
    }

    pub fn for_scope(&self, scope: &Scope, plan: Option<&str>) -> &Arc<Limit> {
        let pairs: Vec<_> = scope.pairs().collect();
        let value = |(name, _): &(Name, usize)| {
            pairs.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
        };
        &self.variant(value, plan).limit
    }

    /// The variant that matches the most names of the scope; of those, the one with the fewest wildcards;
    /// and of those, the one with the least capacity. A requested `plan` matches one name, unless the
    /// policy gives this very account a variant.
    fn variant<'v>(
        &self,
        value: impl Fn(&(Name, usize)) -> Option<&'v str>,
        plan: Option<&str>,
    ) -> &Variant {
        let part = |names: &ScopeNames| {
            Scope::new(names.0.iter().filter_map(|name| Some((name.0.as_str(), value(name)?))))
        };
        let exact = self
            .variants
            .iter()
            .filter_map(|(names, variants)| Some((names, variants.get(&part(names))?)));
        let has_own = || exact.clone().any(|(names, _)| names.dimensions().eq([0]));
        let planned = plan.and_then(|plan| self.plans.get(plan)).filter(|_| !has_own());
        let fitting = self.wildcards.iter().filter(|(selector, _)| {
            selector.iter().all(|(name, wanted)| value(name).is_some_and(|it| wanted.fits(it)))
        });
        let all = exact
            .map(|(names, variant)| (names.0.len(), usize::MAX, variant))
            .chain(planned.map(|variant| (1, usize::MAX, variant)))
            .chain(fitting.map(|(selector, variant)| {
                (selector.len(), selector.iter().map(|(_, it)| it.rank()).sum(), variant)
            }));
        let best = all
            .max_by_key(|(names, rank, variant)| (*names, *rank, Reverse(variant.limit.capacity)));
        best.map_or(&self.declared, |(.., variant)| variant)
    }

    /// The limit as it is declared, and all its variants.
    pub fn every_variant(&self) -> impl Iterator<Item = &Variant> {
        let exact = self.variants.iter().flat_map(|(_, variants)| variants.values());
        exact
            .chain(self.wildcards.iter().map(|(_, it)| it))
            .chain(self.plans.values())
            .chain([&self.declared])
    }

    pub fn every_variant_mut(&mut self) -> impl Iterator<Item = &mut Variant> {
        let exact = self.variants.iter_mut().flat_map(|(_, variants)| variants.values_mut());
        exact
            .chain(self.wildcards.iter_mut().map(|(_, it)| it))
            .chain(self.plans.values_mut())
            .chain([&mut self.declared])
    }
}
