//! What operators see of deferred calls, and can do about them.

use super::*;

async fn calls(gateway: &Gateway, query: &str) -> Value {
    gateway.admin().get(&format!("/v1/calls?{query}")).await.assert_ok().json()
}

#[tokio::test]
async fn the_backlog_shows_its_size_age_and_time_to_drain() {
    on_each_store(async |store| {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = store.gateway(&mock, "limits: { hour: { rate: 2, per: 1h } }").await;
        for _ in 0..7 {
            defer(gateway.api().post("/private", "private").key("private")).await;
        }
        gateway.metric_reaches("outpace_deferred_calls", &[("state", "done")], 2.0).await;

        let backlog = &calls(&gateway, "").await["backlogs"][0];
        assert_eq!((&backlog["provider"], &backlog["waiting"]), (&json!("api"), &json!(5)));
        assert!(backlog["oldest_seconds"].as_f64().unwrap() > 0.0);
        let hours = backlog["drain_seconds"].as_f64().unwrap() / 3600.0;
        assert!((2.9..3.1).contains(&hours), "{backlog}");

        let first = calls(&gateway, "state=Waiting&limit=3").await;
        let cursor = first["next"].as_str().unwrap();
        let rest = calls(&gateway, &format!("state=waiting&cursor={cursor}")).await;
        assert_eq!([&first, &rest].map(|page| page["calls"].as_array().unwrap().len()), [3, 2]);
        assert!(rest["next"].is_null() && !first.to_string().contains("private"));
        for query in ["state=asleep", "cursor=x"] {
            gateway.admin().get(&format!("/v1/calls?{query}")).await.assert_status(400);
        }

        pause(&gateway).await;
        assert_eq!(calls(&gateway, "").await["backlogs"][0]["drain_seconds"], Value::Null);
        let metrics = gateway.metrics().await;
        assert_eq!(metrics.sum("outpace_deferred_drain_seconds", &[]), f64::INFINITY);
        assert_eq!(metrics.sum("outpace_requests_total", &[("outcome", "deferred")]), 7.0);
    })
    .await;
}

#[tokio::test]
async fn the_command_lists_dismisses_and_cancels() {
    on_each_store(async |store| {
        let mock = Mock::answering(Wire::Plain, |_| MockReply::reset()).await;
        let gateway = store.gateway(&mock, "routes: { pay: { match: POST /pay } }").await;
        let admin = gateway.admin_address.to_string();
        let run = async |args: &[&str]| {
            gateway.command(&["calls", "--admin", &admin]).args(args).run().await
        };
        let mut references = Vec::new();
        for _ in 0..3 {
            let call = ended(&gateway, &defer(gateway.api().post("/pay", "")).await).await;
            references.push(call["reference"].as_str().unwrap().to_owned());
        }

        let ran = run(&["--check"]).await;
        assert_eq!(ran.code, Some(3), "{ran:?}");
        for word in [&references[2], "POST /pay", "unknown", "broke the connection"] {
            assert!(ran.stdout.contains(word), "no {word} in {ran:?}");
        }
        run(&["--cancel", &references[0]]).await.assert_failed(&["only a waiting call"]);
        run(&["--dismiss", "nothing"]).await.assert_failed(&["no such deferred call"]);
        run(&["--dismiss-all", "apo"]).await.assert_failed(&["`api`"]);
        run(&["--dismiss", &references[0]]).await.assert_ok();
        assert_eq!(run(&["--json"]).await.json()["calls"][0]["reference"], references[1]);
        assert_eq!(gateway.metrics().await.sum("outpace_deferred_review", &[]), 2.0);
        assert_eq!(run(&["--dismiss-all", "api", "--json"]).await.json()["dismissed"], 2);
        run(&["--check"]).await.assert_ok();

        pause(&gateway).await;
        let location = defer(gateway.api().post("/pay", "")).await;
        run(&["--cancel", location.rsplit('/').next().unwrap()]).await.assert_ok();
        assert_eq!(summary(&look(&gateway, &location).await), ("cancelled", "by_operator", 0));
    })
    .await;
}
