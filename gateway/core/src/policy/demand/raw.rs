//! A demand file as it is written.

use serde::Deserialize;

use crate::model::Priority;
use crate::policy::raw::{Count, Either, List, Named, Number, Percent, Span, Text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Demand {
    pub version: Option<Count>,
    pub tasks: Named<Task>,
    pub outage: Option<Either<Span, Outage>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outage {
    pub duration: Span,
    pub after: Option<Span>,
}

/// Adds the keys that a task sets for all its steps and a step for itself. Serde's `flatten`
/// would not refuse unknown keys.
macro_rules! with_call_keys {
    ($name:ident { $($key:ident: $kind:ty,)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            pub provider: Option<Text>,
            pub route: Option<Text>,
            pub account: Option<Text>,
            pub caller: Option<Text>,
            pub priority: Option<Priority>,
            pub values: Named<Text>,
            pub cost: Named<Number>,
            pub duration: Option<Span>,
            pub retries: Option<Percent>,
            pub workers: Option<Count>,
            $(pub $key: $kind,)*
        }
    };
}

with_call_keys!(Task {
    every: Option<Span>,
    rate: Option<Number>,
    per: Option<Span>,
    after: Option<Span>,
    within: Option<Span>,
    steps: Option<List<Step>>,
});

with_call_keys!(Step {
    calls: Option<Count>,
    records: Option<Count>,
    page_size: Option<Count>,
    batch_size: Option<Count>,
    interval: Option<Span>,
});
