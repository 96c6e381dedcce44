//! A provider's `refusals` as they are written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{List, Named, Span, Statuses, Text};

/// Headers and JSON members to add to a refusal. In both, {wait} stands for the seconds of
/// Retry-After, and {reset} for the Unix time at which they end.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RefusalRule {
    /// Default: 429.
    pub status: List<Statuses>,
    /// Only for a refusal whose Retry-After is at most this.
    pub within: Option<Span>,
    pub headers: Named<Text>,
    #[schemars(with = "Named<serde_json::Value>")]
    pub json: Named<Json>,
}

/// Any YAML value. The deserializer knows this type by the names of its variants.
#[derive(Deserialize)]
pub enum Json {
    Null,
    Text(String),
    List(Vec<Json>),
    Map(Named<Json>),
}
