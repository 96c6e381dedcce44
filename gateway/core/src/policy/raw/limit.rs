//! Limits and costs as they are written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Allowance, Condition, Either, Field, Flag, Header, Item, List, Named, Number, Part,
    RefillSource, Refund, Regex, Source, Span, Text, WindowSource, Zone,
};
use crate::model::{Name, TimeFormat};

/// Declares a struct with the keys that an override can change, followed by its own. Serde's
/// `flatten` would not refuse unknown keys.
macro_rules! with_limit_settings {
    ($(#[$meta:meta])* $name:ident { $($rest:tt)* }) => {
        #[derive(Default, Deserialize, JsonSchema)]
        $(#[$meta])*
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            /// At most this much in any interval of length per.
            pub rate: Option<Allowance>,
            /// A token bucket of this size, which gains refill every per.
            pub bucket: Option<Allowance>,
            /// At most this much in each calendar period.
            pub quota: Option<Allowance>,
            /// At most this many calls in flight.
            pub concurrency: Option<Allowance>,
            /// With auto, the amount that is assumed until a reply states one.
            pub start: Option<Number>,
            /// A duration; for a quota, one of minute, hour, day, week and month.
            pub per: Option<Text>,
            /// What a bucket gains every per.
            pub refill: Option<Number>,
            /// Space a rate's calls evenly. Default: false.
            pub spread: Option<Flag>,
            /// A quota's time zone. Default: UTC.
            pub timezone: Option<Zone>,
            /// A weekly quota's first weekday (default monday), or a monthly one's day (default 1).
            pub start_day: Option<Text>,
            /// Amounts that only that caller may spend, and spends first.
            pub reserve: Option<Named<Part>>,
            pub headroom: Option<Headroom>,
            /// With false, the limit counts and reports but stops nothing. Default: true.
            pub enforce: Option<Flag>,
            $($rest)*
        }
    };
}

with_limit_settings! {
    /// It has one of rate, bucket, quota and concurrency.
    Limit {
        /// Its name before, whose spend it keeps.
        pub was: Option<Text>,
        /// requests (the default), seconds spent upstream, or any name that cost prices.
        pub unit: Option<Text>,
        /// The scope that it is counted in. Default: [account], or for a top-level limit [], which is all calls.
        pub by: Option<List<Text>>,
        /// It applies to these routes alone.
        pub routes: Option<List<Text>>,
        /// It applies to every call but those of these routes.
        pub except_routes: List<Text>,
        /// It applies only to calls that have one of the listed values for each of these scope names.
        pub only: Named<List<Text>>,
        /// Other amounts for named values of the scope.
        pub overrides: Named<Plan>,
        pub observe: Option<Observe>,
        /// Replies whose cost is given back. Default: none, but 4xx and 5xx for a cap on money.
        pub refund: Option<List<Refund>>,
        /// For a top-level limit, the providers that it covers. Default: all that price its unit.
        pub providers: Option<List<Text>>,
        /// Labels it as our own budget, not one of the provider's limits. Default: false.
        pub own_budget: Option<Flag>,
        #[serde(skip)]
        pub learns: Option<Learns>,
        /// The name under which a top-level limit was written.
        #[serde(skip)]
        pub stored_as: Option<Name>,
    }
}

with_limit_settings! {
    /// The keys of the limit that differ here.
    #[schemars(rename = "Changes")]
    LimitSettings {}
}

impl Limit {
    /// The limit's settings, with those that `changes` has in place of its own.
    pub fn settings(&self, changes: &LimitSettings) -> LimitSettings {
        LimitSettings {
            rate: changes.rate.as_ref().or(self.rate.as_ref()).cloned(),
            bucket: changes.bucket.as_ref().or(self.bucket.as_ref()).cloned(),
            quota: changes.quota.as_ref().or(self.quota.as_ref()).cloned(),
            concurrency: changes.concurrency.as_ref().or(self.concurrency.as_ref()).cloned(),
            start: changes.start.as_ref().or(self.start.as_ref()).cloned(),
            per: changes.per.as_ref().or(self.per.as_ref()).cloned(),
            refill: changes.refill.as_ref().or(self.refill.as_ref()).cloned(),
            spread: changes.spread.as_ref().or(self.spread.as_ref()).cloned(),
            timezone: changes.timezone.as_ref().or(self.timezone.as_ref()).cloned(),
            start_day: changes.start_day.as_ref().or(self.start_day.as_ref()).cloned(),
            reserve: changes.reserve.as_ref().or(self.reserve.as_ref()).cloned(),
            headroom: changes.headroom.as_ref().or(self.headroom.as_ref()).cloned(),
            enforce: changes.enforce.as_ref().or(self.enforce.as_ref()).cloned(),
        }
    }
}

/// Marks the limits that `learn` adds.
#[derive(Clone, Copy)]
pub enum Learns {
    FromCommonHeaders,
    FromThrottles,
}

/// The keys of which a limit has exactly one.
pub const KINDS: [&str; 4] = ["rate", "bucket", "quota", "concurrency"];

impl LimitSettings {
    /// Those of [`KINDS`] that are set, with their amounts.
    pub fn amounts(&self) -> impl Iterator<Item = (&'static str, &Allowance)> {
        let amounts = [&self.rate, &self.bucket, &self.quota, &self.concurrency];
        KINDS.into_iter().zip(amounts).filter_map(|(kind, amount)| Some((kind, amount.as_ref()?)))
    }
}

/// An override or an account's plan: another amount, or other settings.
pub type Plan = Either<Allowance, LimitSettings>;

/// The last part of the shared amount, which calls of that priority or below may not take.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Headroom {
    pub low: Option<Part>,
    pub normal: Option<Part>,
    pub high: Option<Part>,
}

/// Where the provider states its own count, and the limit's amount. A plain name is a header's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Observe {
    /// The amount. It is followed with auto, and where it is below a typed amount.
    pub limit: Option<Either<Header, Source>>,
    /// The window of a rate, or the time in which a bucket gains its refill.
    pub window: Option<Either<Header, WindowSource>>,
    /// The amount is stated for this longer period, or for window. The rate gets its part, rounded up.
    pub part_of: Option<Span>,
    /// What a bucket gains every per.
    pub refill: Option<Either<Header, RefillSource>>,
    /// The provider's name for the budget that a call fell in. Each is counted apart.
    pub pool: Option<Either<Header, Source>>,
    /// What is left.
    pub remaining: Option<Either<Header, Source>>,
    /// What was used, as 32 or as 32/40.
    pub used: Option<Either<Header, Source>>,
    /// When the count starts afresh.
    pub reset: Option<Either<Header, Source>>,
    /// How reset is written. Default: seconds.
    pub format: Option<TimeFormat>,
    /// All must hold for the reply to be about this limit, or with pool, about its own pool.
    pub when: List<Condition>,
}

pub type Cost = Either<Number, Metered>;

/// A cost that is read from the call. Each part is a sum of terms.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Metered {
    /// From the request: reserved on admission. Default: 1.
    pub estimate: List<Either<Number, RequestTerm>>,
    /// From the reply: replaces the estimate.
    pub settle: List<Either<Number, ReplyTerm>>,
}

/// One of json, form, header, query, length, size, text and max, times a weight.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestTerm {
    /// The number in the first of these fields that the body has.
    pub json: List<Field>,
    /// The number in the first of these fields that a form body has.
    pub form: List<Text>,
    /// The number in this header. With json or form, in that field of the header's value.
    pub header: List<Header>,
    /// One item of the header, which is a list: its name, or its position from 1.
    pub item: Option<Item>,
    /// A name=value member of the header, or a parameter of the item.
    pub member: List<Text>,
    /// The number in the first of these query parameters that the request has.
    pub query: List<Text>,
    /// The length of the first of these arrays that the body has.
    pub length: List<Field>,
    /// The body's size in bytes, less the files that are inline in its JSON.
    pub text: Option<Flag>,
    /// The body's size in bytes.
    pub size: Option<Flag>,
    /// The largest of these terms. A list among them is a sum.
    pub max: List<List<Either<Number, RequestTerm>>>,
    /// Take only what this captures.
    pub pattern: Option<Regex>,
    /// Stands in for a field that is absent. Default: 0.
    pub default: Option<Number>,
    /// Default: 1.
    pub weight: Option<Either<Number, Weights>>,
}

/// One of header, json, form and length, times a weight.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplyTerm {
    /// With json or form, the number is in that field of the header's value.
    pub header: List<Header>,
    /// One item of the header, which is a list: its name, or its position from 1.
    pub item: Option<Item>,
    /// A name=value member of the header, or a parameter of the item.
    pub member: List<Text>,
    /// Take only what this captures in the header or the json field.
    pub pattern: Option<Regex>,
    /// The number in the first of these fields that the body, or its last event with one, has.
    pub json: List<Field>,
    /// The number in the first of these fields that a form body has.
    pub form: List<Text>,
    /// The length of the first of these arrays that the body has.
    pub length: List<Field>,
    /// Stands in for a value that is absent. Without it, such a reply keeps the estimate.
    pub default: Option<Number>,
    /// Default: 1.
    pub weight: Option<Either<Number, Weights>>,
}

/// A weight that differs by a value of the call.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Weights {
    /// A declared value, or any other name that a scope can have.
    pub by: Text,
    pub values: Named<Number>,
    /// For every other value.
    pub default: Number,
}
