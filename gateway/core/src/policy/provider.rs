//! One API, as the policy describes it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use super::accounts::AccountNames;
use super::allow::Allowed;
use super::cost::Cost;
use super::credentials::Credentials;
use super::hosts::HostPattern;
use super::limits::ScopedLimit;
use super::path::Paths;
use super::plans::RequestedPlans;
use super::prices::{Prices, USD};
use super::refusals::{self, RefusalAdditions, RefusalRule};
use super::routes::{RoutePattern, RouteTree};
use super::scopes::{Dimension, ScopeNames};
use super::usage::{Bill, UsageRules};
use super::{BodySummary, Caller};
use crate::breaker::BreakerRule;
use crate::model::{
    Amount, CacheRule, JsonPath, Limit, Mode, Name, Origin, Partition, Refusal, Scope, Throttling,
    Time,
};

pub struct Provider {
    pub name: Name,
    /// The partition under which its spend and pauses are stored.
    pub partition: Partition,
    pub mode: Mode,
    /// `None` if callers send their own.
    pub credentials: Option<Credentials>,
    pub base_url: Option<BaseUrl>,
    pub docs: Docs,
    /// The accounts that are known before any call, in order.
    pub named_accounts: Vec<Name>,
    /// Every limit as declared, before overrides, in order of name.
    pub limits: Vec<Arc<Limit>>,
    /// The sorted names of each scope that a pause can have: the whole provider, the account,
    /// `throttle.pause` and every rule's `pause`. A `BudgetRequest` lists its throttle scopes in this
    /// order, and may have more after them.
    pub pause_scopes: Vec<Vec<Name>>,
    pub max_wait: Duration,
    pub max_queue: usize,
    pub max_scopes: usize,
    pub connect_timeout: Duration,
    pub idle_timeout: Duration,
    pub margin: Duration,
    /// Take steady latency off the time for which a unit stays counted.
    pub latency_credit: bool,
    pub retry: Retry,
    pub throttling: Throttling,
    pub breaker: Option<BreakerRule>,
    pub deferral: Deferral,
    /// Also send `X-RateLimit-*` copies of our fields.
    pub x_ratelimit: bool,
    pub request_id_headers: Vec<http::HeaderName>,
    pub strips_tracing: bool,
    /// The name that the policy says it had before.
    pub(super) was: Option<Name>,
    pub(super) usage: Option<Arc<UsageRules>>,
    pub(super) prices: Option<Prices>,
    pub(super) account_names: AccountNames,
    pub(super) requested_plans: Option<RequestedPlans>,
    pub(super) hosts: Vec<HostPattern>,
    /// The callers that the provider applies to, or `None` for all.
    pub(super) callers: Option<BTreeSet<Name>>,
    /// By caller, for those whose `allow` names this provider.
    pub(super) allowed: HashMap<Name, Allowed>,
    pub(super) dimensions: Vec<Dimension>,
    /// Each of `limits` with its variants, in the same order, and then the top-level limits that cover it.
    pub(super) scoped_limits: Vec<ScopedLimit>,
    /// Each of `pause_scopes` with the indexes of its dimensions, in the same order.
    pub(super) pause_names: Vec<ScopeNames>,
    /// The names in the scope of a call's queue: those that every limit is counted by.
    pub(super) queue: ScopeNames,
    /// Gives an index into `patterns`.
    pub(super) tree: RouteTree,
    /// The same for a path in small letters, unless `paths` is exact.
    pub(super) caseless_tree: Option<RouteTree>,
    pub(super) paths: Paths,
    pub(super) refusals: Vec<RefusalRule>,
    pub(super) patterns: Vec<Matcher>,
    /// The rules for calls that match no route.
    pub(super) unrouted: Arc<RouteRules>,
}

pub struct BaseUrl {
    pub origin: Origin,
    /// Empty, or with a leading slash and no trailing one.
    pub path: String,
}

/// Where the provider states its limits, and when that was last read.
#[derive(Default)]
pub struct Docs {
    pub url: Option<Name>,
    pub reviewed: Option<jiff::civil::Date>,
}

pub struct Retry {
    pub attempts: u32,
    /// Retries as a fraction of recent calls.
    pub budget: f64,
    /// The provider makes a call with this header safe to repeat.
    pub idempotency_header: Option<HeaderName>,
}

pub struct Deferral {
    /// Whether new deferred calls are accepted. Those already stored are sent either way.
    pub enabled: bool,
    /// Attempts including the first, for a call that is safe to repeat.
    pub attempts: u32,
    /// The most stored calls that have not ended.
    pub max_calls: u64,
    /// The most bytes of all stored calls and replies.
    pub max_size: u64,
    pub max_body: usize,
    pub max_reply: usize,
    /// The most that `Egress-Defer` may ask for.
    pub max_age: Duration,
    /// How long a call can be read once it has ended.
    pub keep: Duration,
}

pub struct Route {
    pub name: Name,
    /// The pattern that matched, as in `GET /items/{id}`.
    pub template: String,
}

pub(super) struct Matcher {
    pub pattern: RoutePattern,
    pub route: Arc<Route>,
    pub rules: Arc<RouteRules>,
}

/// What applies to a route's calls. It is worked out when the policy is loaded, to keep it off the
/// path of a call.
#[derive(Clone)]
pub(super) struct RouteRules {
    /// The index of each limit that a call claims from, in order, and its cost there.
    pub claimed: Arc<[(usize, Arc<Cost>)]>,
    /// For each dimension, whether these calls use its value. One that they do not use is not read.
    pub needs: Vec<bool>,
    pub body_fields: Vec<JsonPath>,
    /// The fields of shown values that only the history wants. A body need not be read for them.
    pub optional_fields: Vec<JsonPath>,
    /// The costs that the history records, by unit.
    pub recorded: Arc<[(Name, Arc<Cost>)]>,
    /// A call with a bill costs that in `usd`, whatever `claimed` and `recorded` say.
    pub uses_prices: bool,
    pub needs_body_size: bool,
    pub cost_fields: Vec<JsonPath>,
    pub cache: Option<CacheRule>,
    pub idempotent: Option<bool>,
}

impl Provider {
    pub fn serves(&self, caller: &Caller) -> bool {
        self.callers.as_ref().is_none_or(|callers| callers.contains(&caller.name.text))
    }

    /// Whether one of its host patterns fits `origin`. Another provider's may fit better.
    pub fn covers(&self, origin: &Origin) -> bool {
        self.hosts.iter().any(|pattern| pattern.covers(origin))
    }

    /// `None` if the provider has no `refusals` at all.
    pub fn additions_to(&self, refusal: &Refusal, now: Time) -> Option<RefusalAdditions> {
        refusals::additions(&self.refusals, refusal, now)
    }

    /// The limit of this name as it applies to `scope`, with overrides and account plans.
    pub fn limit_for(&self, name: &str, scope: &Scope) -> Option<&Arc<Limit>> {
        let plan = self.requested_plans.as_ref().and_then(|plans| plans.of(&scope.account()?));
        Some(self.scoped_limit(name)?.for_scope(scope, plan.as_deref()))
    }

    pub(super) fn scoped_limit(&self, name: &str) -> Option<&ScopedLimit> {
        let index = self.limits.binary_search_by(|limit| limit.name.as_str().cmp(name)).ok()?;
        self.scoped_limits.get(index)
    }

    /// Every limit, and every variant of one that an override or an account's plan makes.
    pub fn every_limit(&self) -> impl Iterator<Item = &Arc<Limit>> {
        self.own_limits().iter().flat_map(ScopedLimit::every_variant).map(|variant| &variant.limit)
    }

    pub(super) fn own_limits(&self) -> &[ScopedLimit] {
        &self.scoped_limits[..self.limits.len()]
    }

    /// Whether this is no API, but the owner of the top-level limits.
    pub fn is_shared(&self) -> bool {
        self.partition == Partition::SHARED
    }

    /// The names of the top-level limits that cover it.
    pub fn shared_limits(&self) -> impl Iterator<Item = &Arc<Limit>> {
        self.scoped_limits[self.limits.len()..].iter().map(|it| &it.declared.limit)
    }

    /// The least that any call costs under one of its own limits. Zero if some call's cost is not fixed.
    pub fn least_cost(&self, limit: &str) -> Amount {
        let index = self.limits.binary_search_by(|it| it.name.as_str().cmp(limit)).ok();
        let rules = self.patterns.iter().map(|it| &it.rules).chain([&self.unrouted]);
        let costs = rules.filter_map(|rules| {
            let at = rules.claimed.binary_search_by_key(&index?, |(limit, _)| *limit).ok()?;
            match *rules.claimed[at].1 {
                _ if rules.uses_prices && self.limits[index?].unit.name() == USD => {
                    Some(Amount::ZERO)
                }
                // Such a call takes nothing from the limit, so it does not show that there is room.
                Cost::Fixed(Amount::ZERO) => None,
                Cost::Fixed(cost) => Some(cost),
                Cost::Metered { .. } => Some(Amount::ZERO),
            }
        });
        costs.min().unwrap_or_default()
    }

    /// What a call to `model` is billed by. See [`Bill::new`].
    pub(super) fn bill(
        &self,
        model: Option<&str>,
        is_listed: bool,
        body: &BodySummary,
    ) -> Option<Bill> {
        Bill::new(self.usage.as_ref()?, self.prices.as_ref(), model, is_listed, body)
    }

    /// The names in the scope of `limit`, if a row of the history has every one of them.
    pub fn recorded_scope_names(
        &self,
        limit: &str,
        providers: &[Arc<Provider>],
    ) -> Option<Vec<Name>> {
        let is_hashed = |provider: &Provider, limit: &ScopedLimit| {
            limit
                .by
                .dimensions()
                .any(|index| provider.dimensions[index].declared().is_some_and(|it| !it.is_shown()))
        };
        let scoped = self
            .scoped_limit(limit)
            .filter(|it| !it.declared.limit.learns_pools() && !is_hashed(self, it))?;
        let mut copies =
            providers.iter().flat_map(|it| it.scoped_limits.iter().map(move |limit| (it, limit)));
        let is_hashed_somewhere = scoped.is_shared
            && copies
                .any(|(it, copy)| copy.stored_name == scoped.stored_name && is_hashed(it, copy));
        (!is_hashed_somewhere).then(|| scoped.by.to_vec())
    }

    /// Whether the policy names every value in `scope`.
    pub fn lists(&self, scope: &Scope) -> bool {
        scope.pairs().all(|(name, value)| {
            self.dimension(name).is_some_and(|dimension| dimension.listed.contains(&*value))
        })
    }

    pub(super) fn dimension(&self, name: &str) -> Option<&Dimension> {
        self.dimensions.iter().find(|dimension| dimension.name == name)
    }
}
