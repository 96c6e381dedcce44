//! Secrets are planted wherever one can travel, and looked for in all that the gateway gives out.

use std::fs;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use outpace_testkit::*;
use serde_json::json;

const TOKEN: &str = "planted-admin-token";

const PROVIDER: &str = "
    account: { header: Authorization, query: api_key }
    accounts: { acme: { keys: [planted-listed-key] } }
    values: { tenant: { header: X-Tenant }, user: { json: user } }
    routes: { hook: { match: '/hooks/{hook}' } }
    cache: { ttl: 1h }
    throttle: { pause: [account, hook] }
    limits:
      daily: { quota: 10000, per: day }
      apart: { rate: 1000, per: 1h, by: [hook, tenant, user] }";

#[tokio::test]
async fn no_planted_secret_shows_in_a_log_a_metric_an_admin_reply_or_a_state_file() {
    let mock = Mock::answering(Wire::Tls, |call| match call.method.as_str() {
        "PUT" => MockReply::reset(),
        "DELETE" => MockReply::status(429).header("retry-after", 600).body("no, planted"),
        _ => MockReply::ok("planted").header("x-session", "planted"),
    })
    .await;
    let policy = Policy::api(&mock, PROVIDER).with(&format!(
        "{{ server: {{ admin_token: {TOKEN}, secret: planted-secret-of-thirty-two-letters }},
            callers: {{ orders: {{ password: planted-password }} }} }}"
    ));
    let flags = ["--log-level", "trace", "--access-log", "access.log"];
    let mut gateway = Setup::new(&policy).args(&flags).start().await;
    let mut shown = Vec::new();

    let basic = format!("Basic {}", BASE64_STANDARD.encode("planted-user:planted-key"));
    let keys = [Some("Bearer planted-listed-key"), Some("Bearer planted-key"), Some(&basic), None];
    for (way, key) in Way::ALL.into_iter().zip(keys) {
        let client = gateway.client(way, &mock).caller("orders", "planted-password");
        for path in ["/hooks/planted", "/unrouted/planted"] {
            for method in ["GET", "GET", "POST", "PUT", "DELETE", "POST"] {
                let call = client.call(method, &format!("{path}?api_key=planted&planted"));
                let call = call.header("cookie", "id=planted").header("x-tenant", "planted");
                let call =
                    key.into_iter().fold(call, |call, key| call.header("authorization", key));
                let call =
                    if method == "GET" { call } else { call.json(json!({ "user": "planted" })) };
                let reply = call.await;
                if reply.header("proxy-status").is_some() {
                    shown.push(("a refusal".into(), format!("{reply:?}")));
                }
            }
        }
    }
    assert!(mock.arrivals().iter().all(|call| call.target.contains("planted")));
    for stranger in [gateway.api().caller("planted", ""), gateway.api().caller("orders", "planted")]
    {
        shown.push(("a refusal".into(), stranger.get("/").await.assert_status(407).text()));
    }
    let lost = gateway.base_url("planted").caller("orders", "planted-password").get("/").await;
    shown.push(("a refusal".into(), lost.assert_status(404).text()));

    let admin = gateway.admin();
    admin.get("/v1/status?token=planted").key("planted").await.assert_status(401);
    for order in [
        json!({ "provider": "api", "reason": "leak", "key": "planted-key" }),
        json!({ "provider": "api", "reason": "leak", "scope": "account=planted-key" }),
        json!({ "provider": "api", "reason": "leak", "seconds": "planted" }),
        json!({ "provider": "planted", "reason": "leak" }),
    ] {
        let reply = admin.call("POST", "/v1/pauses").key(TOKEN).json(order).await;
        shown.push(("an order's reply".into(), reply.text()));
    }
    let document = admin.get("/v1/openapi.json").key(TOKEN).await.json();
    let paths = document["paths"].as_object().unwrap();
    let reads = paths.iter().filter(|(path, item)| item["get"].is_object() && !path.contains('{'));
    for path in reads.map(|(path, _)| path.as_str()).chain(["/metrics", "/readyz"]) {
        shown.push((path.to_owned(), admin.get(path).key(TOKEN).await.assert_ok().text()));
    }
    // While it runs, for the journal; and after a clean stop, for what was only in memory.
    shown.extend(state_files(&gateway));
    gateway.stop().await;
    shown.extend(state_files(&gateway));
    shown.push(("access.log".into(), fs::read_to_string(gateway.path("access.log")).unwrap()));
    shown.push(("the log".into(), gateway.log()));

    for (place, sign) in [
        ("a refusal", "paused"),
        ("a refusal", "upstream_failed"),
        ("/v1/budgets", "tenant="),
        ("/v1/pauses", "hook="),
        ("/v1/incidents", "api_key"),
        ("/metrics", "hook="),
        ("state", "/hooks/{hook}"),
        ("access.log", "cached"),
        ("the log", "paused by an operator"),
    ] {
        let has = |(name, text): &(String, String)| name.starts_with(place) && text.contains(sign);
        assert!(shown.iter().any(has), "no {sign:?} in {place}, so the search proves nothing");
    }
    // As it is, in hex, and in Base64 at each of its three offsets.
    for secret in ["planted", "706c616e746564", "cGxhbnRl", "BsYW50ZW", "wbGFudGVk"] {
        for (place, text) in &shown {
            let line = text.lines().find(|line| line.contains(secret));
            assert_eq!(line, None, "{secret} in {place}");
        }
    }
}

fn state_files(gateway: &Gateway) -> Vec<(String, String)> {
    let files = fs::read_dir(gateway.path(".outpace")).unwrap().map(|file| {
        let file = file.unwrap();
        let text = String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned();
        (format!("state file {}", file.file_name().display()), text)
    });
    files.collect()
}
