//! One provider's limits, each with a comment that gives its evidence.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{comment, counted, entry, grouped, indented, scalar};
use crate::learn::{Finding, Spread};
use crate::model::{AmountOrigin, Kind, Limit, Name, Scope};
use crate::policy::read::{self, Content, Node};
use crate::policy::{Policy, Provider};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SuggestedLimit {
    pub provider: String,
    /// Its name in the policy in force.
    pub limit: String,
    pub origin: AmountOrigin,
    /// That of the median scope, as in `20 in 1s`.
    pub allows: String,
    /// As in the policy's comment.
    pub evidence: String,
}

/// Takes `limits` out of `written`, which is the provider's node, and returns what goes in its place.
/// Also returns whether the provider has the limits that `learn` adds.
pub fn write(
    policy: &Policy,
    provider: &Provider,
    written: &mut Node,
    finding: impl Fn(&Provider, &Limit) -> Finding,
    found: &mut Vec<SuggestedLimit>,
) -> (String, bool) {
    let mut own = own_limits(written);
    let (mut text, mut has_entries, mut learns) = (String::new(), false, false);
    for summary in provider.limit_summaries() {
        let (limit, finding) = (&summary.limit, finding(provider, &summary.limit));
        let (spread, mut node) = (finding.spread(), own.remove(&limit.name));
        let evidence = evidence(policy, limit, &finding, spread.as_ref());
        found.extend(spread.as_ref().map(|Spread { median, .. }| SuggestedLimit {
            provider: provider.name.to_string(),
            limit: limit.name.to_string(),
            origin: median.origin,
            allows: allows(median),
            evidence: evidence.clone(),
        }));
        if limit.auto.is_some() && limit.amount_sources().is_none() {
            learns = true;
            text += &comment(&evidence);
            // One typed limit would hold the calls of every pool to the amount of one.
            if let Some(Spread { median, .. }) = spread.filter(|_| !finding.has_other_pools) {
                let name = free_name(provider, median.origin);
                let by = summary.by.join(", ");
                text += &format!("{name}: {{ {}, by: [{by}] }}\n", typed(median));
                has_entries = true;
            }
            continue;
        }
        if let Some(start) = spread.and_then(|spread| start(limit, &spread.least.1)) {
            let mut keys = node.map(|node| node.entries().to_vec()).unwrap_or_default();
            keys.retain(|(key, _)| !key.eq_ignore_ascii_case("start"));
            keys.push(("start".into(), scalar(start)));
            node = Some(Node { line: None, value: Content::Map(keys) });
        }
        has_entries |= node.is_some();
        text += &match node {
            Some(node) => comment(&evidence) + &entry(&limit.name, &node),
            None => comment(&format!("{}, of the preset: {evidence}", limit.name)),
        };
    }
    for (name, node) in own.entries() {
        text += &(comment("turned off in the policy") + &entry(name, node));
        has_entries = true;
    }
    // An empty `limits` would remove those of the preset.
    (if has_entries { format!("limits:\n{}", indented(&text)) } else { text }, learns)
}

/// Takes them out of `provider`. A `null` for all of a preset's limits becomes one for each.
fn own_limits(provider: &mut Node) -> Node {
    let Some(limits) = provider.remove("limits") else { return Node::default() };
    let preset = provider.get("preset").and_then(Node::text).filter(|_| limits.is_null());
    let preset = preset.and_then(read::whole_preset);
    let Some(mut inherited) = preset.and_then(|mut it| it.remove("limits")) else { return limits };
    inherited.entries_mut().iter_mut().for_each(|(_, limit)| *limit = Node::default());
    inherited
}

fn evidence(
    policy: &Policy,
    limit: &Limit,
    finding: &Finding,
    spread: Option<&Spread<'_>>,
) -> String {
    let is_from_throttles =
        limit.auto.is_some() && limit.amount_sources().is_none() && !limit.learns_pools();
    let throttles = format!(
        "{} among {}",
        counted(finding.throttled, "throttle"),
        counted(finding.throttled + finding.accepted, "call")
    );
    let Some(Spread { least, median, most, scopes, unlike }) = spread else {
        return match limit.origin {
            AmountOrigin::Typed => "typed".into(),
            AmountOrigin::Assumed => "assumed; no reply has stated it".into(),
            _ if is_from_throttles && finding.throttled > 0.0 => {
                format!("{throttles} show no limit")
            }
            _ if is_from_throttles => "no limit is inferred from throttles".into(),
            _ => "no reply has stated an amount".into(),
        };
    };
    let mut text = match is_from_throttles {
        true => format!("inferred from {throttles}: {}", allows(median)),
        false => format!("stated in replies: {}", allows(median)),
    };
    if !is_from_throttles && limit.amount_sources().is_none() && !finding.is_window_known {
        text += " (no window was stated, so that is a guess)";
    }
    let named = |scope: &Scope| match scope.pairs().any(|(_, value)| policy.shows_variable(&value))
    {
        true => String::new(),
        false => format!(" ({scope})"),
    };
    let all = counted(*scopes as f64, "scope");
    if allows(&least.1) != allows(&most.1) {
        let [least, most] = [least, most].map(|(scope, limit)| allows(limit) + &named(scope));
        text += &format!(", the median of {all}, which go from {least} to {most}");
    } else if *scopes > 1 {
        text += &format!(", in each of {all}");
    }
    if *unlike > 0 {
        text += &format!("; a limit of another kind in {}", counted(*unlike as f64, "scope"));
    }
    if finding.has_other_pools {
        text += "; some calls have pools of their own, which the gateway finds as it runs";
    }
    text
}

/// The `start` for a limit that is `auto`. It is the least that any scope has, since the first reply
/// raises it at no cost.
fn start(declared: &Limit, least: &Limit) -> Option<u64> {
    let auto = declared.auto.as_ref().filter(|auto| auto.ceiling.is_none())?;
    // A `start` is for the declared window, and must leave room for reserves and headroom.
    let per = |kind: &Kind| match kind {
        Kind::Rate { window: per, .. } | Kind::Bucket { per, .. } => Some(*per),
        Kind::Quota(_) | Kind::Concurrency => None,
    };
    let is_divided =
        !auto.parts.reserves.is_empty() || auto.parts.headroom.iter().any(Option::is_some);
    let amount = least.amount().floor();
    (per(&auto.kind) == per(&least.kind) && !is_divided && amount > 0).then_some(amount)
}

/// `learn` keeps the names of its own limits.
fn free_name(provider: &Provider, origin: AmountOrigin) -> Name {
    let stem = if origin == AmountOrigin::Inferred { "from_throttles" } else { "from_replies" };
    let mut name = Name::new(stem);
    for number in 2.. {
        if provider.scoped_limit(&name).is_none() {
            break;
        }
        name = format!("{stem}_{number}").into();
    }
    name
}

/// The keys of a limit that has this amount typed. `learn` finds no quota.
fn typed(limit: &Limit) -> String {
    let (amount, whole) = (limit.amount().as_f64(), limit.amount().floor().max(1));
    match limit.kind {
        // Calls are whole. A longer window keeps the fraction, and lets no more go at once.
        Kind::Rate { window, spread: true } if amount < 20.0 && amount.fract() > 0.0 => {
            format!(
                "rate: {}, per: {}, spread: true",
                (amount * 10.0).floor().max(1.0),
                span(window * 10)
            )
        }
        Kind::Rate { window, spread: true } => {
            format!("rate: {whole}, per: {}, spread: true", span(window))
        }
        Kind::Bucket { refill, per } => {
            format!("bucket: {whole}, refill: {refill}, per: {}", span(per))
        }
        Kind::Concurrency => format!("concurrency: {whole}"),
        _ => format!("rate: {whole}, per: {}", span(limit.window().unwrap_or_default())),
    }
}

fn allows(limit: &Limit) -> String {
    let number =
        |it: f64| if it < 20.0 { ((it * 10.0).floor() / 10.0).to_string() } else { grouped(it) };
    let amount = number(limit.amount().as_f64());
    match &limit.kind {
        Kind::Rate { window, .. } => format!("{amount} in {}", span(*window)),
        Kind::Bucket { refill, per } => {
            format!("{amount} at once, then {} in {}", number(refill.as_f64()), span(*per))
        }
        Kind::Quota(calendar) => format!("{amount} each {}", calendar.period.name()),
        Kind::Concurrency => format!("{amount} in flight"),
    }
}

/// As a policy writes it.
fn span(span: Duration) -> String {
    let millis = span.as_millis().max(1);
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
    format!("{}{unit}", millis / size)
}
