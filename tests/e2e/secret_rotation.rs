//! Changing `server.secret` through a list.

use outpace_testkit::*;

const PROVIDER: &str =
    "{ account: { header: Authorization }, defer: true, limits: { hourly: { rate: 9, per: 1h } } }";

fn with_secrets(policy: &Policy, names: &[&str]) -> Policy {
    let secrets: Vec<_> =
        names.iter().map(|name| format!("the-{name}-secret-which-is-long")).collect();
    policy.clone().with(&format!("server: {{ secret: [{}] }}", secrets.join(", ")))
}

async fn left(gateway: &Gateway) -> u64 {
    gateway.api().get("/").key("spends").await.assert_ok().remaining("hourly")
}

async fn order(gateway: &Gateway, path: &str) {
    let order = serde_json::json!({ "provider": "api", "key": "paused", "reason": "test" });
    gateway.admin().call("POST", path).json(order).await.assert_ok();
}

async fn submit(gateway: &Gateway, path: &str) -> String {
    let call = gateway.api().post(path, "").key("paused").header("idempotency-key", path);
    call.header("egress-defer", 600).await.assert_status(202).header("location").unwrap()
}

async fn await_done(gateway: &Gateway, location: &str) {
    eventually("a reply", async || gateway.api().get(location).await.json()["state"] == "done")
        .await;
}

#[tokio::test]
async fn one_node_loses_nothing_and_can_drop_the_old_secret() {
    let mock = Mock::ok(Wire::Plain).await;
    let policy = Policy::api(&mock, PROVIDER);
    let mut gateway = Gateway::start(&with_secrets(&policy, &["old"])).await;
    assert_eq!(left(&gateway).await, 8);
    order(&gateway, "/v1/pauses").await;
    let first = submit(&gateway, "/first").await;

    gateway.restart_with(&with_secrets(&policy, &["new", "old"])).await;
    assert_eq!((left(&gateway).await, submit(&gateway, "/first").await), (7, first));
    let second = submit(&gateway, "/second").await;

    // Dropped too soon, the old secret holds its call up, and loses nothing.
    gateway.restart_with(&with_secrets(&policy, &["new"])).await;
    assert_eq!(left(&gateway).await, 6);
    gateway.api().get("/").key("paused").no_wait().await.assert_refused(429, "paused");
    assert_eq!(gateway.api().get(&second).await.json()["state"], "waiting");
    gateway.logged("waits for the secret that it was stored under").await;
    let shown = gateway
        .command(&["explain", "GET", "/api/", "-H", "Authorization: paused", "--json"])
        .run()
        .await
        .json();
    let scope = format!("account={}", shown["account"].as_str().unwrap());
    assert_eq!(gateway.admin().get("/v1/pauses").await.json()["pauses"][0]["scope"], scope);

    gateway.restart_with(&with_secrets(&policy, &["newest", "new", "old"])).await;
    order(&gateway, "/v1/pauses/resume").await;
    await_done(&gateway, &second).await;
    assert_eq!(mock.targets()[3..], ["/first", "/second"]);
    assert!(!gateway.log().contains("afresh"));
}

#[tokio::test]
async fn a_rollout_loses_nothing() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, PROVIDER).sharing(&redis);
    let [mut one, mut other] = Gateway::nodes(&with_secrets(&policy, &["old"])).await;
    assert_eq!(left(&one).await, 8);
    order(&one, "/v1/pauses").await;
    let first = submit(&one, "/first").await;

    one.restart_with(&with_secrets(&policy, &["new", "old"])).await;
    assert_eq!([left(&one).await, left(&other).await], [7, 6]);
    let second = submit(&one, "/second").await;
    assert_eq!(submit(&one, "/first").await, first);
    order(&other, "/v1/pauses/resume").await;
    await_done(&one, &second).await;
    assert_eq!(mock.targets()[3..], ["/first", "/second"]);

    order(&one, "/v1/pauses").await;
    other.restart_with(&with_secrets(&policy, &["new"])).await;
    assert_eq!([left(&other).await, left(&one).await], [5, 4]);
    other.api().get("/").key("paused").no_wait().await.assert_refused(429, "paused");
    assert!(!(one.log() + &other.log()).contains("differ in server.secret"));
}

#[tokio::test]
async fn a_node_that_starts_while_redis_is_away_gets_the_hash_keys_later() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy =
        Policy::api(&mock, PROVIDER).sharing(&redis).with("server: { store: { timeout: 1s } }");
    let mut gateway = Gateway::start(&with_secrets(&policy, &["new", "old"])).await;
    assert_eq!(left(&gateway).await, 8);
    gateway.stop().await;
    gateway.rewrite(&with_secrets(&policy, &["new"]));

    redis.freeze().await;
    gateway.start_again().await;
    redis.thaw().await;

    gateway.logged("read the stored names").await;
    assert_eq!(left(&gateway).await, 7);
}

#[tokio::test]
async fn a_node_with_an_unrelated_secret_is_not_ready() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let policy = Policy::api(&mock, PROVIDER).sharing(&redis);
    let first = Gateway::start(&with_secrets(&policy, &["old"])).await;
    let second = Gateway::start(&with_secrets(&policy, &["unrelated"])).await;

    eventually("a 503", async || second.admin().get("/readyz").await.status == 503).await;
    first.admin().get("/readyz").await.assert_ok();
}
