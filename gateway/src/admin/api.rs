//! The bodies of the JSON API's requests and replies. The comments on them are the OpenAPI
//! document's descriptions, and a `rename` keeps a schema's published name.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outpace_core::model::{AmountOrigin, Incident, Kind, Limit, Mode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::deferred::State;

/// The status of this node.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    pub policy_revision: String,
    /// The policy on disk is invalid, so an older one is in force.
    pub reload_failed: bool,
    /// Why the store cannot be used, if it cannot.
    pub store_trouble: Option<String>,
    /// What should be changed in a store that can be used.
    pub store_warning: Option<String>,
    pub draining: bool,
    /// The request's token may not pause, resume or purge.
    pub read_only: bool,
    pub providers: Vec<ProviderLoad>,
    /// How many hosts this node's breakers take to be down.
    #[serde(default)]
    pub hosts_down: usize,
    /// The oldest 100 of those outages.
    #[serde(default)]
    pub outages: Vec<Outage>,
    /// What `/v1/usage` can group by, besides time. Empty if no usage is recorded.
    #[serde(default)]
    pub usage_names: Vec<String>,
}

/// Calls to this host get a 503 with the reason `provider_down`, until a probe is answered.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Outage {
    pub provider: String,
    /// With its port.
    pub host: String,
    /// A status such as `500`, or a refusal's reason such as `connect_failed`.
    pub last_failure: String,
    /// How long it has lasted.
    pub seconds: f64,
    /// Until the next call is sent as a probe.
    pub next_probe_seconds: f64,
}

/// This node's calls to one provider.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ProviderLoad {
    pub name: String,
    pub calls_per_second: f64,
    pub in_flight: usize,
    pub waiting: usize,
    pub oldest_seconds: f64,
    /// Deferred calls that wait, on all nodes. They are not part of `waiting`. Null without the store.
    pub deferred_waiting: Option<u64>,
    #[serde(default)]
    pub mode: Mode,
    /// Null unless the mode is `watch`.
    pub watched: Option<Watched>,
    /// Nearly every recent call had an account that this node had not seen before.
    #[serde(default)]
    pub accounts_keep_changing: bool,
}

/// The calls that this node has watched since it started, and what enforcing would have done to them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Watched {
    pub calls: u64,
    /// By a refusal's reason, such as `limit` or `paused`.
    pub would_have_waited: BTreeMap<String, u64>,
    /// By reason.
    pub would_have_refused: BTreeMap<String, u64>,
}

/// The size of a list, and how to get its next page.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PageInfo {
    /// How many rows match the filter, on all pages.
    pub total: usize,
    /// The `cursor` for the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Budgets {
    pub budgets: Vec<Budget>,
    #[serde(flatten)]
    pub page_info: PageInfo,
}

/// One limit, for one scope.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    pub provider: String,
    pub limit: String,
    /// Such as `account=acme`. Empty for the whole provider; `*` is any value that has spent nothing.
    pub scope: String,
    pub kind: LimitKind,
    pub unit: String,
    /// If `origin` is `open`, this and `remaining` are too high to mean anything.
    pub capacity: f64,
    pub origin: AmountOrigin,
    /// How long the whole capacity takes to come back. Null for concurrency.
    pub window_seconds: Option<f64>,
    /// The operator chose this amount; it is not one of the provider's limits.
    pub own_budget: bool,
    pub enforce: bool,
    /// By the gateway's count. Above `capacity` while there is debt.
    pub used: f64,
    /// By the gateway's count.
    pub remaining: f64,
    /// What the provider last said was left, less what has been spent since.
    pub observed_remaining: Option<f64>,
    /// Until a call may go whatever `observed_remaining` is, to check it. Null if there is no such
    /// count, or if the provider said when it resets.
    pub probe_seconds: Option<f64>,
    /// Until all that is used has come back, by the gateway's count or the provider's, whichever
    /// leaves less.
    pub reset_seconds: f64,
    /// What all nodes have spent in the last two minutes, in units a second. For a window of a minute or
    /// less, it is this node's alone.
    pub pace_per_second: f64,
    /// Until nothing is left, at that pace. Null if that pace can go on for good.
    pub runs_out_seconds: Option<f64>,
    pub state: BudgetState,
    /// A pause stops the calls that would spend it. `state` is then never `ok`.
    #[serde(default)]
    pub paused: bool,
    /// `state` is `ok`, but the budget would run out if a pace that has only just begun went on.
    #[serde(default)]
    pub too_early: bool,
    /// The cost of a call that this node has had to refuse or hold back, if the budget still has too little for it.
    pub held_cost: Option<f64>,
    /// Null if this node has lately spent nothing, or if it already tracks as many busier budgets
    /// as it can.
    pub recent: Option<Recent>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    Rate,
    Bucket,
    Quota,
    Concurrency,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BudgetState {
    Ok,
    /// It holds calls back for now: what is used comes back within a minute, or what is left is kept for
    /// other callers, or it is paused.
    AtLimit,
    /// At this pace it runs out before it resets.
    RunningOut,
    /// Too little is left for a call, and its reset is over a minute away.
    Spent,
}

/// What this node has lately spent of a budget.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Recent {
    pub step_seconds: f64,
    /// Units in each step, oldest first. The last step is still filling.
    pub steps: Vec<f64>,
    /// The caller that spends fastest comes first, and of idle ones the one that spent most.
    pub callers: Vec<CallerSpend>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CallerSpend {
    /// `other` stands for all callers but the eight that spent most.
    pub caller: String,
    /// In a quota's present period; for other limits, over the recent steps.
    pub spent: f64,
    pub pace_per_second: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Spenders {
    /// Those that spend fastest for their limit come first, and then idle ones by `share`.
    pub spenders: Vec<Spender>,
    #[serde(flatten)]
    pub page_info: PageInfo,
}

/// One caller's part in one budget. Under a limit whose window is five minutes or less, it is this node's alone.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Spender {
    pub provider: String,
    pub limit: String,
    pub scope: String,
    pub unit: String,
    #[serde(flatten)]
    pub spend: CallerSpend,
    /// `spent`, as a fraction of what the limit allows in that time.
    pub share: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Queues {
    /// The longest first.
    pub queues: Vec<Queue>,
    #[serde(flatten)]
    pub page_info: PageInfo,
}

/// One caller's calls that wait on one account, on this node.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub provider: String,
    pub account: String,
    pub caller: String,
    pub size: usize,
    pub oldest_seconds: f64,
    /// The limits that have no room for the oldest call.
    pub limits: Vec<String>,
    /// A pause, or the slow start after one, holds the oldest call.
    pub paused: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Pauses {
    pub pauses: Vec<Pause>,
    #[serde(flatten)]
    pub page_info: PageInfo,
}

/// A scope can have two: an operator's, and the provider's.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Pause {
    pub provider: String,
    /// Empty for the whole provider.
    pub scope: String,
    pub cause: PauseCause,
    /// The reason that the operator gave, if an operator made the pause.
    pub reason: Option<String>,
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Null if it lasts until it is resumed, or until a probe is answered.
    pub remaining_seconds: Option<f64>,
    /// Its provider is only watched, so it holds no call back.
    #[serde(default)]
    pub watched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", rename = "Cause")]
pub enum PauseCause {
    Operator,
    /// The provider's wait could not be read, and the policy says to hold the scope.
    Held,
    /// The provider said that the allowance is used up. Ending this takes `force`.
    Exhausted,
    /// The provider said to wait. Ending this takes `force`.
    Throttled,
    /// The wait is over: a probe is out, or the pace is climbing.
    Recovering,
}

/// Pauses the calls to a provider, or to one scope of it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "PauseOrder")]
pub struct PauseRequest {
    /// `*` stands for every provider that is enforced and has such a scope.
    pub provider: String,
    /// Such as `account=acme`, `caller=export` or `group=search`. Without it or `key`, the whole provider.
    pub scope: Option<String>,
    /// An API key, whose account joins the scope. It is neither kept nor logged.
    pub key: Option<String>,
    pub reason: String,
    /// Without it, the pause lasts until it is resumed.
    pub seconds: Option<f64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "ResumeOrder")]
pub struct ResumeRequest {
    /// `*` ends the operator's pause of the scope at every provider.
    pub provider: String,
    /// As for a pause.
    pub scope: Option<String>,
    /// As for a pause.
    pub key: Option<String>,
    pub reason: Option<String>,
    /// Also end the wait that the provider asked for, and clear all of the provider's counts in the
    /// scope. Without it, only the counts that leave under 1% of their limit are cleared.
    #[serde(default)]
    pub force: bool,
    /// A scope can have an operator's pause and the provider's. This ends only one of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<PausedBy>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub enum PausedBy {
    Operator,
    Provider,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LookUpRequest {
    /// An API key. It is neither kept nor logged.
    pub key: String,
}

#[derive(Serialize, JsonSchema)]
pub struct FoundAccounts {
    /// One for each provider at which the key would have an account of its own.
    pub accounts: Vec<FoundAccount>,
    /// The text is part of a name that the lists show, so it is no secret.
    pub is_name: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct FoundAccount {
    pub provider: String,
    pub account: String,
    /// The policy names the account, or it has a budget, a queue or a pause there.
    pub in_use: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequest {
    pub provider: String,
    /// As for a pause, or as `/v1/budgets` shows it. The scopes inside it are included.
    pub scope: Option<String>,
    /// As for a pause.
    pub key: Option<String>,
    /// Only this limit. Default: all of the provider's.
    pub limit: Option<String>,
    /// Forget what the provider last said was left, in place of the amounts that were learned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Forgotten {
    pub provider: String,
    pub scope: String,
    /// The limits of which something had been learned.
    pub forgotten: Vec<LimitAndScopes>,
}

/// A scope's pauses after a request to pause or resume it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename = "Ordered")]
pub struct ScopePauses {
    pub provider: String,
    pub scope: String,
    /// What holds its calls now: its own pauses, and those of any scope that contains it.
    pub pauses: Vec<Pause>,
    /// The provider's counts that the request cleared. The gateway's own spend stays counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleared: Vec<LimitAndScopes>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LimitAndScopes {
    pub limit: String,
    /// For how many scopes.
    pub scopes: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Incidents {
    /// Newest first. Under a filter, a page may be short and still have a next.
    pub incidents: Vec<Incident>,
    /// The `cursor` for the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Calls {
    /// For each provider that defers calls or has some stored.
    pub backlogs: Vec<Backlog>,
    /// Oldest first. Under a filter, a page may be short or empty and still have a next.
    pub calls: Vec<DeferredCall>,
    /// The `cursor` for the next page, if there is one.
    pub next: Option<String>,
}

/// One provider's deferred calls, on all nodes. A call that has ended counts while it is kept.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Backlog {
    pub provider: String,
    pub waiting: u64,
    pub running: u64,
    pub done: u64,
    pub failed: u64,
    pub expired: u64,
    pub superseded: u64,
    pub cancelled: u64,
    pub unknown: u64,
    // The eight counts above, in the order of `State::ALL`. Only the metrics read this.
    #[serde(skip)]
    pub by_state: [u64; 8],
    /// Calls that need a person: failed, unknown or held, and not yet dismissed.
    pub review: u64,
    /// Waiting calls whose credential the provider keeps rejecting.
    #[serde(default)]
    pub held: u64,
    /// The age of the oldest waiting call.
    pub oldest_seconds: f64,
    /// Until the last waiting call is sent, if no other call spends. Null if that cannot be known,
    /// as under a pause that lasts until it is resumed.
    pub drain_seconds: Option<f64>,
    pub size_bytes: u64,
    /// The cap on `waiting` and `running` together. Null if the policy has no such provider.
    pub max_calls: Option<u64>,
    /// The cap on `size_bytes`.
    pub max_size_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DeferredCall {
    /// The first half of its id. It gives no right to the call's reply.
    pub reference: String,
    pub provider: String,
    pub account: String,
    pub caller: String,
    pub method: String,
    /// The route's template, never the path.
    pub route: Option<String>,
    pub state: State,
    pub reason: String,
    pub detail: String,
    pub attempts: u32,
    /// The HTTP status of the provider's last reply.
    pub status: Option<u16>,
    /// The call needs a person: it failed, is held or has an unknown result, and it has not been dismissed.
    pub review: bool,
    #[schemars(with = "String")]
    pub submitted_at: Timestamp,
    #[schemars(with = "String")]
    pub deadline: Timestamp,
    #[schemars(with = "Option<String>")]
    pub ended_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "CancelOrder")]
pub struct CancelRequest {
    /// The reference of a waiting call.
    pub reference: String,
}

/// Takes calls off the list of those that need a person. Needs exactly one member.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "DismissOrder")]
pub struct DismissRequest {
    pub reference: Option<String>,
    /// Dismisses all of this provider's calls.
    pub provider: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Dismissed {
    pub dismissed: usize,
}

/// Needs at least one member. With both, a reply must fit both.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename = "PurgeOrder")]
pub struct PurgeRequest {
    pub provider: Option<String>,
    /// The beginning of the provider's URL.
    pub prefix: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Purged {
    /// The replies that this node dropped.
    pub purged: usize,
    /// Only with a shared store. If it is false, the store is down, and the other nodes get the purge
    /// when it is back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_to_nodes: Option<bool>,
}

/// An error, as in RFC 9457.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ProblemDetails {
    pub title: String,
    pub status: u16,
    pub detail: String,
}

impl LimitKind {
    /// An open limit has the kind that it will have once its amount is known.
    pub fn of(limit: &Limit) -> LimitKind {
        match limit.auto.as_ref().filter(|_| limit.is_open()).map_or(&limit.kind, |auto| &auto.kind)
        {
            Kind::Rate { .. } => LimitKind::Rate,
            Kind::Bucket { .. } => LimitKind::Bucket,
            Kind::Quota(_) => LimitKind::Quota,
            Kind::Concurrency => LimitKind::Concurrency,
        }
    }
}

impl Pause {
    /// A scope that is recovering is listed among the pauses, but lets some calls through.
    pub fn stops_calls(&self) -> bool {
        self.cause != PauseCause::Recovering
    }
}

/// The name of an enum's variant, as the API's JSON spells it.
pub fn json_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
