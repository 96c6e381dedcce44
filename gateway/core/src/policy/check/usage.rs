//! Checks a provider's `usage` and `prices`.

use std::cmp::Reverse;
use std::path::Path;

use super::common::each;
use super::cost;
use super::scopes::ScopeBuilder;
use crate::model::Pattern;
use crate::policy::cost::Term;
use crate::policy::error::{At, Checked, Mistake, ensure};
use crate::policy::locations::Location;
use crate::policy::prices::{self, Price, Prices, Rates};
use crate::policy::raw::{self, Either, Flag, Number};
use crate::policy::read::text_of;
use crate::policy::routes::{RoutePattern, RouteTree};
use crate::policy::usage::UsageRules;

pub fn rules(raw: &raw::Usage, scopes: &mut ScopeBuilder<'_>) -> Checked<UsageRules> {
    let mut tree = RouteTree::default();
    let patterns = each(&raw.patterns, |raw::Text(text)| {
        RoutePattern::parse(text).map_err(|why| Mistake::new(format!("`{text}`: {why}")))
    });
    let patterns = patterns.at("match")?;
    for (index, pattern) in patterns.iter().enumerate() {
        tree.insert(pattern, index)
            .map_err(|_| {
                Mistake::new("an earlier pattern has the same path and method; remove one of them")
            })
            .at(index)
            .at("match")?;
    }
    ensure(!patterns.is_empty() && !raw.input.is_empty(), "it needs `match` and `input`")?;
    let model = raw.model.as_ref().map(raw::RequestSource::locations).unwrap_or_default();
    let is_captured = |location: &Location| match location {
        Location::Capture(name) => {
            patterns.iter().flat_map(RoutePattern::captures).any(|it| it == name)
        }
        _ => true,
    };
    ensure(model.list.iter().all(is_captured), "no pattern of `match` has this capture")
        .at("path")
        .at("model")?;
    let input_estimate = cost::estimate(&raw.estimate.input, scopes).at("input").at("estimate")?;
    let output_estimate =
        cost::estimate(&raw.estimate.output, scopes).at("output").at("estimate")?;
    let terms = || input_estimate.iter().chain(&output_estimate).flat_map(Term::with_parts);
    ensure(terms().all(Term::reads_only_body), "its terms read the body, and have one `weight`")
        .at("estimate")?;
    let paths =
        |fields: &[raw::Field]| -> Vec<_> { fields.iter().map(|field| field.0.clone()).collect() };
    Ok(UsageRules {
        tree,
        patterns,
        model,
        input: paths(&raw.input),
        cached_input: paths(&raw.cached_input),
        cache_write: paths(&raw.cache_write),
        input_includes_cache: Flag::or(&raw.input_includes_cache, false),
        output: paths(&raw.output),
        reasoning: paths(&raw.reasoning),
        total: paths(&raw.total),
        text: paths(&raw.text),
        estimate_fields: terms()
            .flat_map(Term::json_paths)
            .cloned()
            .chain(paths(&raw.estimate.answers))
            .collect(),
        answers: paths(&raw.estimate.answers),
        other_input: paths(&raw.other_input),
        input_estimate,
        output_estimate,
        gen_ai_provider: raw.gen_ai_provider.as_ref().map(|it| it.0.clone()),
        price_prefix: raw::Text::or(&raw.price_prefix, "".into()),
    })
}

pub fn prices(raw: &raw::Named<Either<raw::Text, raw::Price>>, folder: &Path) -> Checked<Prices> {
    let (mut prices, mut patterns) = (Prices::default(), Vec::new());
    for (model, given) in raw {
        match given {
            Either::Short(path) if model.eq_ignore_ascii_case("file") => {
                let file = folder.join(&path.0);
                let read = text_of(&file)
                    .map_err(|error| error.to_string())
                    .and_then(|text| prices::read_file(&text));
                prices.listed = read
                    .map_err(|why| Mistake::new(format!("cannot use {}: {why}", file.display())))
                    .at(model)?;
                prices.file = Some(file);
            }
            Either::Short(_) => {
                return Err(Mistake::new("write it like { input: 2.5, output: 10 }").at(model));
            }
            Either::Long(given) if model == "*" => prices.any = Some(price(given)),
            Either::Long(given) => patterns.push((model, price(given))),
        }
    }
    ensure(!raw.is_empty(), "it has no price; list a model, or remove it")?;
    patterns.sort_by_key(|(model, _)| (model.contains('*'), Reverse(model.len())));
    prices.patterns =
        patterns.into_iter().map(|(model, price)| (Pattern::new(model), price)).collect();
    Ok(prices)
}

fn price(raw: &raw::Price) -> Price {
    let each = |given: &Option<Number>, default| Number::or(given, default) / 1e6;
    let (input, output) = (raw.input.0, each(&raw.output, 0.0));
    let (cached_input, cache_write) =
        (each(&raw.cached_input, input), each(&raw.cache_write, input));
    Price { usual: Rates { input: input / 1e6, cached_input, cache_write, output }, long: None }
}
