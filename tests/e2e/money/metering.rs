//! The tokens that presets read from replies.

use super::*;

const PRICES: &str =
    "prices: { '*': { input: 10, cached_input: 1, cache_write: 20, output: 100 } }";

/// The history's total after one call to `path`.
async fn after(preset: &str, path: &str, media_type: &'static str, reply: String) -> Value {
    let answer = move |_: &Arrival| MockReply::ok(reply.clone()).header("content-type", media_type);
    let mock = Mock::answering(Wire::Plain, answer).await;
    let gateway = Gateway::before(&mock, &format!("{{ preset: {preset}, {PRICES} }}")).await;
    let body = json!({ "model": "m", "messages": [{ "content": "Hello" }] });
    gateway.api().call("POST", path).key("k").json(body.clone()).await.assert_ok();
    assert_eq!(mock.last().body, body.to_string());
    total(&gateway, 1).await
}

#[tokio::test]
async fn each_preset_reports_every_kind_of_token_once() {
    let details = json!({ "cached_tokens": 900 });
    let chat = json!({ "usage": {
        "prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": details } });
    let responses = json!({ "usage": {
        "input_tokens": 1000, "output_tokens": 50, "input_tokens_details": details } });
    let messages = json!({ "usage": { "input_tokens": 100, "output_tokens": 50,
        "cache_read_input_tokens": 900, "cache_creation_input_tokens": 7 } });
    let gemini = json!({ "usageMetadata": { "promptTokenCount": 1000, "cachedContentTokenCount": 900,
        "candidatesTokenCount": 20, "thoughtsTokenCount": 30 } });
    for (preset, path, reply, written) in [
        ("openai", "/v1/chat/completions", &chat, None),
        ("openai", "/v1/responses", &responses, None),
        ("azure-openai", "/openai/deployments/d/chat/completions", &chat, None),
        ("anthropic", "/v1/messages", &messages, Some(7.0)),
        ("google", "/v1beta/models/m:generateContent", &gemini, None),
    ] {
        let total = after(preset, path, "application/json", reply.to_string()).await;

        let units = ["input", "cached_input", "cache_write", "output", "usd"];
        let usd = if written.is_some() { 0.00704 } else { 0.0069 };
        let expected = [Some(100.0), Some(900.0), written, Some(50.0), Some(usd)];
        assert_eq!(units.map(|unit| total["units"][unit].as_f64()), expected, "{preset} {path}");
        assert_eq!(total["estimated_calls"], 0, "{preset} {path}");
    }
}

#[tokio::test]
async fn geminis_running_totals_are_not_added_up() {
    let pieces = (1..=5).map(|piece| {
        json!({ "usageMetadata": { "promptTokenCount": 100, "candidatesTokenCount": piece * 10 } })
    });
    for (media_type, reply) in [
        ("application/json", Value::from_iter(pieces.clone()).to_string()),
        ("text/event-stream", pieces.map(event).collect()),
    ] {
        let total =
            after("google", "/v1beta/models/m:streamGenerateContent", media_type, reply).await;

        assert_eq!([&total["units"]["input"], &total["units"]["output"]], [100.0, 50.0]);
    }
}

#[tokio::test]
async fn a_long_stream_without_usage_or_max_tokens_is_estimated() {
    let chunk = |word| event(json!({ "choices": [{ "delta": { "content": word } }] }));
    let reply = WORDS.iter().cycle().take(3100).map(chunk).collect();

    let total = after("openai", "/v1/chat/completions", "text/event-stream", reply).await;

    assert_near(&total["units"]["output"], 3100.0);
    assert_eq!(total["estimated_calls"], 1);
}

#[tokio::test]
async fn errors_cost_no_money_unless_refund_says_so() {
    for (refund, served, dollars) in [("", 60, None), ("refund: [4xx]", 3, Some(3.0))] {
        let mock = Mock::answering(Wire::Plain, |_| MockReply::status(500)).await;
        let cap = format!("limits: {{ cap: {{ quota: 3, unit: usd, per: month, {refund} }} }}");
        let policy = Policy::api(&mock, "{ cost: { usd: 1 }, queue: { max_wait: 0s } }").with(&cap);
        let gateway = Gateway::start(&policy).await;

        for call in 1..=60 {
            gateway.api().post("/", "").await;
            total(&gateway, call).await;
        }

        assert_eq!(mock.count(), served);
        assert_eq!(total(&gateway, 60).await["units"]["usd"].as_f64(), dollars);
    }
}

#[tokio::test]
async fn a_cached_reply_costs_nothing_and_a_deferred_call_is_metered() {
    let fresh = |_: &Arrival| MockReply::ok("").header("cache-control", "max-age=600");
    let mock = Mock::answering(Wire::Plain, fresh).await;
    let gateway = Gateway::before(&mock, "{ cost: { usd: 0.25 }, defer: true }").await;

    for _ in 0..3 {
        gateway.api().get("/").await.assert_ok();
    }
    gateway.api().post("/later", "").header("egress-defer", 600).await.assert_status(202);

    mock.received(2).await;
    let dollars = async || usage(&gateway, "").await["total"]["units"]["usd"] == 0.5;
    eventually("two calls to be paid for", dollars).await;
}

#[tokio::test]
async fn tokens_that_no_field_of_output_states_are_counted() {
    let text = json!({ "content": { "parts": [{ "text": WORDS.concat() }] } });
    let thinking = json!({ "candidates": [text], "usageMetadata": {
        "promptTokenCount": 10, "toolUsePromptTokenCount": 90, "thoughtsTokenCount": 30, "totalTokenCount": 130 } });
    let in_total =
        json!({ "usage": { "prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 145 } });
    for (path, reply) in [
        ("/v1beta/models/m:streamGenerateContent", thinking),
        ("/v1beta/openai/chat/completions", in_total),
    ] {
        let total = after("google", path, "text/event-stream", event(reply)).await;

        assert_eq!([&total["units"]["input"], &total["units"]["output"]], [100.0, 45.0], "{path}");
    }
}

#[tokio::test]
async fn a_cap_reserves_for_every_answer_and_keeps_that_for_work_in_the_background() {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/v1/responses" => {
            MockReply::status(200).json(json!({ "status": "queued", "usage": null }))
        }
        "/v1/completions" => MockReply::status(307),
        _ => MockReply::status(200).json(json!({})),
    })
    .await;
    let cap = "limits: { cap: { quota: 10, unit: usd, per: month } }";
    let gateway = Gateway::start(&Policy::api(&mock, OPENAI).with(cap)).await;
    let body = json!({ "model": "large", "max_tokens": 1000, "n": 3 });

    for (calls, (path, left)) in (1..).zip([
        ("/v1/completions", 7),
        ("/v1/other", 7),
        ("/v1/responses", 7),
        ("/v1/responses", 4),
    ]) {
        let reply = gateway.api().call("POST", path).key("k").json(body.clone()).await;
        assert_eq!(reply.remaining("cap"), left, "{path}");
        total(&gateway, calls).await;
    }
}

#[tokio::test]
async fn a_stream_that_a_stop_cuts_off_counts_as_far_as_it_went() {
    let start =
        json!({ "message": { "usage": { "input_tokens": 25, "cache_read_input_tokens": 900 } } });
    let events = event(start) + &event(json!({ "delta": { "text": WORDS.concat() } }));
    let mock = Mock::answering(Wire::Plain, move |_| {
        let (feed, body) = Body::fed();
        feed.send(events.clone());
        tokio::spawn(async move { feed.abandoned().await });
        MockReply::status(200).header("content-type", "text/event-stream").stream(body)
    })
    .await;
    let policy = Policy::api(&mock, "preset: anthropic").with("server: { drain: 100ms }");
    let mut gateway = Gateway::start(&policy).await;
    let mut reply = gateway
        .api()
        .call("POST", "/v1/messages")
        .key("k")
        .json(json!({ "model": "m" }))
        .open()
        .await;
    reply.read_until("deeper.\"}}\n\n").await;

    gateway.restart_with(&policy).await;

    let units = total(&gateway, 1).await["units"].take();
    assert_eq!([&units["input"], &units["cached_input"], &units["output"]], [25.0, 900.0, 15.0]);
}
