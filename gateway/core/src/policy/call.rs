//! Works out what the policy says of a request: its route, scopes, costs and claims.

use std::borrow::Cow;
use std::sync::Arc;

use compact_str::format_compact;
use http::StatusCode;
use smallvec::SmallVec;

use super::allow;
use super::cost::{Cost, Priced};
use super::locations::RequestParts;
use super::path::{endpoint, routing_path};
use super::provider::{Matcher, RouteRules};
use super::scopes::{Dimension, Reader};
use super::{BodySummary, Caller, Provider, Request, Route};
use crate::model::{
    Amount, AmountOrigin, BudgetRequest, CacheRule, CallCredential, Claim, JsonPath, Label, Name,
    Priority, Reason, Refusal, Reply, Scope, SecretKeys, Timing,
};

/// A request whose route is known, before its body is read.
pub struct RouteMatch<'a> {
    request: Request<'a>,
    provider: &'a Arc<Provider>,
    path: Cow<'a, str>,
    matcher: Option<&'a Matcher>,
    rules: &'a Arc<RouteRules>,
}

/// A request, with all that the policy says of it.
pub struct Call {
    pub provider: Arc<Provider>,
    pub route: Option<Arc<Route>>,
    pub account: Label,
    pub budget_request: Arc<BudgetRequest>,
    /// `None` if the caller sends its own.
    pub credential: Option<CallCredential>,
    /// Safe to send twice: by its method, its route or an idempotency header.
    pub idempotent: bool,
    rules: Arc<RouteRules>,
    /// The call's value for each of the provider's dimensions, in their order.
    values: SmallVec<[Label; 3]>,
    /// For each claim, its index in `rules.claimed` and its whole estimate.
    estimates: SmallVec<[(usize, Amount); 2]>,
}

impl Provider {
    pub fn route<'a>(self: &'a Arc<Self>, request: Request<'a>) -> RouteMatch<'a> {
        let mut path = routing_path(request.path);
        let mut matcher = self.tree.find(request.method, &path).map(|index| &self.patterns[index]);
        if let Some(tree) = &self.caseless_tree {
            let split = self.paths.split_keys(&path).into_owned();
            let other = tree
                .find(request.method, &split.to_ascii_lowercase())
                .map(|index| &self.patterns[index]);
            if other.map(|it| it.pattern.specificity()) > matcher.map(|it| it.pattern.specificity())
            {
                (path, matcher) = (split.into(), other);
            }
        }
        let rules = matcher.map_or(&self.unrouted, |matcher| &matcher.rules);
        RouteMatch { request, provider: self, path, matcher, rules }
    }
}

impl RouteMatch<'_> {
    /// The JSON fields of the request's body that `call` needs.
    pub fn body_fields(&self) -> &[JsonPath] {
        &self.rules.body_fields
    }

    /// Whether `call` needs the body itself, for the caller's `allow`.
    pub fn needs_whole_body(&self) -> bool {
        let allowed = self.provider.allowed.get(&self.request.caller.name.text);
        allowed.is_some_and(|allowed| allowed.reads_body(&self.request, &self.provider.dimensions))
    }

    /// Whether `call` needs the size of the request's body.
    pub fn needs_body_size(&self) -> bool {
        self.rules.needs_body_size
    }

    /// Reads the request's values and estimates its costs. It fails if the call is denied or a
    /// value is ambiguous. [`fits`] checks separately that the costs can ever be admitted.
    pub fn call(self, body: &BodySummary, keys: &SecretKeys) -> Result<Call, Refusal> {
        let RouteMatch { request, provider, matcher, rules, .. } = self;
        let (pattern, route) = (matcher.map(|it| &it.pattern), matcher.map(|it| &it.route.name));
        let (path, paths, fields) = (&*self.path, provider.paths, &body.fields);
        let parts =
            RequestParts { request, path, paths, pattern, keeps_verb: false, route, fields, keys };
        let allowed = provider.allowed.get(&request.caller.name.text);
        if request.caller.has_allow {
            allow::check((&provider.name, &provider.dimensions), allowed, &parts, &body.whole)?;
        }
        let Dimension { reader: Reader::Account(accounts), listed, .. } = &provider.dimensions[0]
        else {
            return Err(Refusal::new(Reason::Denied, "the provider has no accounts"));
        };
        let account = accounts.find(&parts, listed)?;
        let credentials = provider.credentials.as_ref();
        let credential =
            credentials.map_or(Ok(None), |it| it.for_call(&request, &account, allowed))?;
        if let Some(plans) = &provider.requested_plans {
            plans.note(&account.label.text, &parts, provider.max_scopes)?;
        }
        let mut values = self.values(&account.label, &parts)?;
        // A preset may have begun to tell `model` from `model:verb` after a policy named the whole, or a
        // pause was stored for it. Both still hold.
        let has_verb = pattern.is_some_and(|pattern| pattern.has_verb());
        let with_verbs = has_verb
            .then(|| self.values(&account.label, &RequestParts { keeps_verb: true, ..parts }))
            .transpose()?;
        for (value, whole) in values.iter_mut().zip(with_verbs.iter().flatten()) {
            if whole.listed && !value.listed {
                *value = whole.clone();
            }
        }
        let keyed = || {
            let header = provider.retry.idempotency_header.as_ref();
            header.and_then(|name| request.headers.get(name)).is_some_and(|key| !key.is_empty())
        };
        let mut call = Call::new(
            provider,
            matcher,
            request.caller,
            request.priority,
            values,
            (body, Some(&parts)),
        );
        if let Some(values) = &with_verbs {
            let scopes = &mut Arc::make_mut(&mut call.budget_request).pause_scopes;
            let values = provider.stored_values(values);
            for scope in provider.pause_names.iter().map(|names| names.scope(&values)) {
                scopes.extend((!scopes.contains(&scope)).then_some(scope));
            }
        }
        if call.budget_request.claims.iter().any(|claim| claim.limit.learns_pools()) {
            Arc::make_mut(&mut call.budget_request).endpoint = self.endpoint();
        }
        call.credential = credential;
        call.idempotent = rules.idempotent.unwrap_or(request.method.is_idempotent() || keyed());
        Ok(call)
    }

    /// See [`BudgetRequest::endpoint`].
    fn endpoint(&self) -> Name {
        match self.matcher.filter(|it| !it.route.template.ends_with("**")) {
            Some(matcher) => format_compact!("{} {}", self.request.method, matcher.route.template),
            None => endpoint(self.request.method, &self.path),
        }
    }

    fn values(
        &self,
        account: &Label,
        parts: &RequestParts<'_>,
    ) -> Result<SmallVec<[Label; 3]>, Refusal> {
        let dimensions = self.provider.dimensions.iter().zip(&self.rules.needs).skip(1);
        let labels = dimensions.map(|(dimension, needed)| match needed {
            true => dimension.label(parts),
            false => Ok(Label::default()),
        });
        [Ok(account.clone())].into_iter().chain(labels).collect()
    }
}

/// Refuses a call whose fixed cost is more than a limit could ever give it, since waiting would not help.
pub fn fits(budget_request: &BudgetRequest) -> Result<(), Refusal> {
    budget_request.claims.iter().try_for_each(claim_fits)
}

fn claim_fits(claim: &Claim) -> Result<(), Refusal> {
    let (limit, cost, ceiling) = (&claim.limit, claim.cost, claim.ceiling());
    // Only a reply can show that an assumed amount is too low, so such a call is let through.
    let is_typed = limit.origin == AmountOrigin::Typed;
    if !(limit.enforce && is_typed) || cost <= ceiling {
        return Ok(());
    }
    let (name, unit) = (&limit.name, limit.unit.name());
    let refusal = if ceiling == Amount::ZERO {
        Refusal::new(Reason::Denied, format!("The limit {name} allows this call nothing."))
    } else {
        let detail =
            format!("The call costs {cost} {unit}; the limit {name} allows it at most {ceiling}.");
        Refusal::new(Reason::CostTooHigh, detail)
    };
    Err(Refusal { violated: vec![name.clone()], ..refusal })
}

impl Call {
    pub(super) fn new(
        provider: &Arc<Provider>,
        matcher: Option<&Matcher>,
        caller: &Caller,
        priority: Priority,
        values: SmallVec<[Label; 3]>,
        (body, parts): (&BodySummary, Option<&RequestParts<'_>>),
    ) -> Call {
        let rules = matcher.map_or(&provider.unrouted, |matcher| &matcher.rules);
        let (mut claims, mut estimates) = (SmallVec::<[Claim; 2]>::new(), SmallVec::new());
        let plan = provider.requested_plans.as_ref().and_then(|plans| plans.of(&values[0].text));
        let stored = provider.stored_values(&values);
        for (index, (limit, cost)) in rules.claimed.iter().enumerate() {
            let limit = &provider.scoped_limits[*limit];
            if !limit.applies_to(&values) {
                continue;
            }
            let estimate = cost.estimate(Priced { body, parts, values: &values });
            let key = (&provider.partition, limit.by.scope(&stored));
            let mut claim =
                limit.claim(key, (caller, priority), (&values, plan.as_deref()), estimate);
            if matches!(**cost, Cost::Metered { .. }) {
                claim.set_estimate(estimate);
            }
            let at = claims.partition_point(|earlier| earlier.key < claim.key);
            claims.insert(at, claim);
            estimates.insert(at, (index, estimate));
        }
        let budget_request = BudgetRequest {
            provider: provider.name.clone(),
            partition: provider.partition.clone(),
            caller: caller.name.text.clone(),
            timing: Timing::Live,
            priority,
            claims,
            pause_scopes: provider.pause_names.iter().map(|names| names.scope(&stored)).collect(),
            queue: provider.queue.scope(&stored),
            counted_within: provider.connect_timeout + provider.margin,
            margin: provider.margin,
            max_scopes: provider.max_scopes,
            endpoint: Name::default(),
        };
        Call {
            provider: provider.clone(),
            route: matcher.map(|matcher| matcher.route.clone()),
            account: values[0].clone(),
            budget_request: Arc::new(budget_request),
            credential: None,
            idempotent: false,
            rules: rules.clone(),
            values,
            estimates,
        }
    }

    /// Whether the claim at `index` is priced from the request or the reply.
    pub fn is_metered(&self, index: usize) -> bool {
        self.cost(index).is_some_and(|(cost, _)| !cost.terms().0.is_empty())
    }

    /// The call's declared values, path captures and host, by name. Only those that the policy uses
    /// for this route are there, and a value that may be a secret is hashed.
    pub fn values(&self) -> impl Iterator<Item = (Name, Name)> {
        let all = self.provider.dimensions.iter().zip(&self.values);
        let read =
            all.filter(|(known, value)| known.declared().is_some() && !value.text.is_empty());
        read.map(|(known, value)| (known.name.clone(), value.text.clone()))
    }

    /// `None` where the cache is off.
    pub fn cache_rule(&self) -> Option<&CacheRule> {
        self.rules.cache.as_ref().filter(|_| !self.provider.is_watched())
    }

    /// This call's scope, as it is stored, for the sorted `names` of one of the provider's pause scopes.
    pub fn scope(&self, names: &[Name]) -> Scope {
        let values = self.provider.stored_values(&self.values);
        Scope::new(names.iter().filter_map(|name| {
            let mut known = self.provider.dimensions.iter().zip(&*values);
            let (_, value) = known.find(|(dimension, _)| dimension.name == name)?;
            Some((name.as_str(), value.text.as_str()))
        }))
    }

    /// The JSON fields of the reply that settle this call's costs.
    pub fn cost_fields(&self) -> &[JsonPath] {
        &self.rules.cost_fields
    }

    /// What the claim at `index` really cost, if the policy reads that from the reply and the
    /// reply says.
    pub fn settled_cost(&self, index: usize, reply: Reply<'_>) -> Option<Amount> {
        self.cost(index)?.0.settle(reply, &self.values)
    }

    /// What the claim at `index` is charged once a reply's head has come, if its estimate was more than
    /// the whole of a limit of this `capacity`.
    pub fn oversized_cost(
        &self,
        index: usize,
        capacity: Amount,
        status: StatusCode,
    ) -> Option<Amount> {
        let (cost, estimate) = self.cost(index).filter(|(_, estimate)| *estimate > capacity)?;
        let limit = &self.budget_request.claims.get(index)?.limit;
        if !self.is_metered(index) {
            None
        } else if status.is_client_error() {
            // The provider has refused the call, so the budget is still there for others.
            Some(Amount::ZERO)
        } else {
            // If nothing will correct the estimate, it is the cost, and the excess is debt.
            (cost.terms().1.is_empty() && limit.observe.is_none()).then_some(estimate)
        }
    }

    fn cost(&self, index: usize) -> Option<(&Cost, Amount)> {
        let (index, estimate) = self.estimates.get(index)?;
        Some((&self.rules.claimed[*index].1, *estimate))
    }
}
