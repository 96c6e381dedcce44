//! Checks the `cost` of a provider or a route.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::common::{each, each_named};
use super::limit;
use super::scopes::ScopeBuilder;
use super::source::source;
use crate::model::{JsonPath, Name, Unit};
use crate::policy::cost::{Cost, Quantity, Term, Weights};
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::limits::ScopedLimit;
use crate::policy::locations::{Location, Locations};
use crate::policy::prices::USD;
use crate::policy::raw::{self, Either, Flag};
use crate::policy::scopes::Wanted;

/// Costs by the name of their unit.
pub type Costs = HashMap<Name, Arc<Cost>>;

pub fn costs(
    raw: &raw::Named<raw::Cost>,
    limits: &[ScopedLimit],
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<Costs> {
    let units = || limits.iter().map(|limit| &limit.declared.limit.unit);
    let costs = each_named(raw, |name, written| {
        let unit = limit::unit(name)?;
        let uncounted = "`requests` counts each call once; give the limit another `unit`, \
                         or `except_routes`";
        ensure(unit != Unit::Requests, uncounted)?;
        // The history records money even where no limit counts it.
        if unit.name() != USD && !units().any(|known| *known == unit) {
            let priced = units().filter(|unit| **unit != Unit::Requests).map(Unit::name);
            return Err(Mistake::unknown("unit of a limit", name, priced));
        }
        let cost = cost(written, scopes)?;
        let timed = "seconds are settled from the time spent upstream, which the gateway measures \
             itself; remove this";
        ensure(unit != Unit::Seconds || cost.terms().1.is_empty(), timed).at("settle")?;
        Ok((unit.name().into(), Arc::new(cost)))
    });
    Ok(costs.at("cost")?.into_iter().collect())
}

fn cost(raw: &raw::Cost, scopes: &mut ScopeBuilder<'_>) -> Checked<Cost> {
    let raw = match raw {
        Either::Short(number) => return Ok(Cost::Fixed(number.amount())),
        Either::Long(metered) => metered,
    };
    ensure(raw.estimate.len() + raw.settle.len() > 0, "it needs `estimate` or `settle`")?;
    let mut estimate = estimate(&raw.estimate, scopes).at("estimate")?;
    if estimate.is_empty() {
        estimate.push(Term::constant(1.0));
    }
    let settle = sum(&raw.settle, |term| reply_term(term, scopes)).at("settle")?;

    Ok(Cost::Metered { estimate, settle })
}

pub fn estimate(
    terms: &[Either<raw::Number, raw::RequestTerm>],
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<Vec<Term>> {
    sum(terms, |term| request_term(term, scopes))
}

fn sum<T>(
    terms: &[Either<raw::Number, T>],
    mut read: impl FnMut(&T) -> Checked<Term>,
) -> Checked<Vec<Term>> {
    each(terms, |term| match term {
        Either::Short(number) => Ok(Term::constant(number.0)),
        Either::Long(term) => read(term),
    })
}

fn request_term(raw: &raw::RequestTerm, scopes: &mut ScopeBuilder<'_>) -> Checked<Term> {
    let size = Flag::or(&raw.size, false).then_some(Quantity::RequestSize);
    let text = Flag::or(&raw.text, false).then_some(Quantity::TextSize);
    let parts = each(&raw.max, |terms| sum(terms, |term| request_term(term, scopes))).at("max")?;
    let largest = (!parts.is_empty()).then_some(Quantity::Largest(parts));
    let has_default = largest.is_some() && raw.default.is_some();
    ensure(!has_default, "this does not apply to `max` itself; give it to the terms inside `max`")
        .at("default")?;
    let mut fields = fields(&raw.json, &raw.form);
    let headers = raw.header.iter().map(|name| Location::Header(name.0.clone()));
    let mut list: Vec<_> =
        headers.chain(raw.query.iter().map(|name| Location::Query(name.0.clone()))).collect();
    if raw.header.is_empty() {
        ensure(
            raw.item.is_none() && raw.member.is_empty(),
            "`item` and `member` go with `header`",
        )?;
    } else {
        list.extend(fields.drain(..).map(Location::Body));
    }
    let head = (!list.is_empty()).then(|| {
        Quantity::RequestHead(Locations {
            list,
            item: raw.item.as_ref().map(|item| item.0.clone()),
            members: raw.member.iter().map(|member| member.0.clone()).collect(),
            capture: raw.pattern.as_ref().map(|it| it.0.clone()),
            jwt_claims: Vec::new(),
        })
    });
    let others = [size, text, largest, head].into_iter().flatten();
    let keys = ", `header`, `query`, `size`, `text` and `max`";
    let quantity = quantity(fields, &raw.length, &raw.pattern, keys, others)?;
    term(quantity, &raw.default, &raw.weight, scopes)
}

fn reply_term(raw: &raw::ReplyTerm, scopes: &mut ScopeBuilder<'_>) -> Checked<Term> {
    let (header, item, pattern) = (&raw.header[..], raw.item.as_ref(), raw.pattern.as_ref());
    let (json, form) = (raw.json.first(), raw.form.first());
    let location = raw::ReplyLocation { header, item, member: &raw.member, json, form, pattern };
    let is_in_head = !header.is_empty() || item.is_some() || !raw.member.is_empty();
    let mut fields = fields(&raw.json, &raw.form);
    ensure(!is_in_head || fields.drain(..).count() <= 1, "with `header`, give one field")?;
    let head = is_in_head.then(|| source(location)).transpose()?.map(Quantity::ReplyHead);
    let quantity = quantity(fields, &raw.length, &raw.pattern, " and `header`", head)?;
    term(quantity, &raw.default, &raw.weight, scopes)
}

fn fields(json: &[raw::Field], form: &[raw::Text]) -> Vec<JsonPath> {
    let json = json.iter().map(|field| field.0.clone());
    json.chain(form.iter().map(|name| JsonPath::form(&name.0))).collect()
}

/// `other_keys` ends the list of keys in an error.
fn quantity(
    fields: Vec<JsonPath>,
    length: &[raw::Field],
    pattern: &Option<raw::Regex>,
    other_keys: &str,
    others: impl IntoIterator<Item = Quantity>,
) -> Checked<Quantity> {
    let (capture, mut others) = (pattern.as_ref().map(|it| it.0.clone()), others.into_iter());
    let quantity = match (&fields[..], length, others.next(), others.next()) {
        ([_, ..], [], None, _) => Quantity::Number(fields, capture),
        ([], [_, ..], None, _) => Quantity::Length(self::fields(length, &[])),
        ([], [], Some(other), None) => other,
        _ => {
            return Err(Mistake::new(format!(
                "a term has one of `json`, `form`, `length`{other_keys}"
            )));
        }
    };
    let reads_text = matches!(
        quantity,
        Quantity::Number(..) | Quantity::RequestHead(_) | Quantity::ReplyHead(_)
    );
    ensure(
        reads_text || pattern.is_none(),
        "it goes with `json`, `form`, `header` or `query`; add one of those, or remove it",
    )
    .at("pattern")?;
    Ok(quantity)
}

fn term(
    quantity: Quantity,
    default: &Option<raw::Number>,
    weight: &Option<Either<raw::Number, raw::Weights>>,
    scopes: &mut ScopeBuilder<'_>,
) -> Checked<Term> {
    let (weight, weights) = match weight {
        None => (1.0, None),
        Some(Either::Short(weight)) => (weight.0, None),
        Some(Either::Long(table)) => (table.default.0, Some(weights(table, scopes).at("weight")?)),
    };
    Ok(Term { quantity, default: default.as_ref().map(|number| number.0), weight, weights })
}

fn weights(raw: &raw::Weights, scopes: &mut ScopeBuilder<'_>) -> Checked<Weights> {
    let by = scopes.dimension(&raw.by.0).at("by")?;
    let mut weights = Weights { dimension: by, exact: HashMap::new(), wildcards: Vec::new() };
    for (value, weight) in &raw.values {
        match scopes.wanted(by, value).at(value).at("values")? {
            Wanted { text, pattern: None } => drop(weights.exact.insert(text, weight.0)),
            wanted => weights.wildcards.push((wanted, weight.0)),
        }
    }
    weights.wildcards.sort_by_key(|(wanted, _)| Reverse(wanted.rank()));
    Ok(weights)
}
