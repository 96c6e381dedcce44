//! With `preset: NAME` and no number typed.

use serde_json::Value;

use super::*;

/// Charges the larger of the prompt and `max_tokens` on arrival, and gives nothing back.
async fn openai(tokens: &Allowance) -> Mock {
    let tokens = tokens.clone();
    Mock::answering(Wire::Plain, move |call| {
        let body: Value = serde_json::from_slice(&call.body).unwrap();
        let prompt = body["messages"][0]["content"].as_str().unwrap().len() as f64 / 4.0;
        let (reply, size, left) = tokens.take(prompt.max(body["max_tokens"].as_f64().unwrap()));
        let choices = json!([{ "message": { "content": "." } }]);
        reply
            .header("x-ratelimit-limit-requests", 10_000)
            .header("x-ratelimit-remaining-requests", 9999)
            .header("x-ratelimit-reset-requests", "6ms")
            .header("x-ratelimit-limit-tokens", size)
            .header("x-ratelimit-remaining-tokens", left)
            .header("x-ratelimit-reset-tokens", format!("{:.3}s", (size - left) * 60.0 / size))
            .json(json!({ "choices": choices, "usage": { "total_tokens": 120 } }))
    })
    .await
}

fn chat(gateway: &Gateway, path: &str, max_tokens: u32) -> Call {
    let messages = json!([{ "role": "user", "content": "word".repeat(100) }]);
    let body = json!({ "model": "m", "max_tokens": max_tokens, "messages": messages });
    gateway.api().call("POST", path).key("a").json(body)
}

#[tokio::test]
async fn openai_is_paced_by_what_its_limiter_charges() {
    on_each_store(async |store| {
        // Each crowd gets the whole bucket, and then some of its refill.
        for (max_tokens, size, calls) in [(2000, 120_000, 62), (200, 30_000, 153)] {
            let tokens = Allowance::refilling(size, f64::from(size) / 60.0);
            let mock = openai(&tokens).await;
            let gateway = store.gateway(&mock, "preset: openai").await;
            tokens
                .serves_a_crowd(calls, || chat(&gateway, "/v1/chat/completions", max_tokens))
                .await;
            let charged = tokens.counts().0 as f64 * f64::from(max_tokens);
            gateway.metric_reaches("outpace_spent_total", &[("limit", "tokens")], charged).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_budget_in_tokens_beside_openais_limit_settles_to_real_usage() {
    let mock = openai(&Allowance::refilling(600_000, 10_000.0)).await;
    let keys = "{ preset: openai, limits: { ours: { rate: 3300, per: 1d, unit: tokens } } }";
    let gateway = Store(None).gateway(&mock, keys).await;
    // A call needs room for an estimate of 2,118, and then costs 120.
    assert_eq!(spend_all(|| chat(&gateway, "/v1/chat/completions", 2000)).await, 10);
}

#[tokio::test]
async fn openais_sdk_draws_no_throttle() {
    on_each_store(async |store| {
        let tokens = Allowance::refilling(120_000, 2000.0);
        let mock = openai(&tokens).await;
        let gateway = store.gateway(&mock, "{ preset: openai, queue: { max_wait: 1m } }").await;
        let python = Program::new(project_path("target/tools/python/bin/python"));
        let crowd = python.args([project_path("tests/clients/with_openai_crowd.py")]);
        let crowd = crowd.args([format!("http://{}/api/v1", gateway.address), "64".into()]);
        assert_eq!(crowd.env("API_KEY", "a").run().await.assert_ok().stdout, ".".repeat(64));
        assert_eq!(tokens.counts(), (64, 0));
    })
    .await;
}

#[tokio::test]
async fn costs_that_were_given_in_tokens_still_count_against_openais_limit() {
    let mock = openai(&Allowance::refilling(600_000, 10_000.0)).await;
    let typed = |more| {
        let limit = format!("tokens: {{ rate: 3000, {more} }}");
        Policy::api(&mock, &format!("{{ preset: openai, limits: {{ {limit} }} }}"))
    };
    for (tokens, code) in [(500, 0), (5000, 1)] {
        let task = format!("{{ provider: api, route: generate, cost: {{ tokens: {tokens} }} }}");
        let setup = Setup::new(&typed("")).file("demand.yaml", format!("tasks: {{ t: {task} }}"));
        let planned = setup.command(&["plan", "demand.yaml"]).run().await;
        assert_eq!(planned.code, Some(code), "{planned:?}");
    }

    // This limit is in `tokens`, so its log is like one from before `limiter_tokens`.
    let setup = Setup::new(&typed("unit: tokens")).args(&["--access-log", "access.log"]);
    let mut gateway = setup.start().await;
    chat(&gateway, "/v1/chat/completions", 2000).await.assert_ok();
    gateway.stop().await;
    let log = std::fs::read_to_string(gateway.path("access.log")).unwrap();
    let smaller = typed("").provider("api", &mock, "limits: { tokens: { rate: 1000 } }");
    let replay = async |policy: &Policy| {
        let setup = Setup::new(policy).file("access.log", &log);
        setup.command(&["plan", "--replay", "access.log"]).run().await.code
    };
    assert_eq!(replay(&typed("")).await, Some(0));
    assert_eq!(replay(&smaller).await, Some(1));
}

/// A crowd calls `path` of a provider that allows `size` at once, until more than that have gone.
async fn paces(
    preset: &str,
    path: &str,
    (size, refill_a_second): (u32, f64),
    state: fn(MockReply, f64, f64) -> MockReply,
) {
    on_each_store(async |store| {
        let allowance = Allowance::refilling(size, refill_a_second);
        let mock = allowance.stating(state).await;
        let gateway = store.gateway(&mock, &format!("preset: {preset}")).await;
        let calls = size + (refill_a_second * 2.0) as u32;
        allowance.serves_a_crowd(calls as usize, || chat(&gateway, path, 10)).await;
    })
    .await;
}

#[tokio::test]
async fn anthropic() {
    paces("anthropic", "/v1/messages", (60, 1.0), |reply, size, left| {
        let full = jiff::Timestamp::now() + secs((size - left) as u64);
        let reply = reply.header("anthropic-ratelimit-requests-limit", size);
        let reply = reply.header("anthropic-ratelimit-requests-remaining", left);
        reply.header("anthropic-ratelimit-requests-reset", full)
    })
    .await;
}

#[tokio::test]
async fn jira() {
    paces("jira", "/rest/api/3/issue", (35, 10.0), |reply, size, left| {
        let reply = reply.header("ratelimit-policy", "\"jira-burst-based\";q=10;w=1");
        let reply = reply.header("ratelimit", format!("\"jira-burst-based\";r={left};t=1"));
        reply.header("x-ratelimit-limit", size)
    })
    .await;
}

#[tokio::test]
async fn jiras_hourly_points() {
    paces("jira", "/rest/api/3/issue", (30, 0.0), |reply, size, left| {
        let reply =
            reply.header("ratelimit-policy", format!("\"tenant-app-quota\";q={size};w=3600"));
        reply.header("ratelimit", format!("\"tenant-app-quota\";a={left};w=900"))
    })
    .await;
}

#[tokio::test]
async fn salesforce() {
    paces("salesforce", "/services/data/v62.0/query", (50, 0.0), |reply, size, left| {
        let usage = format!("api-usage={}/{size}; api-bursts=1/750", size - left);
        reply.header("sforce-limit-info", usage)
    })
    .await;
}

#[tokio::test]
async fn hubspot() {
    paces("hubspot", "/crm/v3/objects/contacts", (190, 0.0), |reply, size, left| {
        let reply = reply.header("x-hubspot-ratelimit-max", size);
        let reply = reply.header("x-hubspot-ratelimit-interval-milliseconds", 600_000);
        reply.header("x-hubspot-ratelimit-remaining", left)
    })
    .await;
}

#[tokio::test]
async fn shopify_rest() {
    for plan in [(40, 2.0), (400, 20.0)] {
        paces("shopify", "/admin/api/2026-10/orders.json", plan, |reply, size, left| {
            reply.header("x-shopify-shop-api-call-limit", format!("{}/{size}", size - left))
        })
        .await;
    }
}

#[tokio::test]
async fn shopify_graphql() {
    // Every query costs 50 points.
    paces("shopify", "/admin/api/2026-10/graphql.json", (40, 2.0), |reply, size, left| {
        let status = json!({
            "maximumAvailable": size * 50.0, "currentlyAvailable": left * 50.0, "restoreRate": 100.0,
        });
        reply.json(json!({ "extensions": { "cost": { "actualQueryCost": 50, "throttleStatus": status } } }))
    })
    .await;
}
