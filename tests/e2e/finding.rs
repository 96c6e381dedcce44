//! What a filter finds in the admin API's lists.

use futures_util::{StreamExt, stream};
use outpace_testkit::*;

#[tokio::test]
async fn an_exact_match_comes_first_and_paging_still_gives_each_row_once() {
    let mock = Mock::ok(Wire::Plain).await;
    let accounts: Vec<_> = ["cust5", "acust5", "cust50", "cust51", "cust6"]
        .map(|it| format!("{it}: {{ keys: [{it}-key] }}"))
        .into();
    let keys = format!(
        "{{ account: {{ header: Authorization }}, accounts: {{ {} }}, limits: {{ hour: {{ rate: 9, per: 1h }} }} }}",
        accounts.join(", ")
    );
    let gateway = Gateway::before(&mock, &keys).await;
    gateway.api().get("/").key("cust51-key").await.assert_ok();
    for _ in 0..2 {
        let (mut scopes, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(after) = cursor {
            let page = gateway
                .admin()
                .get(&format!("/v1/budgets?q=CUST5&order=fullest&limit=1{after}"))
                .await
                .json();
            assert_eq!(page["total"], 4);
            scopes.push(page["budgets"][0]["scope"].as_str().unwrap().replace("account=", ""));
            cursor = page["next"].as_str().map(|next| format!("&cursor={next}"));
        }
        assert_eq!(scopes, ["cust5", "cust51", "acust5", "cust50"]);
        gateway.api().get("/").key("cust5-key").await.assert_ok();
    }
    assert_eq!(gateway.admin().get("/v1/budgets?account=cust5").await.json()["total"], 1);
}

#[tokio::test]
async fn an_account_finds_the_pause_of_its_own_provider_and_of_no_other() {
    let (api, crm) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let keys =
        "{ account: { header: X-Shop, show: true }, limits: { hour: { rate: 9, per: 1h } } }";
    let gateway = Gateway::start(&Policy::api(&api, keys).provider("crm", &crm, keys)).await;
    gateway.api().get("/").header("x-shop", "acme").await.assert_ok();
    for (provider, found) in [("crm", 0), ("api", 1)] {
        gateway.operate(&["pause", provider, "--reason", "audit"]).run().await.assert_ok();
        let pauses = gateway.admin().get("/v1/pauses?q=acme").await.json();
        assert_eq!(pauses["total"], found, "{pauses}");
    }
    gateway
        .operate(&["status", "acme", "--check"])
        .run()
        .await
        .assert_failed(&["a scope is paused"]);
}

#[tokio::test]
async fn an_old_incident_is_found_behind_more_than_one_search_takes() {
    let mock =
        Mock::answering(Wire::Plain, |_| MockReply::status(429).header("retry-after", 600)).await;
    let gateway = Gateway::before(&mock, "account: { header: X-Shop, show: true }").await;
    let api = gateway.api();
    api.get("/").header("x-shop", "acme").await.assert_status(429);
    let calls = stream::iter(0..1100).map(|n| api.get("/").header("x-shop", n).into_future());
    calls.buffer_unordered(16).for_each(async |reply| drop(reply.assert_status(429))).await;
    eventually("the incidents to be stored", async || {
        gateway.admin().get("/v1/incidents?limit=1000").await.json()["next"].is_string()
    })
    .await;
    assert_eq!(
        gateway.admin().get("/v1/incidents?q=acme").await.json()["incidents"][0]["account"],
        "acme"
    );
}
