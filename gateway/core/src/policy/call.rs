//! What the policy says of one call: its costs, and its claims on limits.

use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;

use super::cost::{Cost, Priced};
use super::locations::RequestParts;
use super::prices::USD;
use super::provider::{Matcher, RouteRules};
use super::usage::{Bill, Tokens};
use super::{BodySummary, Caller, Provider, Route};
use crate::model::{
    Amount, AmountOrigin, BudgetRequest, CacheRule, CallCredential, Claim, JsonPath, Label, Limit,
    Name, Priority, Reason, Refusal, Reply, Scope, Timing,
};

/// A request, with all that the policy says of it.
pub struct Call {
    pub provider: Arc<Provider>,
    pub route: Option<Arc<Route>>,
    pub account: Label,
    pub budget_request: Arc<BudgetRequest>,
    /// `None` if the caller sends its own.
    pub credential: Option<CallCredential>,
    /// `None` unless the provider bills it by the token.
    pub bill: Option<Box<Bill>>,
    /// Safe to send twice: by its method, its route or an idempotency header.
    pub idempotent: bool,
    rules: Arc<RouteRules>,
    /// The call's value for each of the provider's dimensions, in their order.
    values: SmallVec<[Label; 3]>,
    /// For each claim, its index in `rules.claimed` and its whole estimate.
    estimates: SmallVec<[(usize, Amount); 2]>,
    /// The estimate of each of `rules.recorded`.
    recorded: SmallVec<[Amount; 1]>,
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
        Refusal::new(
            Reason::Denied,
            format!(
                "the limit {name} has an amount of 0 for this call, so it can never go; an \
             operator must raise that"
            ),
        )
    } else {
        let detail = format!(
            "the call costs {cost} {unit}, but the limit {name} allows it at most \
                 {ceiling}; send a smaller call"
        );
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
        bill: Option<Bill>,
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
            let billed = bill.as_ref().filter(|_| is_billed(rules, &limit.declared.limit));
            let estimate = match billed {
                // It is never zero, or the call would be admitted by a budget that has run out.
                Some(bill) => {
                    Amount::from_f64(bill.dollars(bill.estimate).unwrap_or(0.0)).max(Amount::LEAST)
                }
                // A call that is only described gets its cost later.
                None if parts.is_some() && matches!(**cost, Cost::Fixed(Amount::ZERO)) => continue,
                None => cost.estimate(Priced { body, parts, values: &values }),
            };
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
        let mut pause_scopes: SmallVec<_> = provider.operator_scopes(caller).collect();
        let operator_scopes = pause_scopes.len();
        pause_scopes.extend(provider.pause_names.iter().map(|names| names.scope(&stored)));
        let budget_request = BudgetRequest {
            provider: provider.name.clone(),
            partition: provider.partition.clone(),
            caller: caller.name.text.clone(),
            timing: Timing::Live,
            priority,
            claims,
            pause_scopes,
            operator_scopes,
            queue: provider.queue.scope(&stored),
            counted_within: provider.connect_timeout + provider.margin,
            margin: provider.margin,
            max_scopes: provider.max_scopes,
            endpoint: Name::default(),
        };
        let recorded = rules
            .recorded
            .iter()
            .map(|(_, cost)| cost.estimate(Priced { body, parts, values: &values }));
        Call {
            recorded: recorded.collect(),
            bill: bill.map(Box::new),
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

    /// Refuses a model without a price, if a cap on money would otherwise let it pass for nothing.
    pub fn check_price(&self) -> Result<(), Refusal> {
        let Some(bill) = self.bill.as_ref().filter(|bill| bill.is_unpriced) else { return Ok(()) };
        let mut limits = self.budget_request.claims.iter().map(|claim| &claim.limit);
        let Some(limit) = limits.find(|limit| limit.enforce && is_billed(&self.rules, limit))
        else {
            return Ok(());
        };
        let model = bill
            .model
            .as_ref()
            .map_or("a call that names no model".into(), |model| format!("the model {model}"));
        let detail = format!(
            "providers.{}.prices has no price for {model}, and the budget {} needs one",
            self.provider.name, limit.name
        );
        Err(Refusal { violated: vec![limit.name.clone()], ..Refusal::new(Reason::NoPrice, detail) })
    }

    /// What the claim at `index` costs for these tokens, if it is priced by them.
    pub fn billed_cost(&self, index: usize, tokens: Tokens) -> Option<Amount> {
        let limit = &self.budget_request.claims.get(index)?.limit;
        let dollars =
            self.bill.as_ref().filter(|_| is_billed(&self.rules, limit))?.dollars(tokens)?;
        Some(Amount::from_f64(dollars).max(if dollars > 0.0 {
            Amount::LEAST
        } else {
            Amount::ZERO
        }))
    }

    /// Whether the history records any unit for it.
    pub fn is_recorded(&self) -> bool {
        self.bill.is_some() || !self.recorded.is_empty()
    }

    /// What one attempt has used in each unit that the history records, and whether any of that is only
    /// an estimate. `reply` is `None` if none came.
    pub fn used(
        &self,
        reply: Option<Reply<'_>>,
        tokens: Tokens,
        mut add: impl FnMut(&str, f64),
    ) -> bool {
        let (bill, mut is_estimated) = (self.bill.as_deref(), false);
        let dollars = bill.filter(|_| self.rules.uses_prices).and_then(|bill| bill.dollars(tokens));
        for ((unit, cost), estimate) in self.rules.recorded.iter().zip(&self.recorded) {
            let is_settled_later = !cost.terms().1.is_empty();
            match reply.and_then(|reply| cost.settle(reply, &self.values)) {
                _ if unit == USD && dollars.is_some() => {}
                Some(settled) => add(unit, settled.as_f64()),
                // An estimate is for the worst case, and the history never has more than was used.
                None if is_settled_later => is_estimated = true,
                None => add(unit, estimate.as_f64()),
            }
        }
        let by_unit = bill.into_iter().flat_map(|_| tokens.by_unit());
        by_unit
            .chain(dollars.map(|dollars| (USD, dollars)))
            .for_each(|(unit, amount)| add(unit, amount));
        is_estimated
    }

    /// The values that may be shown, in order of name. The model is among them if `usage` has read it.
    pub fn shown_values(&self) -> Vec<(Name, Name)> {
        let all = || self.provider.dimensions.iter().zip(&self.values);
        let shown = all().filter(|(known, value)| {
            known.declared().is_some_and(|it| it.is_shown())
                && !["", "none"].contains(&&*value.text)
        });
        let mut shown: Vec<_> =
            shown.map(|(known, value)| (known.name.clone(), value.text.clone())).collect();
        let is_declared = || {
            all().any(|(known, _)| {
                known.name == "model"
                    && known.declared().is_some_and(|it| it.is_shown() || !it.is_capture())
            })
        };
        let model =
            self.bill.as_ref().and_then(|bill| bill.model.clone()).filter(|_| !is_declared());
        shown.extend(model.map(|model| ("model".into(), model)));
        shown.sort_unstable();
        shown
    }

    /// Whether the claim at `index` is priced from the request or the reply.
    pub fn is_metered(&self, index: usize) -> bool {
        let is_billed = self
            .budget_request
            .claims
            .get(index)
            .is_some_and(|it| is_billed(&self.rules, &it.limit));
        is_billed || self.cost(index).is_some_and(|(cost, _)| !cost.terms().0.is_empty())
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
        let limit = &self.budget_request.claims.get(index)?.limit;
        let is_billed = self.bill.is_some() && is_billed(&self.rules, limit);
        self.cost(index).filter(|_| !is_billed)?.0.settle(reply, &self.values)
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

/// Whether a call's bill, if it has one, gives its cost under `limit`.
fn is_billed(rules: &RouteRules, limit: &Limit) -> bool {
    rules.uses_prices && limit.unit.name() == USD
}
