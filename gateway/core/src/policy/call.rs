//! From a request to all that the policy says of it.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::path::routing_path;
use super::places::Parts;
use super::provider::{Matcher, Treatment};
use super::scopes::Reader;
use super::{Caller, Provider, Request, RequestBody, Route};
use crate::model::{
    Amount, BudgetRequest, CacheRule, Claim, Fields, JsonPath, Keys, Label, Name, Priority, Reason,
    Refusal, Reply, Scope, Timing,
};

/// A request whose route is known, before its body is read.
pub struct Routed<'a> {
    request: Request<'a>,
    provider: &'a Arc<Provider>,
    path: Cow<'a, str>,
    matcher: Option<&'a Matcher>,
    treatment: &'a Arc<Treatment>,
}

/// A request, with all that the policy says of it.
pub struct Call {
    pub provider: Arc<Provider>,
    pub route: Option<Arc<Route>>,
    pub account: Label,
    pub budget_request: Arc<BudgetRequest>,
    /// Safe to send twice: by its method, its route or an idempotency header.
    pub idempotent: bool,
    treatment: Arc<Treatment>,
    /// For each of the provider's dimensions.
    values: SmallVec<[Label; 3]>,
}

impl Provider {
    pub fn route<'a>(self: &'a Arc<Self>, request: Request<'a>) -> Routed<'a> {
        let path = routing_path(request.path);
        let matcher = self.tree.find(request.method, &path).map(|index| &self.patterns[index]);
        let treatment = matcher.map_or(&self.unrouted, |matcher| &matcher.treatment);
        Routed { request, provider: self, path, matcher, treatment }
    }
}

impl Routed<'_> {
    /// The JSON fields of the request's body that `call` needs.
    pub fn body_fields(&self) -> &[JsonPath] {
        &self.treatment.body_fields
    }

    /// Whether `call` needs the size of the request's body.
    pub fn needs_body_size(&self) -> bool {
        self.treatment.needs_body_size
    }

    /// Refuses an account that is denied. Whether the call can ever go is for [`fits`] to say.
    pub fn call(self, body: &RequestBody, keys: &Keys) -> Result<Call, Refusal> {
        let Routed { request, provider, matcher, treatment, .. } = self;
        let values = self.values(&body.fields, keys)?;
        let keyed = || {
            let header = provider.retry.idempotency_header.as_ref();
            header.and_then(|name| request.headers.get(name)).is_some_and(|key| !key.is_empty())
        };
        let mut call = Call::new(provider, matcher, request.caller, request.priority, values, body);
        call.idempotent = treatment.idempotent.unwrap_or(request.method.is_idempotent() || keyed());
        Ok(call)
    }

    fn values(&self, fields: &Fields, keys: &Keys) -> Result<SmallVec<[Label; 3]>, Refusal> {
        let pattern = self.matcher.map(|matcher| &matcher.pattern);
        let route = self.matcher.map(|matcher| &matcher.route.name);
        let parts = Parts { request: self.request, path: &self.path, pattern, route, fields, keys };
        let dimensions = self.provider.dimensions.iter().zip(&self.treatment.needs);
        let labels = dimensions.map(|(dimension, needed)| match needed {
            true => dimension.label(&parts),
            false => Ok(Label::default()),
        });
        labels.collect()
    }
}

/// Refuses a cost that can never fit.
pub fn fits(budget_request: &BudgetRequest) -> Result<(), Refusal> {
    budget_request.claims.iter().try_for_each(fitting)
}

fn fitting(claim: &Claim) -> Result<(), Refusal> {
    let (limit, cost, ceiling) = (&claim.limit, claim.cost, claim.ceiling());
    if !limit.enforce || cost <= ceiling {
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
        body: &RequestBody,
    ) -> Call {
        let treatment = matcher.map_or(&provider.unrouted, |matcher| &matcher.treatment);
        let claims = treatment.charges.iter().map(|(limit, cost)| {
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
            pause_scopes: provider.gates.iter().map(|gate| gate.scope(&values)).collect(),
            queue: provider.queue.scope(&values),
            reach: provider.connect_timeout + provider.margin,
            margin: provider.margin,
            max_scopes: provider.max_scopes,
        };
        Call {
            provider: provider.clone(),
            route: matcher.map(|matcher| matcher.route.clone()),
            account: values[0].clone(),
            budget_request: Arc::new(budget_request),
            idempotent: false,
            treatment: treatment.clone(),
            values,
        }
    }

    /// Whether the claim at `index` is priced from the request or the reply.
    pub fn is_metered(&self, index: usize) -> bool {
        self.treatment.charges.get(index).is_some_and(|(_, cost)| !cost.terms().0.is_empty())
    }

    /// The call's declared values, path captures and host, as far as its scopes use them and as
    /// they are safe to show.
    pub fn values(&self) -> impl Iterator<Item = (Name, Name)> {
        let all = self.provider.dimensions.iter().zip(&self.values);
        all.filter(|(known, value)| {
            matches!(known.reader, Reader::Value(_)) && !value.text.is_empty()
        })
        .map(|(known, value)| (known.name.clone(), value.text.clone()))
    }

    /// `None` where the cache is off.
    pub fn cache_rule(&self) -> Option<&CacheRule> {
        self.treatment.cache.as_ref()
    }

    /// This call's values for the sorted `names` of one of the provider's pause scopes.
    pub fn scope(&self, names: &[Name]) -> Scope {
        Scope::new(names.iter().filter_map(|name| {
            let mut known = self.provider.dimensions.iter().zip(&self.values);
            let (_, value) = known.find(|(dimension, _)| dimension.name == name)?;
            Some((name.as_str(), value.text.as_str()))
        }))
    }

    /// The JSON fields of the reply that settle this call's costs.
    pub fn cost_fields(&self) -> &[JsonPath] {
        &self.treatment.cost_fields
    }

    /// What the claim at `index` really cost, if the policy reads that from the reply and the
    /// reply says.
    pub fn settled_cost(&self, index: usize, reply: Reply<'_>) -> Option<Amount> {
        self.treatment.charges.get(index)?.1.settle(reply, &self.values)
    }
}
