//! The tokens that a provider bills for a call, and what they cost.

use std::sync::Arc;

use super::BodySummary;
use super::cost::{self, Priced, Term};
use super::locations::Locations;
use super::prices::{Price, Prices};
use super::routes::{RoutePattern, RouteTree};
use crate::model::{FieldValue, Fields, JsonPath, Name, Source};

pub struct UsageRules {
    /// Gives an index into `patterns`.
    pub(super) tree: RouteTree,
    pub(super) patterns: Vec<RoutePattern>,
    pub(super) model: Locations,
    pub(super) input: Vec<JsonPath>,
    pub(super) cached_input: Vec<JsonPath>,
    pub(super) cache_write: Vec<JsonPath>,
    pub(super) other_input: Vec<JsonPath>,
    pub(super) input_includes_cache: bool,
    pub(super) output: Vec<JsonPath>,
    pub(super) reasoning: Vec<JsonPath>,
    pub(super) total: Vec<JsonPath>,
    pub(super) text: Vec<JsonPath>,
    pub(super) input_estimate: Vec<Term>,
    pub(super) output_estimate: Vec<Term>,
    pub(super) answers: Vec<JsonPath>,
    /// The fields of a request that the estimates read.
    pub(super) estimate_fields: Vec<JsonPath>,
    pub(super) price_prefix: Name,
    pub(super) gen_ai_provider: Option<Name>,
}

/// No token is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: f64,
    pub cached_input: f64,
    pub cache_write: f64,
    pub output: f64,
}

/// How one call is billed.
pub struct Bill {
    rules: Arc<UsageRules>,
    pub model: Option<Name>,
    price: Option<Price>,
    /// The provider has `prices`, but none for this model.
    pub is_unpriced: bool,
    /// The most that the call is expected to use.
    pub estimate: Tokens,
    /// `usage.match` has it. Any other call may use no tokens at all.
    pub is_listed: bool,
}

/// What a reply shows of a call's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Metered {
    pub tokens: Tokens,
    /// The reply did not state all of them.
    pub is_estimated: bool,
}

impl Tokens {
    /// By the names of their units in the history.
    pub fn by_unit(self) -> [(&'static str, f64); 4] {
        let Tokens { input, cached_input, cache_write, output } = self;
        [
            ("input", input),
            ("cached_input", cached_input),
            ("cache_write", cache_write),
            ("output", output),
        ]
    }

    fn all_input(self) -> f64 {
        self.input + self.cached_input + self.cache_write
    }
}

impl Bill {
    /// `is_listed` says that `usage.match` has the call. Any other has a bill only if it names a model.
    pub(super) fn new(
        rules: &Arc<UsageRules>,
        prices: Option<&Prices>,
        model: Option<&str>,
        is_listed: bool,
        body: &BodySummary,
    ) -> Option<Bill> {
        let price = prices.and_then(|prices| prices.of(model, &rules.price_prefix));
        let sum = |terms| {
            cost::sum(terms, Priced { body, parts: None, values: &[] })
                .clamp(0.0, MAX_TOKENS)
                .round()
        };
        let answers = rules
            .answers
            .iter()
            .filter_map(|path| Source::parse_number(body.fields.get(path).last()?.text()?));
        let estimate = Tokens {
            input: sum(&rules.input_estimate),
            output: (sum(&rules.output_estimate) * answers.fold(1.0, f64::max)).min(MAX_TOKENS),
            ..Tokens::default()
        };
        (is_listed || model.is_some()).then(|| Bill {
            rules: rules.clone(),
            model: model.map(super::names::showable),
            price,
            is_unpriced: prices.is_some() && price.is_none(),
            estimate,
            is_listed,
        })
    }

    pub fn gen_ai_provider(&self) -> Option<&Name> {
        self.rules.gen_ai_provider.as_ref()
    }

    /// `None` without a price.
    pub fn dollars(&self, tokens: Tokens) -> Option<f64> {
        let Price { usual, long } = self.price?;
        let rates =
            long.filter(|(from, _)| tokens.all_input() > *from).map_or(usual, |(_, rates)| rates);
        Some(
            tokens.input * rates.input
                + tokens.cached_input * rates.cached_input
                + tokens.cache_write * rates.cache_write
                + tokens.output * rates.output,
        )
    }

    /// The fields of a reply that state tokens.
    pub fn count_fields(&self) -> impl Iterator<Item = &JsonPath> {
        let UsageRules {
            input,
            cached_input,
            cache_write,
            other_input,
            output,
            reasoning,
            total,
            ..
        } = &*self.rules;
        [input, cached_input, cache_write, other_input, output, reasoning, total]
            .into_iter()
            .flatten()
    }

    /// The fields of a reply that hold generated text.
    pub fn text_fields(&self) -> &[JsonPath] {
        &self.rules.text
    }

    /// Reads a reply's `fields`, and estimates what they lack. `generated` is about how many tokens of
    /// text have passed, or `None` if that says nothing of how many were made. Returns `None` if there is
    /// nothing to go by.
    pub fn meter(&self, fields: &Fields, generated: Option<f64>) -> Option<Metered> {
        let rules = &*self.rules;
        let read = |paths: &[JsonPath]| {
            let number = |path| Source::parse_number(fields.get(path).last()?.text()?);
            paths.iter().find_map(number).map(|count| count.clamp(0.0, MAX_TOKENS))
        };
        let (input, output) = (read(&rules.input), read(&rules.output));
        let [cached_input, cache_write, other_input, reasoning, total] = [
            &rules.cached_input,
            &rules.cache_write,
            &rules.other_input,
            &rules.reasoning,
            &rules.total,
        ]
        .map(|it| read(it).unwrap_or(0.0));
        let cache = if rules.input_includes_cache { cached_input + cache_write } else { 0.0 };
        let guessed = generated.filter(|_| self.is_listed).map(|_| self.estimate.input);
        let mut tokens = Tokens {
            input: input.map(|count| (count - cache).max(0.0) + other_input).or(guessed)?,
            cached_input,
            cache_write,
            output: output.or(generated.map(f64::round)).unwrap_or(0.0) + reasoning,
        };
        if input.is_some() {
            tokens.output = tokens.output.max(total - tokens.all_input());
        }
        // A reply with no text, such as an embedding, has no output to state.
        Some(Metered {
            tokens,
            is_estimated: input.is_none() || (output.is_none() && generated != Some(0.0)),
        })
    }

    /// Gives `fields` the counts that the reply lacked, so that every cost which reads them is settled.
    pub fn fill_in(&self, fields: &mut Fields, tokens: Tokens) {
        let rules = &*self.rules;
        let input = if rules.input_includes_cache { tokens.all_input() } else { tokens.input };
        let counts = [
            (&rules.input, input),
            (&rules.output, tokens.output),
            (&rules.total, tokens.all_input() + tokens.output),
        ];
        for (paths, count) in counts {
            if paths.iter().all(|path| fields.get(path).is_empty()) {
                paths
                    .iter()
                    .for_each(|path| fields.set(path, vec![FieldValue::Text(count.to_string())]));
            }
        }
        // In a stream that is one JSON array, the counts are running totals, which must not be added up.
        for path in self.count_fields() {
            let (in_array, last) = (path.in_each_item(), fields.get(path).to_vec());
            if !fields.get(&in_array).is_empty() {
                fields.set(&in_array, last);
            }
        }
    }
}

/// No real call comes near it. It keeps one absurd reply from overflowing a sum.
const MAX_TOKENS: f64 = 1e10;
