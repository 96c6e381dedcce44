//! Tokens and money: what is counted, the caps on it, and its history.

mod budgets;
mod history;
mod metering;
mod prices;

use outpace_testkit::*;
use serde_json::{Value, json};

/// Each is one token to the usual tokenizers.
pub const WORDS: [&str; 15] = [
    " Water", " on", " the", " outside", " of", " a", " bend", " moves", " faster", ",", " and",
    " it", " cuts", " deeper", ".",
];

/// A call of [`chat`] to [`llm`] costs a dollar, which is also its estimate.
const OPENAI: &str = "{ preset: openai, queue: { max_wait: 0s },
    prices: { 'large*': { input: 0, output: 1000 }, small: { input: 0, output: 10 } } }";

pub fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

#[track_caller]
pub fn assert_near(figure: &Value, truth: f64) {
    let figure = figure.as_f64().unwrap();
    assert!((figure - truth).abs() <= truth / 4.0, "{figure} is not within a quarter of {truth}");
}

async fn usage(gateway: &Gateway, query: &str) -> Value {
    gateway.admin().get(&format!("/v1/usage?{query}")).await.assert_ok().json()
}

/// The history's total, once it has `calls`. A call is recorded just after its reply has left.
pub async fn total(gateway: &Gateway, calls: usize) -> Value {
    let has_all = async || usage(gateway, "").await["total"]["calls"] == calls;
    eventually(&format!("{calls} calls in the history"), has_all).await;
    usage(gateway, "").await["total"].take()
}

async fn llm() -> Mock {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 1000, "total_tokens": 1010 });
    Mock::answering(Wire::Plain, move |_| MockReply::status(200).json(json!({ "usage": usage })))
        .await
}

fn chat(client: &Client, model: &str) -> Call {
    let body = json!({ "model": model, "max_tokens": 1000, "messages": [] });
    client.call("POST", "/v1/chat/completions").key("a-key").json(body)
}
