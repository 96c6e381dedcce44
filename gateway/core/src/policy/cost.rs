//! What a call costs in one unit: estimated from its request, and settled from its reply.

use std::collections::HashMap;

use super::BodySummary;
use super::locations::{Locations, RequestParts};
use super::scopes::Wanted;
use crate::model::{Amount, Capture, FieldValue, Fields, JsonPath, Label, Name, Reply, Source};

pub(super) enum Cost {
    Fixed(Amount),
    /// Each list is a sum of terms. If `settle` is empty, the estimate is final.
    Metered {
        estimate: Vec<Term>,
        settle: Vec<Term>,
    },
}

pub(super) struct Term {
    pub quantity: Quantity,
    /// Used if the request or the reply does not have the quantity.
    pub default: Option<f64>,
    pub weight: f64,
    /// They replace `weight` for the values that they name.
    pub weights: Option<Weights>,
}

/// Weights by a call's value for one dimension.
pub(super) struct Weights {
    pub dimension: usize,
    pub exact: HashMap<Name, f64>,
    /// The most specific comes first.
    pub wildcards: Vec<(Wanted, f64)>,
}

/// Of several paths, the first that the body has is used.
pub(super) enum Quantity {
    Constant(f64),
    Number(Vec<JsonPath>, Option<Capture>),
    Length(Vec<JsonPath>),
    RequestSize,
    TextSize,
    RequestHead(Locations),
    ReplyHead(Source),
    /// The largest of these sums.
    Largest(Vec<Vec<Term>>),
}

/// What an estimate is worked out from. A call that is only described has no `parts`.
#[derive(Clone, Copy)]
pub(super) struct Priced<'a> {
    pub body: &'a BodySummary,
    pub parts: Option<&'a RequestParts<'a>>,
    pub values: &'a [Label],
}

impl Cost {
    pub fn estimate(&self, call: Priced<'_>) -> Amount {
        let terms = match self {
            Cost::Fixed(amount) => return *amount,
            Cost::Metered { estimate, .. } => estimate,
        };

        // The estimate is never zero, or the call would be admitted by a budget that has run out.
        Amount::from_f64(sum(terms, call)).max(Amount::LEAST)
    }

    /// The real cost. It is `None`, and the estimate stays, if the reply has none of the terms, or
    /// lacks one that has no default.
    pub fn settle(&self, reply: Reply<'_>, values: &[Label]) -> Option<Amount> {
        let terms = self.terms().1;
        let is_constant = |term: &Term| matches!(term.quantity, Quantity::Constant(_));
        let (mut sum, mut stated) = (0.0, !terms.is_empty() && terms.iter().all(is_constant));
        for term in terms {
            let read = match &term.quantity {
                Quantity::Constant(number) => {
                    sum += number;
                    continue;
                }
                Quantity::ReplyHead(source) => source.number(reply),
                other => other.in_body(reply.fields),
            };
            stated |= read.is_some();
            sum += read.or(term.default)? * term.weight(values);
        }
        stated.then(|| Amount::from_f64(sum))
    }

    /// The terms of the estimate, and the terms that settle it.
    pub fn terms(&self) -> (&[Term], &[Term]) {
        match self {
            Cost::Fixed(_) => (&[], &[]),
            Cost::Metered { estimate, settle } => (estimate, settle),
        }
    }
}

impl Term {
    pub fn constant(number: f64) -> Term {
        Term { quantity: Quantity::Constant(number), default: None, weight: 1.0, weights: None }
    }

    pub fn json_paths(&self) -> &[JsonPath] {
        match &self.quantity {
            Quantity::Number(paths, _) | Quantity::Length(paths) => paths,
            Quantity::TextSize => std::slice::from_ref(JsonPath::ROOT),
            _ => &[],
        }
    }

    pub fn reads_only_body(&self) -> bool {
        self.weights.is_none() && !matches!(self.quantity, Quantity::RequestHead(_))
    }

    /// This term, and every term inside it.
    pub fn with_parts(&self) -> Vec<&Term> {
        let parts = if let Quantity::Largest(parts) = &self.quantity { &parts[..] } else { &[] };
        parts.iter().flatten().flat_map(Term::with_parts).chain([self]).collect()
    }

    fn estimate(&self, call: Priced<'_>) -> f64 {
        let Priced { body, values, .. } = call;
        let read = match &self.quantity {
            Quantity::Constant(number) => Some(*number),
            Quantity::RequestSize => Some(body.size as f64),
            Quantity::TextSize => Some(body.text_size.unwrap_or(body.size) as f64),
            Quantity::RequestHead(locations) => call.parts.and_then(|parts| {
                let (_, text) = locations.read(parts).ok()??;
                Source::parse_number(text.split([',', ';']).next()?)
            }),
            Quantity::Largest(sums) => {
                sums.iter().map(|terms| sum(terms, call).min(f64::MAX)).reduce(f64::max)
            }
            other => other.in_body(&body.fields),
        };
        read.or(self.default).unwrap_or(0.0) * self.weight(values)
    }

    fn weight(&self, values: &[Label]) -> f64 {
        let own = self.weights.as_ref().and_then(|Weights { dimension, exact, wildcards }| {
            let value = &values[*dimension].text;
            exact.get(value).or_else(|| {
                wildcards.iter().find(|(wanted, _)| wanted.fits(value)).map(|(_, weight)| weight)
            })
        });
        *own.unwrap_or(&self.weight)
    }
}

pub fn sum(terms: &[Term], call: Priced<'_>) -> f64 {
    terms.iter().map(|term| term.estimate(call)).sum()
}

impl Quantity {
    /// A path with `[]` gives the sum over the elements.
    fn in_body(&self, fields: &Fields) -> Option<f64> {
        let (Quantity::Number(paths, _) | Quantity::Length(paths)) = self else { return None };
        let measure = |value: &FieldValue| match (self, value) {
            (Quantity::Number(_, None), _) => Source::parse_number(value.text()?),
            (Quantity::Number(_, Some(part)), _) => Source::parse_number(part.of(value.text()?)?),
            (_, FieldValue::Array { length }) => Some(*length as f64),
            (_, FieldValue::Text(_) | FieldValue::Object) => Some(1.0),
        };
        let total = |path| fields.get(path).iter().filter_map(measure).reduce(|sum, n| sum + n);
        // Bounded, so that a weight of zero cannot turn the whole sum into NaN.
        paths.iter().find_map(total).map(|total| total.min(f64::MAX))
    }
}
