//! What callers get back: the RateLimit fields, timings and refusals.

use outpace_testkit::*;
use serde_json::json;

const TWO_LIMITS: &str = "limits: { daily: { rate: 100, per: 24h }, hourly: { rate: 2, per: 1h } }";

/// The members of a list header, in alphabetical order.
fn members(reply: &Reply, name: &str) -> Vec<String> {
    let mut members: Vec<_> = reply.header(name).unwrap().split(", ").map(str::to_owned).collect();
    members.sort();
    members
}

#[tokio::test]
async fn every_limit_is_listed_and_the_tightest_fills_the_older_fields() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, TWO_LIMITS).await;

    let reply = gateway.api().get("/").await.assert_ok();

    let policies = [r#""daily";q=100;w=86400"#, r#""hourly";q=2;w=3600"#];
    assert_eq!(members(&reply, "ratelimit-policy"), policies);
    let left = members(&reply, "ratelimit");
    assert!(left[0].starts_with(r#""daily";r=99;t="#), "{left:?}");
    assert!(left[1].starts_with(r#""hourly";r=1;t="#), "{left:?}");
    assert_eq!((reply.number("ratelimit-limit"), reply.number("ratelimit-remaining")), (2, 1));
    assert!((3540..=3600).contains(&reply.number("ratelimit-reset")), "{reply:?}");
    assert_eq!(reply.header("x-ratelimit-limit"), None);
}

#[tokio::test]
async fn the_providers_own_fields_pass_unchanged() {
    let mock = Mock::answering(Wire::Plain, |_| {
        MockReply::ok("")
            .header("ratelimit-remaining", 55)
            .header("x-ratelimit-limit", 60)
            .header("ratelimit", r#""theirs";r=55;t=9"#)
            .header("server-timing", "db;dur=5")
    })
    .await;
    let gateway = Gateway::before(&mock, TWO_LIMITS).await;

    let reply = gateway.api().get("/").await.assert_ok();

    assert_eq!((reply.number("ratelimit-remaining"), reply.number("x-ratelimit-limit")), (55, 60));
    assert_eq!((reply.header("ratelimit-limit"), reply.header("ratelimit-reset")), (None, None));
    assert_eq!(members(&reply, "ratelimit")[2], r#""theirs";r=55;t=9"#);
    assert_eq!(members(&reply, "server-timing")[0], "db;dur=5");
}

#[tokio::test]
async fn server_timing_gives_the_time_spent_waiting() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let provider = "{ limits: { parallel: { concurrency: 1 } }, queue: { max_wait: 5m } }";
    let gateway = Gateway::before(&mock, provider).await;
    let _first = gateway.api().get("/first").spawn();
    mock.received(1).await;

    let second = gateway.api().get("/second").spawn();
    gateway.queued(1).await;
    tokio::time::sleep(millis(200)).await;
    latch.open();

    let timing = second.await.unwrap().header("server-timing").unwrap();
    let waited: f64 = timing
        .strip_prefix("queue;dur=")
        .and_then(|it| it.strip_suffix(";desc=\"parallel\""))
        .unwrap()
        .parse()
        .unwrap();
    assert!((200.0..60_000.0).contains(&waited), "{timing}");
}

#[tokio::test]
async fn a_refusal_explains_itself_by_every_way() {
    let mock = Mock::ok(Wire::Tls).await;
    let provider = format!("account: {{ header: Authorization }}\n{TWO_LIMITS}");
    let gateway = Gateway::before(&mock, &provider).await;
    for _ in 0..2 {
        gateway.api().get("/").key("sk-planted").await.assert_ok();
    }

    for way in Way::ALL {
        let reply = gateway.client(way, &mock).get("/").key("sk-planted").await;
        let reply = reply.assert_refused(429, "limit");

        let problem = reply.json();
        assert_eq!(reply.header("content-type").unwrap(), "application/problem+json");
        assert_eq!((&problem["provider"], &problem["status"]), (&json!("api"), &json!(429)));
        assert_eq!(problem["violated-policies"], json!(["hourly"]));
        for text in ["/account", "/message", "/error/type", "/error/message"] {
            assert!(problem.pointer(text).is_some_and(|text| text.is_string()), "{problem}");
        }
        assert_eq!(reply.header("x-should-retry").unwrap(), "false");
        assert!(!format!("{reply:?}").contains("sk-planted"));
    }
}

#[tokio::test]
async fn a_refusal_with_a_short_wait_lets_sdks_retry() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { window: { rate: 1, per: 50s } }").await;
    gateway.api().get("/").await.assert_ok();

    let reply = gateway.api().get("/").no_wait().await.assert_refused(429, "limit");
    assert_eq!(reply.header("x-should-retry"), None);
}
