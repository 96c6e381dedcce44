//! What a policy's own keys make of the built-in presets' `auto` limits.

use std::sync::Arc;

use super::*;
use crate::learn::{Learned, limit_with};
use crate::model::{Amount, Kind, Limit, Scope};

fn limit_of(preset: &str, keys: &str, name: &str) -> Option<Arc<Limit>> {
    let policy = load_text(&format!("providers: {{ p: {{ preset: {preset}, {keys} }} }}"));
    let policy = policy.unwrap_or_else(|error| panic!("{error}\n{keys}"));
    policy.providers[0].limit_for(name, &Scope::new([("account", "a")])).cloned()
}

/// The limit, and which of `count`, `amount` and `pool` it reads from replies.
fn shown(limit: &Limit) -> String {
    let kind = match &limit.kind {
        Kind::Rate { window, .. } => format!("rate {}s", window.as_secs()),
        Kind::Bucket { refill, per } => format!("bucket {refill}/{}s", per.as_secs()),
        Kind::Quota(calendar) => format!("quota {}", calendar.period.name()),
        Kind::Concurrency => "concurrency".into(),
    };
    let amount = limit.amount_sources().is_some_and(|sources| sources.amount.is_some());
    let reads =
        [(limit.observe.is_some(), " count"), (amount, " amount"), (limit.learns_pools(), " pool")];
    let reads: String = reads.iter().filter(|(does, _)| *does).map(|(_, word)| *word).collect();
    format!("{} {} {kind} {}{reads}", limit.origin.name(), limit.capacity, limit.unit.name())
}

#[test]
fn a_typed_amount_keeps_its_meaning() {
    let cases = "
        openai requests | rate: 500 | typed 500 rate 60s requests count amount
        openai requests | quota: 500, per: day | typed 500 quota day requests count
        openai tokens | bucket: 900, refill: 90 | typed 900 bucket 90/60s limiter_tokens count amount
        openai tokens | rate: 900, per: 60s | typed 900 rate 60s limiter_tokens count amount
        openai tokens | quota: 900, per: month | typed 900 quota month tokens count
        openai tokens | rate: 900, own_budget: true | typed 900 rate 60s tokens count amount
        anthropic input_tokens | rate: 900 | typed 900 rate 60s input_tokens count amount
        anthropic requests | bucket: 5, refill: 1, per: 1s | typed 5 bucket 1/1s requests count
        salesforce daily | rate: 900 | typed 900 rate 86400s requests count
        salesforce daily | quota: 900, per: day | typed 900 quota day requests count
        hubspot daily | rate: 900 | typed 900 rate 86400s requests count amount
        hubspot burst | rate: 190 | typed 190 rate 10s requests count amount
        hubspot burst | per: 20s | typed 100 rate 20s requests count
        hubspot burst | quota: 9, per: minute | typed 9 quota minute requests
        shopify graphql | rate: 50 | typed 50 rate 1s points count amount
        shopify graphql | bucket: 900, refill: 50 | typed 900 bucket 50/1s points count amount
        shopify rest | bucket: 80 | typed 80 bucket 2/1s requests count amount
        shopify rest | refill: 4 | typed 40 bucket 4/1s requests count amount
        shopify rest | rate: 2, per: 1s | typed 2 rate 1s requests
        github core | rate: 15000 | typed 15000 rate 3600s requests count amount
        github core | per: 2h | typed 5000 rate 7200s requests count
        github core | observe: null | typed 5000 rate 3600s requests
        github core | concurrency: 3 | typed 3 concurrency requests
        github core | enforce: false | assumed 5000 rate 3600s requests count amount pool
        github core | start: 1000 | assumed 1000 rate 3600s requests count amount pool
        github search | rate: 9 | typed 9 rate 60s requests count amount
        gitlab minute | quota: 600 | typed 600 quota minute requests count
        gitlab minute | rate: 600, per: 1m | typed 600 rate 60s requests
        jira stated_burst | bucket: 5, refill: 1, per: 1m | typed 5 bucket 1/60s requests
        jira stated_app_quota | concurrency: 2 | typed 2 concurrency requests
        slack post | rate: 1 | typed 1 rate 1s requests
        stripe second | rate: 100 | typed 100 rate 1s requests
        dataverse requests | per: 10m | typed 6000 rate 600s requests
        msgraph mailbox | concurrency: 1 | typed 1 concurrency requests
        google own | rate: 7, per: 1s | typed 7 rate 1s requests";
    for case in cases.trim().lines() {
        let [names, keys, expected] = case.trim().split(" | ").collect::<Vec<_>>()[..] else {
            panic!("{case}")
        };
        let (preset, name) = names.split_once(' ').unwrap();
        let limit = limit_of(preset, &format!("limits: {{ {name}: {{ {keys} }} }}"), name);
        assert_eq!(shown(&limit.unwrap()), expected, "{case}");
    }
}

#[test]
fn plans_and_overrides_are_ceilings() {
    let stated: Learned = serde_json::from_value(serde_json::json!({
        "stated": { "amount": Amount::whole(1_000_000) },
    }))
    .unwrap();
    for (plan, capacity) in [
        ("15000", 15_000),
        ("{ rate: 70 }", 70),
        ("{ per: 2h }", 5000),
        ("{ enforce: false }", 1_000_000),
    ] {
        for keys in [
            format!("accounts: {{ a: {{ keys: k, limits: {{ core: {plan} }} }} }}"),
            format!(
                "accounts: {{ a: {{ keys: k }} }}, limits: {{ core: {{ overrides: {{ a: {plan} }} }} }}"
            ),
        ] {
            let limit = limit_of("github", &keys, "core").unwrap();
            assert_eq!(limit_with(&limit, &stated).capacity, Amount::whole(capacity), "{keys}");
        }
    }
}

#[test]
fn a_cost_in_tokens_is_still_the_cost_of_the_limit_that_it_was_written_for() {
    let cost = "routes: { generate: { cost: { tokens: 7 } } }";
    let ours = "ours: { rate: 9, per: 1d, unit: tokens }";
    for (keys, unit) in [
        (format!("{cost}, limits: {{ tokens: {{ rate: 90 }} }}"), "tokens"),
        (format!("{cost}, limits: {{ tokens: {{ rate: 90 }}, {ours} }}"), "tokens"),
        (format!("{cost}, limits: {{ {ours} }}"), "limiter_tokens"),
        (cost.into(), "tokens"),
    ] {
        assert_eq!(limit_of("openai", &keys, "tokens").unwrap().unit.name(), unit, "{keys}");
    }
}

#[test]
fn a_limit_that_nobody_asked_for_goes_with_what_it_needs() {
    for (preset, keys, name) in [
        ("openai", "routes: null", "requests"),
        ("openai", "values: null, throttle: { pause: [account] }", "tokens"),
        ("jira", "routes: { read: null }", "stated_burst"),
        ("jira", "routes: null, throttle: null", "stated_app_quota"),
    ] {
        assert!(limit_of(preset, "", name).is_some() && limit_of(preset, keys, name).is_none());
    }
}

#[test]
fn another_window_needs_an_amount() {
    let error = load_text("providers: { p: { preset: openai, limits: { tokens: { per: 1d } } } }");
    let error = error.err().unwrap().to_string();
    assert!(error.contains("tokens.per") && error.contains("one of your own"), "{error}");
}
