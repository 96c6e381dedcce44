//! Checks a provider's routes, and works out the rules for each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::cache;
use super::common::{each, each_named};
use super::cost::{Costs, costs};
use super::scopes::ScopeBuilder;
use crate::model::Name;
use crate::model::{Amount, CacheRule, JsonPath, Unit};
use crate::policy::cost::{Cost, Quantity, Term};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::limits::ScopedLimit;
use crate::policy::locations::Locations;
use crate::policy::prices::USD;
use crate::policy::provider::{Matcher, RouteRules};
use crate::policy::raw;
use crate::policy::routes::{RoutePattern, RouteTree};
use crate::policy::scopes::{Dimension, ScopeNames};
use crate::policy::{Provider, Route};

pub fn patterns(raw: &raw::Route) -> Checked<Vec<RoutePattern>> {
    ensure(!raw.patterns.is_empty(), "a route needs `match`")?;
    let parse = |raw::Text(text): &raw::Text| {
        RoutePattern::parse(text).map_err(|why| Mistake::new(format!("`{text}`: {why}")))
    };
    each(&raw.patterns, parse).at("match")
}

/// `patterns` and `route_rules` have one item for each of the provider's routes, in order.
pub fn matchers(
    raw: &raw::Provider,
    patterns: Vec<Vec<RoutePattern>>,
    route_rules: Vec<Arc<RouteRules>>,
) -> Checked<(RouteTree, Vec<Matcher>)> {
    let mut tree = RouteTree::default();
    let mut matchers: Vec<Matcher> = Vec::new();
    for (((name, route), patterns), rules) in raw.routes.iter().zip(patterns).zip(route_rules) {
        for (raw::Text(text), pattern) in route.patterns.iter().zip(patterns) {
            tree.insert(&pattern, matchers.len()).map_err(|other| {
                let other = matchers.get(other).map_or(name.as_str(), |other| &other.route.name);
                let cause = format!(
                    "`{text}` ties with a pattern of the route `{other}`, so some calls would fit \
                     both; make one more exact"
                );
                Mistake::new(cause).at("match").at(name)
            })?;
            let route = Arc::new(Route { name: name.into(), template: text.to_string() });
            matchers.push(Matcher { pattern, route, rules: rules.clone() });
        }
    }
    Ok((tree, matchers))
}

/// The same patterns in small letters. Of two that then tie, the first is kept.
pub fn caseless(matchers: &[Matcher]) -> RouteTree {
    let mut tree = RouteTree::default();
    for (index, matcher) in matchers.iter().enumerate() {
        if let Ok(pattern) = RoutePattern::parse(&matcher.route.template.to_ascii_lowercase()) {
            let _ = tree.insert(&pattern, index);
        }
    }
    tree
}

/// Warns of a route that was probably written as if it began where `base_url` ends.
pub fn outside_base_url(provider: &Provider) -> impl Iterator<Item = Mistake> {
    let root = provider.base_url.as_ref().map_or("", |base| &base.path);
    let routes = provider.patterns.chunk_by(|one, next| one.route.name == next.route.name);
    let outside = routes.filter(|all| !all.iter().any(|one| one.pattern.reaches_below(root)));
    outside.filter_map(<[Matcher]>::first).map(|matcher| {
        let cause = "no call through `base_url` can match: a pattern has the provider's whole \
             path, so begin it with the path of `base_url`";
        Mistake::new(cause).at(&matcher.route.name).at("routes")
    })
}

/// Warns of a capture that is written as in a web framework, such as `/:id`.
pub fn misspelt_captures(provider: &Provider) -> impl Iterator<Item = Mistake> {
    let routes = provider.patterns.iter().map(|matcher| &matcher.route);
    let is_framework_style = |template: &str| template.contains("/:") || template.contains("/<");
    let cause = "`:id` and `<id>` match only that very text; write a capture as `{id}`";
    let suspects = routes.filter(move |route| is_framework_style(&route.template));
    suspects.map(move |route| Mistake::new(cause).at(&route.name).at("routes"))
}

/// Returns the rules for each of the provider's routes in order, and those for calls of no route.
/// `always` are the scopes that every call has, whatever its limits. `plan` is where it names its plan.
pub fn route_rules<'a>(
    limits: &[ScopedLimit],
    always: impl Iterator<Item = &'a ScopeNames>,
    plan: Option<&Locations>,
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<(Vec<Arc<RouteRules>>, Arc<RouteRules>)> {
    let raw = scopes.raw;
    let defaults = costs(&raw.cost, limits, scopes)?;
    let own = each_named(&raw.routes, |_, route| costs(&route.cost, limits, scopes));
    let own = own.at("routes")?;
    let common = RouteDefaults {
        limits,
        has_prices: raw.prices.is_some(),
        dimensions: &scopes.dimensions,
        plan,
        always: always.flat_map(ScopeNames::dimensions).collect(),
        cache: cache::of_provider(raw, &scopes.dimensions).at("cache")?,
        defaults,
        one: Arc::new(Cost::Fixed(Amount::ONE)),
        least: Arc::new(Cost::Fixed(Amount::LEAST)),
    };
    // Routes that claim alike share one list of claims. With a list each, the policy's memory would
    // grow as routes times limits.
    let mut named_by: HashMap<&str, Vec<usize>> = HashMap::new();
    for (index, limit) in limits.iter().enumerate() {
        limit.routes.names.iter().for_each(|route| named_by.entry(route).or_default().push(index));
    }
    let (mut routed, mut known) = (Vec::new(), HashMap::new());
    for ((name, route), costs) in raw.routes.iter().zip(&own) {
        let idempotent = route.idempotent.as_ref().map(|flag| flag.0);
        let cache = cache::of_route(common.cache.clone(), route, common.dimensions);
        let cache = cache.at("cache").at(name).at("routes")?;
        let make = || common.rules_for(name, costs);
        let rules = match fixed_amounts(costs) {
            Some(amounts) => {
                known.entry((named_by.get(name.as_str()), amounts)).or_insert_with(make).clone()
            }
            None => make(),
        };
        routed.push(Arc::new(RouteRules { cache, idempotent, ..rules }));
    }
    Ok((routed, Arc::new(common.rules_for("", &Costs::new()))))
}

/// By unit. `None` unless every cost is a fixed amount.
fn fixed_amounts(costs: &Costs) -> Option<BTreeMap<&str, i64>> {
    let amounts = costs.iter().map(|(unit, cost)| match **cost {
        Cost::Fixed(amount) => Some((unit.as_str(), amount.micros())),
        Cost::Metered { .. } => None,
    });
    amounts.collect()
}

/// What all of a provider's routes have in common.
struct RouteDefaults<'a> {
    limits: &'a [ScopedLimit],
    has_prices: bool,
    dimensions: &'a [Dimension],
    always: Vec<usize>,
    plan: Option<&'a Locations>,
    cache: Option<CacheRule>,
    defaults: Costs,
    /// The cost in a unit that has no price, and the same for seconds.
    one: Arc<Cost>,
    least: Arc<Cost>,
}

impl RouteDefaults<'_> {
    fn rules_for(&self, route: &str, own: &Costs) -> RouteRules {
        let mut claimed = Vec::new();
        for (index, limit) in self.limits.iter().enumerate() {
            if limit.routes.names.contains(route) == limit.routes.only {
                claimed.extend(self.cost(limit, own).map(|cost| (index, cost)));
            }
        }

        // What a provider's limiter charges is not what a call has used.
        let is_used = |unit: &Name| *unit != Unit::Seconds.name() && Unit::used_for(unit).is_none();
        let is_counted = |unit: &Name| {
            claimed.iter().any(|(index, _)| self.limits[*index].declared.limit.unit.name() == unit)
        };
        let priced =
            own.iter().chain(self.defaults.iter().filter(|(unit, _)| !own.contains_key(*unit)));
        let recorded = priced.filter(|(unit, cost)| {
            is_used(unit)
                && !matches!(***cost, Cost::Fixed(Amount::ZERO))
                && (*unit == USD || is_counted(unit))
        });
        let recorded: Arc<[_]> =
            recorded.map(|(unit, cost)| (unit.clone(), cost.clone())).collect();
        let costs =
            || claimed.iter().map(|(_, cost)| cost).chain(recorded.iter().map(|(_, cost)| cost));
        let estimates = || costs().flat_map(|cost| cost.terms().0).flat_map(Term::with_parts);
        let settlements = || costs().flat_map(|cost| cost.terms().1);

        let mut needs = vec![false; self.dimensions.len()];
        let counted = claimed.iter().flat_map(|(index, _)| self.limits[*index].dimensions());
        let weighed = estimates().chain(settlements()).filter_map(|term| term.weights.as_ref());
        for index in
            counted.chain(weighed.map(|it| it.dimension)).chain(self.always.iter().copied())
        {
            needs[index] = true;
        }
        let needed = self.dimensions.iter().zip(&needs).filter(|(_, needed)| **needed);
        let values = needed
            .filter_map(|(needed, _)| needed.locations())
            .chain(self.plan)
            .flat_map(Locations::json_paths);
        let shown =
            self.dimensions.iter().filter_map(Dimension::declared).filter(|it| it.is_shown());
        RouteRules {
            optional_fields: distinct(shown.flat_map(|it| it.locations.json_paths())),
            recorded: recorded.clone(),
            uses_prices: self.has_prices && !own.contains_key(USD),
            body_fields: distinct(values.chain(estimates().flat_map(Term::json_paths))),
            needs_body_size: estimates().any(|term| matches!(term.quantity, Quantity::RequestSize)),
            cost_fields: distinct(settlements().flat_map(Term::json_paths)),
            cache: self.cache.clone(),
            idempotent: None,
            claimed: claimed.into(),
            needs,
        }
    }

    /// A call's cost under `limit`. It is `None` for a free call, which claims nothing from the
    /// limit.
    fn cost(&self, limit: &ScopedLimit, own: &Costs) -> Option<Arc<Cost>> {
        let unit = &limit.declared.limit.unit;
        let priced = own.get(unit.name()).or(self.defaults.get(unit.name()));

        match (unit, priced.map(|cost| &**cost)) {
            (Unit::Seconds, None | Some(Cost::Fixed(Amount::ZERO))) => Some(self.least.clone()),
            // A call's bill may still give it a cost.
            (_, None | Some(Cost::Fixed(Amount::ZERO)))
                if self.has_prices && unit.name() == USD && !own.contains_key(USD) =>
            {
                Some(Arc::new(Cost::Fixed(Amount::ZERO)))
            }
            (Unit::Named(_), None) if limit.is_shared || limit.declared.limit.is_money_cap => None,
            (_, None) => Some(self.one.clone()),
            (_, Some(Cost::Fixed(Amount::ZERO))) => None,
            (_, Some(_)) => priced.cloned(),
        }
    }
}

fn distinct<'a>(paths: impl Iterator<Item = &'a JsonPath>) -> Vec<JsonPath> {
    let mut seen = HashSet::new();
    paths.filter(|path| seen.insert(*path)).cloned().collect()
}
