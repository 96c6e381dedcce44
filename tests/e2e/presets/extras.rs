//! A policy keeps its meaning when its preset has gained hosts, routes, limits and scopes.

use super::*;

async fn explained(providers: &str, call: &str) -> Value {
    let setup = Setup::new(&Policy::new(&format!("providers: {{ {providers} }}")));
    let args: Vec<_> = ["explain", "--json"].into_iter().chain(call.split(' ')).collect();
    serde_json::from_str(&setup.command(&args).run().await.assert_ok().stdout).unwrap()
}

#[tokio::test]
async fn a_policys_own_hosts_win() {
    for (own, expected) in [
        ("hosts: eu.api.openai.com", "own"),
        ("hosts: '*.openai.com'", "own"),
        ("hosts: '*'", "own"),
        ("preset: openai, base_url: 'https://eu.api.openai.com'", "own"),
        ("hosts: us.api.openai.com", "api"),
    ] {
        let providers = format!("api: {{ preset: openai }}, own: {{ {own} }}");
        assert_eq!(
            explained(&providers, "GET eu.api.openai.com").await["provider"],
            expected,
            "{own}"
        );
        assert_eq!(explained(&providers, "GET api.openai.com").await["provider"], "api", "{own}");
    }
}

#[tokio::test]
async fn a_policys_own_routes_win() {
    for (pattern, expected) in [
        ("POST /crm/objects/*/*/search", "own"),
        ("/crm/objects/**", "own"),
        ("/**", "own"),
        ("POST /crm/objects/*/deals/search", "search"),
        ("GET /crm/**", "search"),
    ] {
        let providers =
            format!("api: {{ preset: hubspot, routes: {{ own: {{ match: '{pattern}' }} }} }}");
        let call = explained(&providers, "POST /api/crm/objects/2026-03/contacts/search").await;
        assert_eq!(call["route"], expected, "{pattern}");
    }
}

#[tokio::test]
async fn a_policys_own_limits_and_values_win() {
    for (preset, keys, call, expected) in [
        ("stripe", "", "/v1/a", "endpoint 25, second 100"),
        ("stripe", "limits: { endpoint: { rate: 50 } }", "/v1/a", "endpoint 50, second 100"),
        ("stripe", "limits: { endpoint: null }", "/v1/a", "second 100"),
        (
            "stripe",
            "limits: { sandbox: { rate: 7, per: 1m } }",
            "/v1/a",
            "endpoint 25, sandbox 7, second 100",
        ),
        ("stripe", "values: { endpoint: { header: X-A } }", "/v1/a", "second 100"),
        ("stripe", "values: null", "/v1/a", "second 100"),
        ("slack", "", "/api/conversations.history", "history 50"),
        (
            "slack",
            "limits: { history: { bucket: 3, refill: 1 } }",
            "/api/conversations.history",
            "history 3",
        ),
        ("slack", "limits: { history: { bucket: 3, refill: 1 } }", "/api/users.list", "tier2 20"),
        ("slack", "routes: { webhook: { match: /own } }", "/own", ""),
    ] {
        let call =
            explained(&format!("api: {{ preset: {preset}, {keys} }}"), &format!("GET /api{call}"))
                .await;
        let limits = call["limits"].as_array().unwrap().iter();
        let limits: Vec<_> = limits
            .map(|it| {
                format!("{} {}", it["limit"].as_str().unwrap(), it["available"].as_f64().unwrap())
            })
            .collect();
        assert_eq!(limits.join(", "), expected, "{keys}");
    }
}

#[tokio::test]
async fn a_pause_from_before_the_preset_changed_its_scopes_still_binds() {
    let mock =
        Mock::answering_first(Wire::Plain, MockReply::status(429).header("retry-after", 3600))
            .await;
    let policy = |keys: &str| {
        Policy::new(&format!("providers: {{ api: {{ hosts: '{}', {keys} }} }}", mock.host()))
    };
    let earlier = "account: { query: key }, throttle: { pause: [account, host, api, model] }, \
                   routes: { model: { match: '/{api}/models/{model}' } }";
    let mut gateway = Gateway::start(&policy(earlier)).await;
    let call = "POST /v1/models/pro:generateContent?key=a";
    request(&gateway, &mock, call).await.assert_status(429);

    gateway.rewrite(&policy("preset: google"));
    gateway.stop().await;
    gateway.start_again().await;

    request(&gateway, &mock, call).await.assert_refused(429, "paused");
}

#[tokio::test]
async fn check_warns_of_a_pause_that_is_wider_than_its_limit() {
    let by_customer = "preset: hubspot, account: null, values: { customer: { header: X-Customer } }, \
                       limits: { burst: { by: [customer] }, daily: { by: [customer] }, search: { by: [customer] } }";
    for (keys, warning) in [
        (
            format!("{by_customer}, throttle: {{ pause: [customer] }}"),
            "the rule `daily` pauses [account]",
        ),
        (by_customer.into(), "a throttle pauses [account, route]"),
        ("preset: openai, account: null".into(), ""),
    ] {
        let setup = Setup::new(&Policy::new(&format!("providers: {{ api: {{ {keys} }} }}")));
        let printed = setup.command(&["check"]).run().await.assert_ok().stderr;
        assert!(
            printed.contains(warning) && printed.contains("every `customer`") != warning.is_empty(),
            "{printed}"
        );
    }
}
