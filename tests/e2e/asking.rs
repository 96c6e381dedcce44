//! Asking before spending: the budget path, and `outpace plan --live`.

use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::{Value, json};

const BUDGET: &str = "/.well-known/outpace/budget";
const CALLERS: &str = "callers: {
    orders: { password: p }, export: { password: p, priority: low },
    reader: { password: p, allow: { api: { match: ['GET /items/**'] } } } }";

async fn ask(client: &Client, query: &str) -> Value {
    client.get(&format!("{BUDGET}?{query}")).key("a").await.assert_ok().json()
}

async fn spend(client: &Client, calls: usize) {
    for reply in join_all((0..calls).map(|_| client.post("/", "").key("a").into_future())).await {
        reply.assert_ok();
    }
}

#[tokio::test]
async fn it_allows_for_spend_reserves_headroom_top_level_limits_and_pauses() {
    clear_of_midnight("UTC").await;
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let keys = "{ account: { header: Authorization }, cost: { usd: 2 },
        limits: { daily: { quota: 100, per: day, reserve: { orders: 20 }, headroom: { low: 30 } } } }";
    let policy = Policy::api(&mock, keys)
        .with(CALLERS)
        .with("limits: { money: { quota: 170, per: day, unit: usd } }");
    for policy in [policy.clone(), policy.sharing(&redis)] {
        let (gateway, before) = (Gateway::start(&policy).await, mock.count());
        let [orders, export, reader] =
            ["orders", "export", "reader"].map(|name| gateway.api().caller(name, "p"));
        spend(&export, 10).await;

        let left = |it: Value| {
            json!([
                it["limits"]["daily"]["remaining"],
                it["limits"]["money"]["remaining"],
                it["calls_now"]
            ])
        };
        assert_eq!(left(ask(&orders, "").await), json!([90, 150, 75]));
        assert_eq!(left(ask(&export, "method=post&path=/x").await), json!([40, 150, 40]));
        let proxy = gateway.client(Way::Proxy, &mock).caller("reader", "p");
        assert_eq!(left(ask(&proxy, "path=/items/1").await), json!([70, 150, 70]));
        let port =
            Client::new(Way::BaseUrl, gateway.address, "http://localhost").caller("orders", "p");
        assert_eq!(ask(&port, "path=/api/x").await["calls_now"], 75);
        let other = orders.get(BUDGET).key("b").await.json();
        assert_eq!(other["limits"]["daily"]["remaining"], 100);
        let to_midnight = 86_400 - jiff::Timestamp::now().as_second() % 86_400;
        let finish = ask(&orders, "calls=76").await["finish_in_seconds"].as_f64().unwrap();
        assert!((finish - to_midnight as f64).abs() < 30.0, "{finish}");

        reader
            .get(&format!("{BUDGET}?method=DELETE&path=/items/1"))
            .await
            .assert_refused(403, "denied");
        for query in ["calls=0", "calls=many", "path=x", "method=a+b", &format!("path={BUDGET}")] {
            orders.get(&format!("{BUDGET}?{query}")).await.assert_refused(400, "bad_request");
        }
        gateway
            .admin()
            .call("POST", "/v1/pauses")
            .json(json!({ "provider": "api", "reason": "audit" }))
            .await
            .assert_ok();
        let paused = ask(&orders, "").await;
        assert_eq!(
            json!([paused["paused"], paused["calls_now"], paused["finish_in_seconds"]]),
            json!([true, 0, null])
        );
        assert_eq!(mock.count() - before, 10);
    }
}

#[tokio::test]
async fn it_has_learned_amounts_for_the_model_in_a_sample_body() {
    let stated = |_: &Arrival| MockReply::ok("").header("x-limit", 500);
    let mock = Mock::answering(Wire::Tls, stated).await;
    let keys = "{ values: { model: { json: model } },
        limits: { hour: { rate: auto, per: 1h, by: [model], observe: { limit: X-Limit } } } }";
    let gateway = Gateway::before(&mock, keys).await;
    let post = |path, model| {
        gateway.client(Way::TunnelH2, &mock).call("POST", path).json(json!({ "model": model }))
    };
    post("/", "large").await.assert_ok();

    for (model, remaining) in [("large", json!(499)), ("small", Value::Null)] {
        assert_eq!(post(BUDGET, model).await.json()["limits"]["hour"]["remaining"], remaining);
    }
}

#[tokio::test]
async fn asking_takes_none_of_max_scopes() {
    let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
    let keys = "{ account: { header: Authorization }, max_scopes: 2, learn: true, limits: { hour: { rate: 1, per: 1h } } }";
    let policy = Policy::api(&mock, keys);
    for policy in [policy.clone(), policy.sharing(&redis)] {
        let gateway = Gateway::start(&policy).await;
        for key in 0..20 {
            gateway.api().get(BUDGET).key(&key.to_string()).await.assert_ok();
        }

        for key in ["x", "y"] {
            gateway.api().get("/").key(key).no_wait().await.assert_ok();
        }
    }
}

#[tokio::test]
async fn the_time_to_finish_is_within_a_tenth_of_what_happens() {
    // The limit, the calls that wait live and deferred, and the calls that are asked about.
    let cases = [
        ("{ rate: 10, per: 2s }", 15, 0, 40),
        ("{ rate: 5, per: 1s, spread: true }", 0, 15, 30),
        ("{ bucket: 10, refill: 5, per: 1s }", 20, 0, 35),
        ("{ concurrency: 2 }", 0, 0, 36),
    ];
    join_all(cases.map(async |(limit, live, deferred, calls)| {
        let mock = Mock::start(Wire::Plain, async |_| {
            tokio::time::sleep(millis(500)).await;
            MockReply::ok("")
        })
        .await;
        let keys = format!("{{ defer: true, latency_credit: false, queue: {{ max_wait: 1m }}, limits: {{ it: {limit} }} }}");
        let gateway = Gateway::before(&mock, &keys).await;
        let api = gateway.api();
        spend(&api, 2).await;
        let _waiting: Vec<_> = (0..live).map(|_| api.post("/", "").spawn()).collect();
        for _ in 0..deferred {
            api.post("/", "").header("egress-defer", 600).await.assert_status(202);
        }
        eventually("the earlier calls to come", async || {
            let load = &gateway.admin().get("/v1/status").await.json()["providers"][0];
            load["waiting"].as_u64().unwrap() as usize + mock.count() >= live + 2
        })
        .await;

        let said = ask(&api, &format!("calls={calls}")).await["finish_in_seconds"].as_f64().unwrap();
        let began = Instant::now();
        spend(&api, calls).await;

        let took = began.elapsed().as_secs_f64();
        assert!((said - took).abs() <= took / 10.0, "{limit}: said {said}, took {took}");
    }))
    .await;
}

#[tokio::test]
async fn a_live_plan_starts_from_what_is_spent_and_paused() {
    clear_of_midnight("UTC").await;
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = Gateway::before(&mock, "limits: { daily: { quota: 5000, per: day } }").await;
    for _ in 0..163 {
        spend(&gateway.api(), 1).await;
    }
    let plan = async |calls: u32, flags: &[&str]| {
        let demand = format!(
            "tasks: {{ job: {{ provider: api, workers: 50, steps: [{{ records: {calls} }}] }} }}"
        );
        std::fs::write(gateway.path("demand.yaml"), demand).unwrap();
        let admin = ("OUTPACE_ADMIN", gateway.admin_address.to_string());
        gateway.command(&["plan", "demand.yaml"]).args(flags).env(admin.0, admin.1).run().await
    };

    plan(5000, &[]).await.assert_ok();
    plan(4837, &["--live"]).await.assert_ok();
    let ran = plan(5000, &["--live"]).await;
    assert!(ran.code == Some(1) && ran.stdout.contains("4,837"), "{ran:?}");

    gateway
        .admin()
        .call("POST", "/v1/pauses")
        .json(json!({ "provider": "api", "reason": "audit" }))
        .await
        .assert_ok();
    assert_eq!(plan(1, &["--live"]).await.code, Some(1));
}

#[tokio::test]
async fn a_long_pause_a_reserve_and_a_backlog_each_count_as_they_would() {
    let mock = Mock::ok(Wire::Plain).await;
    let keys = "{ defer: true, routes: { other: { match: /other } }, limits: {
        minute: { quota: 10, per: minute, routes: [other] },
        slow: { rate: 4, per: 60s, reserve: { orders: 2 }, except_routes: [other] } } }";
    let gateway = Gateway::start(&Policy::api(&mock, keys).with(CALLERS)).await;
    let [orders, export] = ["orders", "export"].map(|name| gateway.api().caller(name, "p"));
    let finish = |answer: Value| answer["finish_in_seconds"].as_f64().unwrap();
    for _ in 0..42 {
        export.post("/", "").header("egress-defer", 3600).await.assert_status(202);
    }
    mock.received(2).await;

    let reserved = ask(&orders, "calls=2").await;
    assert!(reserved["calls_now"] == 2 && finish(reserved) < 5.0);
    assert!((50.0..70.0).contains(&finish(ask(&export, "").await)));
    assert!(finish(export.get(BUDGET).header("egress-defer", 60).await.json()) > 1100.0);

    let order = json!({ "provider": "api", "reason": "audit", "seconds": 600 });
    gateway.admin().call("POST", "/v1/pauses").json(order).await.assert_ok();
    assert!((770.0..845.0).contains(&finish(ask(&orders, "path=/other&calls=50").await)));
}
