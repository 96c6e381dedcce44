use super::*;

fn asking(path: &str, key: &str, model: &str) -> String {
    format!(r#"POST {path} | {key} | {{"model": "{model}"}}"#)
}

fn chat(key: &str, model: &str) -> String {
    asking("/v1/chat/completions", &format!("authorization: Bearer {key}"), model)
}

fn message(key: &str, model: &str) -> String {
    asking("/v1/messages", &format!("x-api-key: {key}"), model)
}

#[tokio::test]
async fn openai() {
    let (large, small) = (chat("a", "large"), chat("a", "small"));
    let rate = error(429, json!({"code": "rate_limit_exceeded"}));
    for (answer, wait) in [
        (rate.header("retry-after", 56).header("x-ratelimit-reset-tokens", "6m0s"), 56.0),
        (error(429, json!({"code": "slow_down"})).header("retry-after-ms", 20_500), 20.5),
        (error(503, json!({"code": "server_is_overloaded"})), 1.0),
    ] {
        let scene = answered("openai", &large, answer).await.pauses_for(wait).await;
        scene.stops(&large).await.spares(&small).await;
    }
    for body in [
        json!({"code": "credit_balance_exhausted"}),
        json!({"code": "project_spend_limit_exceeded"}),
        json!({"type": "insufficient_quota", "code": null}),
    ] {
        let scene = answered("openai", &large, error(429, body)).await.exhausts(300.0).await;
        scene.stops(&small).await.spares(&chat("b", "large")).await;
    }
    is_no_throttle("openai", &large, error(503, json!({"type": "server_error"}))).await;
}

#[tokio::test]
async fn openai_takes_an_upload_that_is_too_large_to_read_for_its_model() {
    let mock = Mock::streaming(Wire::Plain, async |request| {
        MockReply::ok(Body::measure(request.into_body()).await.unwrap().to_string())
    })
    .await;
    let gateway = under("openai", "", &mock).await;

    let upload = gateway.client(Way::Proxy, &mock).call("POST", "/v1/files");
    let upload = upload.header("content-type", "multipart/form-data; boundary=b");
    assert_eq!(upload.stream(Body::filler(40_000_000)).await.assert_ok().text(), "40000000");
}

#[tokio::test]
async fn anthropic() {
    let (large, small) = (message("a", "large"), message("a", "small"));
    let stream = "event: message_start\ndata: {\"type\": \"message_start\"}\n\n\
                  event: error\ndata: {\"error\": {\"type\": \"overloaded_error\"}}\n\n";
    for (answer, wait) in [
        (error(429, json!({"type": "rate_limit_error"})).header("retry-after", 20), 20.0),
        (error(529, json!({"type": "overloaded_error"})), 1.0),
        (MockReply::ok(stream).header("content-type", "text/event-stream"), 1.0),
    ] {
        let scene = answered("anthropic", &large, answer).await.pauses_for(wait).await;
        scene.stops(&large).await.spares(&small).await;
    }
    for answer in [
        error(429, json!({"details": {"error_code": "enforced_spend_limit_reached"}})),
        error(400, json!({"message": "You have reached your specified API usage limits."})),
        error(402, json!({"type": "billing_error"})),
    ] {
        let scene = answered("anthropic", &large, answer).await.exhausts(300.0).await;
        scene.stops(&small).await.spares(&message("b", "large")).await;
    }
    let invalid = json!({"type": "invalid_request_error", "message": "max_tokens is required"});
    is_no_throttle("anthropic", &large, error(400, invalid)).await;
}

#[tokio::test]
async fn a_limit_on_tokens_counts_once_it_has_an_amount() {
    let usage =
        json!({"usage": {"total_tokens": 9000, "input_tokens": 9000, "output_tokens": 9000}});
    for (preset, limit, path) in [
        ("anthropic", "input_tokens", "/v1/messages"),
        ("anthropic", "output_tokens", "/v1/messages"),
    ] {
        let answer = MockReply::status(200).json(usage.clone());
        let mock = Mock::answering_first(Wire::Plain, answer).await;
        let keys = format!("limits: {{ {limit}: {{ bucket: 1000, refill: 1000 }} }}");
        let gateway = under(preset, &keys, &mock).await;
        let client = gateway.client(Way::Proxy, &mock);
        let ask = |model| client.call("POST", path).json(json!({"model": model}));

        ask("large").await.assert_ok();
        ask("large").await.assert_refused(429, "limit");
        ask("small").await.assert_ok();
    }
}
