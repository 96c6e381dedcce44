//! `breaker`: what callers get while a provider is down, and what the provider still receives.
//!
//! A probe is due two seconds into an outage, which a slow machine may reach at any point of a test.
//! So a test does not assume that one given call is refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use outpace_testkit::*;
use serde_json::{Value, json};

const BEGAN: &str = "an outage began";
const ENDED: &str = "an outage ended";

/// A provider whose status a test sets. A call to `/hang` is never answered.
struct Provider {
    mock: Mock,
    status: Arc<AtomicU16>,
}

impl Provider {
    async fn start(status: u16) -> Provider {
        let status = Arc::new(AtomicU16::new(status));
        let shared = status.clone();
        let mock = Mock::start(Wire::Plain, move |call| {
            let status = shared.load(Ordering::SeqCst);
            async move {
                match call.path() {
                    "/hang" => std::future::pending().await,
                    "/reset" => MockReply::reset(),
                    "/busy" => MockReply::status(502).json(json!({ "code": "busy" })),
                    "/fresh" => MockReply::status(status).header("cache-control", "max-age=600"),
                    "/stale" => MockReply::status(status)
                        .header("cache-control", "max-age=0, stale-if-error=600")
                        .header("etag", "\"1\""),
                    _ => MockReply::status(status),
                }
            }
        });
        Provider { mock: mock.await, status }
    }

    fn answers(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }
}

/// Calls until the gateway answers for itself, which must be because of an outage.
async fn refused(client: &Client) -> Reply {
    for _ in 0..5 {
        let reply = client.post("/", "").await;
        if reply.status == 503 {
            return reply.assert_refused(503, "provider_down");
        }
    }
    panic!("no call was refused");
}

async fn recovers(client: &Client) {
    eventually("a probe to end the outage", async || client.get("/").await.status == 200).await;
}

async fn outages(gateway: &Gateway) -> Vec<Value> {
    let status = gateway.admin().get("/v1/status").await.assert_ok().json();
    status["outages"].as_array().unwrap().clone()
}

async fn status_command(gateway: &Gateway, args: &[&str]) -> Ran {
    let admin = gateway.admin_address.to_string();
    Program::outpace().args(["status", "--admin", &admin]).args(args).run().await
}

#[tokio::test]
async fn failures_in_a_row_stop_calls_at_no_cost_until_a_probe_is_answered() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let provider = Provider::start(500).await;
        let policy = Policy::api(
            &provider.mock,
            "{ breaker: true, limits: { hour: { rate: 99, per: 1h } } }",
        );
        let gateway =
            Gateway::start(&if is_shared { policy.sharing(&redis) } else { policy }).await;
        let api = gateway.api();
        for status in [500, 500, 500, 500, 404, 502, 503, 504, 500, 500] {
            assert_eq!(gateway.events(BEGAN).len(), 0);
            provider.answers(status);
            api.get("/").await.assert_status(status);
        }
        assert_eq!(gateway.events(BEGAN).len(), 1);

        // A node on a shared store has no CA unless the policy names one.
        for way in [Way::BaseUrl, Way::Proxy].into_iter().chain((!is_shared).then_some(Way::Tunnel))
        {
            let refusal = refused(&gateway.client(way, &provider.mock)).await;
            assert!((1..=10).contains(&refusal.number("retry-after")));
            assert_eq!(refusal.json()["sent"], false);
        }
        provider.answers(200);
        recovers(&api).await;
        let remaining = api.get("/").await.assert_ok().remaining("hour");
        assert_eq!(remaining, 99 - provider.mock.count() as u64);
        assert_eq!(gateway.events(ENDED).len(), 1);
    }
}

#[tokio::test]
async fn it_is_shown_as_an_outage_and_not_as_a_pause() {
    let provider = Provider::start(500).await;
    let gateway = Gateway::before(&provider.mock, "breaker: { after: 1 }").await;
    gateway.api().get("/").await.assert_status(500);

    let (host, shown) = (provider.mock.host(), outages(&gateway).await);
    assert_eq!([&shown[0]["host"], &shown[0]["last_failure"]], [&json!(host), &json!("500")]);
    let status = status_command(&gateway, &["--check"]).await;
    assert_eq!(status.code, Some(3));
    for words in [&format!("Outage: api at {host} has been down"), "Pauses: none"] {
        assert!(status.stdout.contains(words), "{status:#?}");
    }
    status_command(&gateway, &["--check", "another"]).await.assert_ok();
    let metrics = gateway.metrics().await;
    assert_eq!(metrics.sum("outpace_provider_down", &[("provider", "api"), ("host", &host)]), 1.0);
    assert_eq!(metrics.sum("outpace_throttles_total", &[]), 0.0);
    assert_eq!(gateway.admin().get("/v1/incidents").await.json()["incidents"], json!([]));
    for command in [&["check"][..], &["explain", "GET", "/api/"]] {
        let ran = gateway.command(command).run().await.assert_ok();
        assert!(ran.stdout.contains("after 1 failure (connect, timeout, 5xx)"), "{ran:#?}");
    }

    provider.answers(200);
    recovers(&gateway.api()).await;
    assert_eq!(gateway.metrics().await.sum("outpace_provider_down", &[]), 0.0);
    status_command(&gateway, &["--check"]).await.assert_ok();
}

#[tokio::test]
async fn only_the_failures_that_it_lists_count() {
    for (breaker, path, status, counts) in [
        ("null", "/", 500, false),
        ("false", "/", 500, false),
        ("{ after: 2, on: [connect, timeout] }", "/", 500, false),
        ("{ after: 2, on: 502-504 }", "/", 500, false),
        ("{ after: 2, on: [5xx, timeout] }", "/reset", 502, false),
        ("{ after: 2, on: connect }", "/reset", 502, true),
        ("{ after: 2, on: [connect, 5xx] }", "/hang", 504, false),
        ("{ after: 2, on: timeout }", "/hang", 504, true),
    ] {
        let provider = Provider::start(500).await;
        let idle = if path == "/hang" { "50ms" } else { "1m" };
        let settings = format!("{{ breaker: {breaker}, timeout: {{ idle: {idle} }} }}");
        let gateway = Gateway::before(&provider.mock, &settings).await;
        for _ in 0..if counts { 2 } else { 6 } {
            gateway.api().post(path, "a body").await.assert_status(status);
        }
        assert_eq!(outages(&gateway).await.len(), usize::from(counts), "{breaker} {path}");
    }
}

#[tokio::test]
async fn a_throttle_and_what_a_caller_does_are_no_failures() {
    let provider = Provider::start(200).await;
    let settings = "
        breaker: { after: 1 }
        account: { header: Authorization }
        throttle: { rules: [{ status: 502, when: { json: code, matches: busy }, wait: 1h }] }";
    let gateway = Gateway::before(&provider.mock, settings).await;
    gateway.api().get("/busy").key("a").await.assert_status(502);
    gateway.api().get("/").key("a").await.assert_refused(429, "paused");
    let leaving = gateway.api().get("/hang").spawn();
    provider.mock.received(2).await;
    drop(leaving);
    let left = [("outcome", "cancelled_after_sending")];
    gateway.metric_reaches("outpace_requests_total", &left, 1.0).await;
    assert_eq!(gateway.events(BEGAN).len(), 0);

    let gateway =
        Gateway::before(&provider.mock, "{ breaker: { after: 1 }, timeout: { idle: 50ms } }").await;
    let half = "POST /api/ HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n1";
    gateway.raw().await.request(half).await.assert_refused(504, "upstream_timeout");
    assert_eq!(gateway.events(BEGAN).len(), 0);
}

#[tokio::test]
async fn each_host_has_a_breaker_of_its_own() {
    let (up, down) = (
        Provider::start(200).await,
        Faulty::start(Wire::Plain, |_| (Vec::new(), Then::Close)).await,
    );
    let settings = format!("{{ breaker: {{ after: 2 }}, hosts: ['{}'] }}", down.address);
    let gateway = Gateway::before(&up.mock, &settings).await;
    let client = gateway.proxy(Way::Proxy, &down.url());
    for _ in 0..2 {
        gateway.api().get("/").await.assert_ok();
        client.get("/").await.assert_refused(502, "upstream_failed");
    }
    refused(&client).await;
    gateway.api().get("/").await.assert_ok();
}

#[tokio::test]
async fn a_host_that_cannot_be_reached_is_down() {
    let untrusted = Mock::ok(Wire::TlsUntrusted).await;
    let gateway = Gateway::before(&untrusted, "breaker: { after: 2 }").await;
    for _ in 0..2 {
        gateway.api().get("/").await.assert_refused(502, "upstream_tls");
    }
    refused(&gateway.api()).await;
}

#[tokio::test]
async fn calls_that_wait_are_refused_when_the_outage_begins() {
    let (mock, latch) = Mock::latched_after(Wire::Plain, None, || MockReply::status(500)).await;
    let settings = "
        breaker: { after: 1 }
        queue: { max_wait: 2h }
        limits: { hour: { rate: 1, per: 1h } }";
    let gateway = Gateway::before(&mock, settings).await;
    let first = gateway.api().post("/", "").spawn();
    mock.received(1).await;
    let waiting: Vec<_> = (0..3).map(|_| gateway.api().post("/", "").spawn()).collect();
    gateway.queued(3).await;

    latch.open();

    first.await.unwrap().assert_status(500);
    for call in waiting {
        call.await.unwrap().assert_refused(503, "provider_down");
    }
    gateway.queued(0).await;
    assert_eq!(mock.count(), 1);
}

#[tokio::test]
async fn a_probe_that_hangs_holds_up_neither_the_next_probe_nor_equal_calls() {
    let provider = Provider::start(500).await;
    let gateway =
        Gateway::before(&provider.mock, "{ breaker: { after: 1 }, queue: { max_wait: 1h } }").await;
    gateway.api().get("/").await.assert_status(500);
    let api = gateway.api();
    // It calls again after each refusal, so it has a probe under way from the first one on.
    let hanging = tokio::spawn(async move {
        while api.get("/hang").attempt().await.is_ok() {
            tokio::time::sleep(millis(20)).await;
        }
    });
    provider.mock.received(2).await;

    let equal = gateway.api().get("/hang").spawn();
    eventually("the equal call to be refused, or to be a probe", async || {
        equal.is_finished() || provider.mock.count() > 2
    })
    .await;
    provider.answers(200);
    recovers(&gateway.api()).await;
    hanging.abort();
}

#[tokio::test]
async fn an_account_without_budget_cannot_use_up_the_probes() {
    let provider = Provider::start(500).await;
    let settings = "
        breaker: { after: 1 }
        account: { header: Authorization }
        limits: { hour: { rate: 1, per: 1h } }";
    let gateway = Gateway::before(&provider.mock, settings).await;
    let api = gateway.api();
    api.get("/").key("spent").await.assert_status(500);
    provider.answers(200);

    eventually("a probe to be due", async || api.get("/").key("spent").await.status == 429).await;

    api.get("/").key("other").await.assert_ok();
}

#[tokio::test]
async fn the_cache_still_answers() {
    let provider = Provider::start(200).await;
    let gateway = Gateway::before(&provider.mock, "breaker: { after: 1 }").await;
    for path in ["/fresh", "/stale"] {
        gateway.api().get(path).await.assert_ok();
    }
    provider.answers(500);
    refused(&gateway.api()).await;

    for (path, status) in [("/fresh", "hit"), ("/stale", "stale-if-error")] {
        let reply = gateway.api().get(path).await.assert_ok();
        assert!(reply.header("cache-status").unwrap().contains(status), "{reply:?}");
    }
    assert_eq!(outages(&gateway).await.len(), 1);
}

#[tokio::test]
async fn an_outage_outlasts_a_reload_but_not_its_breaker() {
    let provider = Provider::start(500).await;
    let policy = |breaker| Policy::api(&provider.mock, &format!("breaker: {breaker}"));
    let gateway = Gateway::start(&policy("{ after: 1 }")).await;
    gateway.api().get("/").await.assert_status(500);

    for (reloads, (breaker, is_down)) in
        (1..).zip([("{ after: 99 }", true), ("false", false), ("true", false)])
    {
        gateway.rewrite(&policy(breaker));
        gateway.metric_reaches("outpace_reloads_total", &[], f64::from(reloads)).await;
        assert_eq!(outages(&gateway).await.len(), usize::from(is_down), "{breaker}");
        match is_down {
            true => drop(refused(&gateway.api()).await),
            false => drop(gateway.api().get("/").await.assert_status(500)),
        }
    }
}

#[tokio::test]
async fn each_node_finds_an_outage_for_itself() {
    let (provider, redis) = (Provider::start(500).await, RedisServer::start().await);
    let policy = Policy::api(&provider.mock, "breaker: { after: 1 }").sharing(&redis);
    let [first, second] = Gateway::nodes(&policy).await;
    refused(&first.api()).await;

    provider.answers(200);

    second.api().get("/").await.assert_ok();
    recovers(&first.api()).await;
}

#[tokio::test]
async fn deferred_calls_wait_out_an_outage_and_use_no_attempts() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let provider = Provider::start(500).await;
        let policy =
            Policy::api(&provider.mock, "{ breaker: { after: 1 }, defer: { attempts: 2 } }");
        let gateway =
            Gateway::start(&if is_shared { policy.sharing(&redis) } else { policy }).await;
        gateway.api().get("/").await.assert_status(500);
        let mut locations = Vec::new();
        for method in ["PUT", "POST"] {
            let call =
                gateway.api().call(method, "/").header("egress-caller", format!("{method}:"));
            let accepted = call.header("egress-defer", 3600).await.assert_status(202);
            locations.push(accepted.header("location").unwrap());
        }

        // The PUT is the probe, twice, which would otherwise be all of its attempts.
        provider.mock.received(3).await;
        provider.answers(200);

        let own =
            Client::new(Way::BaseUrl, gateway.address, &format!("http://{}", gateway.address));
        for location in locations {
            eventually("the call to end", async || {
                own.get(&location).await.json()["ended_at"].is_string()
            })
            .await;
            let call = own.get(&location).await.json();
            assert_eq!(
                [&call["state"], &call["status"], &call["attempts"]],
                [&json!("done"), &json!(200), &json!(1)]
            );
        }
        let posts = provider.mock.arrivals().into_iter().filter(|call| call.method == "POST");
        assert_eq!(posts.count(), 1);
    }
}
