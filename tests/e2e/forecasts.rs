//! What the API, `outpace status` and the metrics say of a budget that is in trouble.

use outpace_testkit::*;
use serde_json::Value;

async fn budget(node: &Gateway) -> Value {
    node.admin().get("/v1/budgets?order=fullest").await.assert_ok().json()["budgets"][0].take()
}

#[tokio::test]
async fn too_little_for_a_call_is_spent_until_the_amount_is_raised() {
    clear_of_midnight("UTC").await;
    let by_route = "routes: { export: { match: GET /, cost: { points: 300 } }, ping: { match: GET /ping, cost: { points: 1 } } }";
    for (cost, is_known_before) in [("cost: { points: 300 }", true), (by_route, false)] {
        let mock = Mock::ok(Wire::Plain).await;
        let policy = Policy::api(&mock, cost).provider(
            "api",
            &mock,
            "limits: { daily: { quota: 1000, per: day, unit: points } }",
        );
        let gateway = Gateway::start(&policy).await;
        for _ in 0..3 {
            gateway.api().get("/").await.assert_ok();
        }
        assert_eq!(budget(&gateway).await["state"] == "spent", is_known_before);
        gateway.api().get("/").no_wait().await.assert_refused(429, "limit");
        let status = gateway
            .operate(&["status", "--check"])
            .run()
            .await
            .assert_failed(&["a budget is spent"]);
        assert_eq!(status.code, Some(3));
        assert!(
            gateway
                .metrics()
                .await
                .0
                .lines()
                .any(|it| it.starts_with("outpace_limit_runs_out") && it.ends_with(" 0"))
        );

        gateway
            .reload(&policy.provider("api", &mock, "limits: { daily: { quota: 100000000 } }"))
            .await;
        assert_eq!(budget(&gateway).await["state"], "ok");
    }
}

#[tokio::test]
async fn a_node_without_traffic_has_the_forecast_of_the_one_with_it() {
    for history in [true, false] {
        let (mock, redis) = (Mock::ok(Wire::Plain).await, RedisServer::start().await);
        let policy =
            Policy::api(&mock, "limits: { daily: { rate: 3000, per: 1d } }").sharing(&redis);
        let [busy, idle] =
            Gateway::nodes(&policy.with(&format!("server: {{ history: {history} }}"))).await;
        eventually("the idle node to warn", async || {
            busy.api().get("/").await.assert_ok();
            tokio::time::sleep(millis(50)).await;
            budget(&idle).await["state"] == "running_out"
        })
        .await;
        eventually("the nodes to agree", async || {
            let [one, other] = [budget(&busy).await, budget(&idle).await]
                .map(|it| it["runs_out_seconds"].as_f64().unwrap_or(f64::NAN));
            (one / other - 1.0).abs() < 0.2
        })
        .await;
    }
}
