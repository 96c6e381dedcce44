//! Models without a price, and files of prices.

use std::fs;

use super::*;

const FROM_FILE: &str = "{ preset: openai, prices: { file: prices.json } }";

fn file(output: f64) -> String {
    json!({ "large": { "input_cost_per_token": 0, "output_cost_per_token": output } }).to_string()
}

#[tokio::test]
async fn a_model_without_a_price_is_refused_only_under_a_cap() {
    let mock = llm().await;
    let policy = Policy::api(&mock, OPENAI);
    let gateway = Gateway::start(&policy).await;
    chat(&gateway.api(), "new-model").await.assert_ok();
    assert_eq!(total(&gateway, 1).await["unpriced_calls"], 1);

    let capped = policy.with("limits: { cap: { quota: 9, unit: usd, per: month } }");
    gateway.reload(&capped).await;
    let refusal = chat(&gateway.api(), "new-model").await.assert_refused(403, "no_price");
    assert!(refusal.text().contains("new-model"), "{refusal:?}");
    gateway.api().get("/v1/models").key("a-key").await.assert_ok();

    gateway
        .reload(&capped.provider("api", &mock, "prices: { '*': { input: 1, output: 1 } }"))
        .await;
    chat(&gateway.api(), "new-model").await.assert_ok();
}

#[tokio::test]
async fn a_changed_file_is_reloaded_and_a_bad_one_changes_nothing() {
    let mock = llm().await;
    let saved_on_windows = format!("\u{feff}{}\r\n", file(0.001));
    let setup = Setup::new(&Policy::api(&mock, FROM_FILE)).file("prices.json", saved_on_windows);
    let gateway = setup.start().await;
    chat(&gateway.api(), "large").await.assert_ok();

    fs::write(gateway.path("prices.json"), file(-1.0)).unwrap();
    gateway.logged("output_cost_per_token of the model").await;
    chat(&gateway.api(), "large").await.assert_ok();
    assert_eq!(total(&gateway, 2).await["units"]["usd"], 2.0);

    fs::write(gateway.path("prices.json"), file(0.01)).unwrap();
    gateway.logged("reloaded the policy").await;
    chat(&gateway.api(), "LARGE").await.assert_ok();
    assert_eq!(total(&gateway, 3).await["units"]["usd"], 12.0);
}

#[tokio::test]
async fn a_bad_file_is_an_error_that_names_its_cause() {
    let policy = Policy::api(&llm().await, FROM_FILE);
    for (content, cause) in [
        (Some("{\"large\": {"), "line 1"),
        (Some("[]"), "not a JSON object"),
        (Some(""), "not a JSON object"),
        (Some("{}"), "no model"),
        (Some(r#"{"m": {"input_cost_per_token": "1", "output_cost_per_token": 1}}"#), "\"m\""),
        (None, "No such file"),
    ] {
        let setup =
            content.into_iter().fold(Setup::new(&policy), |it, text| it.file("prices.json", text));

        setup.command(&["check"]).run().await.assert_failed(&["prices.json", cause]);
    }
}
