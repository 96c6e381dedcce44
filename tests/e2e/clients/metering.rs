//! What is counted when real SDKs read streams to their end, or hang up in them.

use serde_json::{Value, json};

use super::*;
use crate::money::{WORDS, assert_near, event, total};

const PRICED: &str = "prices: { large: { input: 10, cached_input: 1, output: 100 } }";

/// Sends `events`, and then never ends the body.
async fn streaming(events: String) -> Mock {
    Mock::answering(Wire::Tls, move |_| {
        let (feed, body) = Body::fed();
        feed.send(events.clone());
        tokio::spawn(async move { feed.abandoned().await });
        MockReply::status(200).header("content-type", "text/event-stream").stream(body)
    })
    .await
}

/// The history's total and the gateway, after the SDK has read at most `pieces`.
async fn after(sdk: &str, events: String, pieces: usize, limits: &str) -> (Value, Gateway) {
    let mock = streaming(events).await;
    let keys = format!("{{ preset: {sdk}, {PRICED}, limits: {{ {limits} }} }}");
    let gateway = start(Policy::api(&mock, &keys).with("unmatched: deny")).await;
    let script = format!("{} {} {sdk} {pieces}", python("usage"), mock.url(""));
    shell(&gateway, "--no-proxy ''", &script).run().await.assert_ok();
    (total(&gateway, 1).await, gateway)
}

async fn spent(gateway: &Gateway, limit: &str) -> Value {
    let budgets = gateway.admin().get("/v1/budgets").await.json();
    let mut budgets = budgets["budgets"].as_array().unwrap().iter();
    budgets.find(|budget| budget["limit"] == limit).unwrap()["used"].clone()
}

fn openai_words(count: usize) -> String {
    let chunk = |word| event(json!({ "choices": [{ "index": 0, "delta": { "content": word } }] }));
    WORDS.iter().cycle().take(count).map(chunk).collect()
}

const OWN_TOKENS: &str = "own: { quota: 100000, unit: tokens, per: month, routes: [generate] }";

#[tokio::test]
async fn a_stream_that_the_sdk_closes_at_done_counts_its_usage_and_is_not_cancelled() {
    let usage = json!({ "prompt_tokens": 58, "completion_tokens": 100, "total_tokens": 158 });
    let end = event(json!({ "choices": [], "usage": usage })) + "data: [DONE]\n\n";

    let (total, gateway) = after("openai", openai_words(100) + &end, 1000, OWN_TOKENS).await;

    assert_eq!(
        (&total["units"]["input"], &total["units"]["output"]),
        (&json!(58.0), &json!(100.0))
    );
    assert_eq!(total["units"]["usd"], 0.01058);
    assert_eq!(
        (&total["outcomes"], &total["estimated_calls"]),
        (&json!({ "forwarded": 1 }), &json!(0))
    );
    assert_eq!(spent(&gateway, "own").await, 158.0);
}

#[tokio::test]
async fn an_openai_stream_without_usage_is_estimated_from_its_text() {
    for (end, pieces) in [("", 290), ("data: [DONE]\n\n", 1000)] {
        let (total, gateway) = after("openai", openai_words(290) + end, pieces, OWN_TOKENS).await;

        assert_near(&total["units"]["output"], 290.0);
        assert_eq!(total["estimated_calls"], 1);
        assert_near(&spent(&gateway, "own").await, 310.0);
    }
}

#[tokio::test]
async fn hanging_up_on_anthropic_counts_the_text_so_far_and_cached_input_apart() {
    let named = |name: &str, mut data: Value| {
        data["type"] = name.into();
        format!("event: {name}\n{}", event(data))
    };
    let usage =
        json!({ "input_tokens": 25, "cache_read_input_tokens": 20_000, "output_tokens": 1 });
    let delta = |word| {
        named(
            "content_block_delta",
            json!({ "index": 0, "delta": { "type": "text_delta", "text": word } }),
        )
    };
    let events = named("message_start", json!({ "message": { "usage": usage } }))
        + &WORDS.iter().cycle().take(200).map(delta).collect::<String>();
    let limits = "own_in: { quota: 100000, unit: input_tokens, per: month, routes: [messages] },
        own_out: { quota: 100000, unit: output_tokens, per: month, routes: [messages] }";

    let (total, gateway) = after("anthropic", events, 201, limits).await;

    let units = &total["units"];
    assert_eq!((&units["input"], &units["cached_input"]), (&json!(25.0), &json!(20_000.0)));
    assert_near(&units["output"], 200.0);
    assert_eq!(spent(&gateway, "own_in").await, 25.0);
    assert_near(&spent(&gateway, "own_out").await, 200.0);
}

#[tokio::test]
async fn the_second_run_of_an_eval_makes_no_call_also_after_a_restart() {
    let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 0, "total_tokens": 1000 });
    let mock = Mock::answering(Wire::Tls, move |call| {
        let reply = MockReply::status(200).header("set-cookie", format!("visit={}", call.index));
        if !call.body.escape_ascii().to_string().contains("stream") {
            let (data, choices) = (
                json!([{ "embedding": [call.index] }]),
                json!([{ "message": { "content": call.index.to_string() } }]),
            );
            return reply.json(json!({ "data": data, "choices": choices, "usage": usage }));
        }
        // The SDK hangs up at `[DONE]`, and this body never ends.
        let (feed, body) = Body::fed();
        feed.send(
            openai_words(call.index)
                + &event(json!({ "choices": [], "usage": usage }))
                + "data: [DONE]\n\n",
        );
        tokio::spawn(async move { feed.abandoned().await });
        reply
            .header("content-type", "text/event-stream")
            .header("cache-control", "no-cache")
            .stream(body)
    })
    .await;
    let cache = "{ cache: { methods: [POST], ttl: 1d, drop_cookies: true } }";
    let keys = format!("{{ preset: openai, {PRICED}, routes: {{ generate: {cache} }} }}");
    let policy = Policy::api(&mock, &keys).with("unmatched: deny").with(crate::cache_disk::DISK);
    let mut gateway = start(policy.clone()).await;
    let script = format!("{} {}", python("openai_eval"), mock.url("/v1"));
    let run = async |gateway: &Gateway| {
        shell(gateway, "--no-proxy ''", &script).run().await.assert_ok().stdout
    };

    let first = run(&gateway).await;
    total(&gateway, 6).await;
    assert_eq!(run(&gateway).await, first);
    gateway
        .restart_with(&policy.with(&format!("server: {{ listen: '{}' }}", gateway.address)))
        .await;
    assert_eq!(run(&gateway).await, first);

    let total = total(&gateway, 18).await;
    assert_eq!((mock.count(), &total["outcomes"]["cached"]), (6, &json!(12)));
    assert_eq!(
        (&total["units"]["input"], &total["saved"]["input"]),
        (&json!(6000.0), &json!(12_000.0))
    );
    assert_near(&total["saved"]["usd"], 0.12);
    let table = gateway.operate(&["usage"]).run().await.assert_ok().stdout;
    assert!(table.contains("SAVED USD") && table.contains("0.1200"), "{table}");
}
