//! `/metrics` and the list of budgets, with many accounts, limits, providers, routes and callers.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use outpace_testkit::*;
use serde_json::Value;

/// A YAML map of `count` entries.
fn many(count: usize, entry: impl Fn(usize) -> String) -> String {
    format!("{{ {} }}", (0..count).map(entry).collect::<Vec<_>>().join(", "))
}

/// Accounts `a0`, `a1`... with the keys `k0`, `k1`..., and limits `l0`, `l1`... of 10 an hour.
fn crowd(mock: &Mock, accounts: usize, limits: usize) -> Policy {
    let accounts = many(accounts, |n| format!("a{n}: {{ keys: k{n} }}"));
    let limits = many(limits, |n| format!("l{n}: {{ rate: 10, per: 1h }}"));
    Policy::api(
        mock,
        &format!(
            "{{ account: {{ header: Authorization }}, accounts: {accounts}, limits: {limits} }}"
        ),
    )
}

/// It must have fewer than `most` lines, and no series twice.
async fn scrape(gateway: &Gateway, most: usize) -> Metrics {
    let metrics = gateway.metrics().await;
    let series: HashSet<_> =
        metrics.0.lines().map(|line| line.rsplit_once(' ').unwrap().0).collect();
    assert_eq!(series.len(), metrics.0.lines().count());
    assert!(series.len() < most, "{} lines", series.len());
    metrics
}

async fn budgets(gateway: &Gateway, query: &str) -> Value {
    gateway.admin().get(&format!("/v1/budgets?{query}")).await.assert_ok().json()
}

#[tokio::test]
async fn thirty_thousand_accounts_under_500_limits_fit_and_the_fullest_is_shown() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&crowd(&mock, 30_000, 500)).await;
    let before = gateway.memory("VmHWM");
    scrape(&gateway, 50_000).await;
    for _ in 0..9 {
        gateway.api().get("/").key("k9999").await.assert_ok();
    }

    let metrics = scrape(&gateway, 50_000).await;
    assert_eq!(metrics.sum("outpace_limit_remaining", &[("account", "a9999")]), 500.0);
    assert_eq!(metrics.sum("outpace_limit_info", &[]), 500.0);
    let shown = metrics.sum("outpace_limit_capacity", &[]) / 10.0;
    assert_eq!(shown + metrics.sum("outpace_metrics_left_out", &[("kind", "budgets")]), 15e6);
    let page = budgets(&gateway, "order=fullest").await;
    assert_eq!(page["total"], 15_000_000);
    assert_eq!(page["budgets"][0]["scope"], "account=a9999");
    assert_eq!(budgets(&gateway, "q=a2999+l499").await["total"], 11);
    super::assert_grew_under(&gateway, before, 150);
}

#[tokio::test]
async fn the_fullest_budget_is_found_among_thousands_that_another_node_spent() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = crowd(&mock, 2500, 1).sharing(&redis).with("server: { max_metric_lines: 1000 }");
    let [spender, reader] = Gateway::nodes(&policy).await;
    let api = spender.api();
    let calls = stream::iter((0..2500).chain([999; 7]))
        .map(|n| api.get("/").key(&format!("k{n}")).into_future());
    calls.buffer_unordered(16).for_each(async |reply| drop(reply.assert_ok())).await;

    for node in [&spender, &reader] {
        let metrics = scrape(node, 1000).await;
        assert_eq!(metrics.sum("outpace_limit_remaining", &[("account", "a999")]), 2.0);
        let page = budgets(node, "order=fullest").await;
        assert_eq!(page["total"], 2500);
        assert_eq!(page["budgets"][0]["used"], 8.0);
    }
    spender.metric_reaches("outpace_requests_total", &[], 2507.0).await;
}

#[tokio::test]
async fn traffic_of_every_kind_stays_inside_the_bound_and_sums_stay_right() {
    let mock = Mock::answering(Wire::Plain, |call| match call.index % 3 {
        0 => MockReply::status(429).header("retry-after", 600),
        _ => MockReply::status(500 + call.index as u16 % 400),
    })
    .await;
    let provider = format!(
        "{{ defer: true, breaker: {{ after: 1000 }}, account: {{ header: Authorization }}, routes: {}, accounts: {}, limits: {} }}",
        many(5, |n| format!("r{n}: {{ match: /r{n} }}")),
        many(5, |n| format!("a{n}: {{ keys: k{n} }}")),
        many(5, |n| format!("l{n}: {{ rate: 10, per: 1h }}")),
    );
    let mut policy = Policy::new("server: { max_metric_lines: 3000 }");
    for n in 0..100 {
        policy = policy.provider(&format!("p{n}"), &mock, &provider);
        policy = policy.with(&format!("providers: {{ p{n}: {{ callers: [c{n}] }} }}"));
    }
    let gateway = Gateway::start(&policy).await;
    for (provider, account) in
        (0..100).flat_map(|provider| (0..5).map(move |account| (provider, account)))
    {
        let client = gateway.base_url(&format!("p{provider}")).caller(&format!("c{provider}"), "");
        client.get(&format!("/r{account}")).key(&format!("k{account}")).await;
    }

    assert_eq!(mock.count(), 500);
    gateway.metric_reaches("outpace_requests_total", &[], 500.0).await;
    let metrics = scrape(&gateway, 3000).await;
    assert_eq!(metrics.sum("outpace_upstream_attempts_total", &[]), 500.0);
    assert_eq!(metrics.sum("outpace_upstream_seconds_count", &[]), 500.0);
    assert_eq!(metrics.sum("outpace_spent_total", &[]), 2500.0);
    assert!(metrics.sum("outpace_metrics_merged_total", &[]) > 0.0);
    assert!(metrics.sum("outpace_limit_capacity", &[]) > 0.0);

    gateway.rewrite(&policy.with("server: { max_metric_lines: 1000 }"));
    gateway.logged("reloaded the policy").await;
    scrape(&gateway, 1000).await;
}

#[tokio::test]
async fn queues_without_room_are_added_to_other() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let one = "{ queue: { max_wait: 1h }, limits: { one: { concurrency: 1, by: [] } } }";
    let policy = crowd(&mock, 200, 0).provider("api", &mock, one);
    let gateway = Gateway::start(&policy.with("server: { max_metric_lines: 1000 }")).await;
    let call = |n| gateway.api().post("/", "").key(&format!("k{n}")).spawn();
    let _calls: Vec<_> = (0..200).map(call).collect();

    gateway.queued(199).await;

    assert!(scrape(&gateway, 1000).await.sum("outpace_queue_size", &[("account", "other")]) > 0.0);
}

#[tokio::test]
async fn with_room_every_named_account_is_shown_and_paged_once() {
    let mock = Mock::ok(Wire::Plain).await;
    let more = "limits: { all: { rate: 9, per: 1h, by: [] }, own: { rate: 9, per: 1h, by: [account, caller] } }";
    let gateway = Gateway::start(&crowd(&mock, 12, 2).provider("api", &mock, more)).await;
    for key in ["k1", "k7", "unlisted"] {
        gateway.api().get("/").key(key).await.assert_ok();
    }

    let metrics = scrape(&gateway, 50_000).await;
    let series = |name| metrics.0.lines().filter(|line| line.starts_with(name)).count();
    assert_eq!((series("outpace_limit_capacity"), series("outpace_queue_size")), (13 * 3 + 1, 14));
    assert_eq!(metrics.sum("outpace_metrics_left_out", &[]), 0.0);
    for (query, total) in [
        ("order=name", 40),
        ("order=fullest", 40),
        ("q=account=a1", 9 + 1),
        ("q=account=a1+OWN", 3),
    ] {
        let names = |page: &Value| -> Vec<_> {
            let rows = page["budgets"].as_array().unwrap().iter();
            rows.map(|row| format!("{} {}", row["scope"], row["limit"])).collect()
        };
        let (mut seen, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = budgets(&gateway, &format!("{query}&limit=4{cursor}")).await;
            assert_eq!(page["total"], total, "{query}");
            seen.extend(names(&page));
            let Some(next) = page["next"].as_str() else { break };
            cursor = format!("&cursor={next}");
        }
        assert_eq!((seen.len(), HashSet::<_>::from_iter(&seen).len()), (total, total), "{query}");
    }
}
