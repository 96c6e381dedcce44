//! Warns of keys that load but can have no effect.

use std::fmt::Display;
use std::sync::Arc;

use http::Method;

use super::credential::holds_credential;
use crate::model::{Amount, Name};
use crate::policy::Provider;
use crate::policy::error::{At, Mistake};
use crate::policy::provider::Matcher;
use crate::policy::raw::{self, Either, Flag};
use crate::policy::usage::Tokens;

/// Collects warnings, each with the path of its key.
#[derive(Default)]
struct Unused(Vec<Mistake>);

impl Unused {
    fn when(&mut self, is_unused: bool, path: &[&str], why: &str) {
        self.warn(is_unused, path, format_args!("this has no effect: {why}"));
    }

    fn warn(&mut self, applies: bool, path: &[&str], cause: impl Display) {
        let warning = || Mistake { needs_own_key: true, ..Mistake::new(cause.to_string()) };
        self.0
            .extend(applies.then(|| path.iter().rfold(warning(), |warning, key| warning.at(key))));
    }
}

pub fn in_provider(raw: &raw::Provider, provider: &Provider) -> Vec<Mistake> {
    let mut unused = Unused::default();
    unused.when(
        raw.retry.budget.is_some() && provider.retry.attempts == 1 && raw.retry.attempts.is_none(),
        &["retry", "budget"],
        "without `attempts`, no call is retried",
    );
    let has_limits = !provider.scoped_limits.is_empty();
    unused.when(
        provider.x_ratelimit && !has_limits,
        &["x_ratelimit_headers"],
        "the provider has no limits",
    );
    unused.when(
        provider.credentials.is_none(),
        &["send_credential"],
        "the provider has no `credential`",
    );
    let is_requested = provider.requested_plans.is_some();
    for name in raw.plans.keys() {
        let is_named =
            raw.accounts.values().any(|it| it.plan.as_ref().is_some_and(|plan| plan.0 == name));
        unused.when(
            !is_requested && !is_named,
            &["plans", name],
            "no account has this plan, and `account` has no `plan`",
        );
    }
    for (name, account) in &raw.accounts {
        let is_shut_out = account.callers.iter().any(|caller| !serves(provider, &caller.0));
        unused.when(is_shut_out, &["accounts", name, "callers"], SHUT_OUT);
    }
    let routes_costs =
        raw.routes.iter().map(|(name, route)| (vec!["routes", name.as_str()], &route.cost));
    for (path, costs) in routes_costs.chain([(Vec::new(), &raw.cost)]) {
        for (unit, cost) in costs {
            let is_lost =
                matches!(cost, Either::Short(it) if it.0 > 0.0 && it.amount() == Amount::ZERO);
            unused.when(
                is_lost,
                &[&path[..], &["cost", unit]].concat(),
                "a cost is counted to six decimal places",
            );
        }
    }
    overrides(&mut unused, raw, provider);
    values(&mut unused, raw, provider);
    limits(&mut unused, raw, provider);
    routes(&mut unused, raw, provider);
    unused.0
}

/// `top` and `shared` are the top-level limits, as they are written and as they are checked.
pub fn elsewhere(
    raw: &raw::Policy,
    (top, shared): (&raw::Provider, &Provider),
    providers: &[Arc<Provider>],
) -> Vec<Mistake> {
    let mut unused = Unused::default();
    overrides(&mut unused, top, shared);
    for (name, caller) in &raw.callers {
        for provider in providers
            .iter()
            .filter(|it| caller.allow.as_ref().is_some_and(|all| all.contains_key(&*it.name)))
        {
            unused.when(
                !serves(provider, name),
                &["callers", name, "allow", &provider.name],
                SHUT_OUT,
            );
        }
    }
    unused.0
}

const SHUT_OUT: &str = "the provider's `callers` leave that caller out";

fn serves(provider: &Provider, caller: &str) -> bool {
    provider.callers.as_ref().is_none_or(|callers| callers.contains(caller))
}

fn values(unused: &mut Unused, raw: &raw::Provider, provider: &Provider) {
    let rules = || provider.patterns.iter().map(|it| &it.rules).chain([&provider.unrouted]);
    for (index, dimension) in provider.dimensions.iter().enumerate() {
        let Some(declared) =
            dimension.declared().filter(|_| raw.values.contains_key(&*dimension.name))
        else {
            continue;
        };
        let is_allowed_by =
            provider.allowed.values().any(|it| it.values.iter().any(|(own, _)| *own == index));
        let is_used = declared.is_shown() || is_allowed_by || rules().any(|it| it.needs[index]);
        unused.when(
            !is_used,
            &["values", &dimension.name],
            "no limit, pause, weight or `allow` uses it, and it is not shown",
        );
        let has_wildcard = dimension.listed.iter().any(|it| it.contains('*'));
        let is_secret = !declared.show && declared.locations.list.iter().any(holds_credential);
        let why = "a wildcard cannot match a value that is known only by its hash; use `aliases`";
        unused.when(has_wildcard && is_secret, &["values", &dimension.name], why);
    }
}

fn limits(unused: &mut Unused, raw: &raw::Provider, provider: &Provider) {
    let rules = || provider.patterns.iter().map(|it| &it.rules).chain([&provider.unrouted]);
    let claimed: std::collections::HashSet<_> =
        rules().flat_map(|it| it.claimed.iter().map(|(index, _)| *index)).collect();
    for (index, ((name, written), limit)) in
        raw.limits.iter().zip(provider.own_limits()).enumerate()
    {
        unused.when(
            !claimed.contains(&index),
            &["limits", name],
            "every call that it applies to costs 0",
        );
        for caller in written.reserve.iter().flat_map(raw::Named::keys) {
            unused.when(!serves(provider, caller), &["limits", name, "reserve", caller], SHUT_OUT);
        }
        let unit = limit.declared.limit.unit.name();
        let is_priced = raw
            .routes
            .values()
            .map(|it| &it.cost)
            .chain([&raw.cost])
            .any(|it| it.contains_key(unit));
        let is_of_usage =
            provider.usage.is_some() && Tokens::default().by_unit().iter().any(|it| it.0 == unit);
        unused.when(
            is_of_usage && !is_priced,
            &["limits", name, "unit"],
            "only reports count tokens by this name, so each call costs 1",
        );
        if let Some(observe) = &written.observe {
            unused.when(
                observe.format.is_some() && observe.reset.is_none(),
                &["limits", name, "observe", "format"],
                "there is no `reset`",
            );
        }
    }
}

fn routes(unused: &mut Unused, raw: &raw::Provider, provider: &Provider) {
    let has_both = |cache: &Option<Either<Flag, raw::Cache>>| matches!(cache, Some(Either::Long(it)) if it.ttl.is_some() && Flag::or(&it.revalidate, false));
    let asks_anyway = "with `revalidate`, the provider is asked every time";
    unused.when(has_both(&raw.cache), &["cache", "ttl"], asks_anyway);
    for matchers in provider.patterns.chunk_by(|one, next| one.route.name == next.route.name) {
        let (name, rules) = (matchers[0].route.name.as_str(), &matchers[0].rules);
        let route = &raw.routes[name];
        unused.when(has_both(&route.cache), &["routes", name, "cache", "ttl"], asks_anyway);
        let is_on = matches!(route.cache, Some(Either::Long(_) | Either::Short(Flag(true))));
        let takes = |method| matchers.iter().any(|it| it.pattern.takes(&method));
        let posts = rules.cache.as_ref().filter(|rule| rule.posts);
        let reads =
            takes(Method::GET) || takes(Method::HEAD) || (posts.is_some() && takes(Method::POST));
        let why = match takes(Method::POST) && rules.idempotent != Some(false) {
            true => "a POST is cached only with `methods: [POST]`",
            false => "only a GET or a HEAD that is safe to repeat is cached",
        };
        unused.when(
            is_on && (!reads || rules.idempotent == Some(false)),
            &["routes", name, "cache"],
            why,
        );
        if let Some(rule) = posts {
            let path = ["routes", name, "cache", "methods"];
            unused.when(reads && !takes(Method::POST), &path, "the route matches no POST");
            unused.when(
                rule.revalidate,
                &path,
                "with `revalidate`, every POST goes to the provider",
            );
            let is_graphql = |it: &Matcher| it.route.template.to_lowercase().contains("graphql");
            let shared = "a GraphQL path also takes mutations, and a second equal mutation would not be sent";
            unused.warn(matchers.iter().any(is_graphql), &path, shared);
        }
        for unit in route.cost.keys().map(|unit| Name::from(unit.to_lowercase())) {
            let mut counting =
                provider.scoped_limits.iter().filter(|it| it.declared.limit.unit.name() == unit);
            let is_counted = counting.any(|it| it.routes.names.contains(name) == it.routes.only);
            let is_free = matches!(route.cost.get(&*unit), Some(Either::Short(raw::Number(0.0))));
            unused.when(
                !is_counted && !is_free && unit != "usd",
                &["routes", name, "cost", &unit],
                "no limit in this unit applies to the route",
            );
        }
    }
}

fn overrides(unused: &mut Unused, raw: &raw::Provider, provider: &Provider) {
    for (name, limit) in raw.limits.keys().zip(&provider.scoped_limits) {
        let is_left_out = |(scope_name, value): (&str, std::borrow::Cow<'_, str>)| {
            let only =
                limit.only.iter().find(|(own, _)| provider.dimensions[*own].name == scope_name);
            only.is_some_and(|(_, wanted)| !wanted.iter().any(|it| it.fits(&value)))
                || (scope_name == "caller" && !serves(provider, &value))
        };
        let scopes = limit.variants.iter().flat_map(|(_, variants)| variants.keys());
        for scope in scopes.filter(|scope| scope.pairs().any(is_left_out)) {
            unused.when(
                true,
                &["limits", name, "overrides"],
                &format!("no call that the limit applies to has {scope}"),
            );
        }

        for ((_, index), wanted) in limit.wildcards.iter().flat_map(|(selector, _)| selector) {
            let alias =
                provider.dimensions[*index].declared().and_then(|it| it.alias_of(&wanted.text));
            if let Some(alias) = alias.filter(|alias| !wanted.fits(alias)) {
                unused.when(
                    true,
                    &["limits", name, "overrides"],
                    &format!("`{}` goes by its alias, {alias}", wanted.text),
                );
            }
        }
    }
}
