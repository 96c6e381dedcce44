//! A provider as it is written.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Cost, Count, Credential, Date, Either, Failure, Field, Flag, Header, Item, Limit, List, Named,
    Percent, Plan, Price, RefusalRule, Regex, Secret, SendCredential, Size, Span, Text, Throttle,
    Usage,
};
use crate::model::{JsonPath, Mode};
use crate::policy::locations::{Location, Locations};
use crate::policy::path::Paths;

/// One API. It needs hosts, a base_url or a preset.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Provider {
    /// A built-in description of a provider, over which the other keys are laid.
    pub preset: Option<Text>,
    /// Its name before, whose spend, pauses and deferred calls it keeps.
    pub was: Option<Text>,
    /// Such as api.example, "*.example:8443" or "*". No port means 80 and 443.
    pub hosts: List<Text>,
    /// Where calls to /NAME/... on the gateway go.
    pub base_url: Option<Text>,
    pub docs: Option<Docs>,
    /// The provider applies to these callers alone.
    pub callers: Option<List<Text>>,
    /// What the gateway adds to each call, so that callers need not hold it.
    pub credential: Option<Either<Secret, Credential>>,
    pub send_credential: SendCredential,
    /// Whose budget a call spends. Default: the whole provider is one account.
    pub account: Option<Account>,
    /// Accounts with a readable name, several keys or a plan of their own.
    pub accounts: Named<NamedAccount>,
    /// Sets of amounts that accounts can name, each in the form of an account's limits.
    pub plans: Named<Named<Plan>>,
    /// Values of a request, such as a model, that scopes and weights can name.
    pub values: Named<Value>,
    /// Which spellings of a path the provider takes for the same. Default: exact.
    pub paths: Option<Paths>,
    /// The most specific match wins, whatever the order.
    #[schemars(with = "Named<Option<Route>>")]
    pub routes: Named<Route>,
    /// A call takes from all its limits at once, or from none.
    #[schemars(with = "Named<Option<Limit>>")]
    pub limits: Named<Limit>,
    /// Find the limits of each scope in throttle.pause, from common headers or from throttles.
    /// Default: false, but true under mode: watch.
    pub learn: Option<Flag>,
    /// Default: the policy's mode.
    pub mode: Option<Mode>,
    /// What a call costs in each unit, where its route does not say.
    #[schemars(with = "Named<Option<Cost>>")]
    pub cost: Named<Cost>,
    pub usage: Option<Usage>,
    /// By model, in which * is anything. The key file names a file in LiteLLM's format.
    pub prices: Option<Named<Either<Text, Price>>>,
    pub cache: Option<Either<Flag, Cache>>,
    pub queue: Queue,
    pub timeout: Timeout,
    /// The longest that the provider takes to count a request once it is sent. Default: 100ms.
    pub margin: Option<Span>,
    /// Take steady latency off the time for which a unit stays counted. Default: true.
    pub latency_credit: Option<Flag>,
    /// Scopes past this many share one. Default: 100000.
    pub max_scopes: Option<Count>,
    pub retry: Retry,
    pub throttle: Throttle,
    /// Refuse calls at once while their host is down. Default: false.
    pub breaker: Option<Either<Flag, Breaker>>,
    /// Store calls that have Egress-Defer, and send them when there is room. Default: false.
    pub defer: Option<Either<Flag, Defer>>,
    /// What to add to the gateway's own refusals. The first that applies is used.
    pub refusals: List<RefusalRule>,
    /// Also send X-RateLimit-* copies of the RateLimit-* fields. Default: false.
    pub x_ratelimit_headers: Option<Flag>,
    /// Where replies have the provider's own id for a call. Default: X-Request-Id.
    pub request_id_header: Option<List<Header>>,
    /// Take traceparent and other tracing headers out of requests. Default: false.
    pub strip_tracing: Option<Flag>,
}

/// Where the provider states its limits, and when that was last read.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Docs {
    pub url: Option<Text>,
    pub reviewed: Option<Date>,
}

/// Declares a struct with the keys that point at a part of a request, followed by its own.
macro_rules! with_request_locations {
    ($(#[$meta:meta])* $name:ident { $($rest:tt)* }) => {
        $(#[$meta])*
        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            /// Request headers.
            pub header: List<Header>,
            /// One item of the header, which is a list: its name, or its position from 1.
            pub item: Option<Item>,
            /// A name=value member of the header, or a parameter of the item.
            pub member: List<Text>,
            /// Query parameters.
            pub query: List<Text>,
            /// A capture of the route, such as shop in /shops/{shop}.
            pub path: Option<Text>,
            /// Fields of the request's JSON body, or of a header whose value is JSON.
            pub json: List<Field>,
            /// Fields of the request's form body.
            pub form: List<Text>,
            /// The method and the path with * for each id, as in GET /items/*.
            pub endpoint: Option<Flag>,
            /// The request's host.
            pub host: Option<Flag>,
            /// Take only what this captures. A value that does not match counts as absent.
            pub pattern: Option<Regex>,
            /// Claims to take from the value if it is a JWT. Its signature is not checked.
            pub jwt: List<Text>,
            $($rest)*
        }

        impl $name {
            /// In the order in which they are tried.
            pub fn locations(&self) -> Locations {
                let mut list = Vec::new();
                list.extend(self.header.iter().map(|name| Location::Header(name.0.clone())));
                list.extend(self.query.iter().map(|name| Location::Query(name.0.clone())));
                list.extend(self.path.iter().map(|name| Location::Capture(name.0.clone())));
                list.extend(self.json.iter().map(|field| Location::Body(field.0.clone())));
                list.extend(self.form.iter().map(|name| Location::Body(JsonPath::form(&name.0))));
                list.extend(Flag::or(&self.endpoint, false).then_some(Location::Endpoint));
                list.extend(Flag::or(&self.host, false).then_some(Location::Host));
                Locations {
                    list,
                    item: self.item.as_ref().map(|item| item.0.clone()),
                    members: self.member.iter().map(|member| member.0.clone()).collect(),
                    capture: self.pattern.as_ref().map(|it| it.0.clone()),
                    jwt_claims: self.jwt.iter().map(|claim| claim.0.clone()).collect(),
                }
            }
        }
    };
}

with_request_locations! {
    /// The first of header, query, path, json, form, endpoint and host that the request has.
    Account {
        /// What becomes of a value that is not in accounts. Default: separate.
        pub unlisted: Option<Unlisted>,
        /// Where a request names one of the provider's plans.
        pub plan: Option<RequestSource>,
        /// The value is no secret: it is the account's name. Default: false.
        pub show: Option<Flag>,
    }
}

with_request_locations! {
    /// The first of header, query, path, json, form, endpoint and host that the request has.
    Value {
        /// The value is no secret: show it as it is, not as a hash. Default: false.
        pub show: Option<Flag>,
        /// Names that stand for every value that fits their patterns, in which * is anything.
        pub aliases: Named<List<Text>>,
    }
}

with_request_locations! {
    /// The first of header, query, path, json, form, endpoint and host that the request has.
    RequestSource {}
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unlisted {
    #[default]
    Separate,
    Shared,
    Deny,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NamedAccount {
    /// Found bare, after any scheme word, or inside Basic.
    pub keys: List<Secret>,
    /// Their calls belong here when no key matches.
    pub callers: List<Text>,
    /// Its name before, whose spend and pauses it keeps.
    pub was: Option<Text>,
    /// Replaces the provider's credential.
    pub credential: Option<Either<Secret, Credential>>,
    /// One of the provider's plans.
    pub plan: Option<Text>,
    /// How this account's limits differ. Each replaces its plan's entry for that limit.
    pub limits: Named<Plan>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// Such as "GET /items/{id}", "PUT|DELETE /items/*" or "/search/**".
    #[serde(rename = "match")]
    pub patterns: List<Text>,
    /// What a call costs in each unit.
    #[schemars(with = "Named<Option<Cost>>")]
    pub cost: Named<Cost>,
    pub cache: Option<Either<Flag, Cache>>,
    /// Whether a call is safe to send twice. Default: as its method says.
    pub idempotent: Option<Flag>,
}

/// A route's settings are laid over the provider's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    /// Freshness for a 200 that states none.
    pub ttl: Option<Span>,
    /// Ask the provider every time, conditionally.
    pub revalidate: Option<Flag>,
    /// Request headers to leave out of the key. Never a credential.
    pub ignore_headers: Option<List<Header>>,
    /// How far past its freshness a copy may stand in for a refusal.
    pub stale_when_limited: Option<Span>,
    /// How far past its freshness a copy may be served when the provider gives no reply. Default: 10m.
    pub stale_when_unreachable: Option<Span>,
    /// On a route: with POST, its POSTs are reads, and are cached as GET and HEAD are.
    pub methods: Option<List<Text>>,
    /// Take Set-Cookie out of replies, so that they can be kept.
    pub drop_cookies: Option<Flag>,
    /// The provider's validators cover the body alone, so a 304 does not vouch for Link.
    pub unvalidated_links: Option<Flag>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    /// All of a call's waiting. Default: 10s.
    pub max_wait: Option<Span>,
    /// Calls waiting for this provider on one node. Default: 10000.
    pub max_size: Option<Count>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeout {
    /// Default: 10s.
    pub connect: Option<Span>,
    /// The longest silence from the provider. Default: 10m.
    pub idle: Option<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// Attempts in all. Default: 1, which is no retry.
    pub attempts: Option<Count>,
    /// Retries as a share of recent calls. Default: 10%.
    pub budget: Option<Percent>,
    /// The provider makes a call with this header safe to repeat.
    pub idempotency_header: Option<Header>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// How many failures in a row at one host begin an outage. Default: 5.
    pub after: Option<Count>,
    /// What counts as a failure. Default: [connect, timeout, 5xx].
    pub on: Option<List<Failure>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Defer {
    /// Attempts in all, for a call that is safe to repeat. Default: retry.attempts if given, or 10.
    pub attempts: Option<Count>,
    /// Calls that have not ended. Default: 1000000.
    pub max_calls: Option<Count>,
    /// All stored calls and replies. Default: 1GiB.
    pub max_size: Option<Size>,
    /// One request's body. Default: 4MiB.
    pub max_body: Option<Size>,
    /// The body of one reply. A longer reply is not kept. Default: 4MiB.
    pub max_reply: Option<Size>,
    /// The most that Egress-Defer may ask for. Default: 35d.
    pub max_age: Option<Span>,
    /// How long a call can be read once it has ended. Default: 7d.
    pub keep: Option<Span>,
}
