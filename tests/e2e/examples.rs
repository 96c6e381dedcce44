//! The policies in `config/examples/`, with their hosts pointed at mocks.

use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;
use tokio::time::sleep;

fn example(name: &str) -> String {
    std::fs::read_to_string(project_path(&format!("config/examples/{name}.yaml"))).unwrap()
}

/// Each caller's password is `secret`.
async fn start(name: &str, provider: &str, mock: &Mock, callers: &[&str]) -> Gateway {
    let setup = Setup::new(&Policy::new(&example(name)).provider(provider, mock, ""));
    let variables = callers.iter().map(|caller| format!("{}_PASSWORD", caller.to_uppercase()));
    variables.fold(setup, |setup, name| setup.env(&name, "secret")).start().await
}

#[tokio::test]
async fn calls_time_and_concurrency_bind_at_once() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let gateway = start("calls-time-concurrency", "erp", &mock, &[]).await;
    let erp = gateway.base_url("erp");

    let batches: Vec<_> = (0..52).map(|_| erp.post("/batch", "").key("a").spawn()).collect();
    mock.received(52).await;
    let refused = erp.post("/one", "").key("a").no_wait().await.assert_refused(429, "limit");
    assert_eq!(refused.json()["violated-policies"], json!(["parallel"]));
    let left = ["calls", "execution", "parallel"].map(|limit| refused.remaining(limit));
    assert_eq!(left, [6000 - 52, 1200 - 520, 0]);

    // 52 calls held for 23.1 s use up the 1,200 s, though only 520 s were set aside.
    sleep(millis(23_100)).await;
    latch.open();
    for batch in batches {
        batch.await.unwrap().assert_ok();
    }
    gateway.metric_reaches("outpace_requests_total", &[], 53.0).await;
    let refused = erp.post("/one", "").key("a").no_wait().await.assert_refused(429, "limit");
    assert_eq!(refused.json()["violated-policies"], json!(["execution"]));
    erp.post("/one", "").key("b").await.assert_ok();
    assert_eq!(mock.count(), 53);
}

#[tokio::test]
async fn a_daily_quota_stops_low_first_and_keeps_the_reserve() {
    clear_of_midnight("Europe/Madrid").await;
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = start("shared-daily-quota", "crm", &mock, &["orders", "support", "export"]).await;
    let client = |caller| gateway.base_url("crm").caller(caller, "secret");

    for (caller, share) in [("export", 4800), ("support", 1200), ("orders", 6000)] {
        let client = client(caller);
        let bulk = client.call("POST", "/bulk").json(json!({ "records": vec![0; share - 6] }));
        assert_eq!(bulk.await.assert_ok().remaining("daily"), 6, "{caller}");
        assert_eq!(client.get("/search/a").await.assert_ok().remaining("daily"), 1);
        client.get("/search/b").no_wait().await.assert_refused(429, "limit");
        client.get("/item").await.assert_ok();
        client.get("/item").no_wait().await.assert_refused(429, "limit");
    }
    assert_eq!(mock.targets(), ["/bulk", "/search/a", "/item"].repeat(3));
}

#[tokio::test]
async fn tokens_are_counted_by_model_and_money_by_team() {
    clear_of_midnight("UTC").await;
    let mock = Mock::answering(Wire::Plain, |call| {
        let output: u64 = call.header("x-output").unwrap().parse().unwrap();
        let usage = json!({
            "prompt_tokens": 10_000, "completion_tokens": output, "total_tokens": 10_000 + output,
        });
        MockReply::status(200).json(json!({ "usage": usage }))
    })
    .await;
    let callers = ["chatbot", "triage", "notebooks"];
    let gateway = start("tokens-and-money", "llm", &mock, &callers).await;
    let chat = |caller, model: &str, output: u64| {
        let client = gateway.base_url("llm").caller(caller, "secret");
        let body = json!({ "model": model, "max_tokens": 500 });
        client.call("POST", "/v1/chat/completions").json(body).header("x-output", output).no_wait()
    };

    // 30,000 tokens, for 3 cents of input and 30 of output.
    chat("chatbot", "large", 20_000).await.assert_ok();
    gateway.metric_reaches("outpace_spent_total", &[("limit", "money")], 33.0).await;
    let refused = chat("triage", "large", 0).await.assert_refused(429, "limit");
    assert_eq!(refused.json()["violated-policies"], json!(["tokens"]));
    assert_eq!(refused.remaining("money"), 50_000 - 33);
    let small = chat("notebooks", "small", 0).await.assert_ok();
    assert!((199_400..199_500).contains(&small.remaining("tokens")), "{small:?}");
    assert_eq!(small.remaining("money"), 199_999);

    chat("chatbot", "huge", 34_000_000).await.assert_ok();
    gateway.metric_reaches("outpace_requests_total", &[], 4.0).await;
    let refused = chat("triage", "small", 0).await.assert_refused(429, "limit");
    assert_eq!(refused.json()["violated-policies"], json!(["money"]));
    chat("notebooks", "small", 0).await.assert_ok();
    assert_eq!(mock.count(), 4);
}

#[tokio::test]
async fn a_crawler_is_paced_and_paused_for_each_host() {
    let site = Mock::answering(Wire::Plain, |call| match call.path() {
        "/busy" => MockReply::status(429).header("retry-after", 600),
        _ => MockReply::ok("page"),
    })
    .await;
    let docs = Mock::ok(Wire::Plain).await;
    let policy = Policy::new(&example("crawler").replace("docs.example.com", "127.0.0.1"));
    let loopback = "server: { allow_private: [127.0.0.0/8, '::1/128'] }";
    let gateway = Gateway::start(&policy.with(loopback)).await;
    let to_site = gateway.client(Way::Proxy, &site);
    let to_docs = gateway.proxy(Way::Proxy, &format!("http://{}", docs.address));

    let start = Instant::now();
    for page in join_all((0..4).map(|n| to_site.get(&format!("/{n}")).into_future())).await {
        assert_eq!(page.assert_ok().number("ratelimit-limit"), 2);
    }
    for (arrival, turn) in site.arrivals().iter().zip(0..) {
        assert!(arrival.at - start >= millis(495 * turn), "page {turn} came early");
    }

    to_site.get("/busy").await.assert_status(429);
    to_site.get("/next").await.assert_refused(429, "paused");
    assert_eq!(to_docs.get("/").await.assert_ok().number("ratelimit-limit"), 20);
    assert_eq!((site.count(), docs.count()), (5, 1));
}

#[tokio::test]
async fn customers_have_their_own_tokens_plans_and_pauses() {
    clear_of_midnight("UTC").await;
    let issuer = Issuer::start(secs(3600)).await;
    let text = example("customers").replace("https://tokens.corp.example", &issuer.mock.url(""));
    let setup = Setup::new(&Policy::new(&text).provider("crm", &issuer.api, ""));
    let setup =
        setup.env("SYNC_PASSWORD", "s").env("REPORTS_PASSWORD", "r").env("TOKEN_SERVICE_KEY", "k");
    let gateway = setup.start().await;
    let [sync, reports] = [("sync", "s"), ("acme-reports", "r")]
        .map(|(name, password)| gateway.base_url("crm").caller(name, password));
    let of = |call: Call, account: &str| call.header("egress-account", account);

    for (account, plan, left) in
        [("globex", "", 999), ("globex", "pro", 49_998), ("acme", "", 49_999)]
    {
        let reply =
            of(sync.get("/contacts"), account).header("egress-plan", plan).await.assert_ok();
        assert_eq!((reply.text(), reply.remaining("daily")), (account.into(), left));
    }
    assert_eq!(of(sync.get("/"), "acme-inc").await.remaining("daily"), 49_998);
    assert_eq!(of(reports.get("/contacts"), "acme").await.text(), "acme");
    of(reports.get("/contacts"), "globex").await.assert_refused(403, "denied");
    of(reports.post("/contacts", ""), "acme").await.assert_refused(403, "denied");

    gateway
        .operate(&["pause", "crm", "--account", "globex", "--reason", "unpaid"])
        .run()
        .await
        .assert_ok();
    assert!(gateway.operate(&["status", "globex"]).run().await.stdout.contains("unpaid"));
    let stored = of(sync.post("/export", ""), "globex")
        .header("egress-defer", 600)
        .await
        .header("location")
        .unwrap();
    gateway.operate(&["resume", "crm", "--account", "globex"]).run().await.assert_ok();
    eventually("the export", async || {
        sync.get(&format!("{stored}/response")).await.text() == "globex"
    })
    .await;
    assert_eq!(issuer.mock.targets(), ["/crm/globex", "/crm/acme"]);
    assert_eq!(issuer.mock.last().header("authorization").unwrap(), "Bearer k");
}
