//! Providers' own SDKs, each under its preset: they reach the gateway, and understand its refusals.

use serde_json::json;

use super::*;

/// The preset, with one call in `per` and no waiting.
async fn under(preset: &str, per: &str, answer: serde_json::Value) -> (Mock, Gateway) {
    let mock =
        Mock::answering(Wire::Tls, move |_| MockReply::status(200).json(answer.clone())).await;
    let limit = format!("hourly: {{ rate: 1, per: {per}, by: [] }}");
    let keys = format!("{{ preset: {preset}, queue: {{ max_wait: 0s }}, limits: {{ {limit} }} }}");
    let gateway = start(Policy::api(&mock, &keys).with("unmatched: deny")).await;
    (mock, gateway)
}

/// Each program makes two calls, and prints how each ended.
async fn printed(program: &str, mock: &Mock, gateway: &Gateway) -> String {
    let script = format!("{program} {}", mock.url(""));
    shell(gateway, "--no-proxy ''", &script).run().await.assert_ok().stdout
}

async fn refusals(gateway: &Gateway) -> usize {
    gateway.metrics().await.sum("outpace_requests_total", &[("outcome", "limit")]) as usize
}

#[tokio::test]
async fn octokit_reads_the_message_and_calls_on_rate_limit() {
    let (mock, gateway) = under("github", "1h", json!({ "login": "served" })).await;

    let printed = printed(&node("octokit"), &mock, &gateway).await;

    assert!(printed.starts_with("served\nonRateLimit: 60 minutes\n"), "{printed}");
    assert_readable(&printed);
    assert_eq!((mock.count(), refusals(&gateway).await), (1, 1));
}

#[tokio::test]
async fn hubspot_stripe_and_slack_retry_a_short_wait_and_give_up_a_long_one() {
    for sdk in ["hubspot", "stripe", "slack"] {
        let answer = json!({ "id": "served", "ok": true, "user_id": "served" });
        let (mock, gateway) = under(sdk, "300ms", answer.clone()).await;
        assert_eq!(printed(&node(sdk), &mock, &gateway).await, "served\nserved\n", "{sdk}");

        let (mock, gateway) = under(sdk, "1h", answer).await;
        let printed = printed(&node(sdk), &mock, &gateway).await;
        match sdk {
            // It would sleep for the hour, so the program leaves when it is told of the wait.
            "slack" => assert_eq!(printed, "served\nrate_limited: 60 minutes\n"),
            _ => assert_readable(&printed),
        }
        assert_eq!((mock.count(), refusals(&gateway).await), (1, 1), "{sdk}");
    }
}

#[tokio::test]
async fn googles_python_client_uses_the_proxy_once_it_has_pysocks() {
    let (mock, gateway) = under("google", "1h", json!({ "id": "served" })).await;
    let program = python("google");

    assert_readable(&printed(&program, &mock, &gateway).await);
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_policy_adds_to_a_refusal_and_accept_decides_its_media_type() {
    let mock = Mock::ok(Wire::Plain).await;
    let keys = r#"
        limits: { hourly: { rate: 1, per: 1h } }
        refusals:
          - { within: 1m, json: { brief: true } }
          - headers: { X-Wait: "{wait} s" }
            json: { ok: false, wait: "{wait}", id: '"7"', errors: [{ code: Spent }], error: { param: null } }"#;
    let gateway = Gateway::before(&mock, keys).await;
    gateway.api().get("/").await.assert_ok();

    for (accept, media_type) in [
        ("application/vnd.api+json", "application/json"),
        ("Application/JSON", "application/json"),
        ("*/*, application/problem+json;q=0", "application/json"),
        ("application/json, */*;q=0.8", "application/problem+json"),
        ("application/*", "application/problem+json"),
        ("", "application/problem+json"),
    ] {
        let reply = gateway.api().get("/").header("accept", accept).await.assert_status(429);
        let (body, wait) = (reply.json(), reply.header("retry-after").unwrap());

        assert_eq!(reply.header("content-type").unwrap(), media_type, "{accept}");
        assert_eq!(
            (reply.header("x-wait").unwrap(), body["wait"].to_string()),
            (format!("{wait} s"), wait)
        );
        let added = ["ok", "id", "errors", "brief", "reason"].map(|name| body[name].clone());
        assert_eq!(json!(added), json!([false, "7", [{ "code": "Spent" }], null, "limit"]));
        assert!(body["error"]["code"] == "limit" && body["error"].get("param").is_some());
    }
}
