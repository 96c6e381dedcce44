//! The JSON API on the admin port.

use std::collections::BTreeSet;
use std::fs;

use outpace_testkit::*;
use serde_json::{Value, json};

use crate::scene::{READ_TOKEN, Scene, TOKEN};

#[track_caller]
fn assert_has(row: &Value, members: Value) {
    for (name, value) in members.as_object().unwrap() {
        assert_eq!(&row[name], value, "{name} in {row:#}");
    }
}

/// Each operation of the document needs a real exchange here.
#[tokio::test]
async fn the_openapi_document_describes_the_real_requests_and_replies() {
    let mut scene = Scene::start().await;
    let initech = json!({ "provider": "api", "scope": "account=initech" });
    let waiting = json!({ "reference": scene.defer_calls("orders").await });
    let stating = Mock::answering(Wire::Plain, |_| {
        MockReply::ok("").header("ratelimit-policy", "\"a\";q=9;w=60")
    })
    .await;
    scene.watch(&stating).await;
    scene.begin_outage().await;
    scene.gateway.client(Way::Proxy, &Mock::ok(Wire::Plain).await).get("/").await;
    let mut exchanges = Vec::new();
    for (method, target, request, status) in [
        ("get", "/v1/status", Value::Null, 200),
        ("get", "/v1/suggestion", Value::Null, 200),
        ("get", "/v1/budgets?order=fullest&limit=3", Value::Null, 200),
        ("get", "/v1/budgets?provider=apj", Value::Null, 404),
        ("get", "/v1/spenders?q=export", Value::Null, 200),
        ("get", "/v1/usage?by=caller&since=1d", Value::Null, 200),
        ("get", "/v1/queues?provider=api", Value::Null, 200),
        ("get", "/v1/pauses", Value::Null, 200),
        ("get", "/v1/pauses?cursor=none", Value::Null, 400),
        ("get", "/v1/incidents?review=true", Value::Null, 200),
        ("post", "/v1/pauses", json!({ "provider": "api", "reason": "audit" }), 200),
        ("post", "/v1/pauses/resume", initech, 200),
        ("post", "/v1/pauses/resume", json!({ "provider": "api", "key": "globex-key" }), 409),
        ("get", "/v1/calls?state=failed", Value::Null, 200),
        ("post", "/v1/calls/cancel", waiting, 200),
        ("post", "/v1/calls/dismiss", json!({ "provider": "api" }), 200),
        ("post", "/v1/accounts/look-up", json!({ "key": "acme-key" }), 200),
        ("post", "/v1/cache/purge", json!({ "provider": "api" }), 200),
        ("post", "/v1/learned/forget", json!({ "provider": "watched" }), 200),
    ] {
        let call = scene.gateway.admin().call(&method.to_uppercase(), target).key(TOKEN);
        let call = if request.is_null() { call } else { call.json(request.clone()) };
        let reply = call.await.assert_status(status);
        exchanges.push(json!({
            "method": method, "target": target, "request": request,
            "status": status, "type": reply.header("content-type"), "reply": reply.json(),
        }));
    }
    let document = scene.get("/v1/openapi.json").await;
    let file = scene.gateway.path("exchanges.json");
    let check = async |document: &Value| {
        fs::write(&file, json!({ "document": document, "exchanges": exchanges }).to_string())
            .unwrap();
        let python = Program::new(project_path("target/tools/python/bin/python"));
        python.args([&project_path("tests/admin/openapi.py"), &file]).run().await
    };

    check(&document).await.assert_ok();

    let mut lacking = document.clone();
    lacking["components"]["schemas"]["Recent"]["properties"].as_object_mut().unwrap().clear();
    check(&lacking).await.assert_failed(&["step_seconds"]);
}

#[tokio::test]
async fn every_operation_needs_a_token_and_the_read_token_changes_nothing() {
    let scene = Scene::start().await;
    let (admin, document) = (scene.gateway.admin(), scene.get("/v1/openapi.json").await);
    let order = json!({ "provider": "api", "scope": "account=initech" });

    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let path = path.replace(['{', '}'], "");
            let call = || admin.call(&method.to_uppercase(), &path);
            let refusal = call().await.assert_status(401);
            assert_eq!(refusal.header("www-authenticate").unwrap(), "Bearer");
            call().key("the-admin-toke").await.assert_status(401);
            call().key(TOKEN).header("origin", "https://other.example").await.assert_status(403);
            if method != "get" && !path.ends_with("look-up") {
                call().key(READ_TOKEN).json(order.clone()).await.assert_status(403);
            }
        }
    }

    assert_eq!(scene.get("/v1/status").await["read_only"], true);
    assert_eq!(scene.waited_calls_sent(), 0);
    scene.order("/v1/pauses/resume", order).await.assert_ok();
    scene.released().await;
}

#[tokio::test]
async fn the_lists_say_who_spends_who_waits_and_why() {
    let scene = Scene::start().await;
    let arrivals = scene.mock.arrivals().into_iter();
    let acme = arrivals.filter(|call| call.header("authorization").unwrap() == "Bearer acme-key");
    assert_eq!(acme.count(), 35);

    let fullest = &scene.get("/v1/budgets?order=fullest").await["budgets"][0];
    assert_has(fullest, json!({ "scope": "account=acme", "limit": "daily", "own_budget": false }));
    assert_has(fullest, json!({ "used": 35.0, "remaining": 65.0, "observed_remaining": 20.0 }));
    assert_eq!(fullest["state"], "running_out");
    assert!(fullest["runs_out_seconds"].as_f64() < fullest["reset_seconds"].as_f64());
    let own = &scene.get("/v1/budgets?q=PROJECTS").await;
    assert_has(&own["budgets"][0], json!({ "own_budget": true, "state": "ok" }));
    assert_eq!(own["total"], 1);

    let top = &scene.get("/v1/spenders").await["spenders"][0];
    assert_has(top, json!({ "caller": "export", "limit": "daily", "spent": 30.0, "share": 0.3 }));
    let queue = &scene.get("/v1/queues").await["queues"][0];
    assert_has(queue, json!({ "account": "initech", "caller": "billing", "size": 2 }));
    assert_eq!(queue["paused"], true);
    let pauses = &scene.get("/v1/pauses").await["pauses"];
    assert_has(&pauses[0], json!({ "cause": "operator", "reason": "migration" }));
    assert_has(&pauses[1], json!({ "cause": "throttled", "scope": "account=globex" }));
}

#[tokio::test]
async fn a_quota_that_is_running_out_comes_before_a_limit_that_is_merely_busy() {
    let ((slow, _latch), quick) = (Mock::latched(Wire::Plain).await, Mock::ok(Wire::Plain).await);
    let policy = Policy::api(&quick, "limits: { long: { rate: 10, per: 1d } }");
    let policy = policy.provider("busy", &slow, "limits: { parallel: { concurrency: 1 } }");
    let gateway = Gateway::start(&policy).await;
    let _held = tokio::spawn(gateway.base_url("busy").get("/").attempt());
    slow.received(1).await;
    for _ in 0..3 {
        gateway.api().get("/").await.assert_ok();
    }

    eventually("the quota to come first", async || {
        let rows = &gateway.admin().get("/v1/budgets?order=fullest").await.json()["budgets"];
        rows[0]["state"] == "running_out" && rows[1]["state"] == "at_limit"
    })
    .await;
}

#[tokio::test]
async fn paging_gives_each_row_once_while_rows_are_added() {
    let scene = Scene::start().await;
    let throttle = async |account: String| {
        scene.call("app", &account, "/").header("x-throttle", 600).await.assert_status(429);
    };
    for n in 0..22 {
        throttle(format!("early-{n}")).await;
    }

    for (list, key) in [("budgets", "scope"), ("pauses", "scope"), ("incidents", "id")] {
        let keys = |page: &Value| -> Vec<_> {
            page[list].as_array().unwrap().iter().map(|row| row[key].to_string()).collect()
        };
        let before = keys(&scene.get(&format!("/v1/{list}")).await);
        let (mut seen, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = scene.get(&format!("/v1/{list}?limit=5{cursor}")).await;
            assert!(keys(&page).len() <= 5);
            seen.extend(keys(&page));
            let Some(next) = page["next"].as_str() else { break };
            cursor = format!("&cursor={next}");
            throttle(format!("{list}-{}", seen.len())).await;
        }
        assert!(before.len() > 20 && before.iter().all(|key| seen.contains(key)), "{list}");
        assert_eq!(seen.iter().collect::<BTreeSet<_>>().len(), seen.len(), "{list}");
    }
}

#[tokio::test]
async fn the_providers_wait_outlasts_an_operators_pause_and_ends_only_by_force() {
    let scene = Scene::start().await;
    let order = |more: Value| {
        let mut order = json!({ "provider": "api", "scope": "account=globex", "reason": "ticket" });
        order.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        order
    };
    let sent = scene.mock.count();

    scene.order("/v1/pauses", order(json!({ "seconds": 1 }))).await.assert_ok();
    scene.order("/v1/pauses", order(json!({}))).await.assert_ok();
    let left = scene.order("/v1/pauses/resume", order(json!({}))).await.assert_ok().json();
    assert_eq!(left["pauses"][0]["cause"], "throttled");
    scene.order("/v1/pauses/resume", order(json!({}))).await.assert_status(409);
    scene.call("orders", "globex", "/").await.assert_refused(429, "paused");
    assert_eq!(scene.mock.count(), sent);

    scene.order("/v1/pauses/resume", order(json!({ "force": true }))).await.assert_ok();
    scene.call("orders", "globex", "/").await.assert_ok();
    let logged = scene.gateway.events("resumed by an operator");
    assert_has(&logged[1], json!({ "scope": "account=globex", "reason": "ticket", "force": true }));
    assert_has(&scene.gateway.events("paused by an operator")[0], json!({ "reason": "migration" }));
}

#[tokio::test]
async fn an_operators_pause_outlasts_a_crash() {
    let mut scene = Scene::start().await;

    scene.gateway.kill().await;
    scene.gateway.start_again().await;

    scene.call("app", "initech", "/").no_wait().await.assert_refused(429, "paused");
    assert_eq!(scene.get("/v1/pauses?q=initech").await["pauses"][0]["reason"], "migration");
}

#[tokio::test]
async fn a_bad_order_says_what_is_wrong_and_pauses_nothing() {
    let scene = Scene::start().await;

    for (order, status, words) in [
        (json!({ "provider": "apj", "reason": "r" }), 404, "the nearest is `api`"),
        (json!({ "provider": "api" }), 400, "`reason` (string, required)"),
        (json!({ "provider": "api", "reason": " " }), 400, "needs a reason"),
        (json!({ "provider": "api", "reason": "r", "scopes": "a" }), 400, "`scope` (string)"),
        (json!({ "provider": "api", "reason": "r", "seconds": -1 }), 400, "more than 0 seconds"),
        (json!({ "provider": "api", "reason": "r", "seconds": 1e300 }), 400, "ten years"),
        (json!({ "provider": "api", "reason": "r", "scope": "acme" }), 400, "account=acme"),
        (json!({ "provider": "api", "reason": "r", "scope": "account=acne" }), 400, "names acme"),
        (json!({ "provider": "api", "reason": "r", "scope": "colour=red" }), 400, "as a whole"),
        (json!({ "provider": "api", "reason": "r", "scope": " , " }), 400, "account=acme"),
        (json!({ "provider": "api", "reason": "r".repeat(501) }), 400, "500 characters"),
    ] {
        let problem = scene.order("/v1/pauses", order).await.assert_status(status).json();
        assert!(problem["detail"].as_str().unwrap().contains(words), "{problem}");
    }

    assert_eq!(scene.get("/v1/pauses").await["total"], 2);
    scene.call("orders", "acme", "/").no_wait().await.assert_ok();
}

#[tokio::test]
async fn a_bad_body_is_told_which_member_is_at_fault_and_is_not_quoted() {
    let gateway = Gateway::before(&Mock::ok(Wire::Plain).await, "").await;
    for (order, fault) in [
        (json!({ "provider": "api" }), "lacks `reason`"),
        (
            json!({ "provider": "api", "reason": "r", "seconds": "planted" }),
            "`seconds` that is no number",
        ),
        (json!({ "provider": "api", "reason": "r", "planted": 1 }), "unknown member"),
    ] {
        let reply = gateway.admin().call("POST", "/v1/pauses").json(order).await.assert_status(400);
        assert!(reply.text().contains(fault) && !reply.text().contains("planted"), "{reply:?}");
    }
}
