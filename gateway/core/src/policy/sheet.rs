//! A provider's limits, laid out for people.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Provider;
use super::provider::Treatment;
use crate::model::{Limit, Name, Scope};

pub struct SheetEntry {
    pub limit: Arc<Limit>,
    pub by: Vec<Name>,
    /// Whether it counts calls of no route. If so `routes` are the exceptions, else all it counts.
    pub general: bool,
    pub routes: BTreeSet<Name>,
    /// Overrides and accounts' plans, in order of scope.
    pub variants: Vec<(Scope, Arc<Limit>)>,
}

impl Provider {
    pub fn sheet(&self) -> impl Iterator<Item = SheetEntry> {
        self.scoped_limits.iter().enumerate().map(|(index, scoped)| {
            let counts = |calls: &Treatment| calls.charges.iter().any(|(at, _)| *at == index);
            let general = counts(&self.unrouted);
            let routes = self.patterns.iter().filter(|one| counts(&one.treatment) != general);
            let variants = scoped.variants.iter().flat_map(|(_, variants)| variants);
            let mut variants: Vec<_> =
                variants.map(|(scope, variant)| (scope.clone(), variant.limit.clone())).collect();
            variants.sort_by(|one, other| one.0.cmp(&other.0));
            SheetEntry {
                limit: scoped.declared.limit.clone(),
                by: scoped.by.names(),
                general,
                routes: routes.map(|matcher| matcher.route.name.clone()).collect(),
                variants,
            }
        })
    }
}
