//! `mode: watch`: every call reaches the provider, and the gateway says what enforcing would have done.

use std::fs;

use outpace_testkit::*;
use serde_json::{Value, json};

const HOURLY: &str = "limits: { hourly: { rate: 2, per: 1h } }";

fn watched(mock: &Mock, provider_yaml: &str) -> Policy {
    Policy::api(mock, provider_yaml).with("mode: watch")
}

/// Throttles `/throttle` for an hour, fails `/fail`, and lets any other reply be cached.
async fn provider() -> Mock {
    Mock::answering(Wire::Plain, |call| match call.path() {
        "/throttle" => MockReply::status(429).header("retry-after", 3600),
        "/fail" => MockReply::status(500),
        _ => MockReply::ok("ok").header("cache-control", "max-age=3600"),
    })
    .await
}

async fn load(gateway: &Gateway) -> Value {
    gateway.admin().get("/v1/status").await.json()["providers"][0].take()
}

async fn switch(gateway: &Gateway, policy: &Policy, mode: &str) {
    gateway.rewrite(&policy.clone().with(&format!("mode: {mode}")));
    eventually("the mode to change", async || load(gateway).await["mode"] == mode).await;
}

async fn outpace(gateway: &Gateway, args: &[&str]) -> Ran {
    gateway.command(args).env("OUTPACE_ADMIN", gateway.admin_address.to_string()).run().await
}

#[tokio::test]
async fn no_limit_holds_a_call_back_and_what_it_would_have_done_is_recorded() {
    let mock = Mock::ok(Wire::Plain).await;
    let keys = "
        x_ratelimit_headers: true
        queue: { max_wait: 2h }
        routes: { closed: { match: /closed }, costly: { match: /costly, cost: { points: 9 } }, noted: { match: /noted } }
        limits:
          hourly: { rate: 2, per: 1h, except_routes: [closed, costly, noted] }
          nothing: { rate: 0, per: 1h, routes: [closed] }
          points: { rate: 5, per: 1h, unit: points, routes: [costly] }
          noted: { rate: 0, per: 1h, routes: [noted], enforce: false }";
    let mut gateway =
        Setup::new(&watched(&mock, keys)).args(&["--access-log", "log"]).start().await;

    for path in ["/", "/", "/", "/closed", "/costly", "/noted"] {
        let reply = gateway.api().get(path).await.assert_ok();
        let added = ["ratelimit", "server-timing", "cache-status"];
        let is_added = |name: &str| added.iter().any(|part| name.contains(part));
        assert!(!reply.headers.keys().any(|name| is_added(name.as_str())), "{:?}", reply.headers);
    }
    gateway.api().get("/").no_wait().await.assert_ok();

    assert_eq!(mock.count(), 7);
    let refused = json!({ "cost_too_high": 1, "denied": 1, "limit": 1 });
    let expected =
        json!({ "calls": 7, "would_have_waited": { "limit": 1 }, "would_have_refused": refused });
    assert_eq!(load(&gateway).await["watched"], expected);
    assert_eq!(
        gateway.metrics().await.sum("outpace_watched_total", &[("would_have", "refused")]),
        3.0
    );
    let status = outpace(&gateway, &["status"]).await.assert_ok().stdout;
    assert!(
        status.contains("api is only watched") && status.contains("3 would have been refused"),
        "{status}"
    );
    gateway.stop().await;
    let log = fs::read_to_string(gateway.path("log")).unwrap();
    let mut lines: Vec<Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    lines.sort_by_key(|line| line["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    let actions: Vec<_> = lines.iter().map(|line| line["would_have"].as_str().unwrap()).collect();
    assert_eq!(actions, ["sent", "sent", "waited", "refused", "refused", "sent", "refused"]);
    assert_eq!(lines[2]["would_have_reason"], "limit");
}

#[tokio::test]
async fn a_throttle_is_an_incident_and_its_pause_holds_only_once_enforcing_begins() {
    let mock = provider().await;
    let policy = watched(&mock, "cache: false");
    let gateway = Gateway::start(&policy).await;

    gateway.api().get("/throttle").await.assert_status(429);
    for _ in 0..5 {
        gateway.api().get("/").await.assert_ok();
    }

    assert_eq!(mock.count(), 6);
    gateway.incidents_reach(1).await;
    assert_eq!(load(&gateway).await["watched"]["would_have_refused"], json!({ "paused": 5 }));
    assert!(
        outpace(&gateway, &["status", "--check"])
            .await
            .assert_ok()
            .stdout
            .contains("throttled (only watched)")
    );
    assert_eq!(gateway.metrics().await.sum("outpace_paused_seconds", &[]), 0.0);
    switch(&gateway, &policy, "enforce").await;
    gateway.api().get("/").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn nothing_is_retried_cached_or_stopped_by_the_breaker() {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/throttle" => MockReply::status(429),
        "/fail" => MockReply::status(500),
        _ => MockReply::ok("ok").header("cache-control", "max-age=3600"),
    })
    .await;
    let policy = Policy::api(&mock, "{ retry: { attempts: 3 }, breaker: { after: 1 } }");
    let gateway = Gateway::start(&policy).await;
    gateway.api().get("/").await.assert_ok();
    gateway.api().get("/").await.assert_ok();
    gateway.api().get("/fail").await.assert_status(500);
    gateway.api().get("/fail").await.assert_refused(503, "provider_down");
    assert_eq!(mock.count(), 2);

    switch(&gateway, &policy, "watch").await;
    let calls = [("/", 200), ("/", 200), ("/fail", 500), ("/fail", 500), ("/throttle", 429)];
    for (path, status) in calls {
        gateway.api().get(path).await.assert_status(status);
    }

    assert_eq!(mock.targets()[2..], calls.map(|(path, _)| path));
}

#[tokio::test]
async fn equal_calls_all_go_at_once_whatever_the_cap_and_the_slow_start() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let keys = "{ cache: { ttl: 1h }, limits: { cap: { concurrency: 1 }, told: { rate: auto, per: 1s, observe: { limit: X-Limit } } } }";
    let gateway = Gateway::start(&watched(&mock, keys)).await;

    let calls: Vec<_> = (0..20).map(|_| gateway.api().get("/").spawn()).collect();
    mock.received(20).await;

    assert_eq!(load(&gateway).await["watched"]["would_have_waited"], json!({ "limit": 19 }));
    latch.open();
    for call in calls {
        call.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn a_providers_mode_wins_and_access_rules_still_apply() {
    let (mock, strict) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let keys =
        "{ account: { header: Authorization, unlisted: deny }, accounts: { acme: { keys: [k] } } }";
    let policy = watched(&mock, keys)
        .provider("strict", &strict, "{ mode: enforce, limits: { none: { rate: 0, per: 1h } } }")
        .with("callers: { app: { password: p } }");
    let gateway = Gateway::start(&policy).await;

    gateway.api().get("/").key("k").await.assert_status(407);
    gateway.api().caller("app", "p").get("/").key("other").await.assert_refused(403, "denied");
    gateway.api().caller("app", "p").get("/").key("k").await.assert_ok();
    gateway.base_url("strict").caller("app", "p").get("/").await.assert_refused(403, "denied");

    assert_eq!((mock.count(), strict.count()), (1, 0));
    assert_eq!(outpace(&gateway, &["check", "--json"]).await.json()["watched"], json!(["api"]));
    assert_eq!(outpace(&gateway, &["check"]).await.stdout.matches("only watched").count(), 1);
    for (path, is_watched) in [("/api/", true), ("/strict/", false)] {
        let explain = ["explain", "GET", path, "-H", "Authorization: k", "--caller", "app"];
        assert_eq!(outpace(&gateway, &explain).await.stdout.contains("only watched"), is_watched);
    }
}

#[tokio::test]
async fn a_reload_frees_the_calls_that_wait_and_watched_spend_stays_counted() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy =
        Policy::api(&mock, "{ queue: { max_wait: 2h }, limits: { hourly: { rate: 3, per: 1h } } }");
    let gateway = Gateway::start(&policy).await;
    gateway.api().get("/").await.assert_ok();
    let pause = ["pause", "api", "--reason", "test", "--for", "1h"];
    outpace(&gateway, &pause).await.assert_ok();
    let waiting = gateway.api().get("/").spawn();
    gateway.queued(1).await;

    switch(&gateway, &policy, "watch").await;
    waiting.await.unwrap().assert_ok();
    gateway.api().get("/").await.assert_ok();
    gateway.logged("only watched").await;
    outpace(&gateway, &pause).await.assert_failed(&["only watched", "mode: enforce"]);

    switch(&gateway, &policy, "enforce").await;
    gateway.api().get("/").no_wait().await.assert_refused(429, "paused");
    outpace(&gateway, &["resume", "api"]).await.assert_ok();
    gateway.api().get("/").no_wait().await.assert_refused(429, "limit");
    assert_eq!(mock.count(), 3);
}

#[tokio::test]
async fn deferred_calls_are_stored_and_sent_without_waiting_for_a_limit() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, HOURLY).provider("api", &mock, "defer: true");
    let gateway = Gateway::start(&policy).await;
    let defer = async |number: u32| {
        gateway
            .api()
            .post(&format!("/{number}"), "")
            .header("egress-defer", 86_400)
            .await
            .assert_status(202)
    };
    for number in 0..4 {
        defer(number).await;
    }
    mock.received(2).await;

    switch(&gateway, &policy, "watch").await;
    defer(4).await;

    mock.received(5).await;
    let mut targets = mock.targets();
    targets.sort();
    assert_eq!(targets, ["/0", "/1", "/2", "/3", "/4"]);
}

#[tokio::test]
async fn nodes_count_together_and_calls_go_on_without_the_store() {
    let (mock, mut redis) = (provider().await, RedisServer::start().await);
    let policy = watched(&mock, HOURLY).sharing(&redis);
    let [one, other] = Gateway::nodes(&policy).await;

    for node in [&one, &other, &one, &other] {
        node.api().post("/", "").await.assert_ok();
    }
    switch(&other, &policy, "enforce").await;
    other.api().post("/", "").await.assert_refused(429, "limit");
    one.api().post("/throttle", "").await.assert_status(429);
    one.api().post("/", "").await.assert_ok();
    other.api().post("/", "").await.assert_refused(429, "paused");

    redis.freeze().await;
    one.api().post("/", "").await.assert_ok();
    assert!(load(&one).await["watched"]["would_have_refused"]["store_unavailable"].is_u64());
    redis.kill().await;
    one.has_lost_the_store().await;
    one.api().post("/", "").await.assert_ok();
    // A node that has never reached the store has no share of any limit to fall back on.
    let late = Gateway::start(&policy).await;
    late.api().post("/throttle", "").await.assert_status(429);
    late.api().post("/", "").await.assert_ok();
    late.logged("throttled").await;
    assert_eq!(mock.count(), 10);
}

#[tokio::test]
async fn a_limit_with_a_name_that_learning_uses_is_no_mistake() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::start(&watched(&mock, "limits: { stated: { rate: 0, per: 1h } }")).await;

    gateway.api().get("/").await.assert_ok();

    assert_eq!(load(&gateway).await["watched"]["would_have_refused"], json!({ "denied": 1 }));
}

#[tokio::test]
async fn a_replay_enforces_watched_limits_and_warns_of_those_that_it_cannot_try() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = watched(&mock, HOURLY).provider("api", &mock, "learn: false");
    let mut gateway = Setup::new(&policy).args(&["--access-log", "log"]).start().await;
    for _ in 0..5 {
        gateway.api().get("/search").await.assert_ok();
    }
    gateway.stop().await;
    let replay = async |policy: &Policy, flags: &[&str]| {
        gateway.rewrite(policy);
        gateway.command(&["plan", "--replay", "log"]).args(flags).run().await
    };

    let same = replay(&policy, &["--json"]).await.json();
    assert_eq!((&same["refused"], &same["warnings"]), (&json!(3), &json!([])));

    let also_learning = policy.clone().provider("api", &mock, "learn: true");
    assert_eq!(replay(&also_learning, &["--json"]).await.json()["warnings"], json!([]));

    let newer = "{ routes: { search: { match: /search } }, limits: { few: { rate: 1, per: 1h, routes: [search] } } }";
    let unknown =
        "{ learn: true, limits: { told: { rate: auto, per: 1s, observe: { limit: X-Limit } } } }";
    for (keys, words) in
        [(newer, "the route `search`"), (unknown, "`inferred` or `stated` or `told`")]
    {
        let ran = replay(&Policy::api(&mock, keys), &[]).await.assert_ok();
        assert!(ran.stderr.contains(words), "{ran:#?}");
        assert!(
            ran.stdout.contains("Not every limit could be tried")
                && ran.stdout.contains(" 0 would wait"),
            "{ran:#?}"
        );
    }
}
