//! Summarises a provider's limits for `outpace check`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Provider;
use super::provider::RouteRules;
use crate::model::{Limit, Name, Scope};

pub struct LimitSummary {
    pub limit: Arc<Limit>,
    pub by: Vec<Name>,
    /// Whether the limit counts calls that match no route. If it does, `routes` are the routes that
    /// it leaves out. If not, they are the only ones that it counts.
    pub counts_unrouted: bool,
    pub routes: BTreeSet<Name>,
    /// The values that a call must have, by scope name.
    pub only: BTreeMap<Name, Vec<Name>>,
    /// Overrides and accounts' plans, in order of scope.
    pub variants: Vec<(Scope, Arc<Limit>)>,
}

impl Provider {
    /// The routes whose calls are counted otherwise than those of no route.
    pub fn routes_counted_apart(&self) -> BTreeSet<&Name> {
        let mut scopes = self.scoped_limits.iter().flat_map(|limit| &limit.by.0);
        let is_by_route = scopes.any(|(name, _)| name == "route");
        let claims = |rules: &RouteRules| {
            Vec::from_iter(rules.claimed.iter().map(|(limit, cost)| (*limit, Arc::as_ptr(cost))))
        };
        let apart = self
            .patterns
            .iter()
            .filter(|it| is_by_route || claims(&it.rules) != claims(&self.unrouted));
        apart.map(|matcher| &matcher.route.name).collect()
    }

    pub fn limit_summaries(&self) -> impl Iterator<Item = LimitSummary> {
        self.own_limits().iter().enumerate().map(|(index, scoped)| {
            let counts = |calls: &RouteRules| {
                calls.claimed.binary_search_by_key(&index, |claim| claim.0).is_ok()
            };
            let counts_unrouted =
                if self.is_shared() { !scoped.routes.only } else { counts(&self.unrouted) };
            let routes =
                self.patterns.iter().filter(|route| counts(&route.rules) != counts_unrouted);
            let shared_routes = scoped.routes.names.iter().filter(|_| self.is_shared());
            let variants = scoped.variants.iter().flat_map(|(_, variants)| variants);
            let mut variants: Vec<_> =
                variants.map(|(scope, variant)| (scope.clone(), variant.limit.clone())).collect();
            variants.extend(scoped.wildcards.iter().map(|(selector, variant)| {
                (
                    Scope::new(selector.iter().map(|((name, _), wanted)| (&**name, &*wanted.text))),
                    variant.limit.clone(),
                )
            }));
            variants.sort_by(|one, other| one.0.cmp(&other.0));
            LimitSummary {
                limit: scoped.declared.limit.clone(),
                by: scoped.by.to_vec(),
                counts_unrouted,
                only: scoped
                    .only
                    .iter()
                    .map(|(at, values)| {
                        (
                            self.dimensions[*at].name.clone(),
                            values.iter().map(|it| it.text.clone()).collect(),
                        )
                    })
                    .collect(),
                routes: routes
                    .map(|matcher| matcher.route.name.clone())
                    .chain(shared_routes.cloned())
                    .collect(),
                variants,
            }
        })
    }
}
