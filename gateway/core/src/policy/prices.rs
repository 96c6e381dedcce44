//! What each model's tokens cost.

use std::collections::HashMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::model::{Name, Pattern};

/// The unit that prices are in.
pub const USD: &str = "usd";

/// Dollars for one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    pub input: f64,
    pub cached_input: f64,
    pub cache_write: f64,
    pub output: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    pub usual: Rates,
    /// For a call whose input is over this many tokens.
    pub long: Option<(f64, Rates)>,
}

#[derive(Default)]
pub struct Prices {
    /// The policy's own, the most specific first. `"*"` is not among them.
    pub patterns: Vec<(Pattern, Price)>,
    /// From `file`, by name in small letters.
    pub listed: HashMap<String, Price>,
    pub any: Option<Price>,
    pub file: Option<PathBuf>,
}

impl Prices {
    /// A name in the file may have `prefix` before it.
    pub fn of(&self, model: Option<&str>, prefix: &Name) -> Option<Price> {
        let named = model.map(str::to_lowercase).and_then(|model| {
            let own = self.patterns.iter().find(|(pattern, _)| pattern.fits_with_case(&model));
            let prefixed = || self.listed.get(&format!("{prefix}{model}"));
            own.map(|(_, price)| price)
                .or_else(prefixed)
                .or_else(|| self.listed.get(&model))
                .copied()
        });
        named.or(self.any)
    }
}

/// Reads a file in the format of LiteLLM's `model_prices_and_context_window.json`. A model that is not
/// priced by the token is left out, so that it has no price and not one of zero.
pub fn read_file(text: &str) -> Result<HashMap<String, Price>, String> {
    let models: HashMap<String, Value> = serde_json::from_str(text)
        .map_err(|error| format!("it is not a JSON object of models: {error}"))?;
    let mut prices = HashMap::new();
    for (name, model) in models.iter().filter(|(name, _)| *name != "sample_spec") {
        let price = price_in(model)
            .map_err(|field| format!("{field} of the model {name:?} is not a number from 0 up"))?;
        prices.extend(price.map(|price| (name.to_lowercase(), price)));
    }
    if prices.is_empty() {
        Err("no model in it has input_cost_per_token".into())
    } else {
        Ok(prices)
    }
}

/// The error is the name of a bad field.
fn price_in(model: &Value) -> Result<Option<Price>, String> {
    let rate = |field: String| match &model[&field] {
        Value::Null => Ok(None),
        given => given.as_f64().filter(|rate| *rate >= 0.0).map(Some).ok_or(field),
    };
    let rates = |ending: &str, usual: Option<Rates>| -> Result<Option<Rates>, String> {
        let has_no_output =
            matches!(model["mode"].as_str(), Some("embedding" | "moderation" | "rerank"));
        let output = rate(format!("output_cost_per_token{ending}"))?
            .or(usual.map(|it| it.output))
            .or(has_no_output.then_some(0.0));
        let Some((input, output)) = rate(format!("input_cost_per_token{ending}"))?.zip(output)
        else {
            return Ok(None);
        };
        let cached_input = rate(format!("cache_read_input_token_cost{ending}"))?
            .or(usual.map(|it| it.cached_input));
        let cache_write = rate(format!("cache_creation_input_token_cost{ending}"))?;
        Ok(Some(Rates {
            input,
            cached_input: cached_input.unwrap_or(input),
            cache_write: cache_write.unwrap_or(input),
            output,
        }))
    };
    let Some(usual) = rates("", None)? else { return Ok(None) };
    let thousands = |field: &String| {
        field
            .strip_prefix("input_cost_per_token_above_")?
            .strip_suffix("k_tokens")?
            .parse::<u32>()
            .ok()
    };
    let long = match model.as_object().and_then(|fields| fields.keys().filter_map(thousands).min())
    {
        Some(from) => rates(&format!("_above_{from}k_tokens"), Some(usual))?
            .map(|it| (f64::from(from) * 1e3, it)),
        None => None,
    };
    Ok(Some(Price { usual, long }))
}
