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
    assert_none_is_shown(&shown);
}

#[tokio::test]
async fn no_credential_or_fetched_token_shows_anywhere() {
    let (issuer, redis) = (Issuer::start(secs(3600)).await, RedisServer::start().await);
    let url = issuer.mock.url("/{account}");
    let forms = [
        "planted-value".into(),
        "{ query: key, value: planted-value }".into(),
        "{ aws_sigv4: { service: s, region: r, access_key_id: planted, secret_access_key: planted, session_token: planted } }".into(),
        format!("{{ oauth2: {{ token_url: '{}', client_id: a, client_secret: planted-secret }} }}", issuer.mock.url("/")),
        format!("{{ url: '{url}?key=${{KEY}}', headers: {{ X-Key: planted-key }} }}"),
    ];
    let mock = Mock::answering(Wire::Tls, |call| match call.method.as_str() {
        "PUT" => MockReply::reset(),
        "DELETE" => MockReply::status(429).header("retry-after", 600).body(format!("{call:?}")),
        _ => MockReply::ok(""),
    })
    .await;
    let accounts = forms
        .iter()
        .enumerate()
        .map(|(number, form)| format!("a{number}: {{ credential: {form} }}"));
    let keys = format!(
        "{{ defer: true, account: {{ header: Egress-Account, show: true }}, limits: {{ day: {{ quota: 99, per: day }} }},
            credential: {}, accounts: {{ {} }} }}",
        forms[4], accounts.collect::<Vec<_>>().join(", ")
    );
    let policy = Policy::api(&mock, &keys)
        .with("callers: { orders: { password: '${KEY}', allow: { api: { account: '*' } } } }");

    for policy in [policy.clone(), policy.sharing(&redis)] {
        let flags = ["--log-level", "trace", "--access-log", "access.log"];
        let mut gateway =
            Setup::new(&policy).env("KEY", "planted-variable").args(&flags).start().await;
        let mut shown = Vec::new();
        issuer.fail_with(None);
        for account in ["a0", "a1", "a2", "a3", "a4", "failing"] {
            issuer.fail_with((account == "failing").then_some(400));
            let call = |method| {
                gateway
                    .api()
                    .call(method, "/")
                    .key("orders:planted-variable")
                    .header("egress-account", account)
            };
            for call in [
                call("GET"),
                call("PUT"),
                call("DELETE"),
                call("GET"),
                call("POST").header("egress-defer", 600),
            ] {
                let reply = call.await;
                let is_providers = reply.status == 429 && reply.header("proxy-status").is_none();
                shown.extend((!is_providers).then(|| ("a reply".into(), format!("{reply:?}"))));
            }
            let header = format!("Egress-Account: {account}");
            let explain =
                gateway.command(&["explain", "GET", "/api/", "--caller", "orders", "-H", &header]);
            shown.push(("explain".into(), format!("{:?}", explain.run().await.assert_ok())));
        }
        shown.push((
            "check".into(),
            format!("{:?}", gateway.command(&["check", "--merged"]).run().await.assert_ok()),
        ));
        for path in [
            "/v1/status",
            "/v1/budgets",
            "/v1/incidents",
            "/v1/calls?state=waiting",
            "/v1/suggestion",
            "/metrics",
        ] {
            shown.push((path.into(), gateway.admin().get(path).await.assert_ok().text()));
        }
        gateway.stop().await;
        shown.extend(
            gateway.path(".outpace").exists().then(|| state_files(&gateway)).into_iter().flatten(),
        );
        shown.push(("access.log".into(), fs::read_to_string(gateway.path("access.log")).unwrap()));
        shown.push(("the log".into(), gateway.log()));
        redis.query::<()>(&["CONFIG", "SET", "rdbcompression", "no"]).await;
        for key in redis.query::<Vec<String>>(&["KEYS", "*"]).await {
            let dump = redis.query::<Option<Vec<u8>>>(&["DUMP", &key]).await.unwrap_or_default();
            shown.push(("state in Redis".into(), key + &String::from_utf8_lossy(&dump)));
        }

        for (place, sign) in [
            ("a reply", "credential_unavailable"),
            ("explain", "`aws_sigv4`"),
            ("check", "client_secret"),
            ("/v1/incidents", "account=a4"),
            ("state", "account=a3"),
            ("the log", "a token could not be fetched"),
        ] {
            let has =
                |(name, text): &(String, String)| name.starts_with(place) && text.contains(sign);
            assert!(shown.iter().any(has), "no {sign:?} in {place}, so the search proves nothing");
        }
        assert_none_is_shown(&shown);
    }
    assert!(mock.arrivals().iter().all(|call| format!("{call:?}").contains("planted")));
}

#[track_caller]
fn assert_none_is_shown(shown: &[(String, String)]) {
    // As it is, in hex, and in Base64 at each of its three offsets.
    for secret in ["planted", "706c616e746564", "cGxhbnRl", "BsYW50ZW", "wbGFudGVk"] {
        for (place, text) in shown {
            let line = text.lines().find(|line| line.contains(secret));
            assert_eq!(line, None, "{secret} in {place}");
        }
    }
}

fn state_files(gateway: &Gateway) -> Vec<(String, String)> {
    let all = fs::read_dir(gateway.path(".outpace")).unwrap().map(Result::unwrap);
    let files = all.filter(|it| it.path().is_file()).map(|file| {
        let text = String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned();
        (format!("state file {}", file.file_name().display()), text)
    });
    files.collect()
}
