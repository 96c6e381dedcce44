//! What a caller with `allow` may call.

use outpace_testkit::*;

const PROVIDER: &str = "
    preset: github
    defer: true
    cache: { ttl: 1h, revalidate: false }
    account: { header: Egress-Account, show: true }
    values: { model: { json: model, query: model, aliases: { small: [tiny-*] } } }";

async fn allowing(rules: &str) -> (Mock, Gateway) {
    let mock = Mock::ok(Wire::Tls).await;
    let gateway = Gateway::start(&policy(&mock, rules)).await;
    (mock, gateway)
}

fn policy(mock: &Mock, rules: &str) -> Policy {
    let callers = format!(
        "callers: {{ free: {{ password: pw }}, team: {{ password: pw, allow: {{ {rules} }} }} }}"
    );
    Policy::api(mock, PROVIDER).with(&callers)
}

#[track_caller]
fn assert_denied(reply: Reply, rule: &str) {
    let text = reply.assert_refused(403, "denied").text();
    assert!(text.contains(&format!("callers.team.allow.api{rule} ")), "{text}");
}

#[tokio::test]
async fn no_spelling_or_way_in_gets_round_a_pattern() {
    let (mock, gateway) =
        allowing("api: { match: ['GET /repos/open/**', 'POST /repos/forms/*'] }").await;
    for client in [gateway.api(), gateway.client(Way::Proxy, &mock)] {
        let (free, team) = (client.clone().caller("free", "pw"), client.caller("team", "pw"));
        // This puts a reply in the cache.
        free.get("/repos/closed/a").await.assert_ok();
        team.get("/repos/open/a").await.assert_ok();
        let sent = mock.count();

        for call in [
            team.get("/repos/closed/a"),
            team.post("/graphql", "{}"),
            team.post("/repos/open/a", "{}").header("egress-defer", 60),
            team.call("get", "/repos/open/a"),
            team.get("/repos/open/a").header("x-http-method-override", "delete"),
            team.get("/repos/open/a").header("x_http_method", "PUT"),
            team.get("/repos/open/a?_method=DELETE"),
            team.get("/repos/Open/a"),
        ] {
            assert_denied(call.await, ".match");
        }
        let form = team.post("/repos/forms/a", "a=1&_method=delete");
        assert_denied(
            form.header("content-type", "application/x-www-form-urlencoded").await,
            ".match",
        );
        for path in [
            "/repos/open/../closed",
            "/repos/closed/../open",
            "/repos/open/%252e%252e/closed",
            "/repos/open/..%2Fclosed",
            "/repos/open/..;/closed",
        ] {
            assert_denied(team.get(path).await, "");
        }
        assert_eq!(mock.count(), sent);
    }
}

#[tokio::test]
async fn a_value_must_be_allowed_however_a_server_reads_it() {
    let (mock, gateway) = allowing("api: { model: [large-4*, small], account: [acme] }").await;
    let team = gateway.api().caller("team", "pw");
    let post = |path, body: &'static str| team.post(path, body).header("egress-account", "acme");

    post("/", r#"{"model": "large-4o", "user": {"model": "other"}}"#).await.assert_ok();
    post("/", r#"{"model": "tiny-1"}"#).await.assert_ok();
    post("/?model=small", "").await.assert_ok();
    for body in [
        r#"{"model": "large-5"}"#,
        r#"{"model": "large-5", "model": "large-4"}"#,
        r#"{"model": "large-4", "MODEL": "large-5"}"#,
        r#"{"model": "large-5"} {"model": "large-4"}"#,
        r#"{"model": ["large-4"]}"#,
        r#"{"model": "large-4" /* */}"#,
        "{}",
        "",
    ] {
        assert_denied(post("/", body).await, ".model");
    }
    assert_denied(post("/?model=small", r#"{"model": "large-5"}"#).await, ".model");
    assert_denied(post("/?model=small&model=other", "").await, ".model");
    assert_denied(
        post("/?model=small", "--b").header("content-type", "multipart/form-data").await,
        ".model",
    );
    assert_denied(team.post("/?model=small", "").await, ".account");
    assert_denied(
        team.post("/?model=small", "").header("egress-account", "ACME").await,
        ".account",
    );
    assert_eq!(mock.count(), 3);
}

#[tokio::test]
async fn other_providers_and_other_hosts_are_denied() {
    let (mock, gateway) = allowing("").await;
    let stranger = Mock::ok(Wire::Plain).await;

    assert_denied(gateway.api().caller("team", "pw").get("/").await, "");
    let elsewhere = gateway.client(Way::Proxy, &stranger).caller("team", "pw").get("/").await;

    assert!(elsewhere.assert_refused(403, "denied").text().contains("`allow`"));
    assert_eq!(mock.count() + stranger.count(), 0);
}

#[tokio::test]
async fn a_deferred_call_is_checked_again_when_it_is_sent() {
    let (mock, gateway) = allowing("api: {}").await;
    let team = gateway.api().caller("team", "pw");
    gateway.operate(&["pause", "api", "--reason", "test"]).run().await.assert_ok();
    let stored = team.post("/a", "").header("egress-defer", 600).await.assert_status(202).json();

    gateway.rewrite(&policy(&mock, "api: { match: 'GET /**' }"));
    gateway.logged("reloaded the policy").await;
    gateway.operate(&["resume", "api"]).run().await.assert_ok();

    let path = format!("/.well-known/outpace/calls/{}", stored["id"].as_str().unwrap());
    eventually("the call to fail", async || team.get(&path).await.json()["state"] == "failed")
        .await;
    assert_eq!(mock.count(), 0);
}
