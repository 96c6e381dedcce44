//! Works out what the policy says of a request: its route, scopes, costs and claims.

use std::borrow::Cow;
use std::sync::Arc;

use compact_str::format_compact;
use smallvec::SmallVec;

use super::locations::RequestParts;
use super::path::routing_path;
use super::provider::{Matcher, RouteRules};
use super::{BodySummary, Caller, Provider, Request, Route};
use crate::model::{
    Amount, AmountOrigin, BudgetRequest, CacheRule, Claim, Fields, JsonPath, Label, Name, Priority,
    Reason, Refusal, Reply, Scope, SecretKeys, Timing,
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
    /// Safe to send twice: by its method, its route or an idempotency header.
    pub idempotent: bool,
    rules: Arc<RouteRules>,
    /// The call's value for each of the provider's dimensions, in their order.
    values: SmallVec<[Label; 3]>,
}

impl Provider {
    pub fn route<'a>(self: &'a Arc<Self>, request: Request<'a>) -> RouteMatch<'a> {
        let path = routing_path(request.path);
        let matcher = self.tree.find(request.method, &path).map(|index| &self.patterns[index]);
        let rules = matcher.map_or(&self.unrouted, |matcher| &matcher.rules);
        RouteMatch { request, provider: self, path, matcher, rules }
    }
}

impl RouteMatch<'_> {
    /// The JSON fields of the request's body that `call` needs.
    pub fn body_fields(&self) -> &[JsonPath] {
        &self.rules.body_fields
    }

    /// Whether `call` needs the size of the request's body.
    pub fn needs_body_size(&self) -> bool {
        self.rules.needs_body_size
    }

    /// Reads the request's values and estimates its costs. It fails if the account is denied or a
    /// value is ambiguous. [`fits`] checks separately that the costs can ever be admitted.
    pub fn call(self, body: &BodySummary, keys: &SecretKeys) -> Result<Call, Refusal> {
        let RouteMatch { request, provider, matcher, rules, .. } = self;
        let values = self.values(&body.fields, keys)?;
        let keyed = || {
            let header = provider.retry.idempotency_header.as_ref();
            header.and_then(|name| request.headers.get(name)).is_some_and(|key| !key.is_empty())
        };
        let mut call = Call::new(provider, matcher, request.caller, request.priority, values, body);
        if call.budget_request.claims.iter().any(|claim| claim.limit.learns_pools()) {
            Arc::make_mut(&mut call.budget_request).endpoint = self.endpoint();
        }
        call.idempotent = rules.idempotent.unwrap_or(request.method.is_idempotent() || keyed());
        Ok(call)
    }

    /// See [`BudgetRequest::endpoint`].
    fn endpoint(&self) -> Name {
        const MAX_SEGMENTS: usize = 12;
        const LONGEST_NAME: usize = 32;
        if let Some(matcher) = self.matcher.filter(|it| !it.route.template.ends_with("**")) {
            return format_compact!("{} {}", self.request.method, matcher.route.template);
        }
        let is_version =
            |text: &str| text.strip_prefix('v').is_some_and(|it| it.parse::<f32>().is_ok());
        let mut endpoint = format_compact!("{} ", self.request.method);
        for segment in self.path.split('/').filter(|it| !it.is_empty()).take(MAX_SEGMENTS) {
            let has_digit = segment.contains(|it: char| it.is_ascii_digit());
            let is_id = segment.len() > LONGEST_NAME || (has_digit && !is_version(segment));
            endpoint.extend(["/", if is_id { "*" } else { segment }]);
        }
        endpoint
    }

    fn values(&self, fields: &Fields, keys: &SecretKeys) -> Result<SmallVec<[Label; 3]>, Refusal> {
        let pattern = self.matcher.map(|matcher| &matcher.pattern);
        let route = self.matcher.map(|matcher| &matcher.route.name);
        let parts =
            RequestParts { request: self.request, path: &self.path, pattern, route, fields, keys };
        let dimensions = self.provider.dimensions.iter().zip(&self.rules.needs);
        let labels = dimensions.map(|(dimension, needed)| match needed {
            true => dimension.label(&parts),
            false => Ok(Label::default()),
        });
        labels.collect()
    }
}

/// Refuses a call that costs more than a limit could ever give it, since waiting would not help.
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
        body: &BodySummary,
    ) -> Call {
        let rules = matcher.map_or(&provider.unrouted, |matcher| &matcher.rules);
        let claims = rules.claimed.iter().map(|(limit, cost)| {
            let (limit, cost) = (&provider.scoped_limits[*limit], cost.estimate(body, &values));
            limit.claim(&provider.partition, caller, priority, &values, cost)
        });
        let budget_request = BudgetRequest {
            provider: provider.name.clone(),
            partition: provider.partition.clone(),
            caller: caller.name.text.clone(),
            timing: Timing::Live,
            priority,
            claims: claims.collect(),
            pause_scopes: provider.pause_names.iter().map(|names| names.scope(&values)).collect(),
            queue: provider.queue.scope(&values),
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
            idempotent: false,
            rules: rules.clone(),
            values,
        }
    }

    /// Whether the claim at `index` is priced from the request or the reply.
    pub fn is_metered(&self, index: usize) -> bool {
        self.rules.claimed.get(index).is_some_and(|(_, cost)| !cost.terms().0.is_empty())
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

    /// This call's scope for the sorted `names` of one of the provider's pause scopes.
    pub fn scope(&self, names: &[Name]) -> Scope {
        Scope::new(names.iter().filter_map(|name| {
            let mut known = self.provider.dimensions.iter().zip(&self.values);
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
        self.rules.claimed.get(index)?.1.settle(reply, &self.values)
    }
}
