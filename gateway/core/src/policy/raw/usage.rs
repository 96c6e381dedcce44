//! A provider's tokens and prices, as they are written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Either, Field, Flag, List, Number, RequestSource, RequestTerm, Text};

/// Where calls state the tokens that are billed. Each list of fields gives the first that a reply has.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Usage {
    /// The calls that always use tokens, as in a route.
    #[serde(rename = "match")]
    pub patterns: List<Text>,
    /// Where a request names its model. A path is a capture of match.
    pub model: Option<RequestSource>,
    pub input: List<Field>,
    /// Input that was read from the provider's cache.
    pub cached_input: List<Field>,
    /// Input that was written to that cache.
    pub cache_write: List<Field>,
    /// Input that the input field leaves out, such as the results of tools.
    pub other_input: List<Field>,
    /// Whether input counts cached_input and cache_write as well. Default: false.
    pub input_includes_cache: Option<Flag>,
    pub output: List<Field>,
    /// Output that the output field leaves out.
    pub reasoning: List<Field>,
    /// The sum of them all. What the others leave of it counts as output.
    pub total: List<Field>,
    /// The text that is generated, from which output is estimated where a reply does not state it.
    pub text: List<Field>,
    pub estimate: UsageEstimate,
    /// What comes before a model's name in a file of prices, such as azure/.
    pub price_prefix: Option<Text>,
    /// The gen_ai.provider.name of its spans. Default: the provider's name.
    pub gen_ai_provider: Option<Text>,
}

/// The tokens that a request may use. Each is a sum of terms, as in a cost.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UsageEstimate {
    pub input: List<Either<Number, RequestTerm>>,
    pub output: List<Either<Number, RequestTerm>>,
    /// The fields that say how many answers are wanted, each of that output.
    pub answers: List<Field>,
}

/// US dollars for a million tokens.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: Number,
    /// Default: 0, as for a model that only embeds.
    pub output: Option<Number>,
    /// Default: as input.
    pub cached_input: Option<Number>,
    /// Default: as input.
    pub cache_write: Option<Number>,
}
