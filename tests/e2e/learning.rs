//! `learn: true` on the real binary, and how what is learned is kept, shared, shown and forgotten.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::{Value, json};

const LEARN: &str =
    "{ learn: true, account: { header: Authorization }, accounts: { acme: { keys: a } } }";

type Headers = fn(u32) -> Vec<(&'static str, String)>;

fn usual_headers(left: u32) -> Vec<(&'static str, String)> {
    vec![
        ("x-ratelimit-limit", "5".into()),
        ("x-ratelimit-remaining", left.to_string()),
        ("x-ratelimit-reset", "3600".into()),
    ]
}

/// Allows five calls for each key, and says so in `headers`.
async fn five_for_each(headers: Headers) -> Mock {
    let spent = Mutex::new(std::collections::HashMap::new());
    Mock::answering(Wire::Plain, move |call| {
        let mut spent = spent.lock().unwrap();
        let spent =
            spent.entry(call.header("authorization")).and_modify(|it| *it += 1).or_insert(1);
        let reply = MockReply::status(if *spent <= 5 { 200 } else { 429 });
        headers(5_u32.saturating_sub(*spent))
            .into_iter()
            .fold(reply, |reply, (name, value)| reply.header(name, value))
    })
    .await
}

/// The budgets of the account `acme`, each as its limit, its origin and its kind.
async fn origins(gateway: &Gateway) -> Vec<String> {
    let budgets = gateway.admin().get("/v1/budgets").await.assert_ok().json();
    let own =
        budgets["budgets"].as_array().unwrap().iter().filter(|it| it["scope"] == "account=acme");
    own.map(|it| ["limit", "origin", "kind"].map(|key| it[key].as_str().unwrap()).join(" "))
        .collect()
}

async fn comes_to(gateway: &Gateway, expected: &[&str]) {
    eventually(&format!("the budgets {expected:?}"), async || origins(gateway).await == expected)
        .await;
}

#[tokio::test]
async fn common_headers_are_followed_from_a_cold_start() {
    let forms: [Headers; 6] = [
        usual_headers,
        |left| {
            let reset = jiff::Timestamp::now().as_second() + 3600;
            vec![
                ("x-rate-limit-limit", "5".into()),
                ("x-rate-limit-remaining", left.to_string()),
                ("x-rate-limit-reset", reset.to_string()),
            ]
        },
        |left| {
            vec![
                ("ratelimit-limit", "5;w=3600".into()),
                ("ratelimit-remaining", format!("{left};w=3600")),
            ]
        },
        |left| {
            vec![
                ("ratelimit-policy", r#""hour";q=5;w=3600"#.into()),
                ("ratelimit", format!(r#""hour";r={left};t=3600"#)),
            ]
        },
        |left| {
            let policies = r#""minute";q=100;w=60, "day";q=5;w=86400"#;
            vec![
                ("ratelimit-policy", policies.into()),
                ("ratelimit", format!(r#""minute";a=90;w=9, "day";a={left};w=3600"#)),
            ]
        },
        |left| vec![("ratelimit", format!("limit=5, remaining={left}, reset=3600"))],
    ];
    for (number, headers) in forms.into_iter().enumerate() {
        let mock = five_for_each(headers).await;
        let gateway = Gateway::before(&mock, LEARN).await;

        let replies =
            join_all((0..40).map(|_| gateway.api().post("/", "").key("a").into_future())).await;

        assert_eq!(
            (replies.iter().filter(|it| it.status == 200).count(), mock.count()),
            (5, 5),
            "form {number}"
        );
        assert_eq!(origins(&gateway).await, ["stated stated rate"]);
    }
}

#[tokio::test]
async fn a_scope_that_is_told_nothing_is_open_after_one_reply() {
    let latch = Latch::default();
    let held = latch.clone();
    let mock = Mock::start(Wire::Plain, move |call| {
        let latch = held.clone();
        async move {
            if call.index > 0 {
                latch.opened().await;
            }
            MockReply::ok("ok")
        }
    });
    let mock = mock.await;
    let gateway = Gateway::before(&mock, LEARN).await;
    let first = gateway.api().post("/", "").key("a").await.assert_ok();
    assert_eq!(first.header("ratelimit"), None);

    let calls: Vec<_> =
        (0..50).map(|_| gateway.api().post("/", "").key("a").no_wait().spawn()).collect();
    mock.received(51).await;
    latch.open();

    join_all(calls).await.into_iter().for_each(|reply| drop(reply.unwrap().assert_ok()));
    assert_eq!(origins(&gateway).await, ["stated open rate"]);
    assert!(gateway.operate(&["status"]).run().await.stdout.contains("open: no amount is known"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cap_is_inferred_and_every_node_keeps_to_it() {
    let (hidden, start) =
        (Arc::new(Mutex::new(Hidden::new(&[HiddenRule::Cap(4.0)], 1))), Instant::now());
    let shared = hidden.clone();
    let mock = Mock::start(Wire::Plain, move |_| {
        let is_accepted = shared.lock().unwrap().call(start.elapsed(), millis(500)).is_ok();
        async move {
            tokio::time::sleep(millis(if is_accepted { 500 } else { 0 })).await;
            MockReply::status(if is_accepted { 200 } else { 429 })
        }
    });
    let (mock, redis) = (mock.await, RedisServer::start().await);
    let [busy, idle] = Gateway::nodes(&Policy::api(&mock, LEARN).sharing(&redis)).await;
    let crowd = async |gateway: &Gateway, calls| {
        join_all((0..calls).map(|_| gateway.api().post("/", "").key("a").into_future())).await
    };

    crowd(&busy, 13).await;
    comes_to(&idle, &["inferred inferred concurrency"]).await;
    let throttled = hidden.lock().unwrap().throttled.len();
    assert!(crowd(&idle, 8).await.iter().all(|reply| reply.status == 200));

    assert_eq!(hidden.lock().unwrap().throttled.len(), throttled);
}

#[tokio::test]
async fn what_is_learned_outlasts_a_reload_a_restart_and_a_crash() {
    let redis = RedisServer::start().await;
    for is_shared in [false, true] {
        let mock = five_for_each(usual_headers).await;
        let policy = Policy::api(&mock, LEARN);
        let policy = if is_shared { policy.sharing(&redis) } else { policy };
        let mut gateway = Gateway::start(&policy).await;
        gateway.api().post("/", "").key("a").await.assert_ok();
        // This waits for a write of its own, and so for those before it.
        gateway
            .operate(&["pause", "api", "account=anonymous", "--reason", "test"])
            .run()
            .await
            .assert_ok();

        gateway.kill().await;
        gateway.start_again().await;
        comes_to(&gateway, &["stated stated rate"]).await;
        gateway.rewrite(&policy.with("unmatched: deny"));
        gateway.logged("reloaded the policy").await;
        gateway.stop().await;
        gateway.start_again().await;
        comes_to(&gateway, &["stated stated rate"]).await;

        join_all((0..20).map(|_| gateway.api().post("/", "").key("a").into_future())).await;
        assert_eq!(mock.count(), 5);
    }
}

#[tokio::test]
async fn nodes_put_back_what_redis_has_lost() {
    let (mock, mut redis) = (five_for_each(usual_headers).await, RedisServer::start().await);
    let policy = Policy::api(&mock, LEARN).sharing(&redis);
    let [first] = Gateway::nodes(&policy).await;
    first.api().post("/", "").key("a").await.assert_ok();

    redis.kill().await;
    first.has_lost_the_store().await;
    redis.start_again().await;
    first.has_peers(1).await;

    comes_to(&Gateway::start(&policy).await, &["stated stated rate"]).await;
}

#[tokio::test]
async fn an_operator_makes_every_node_forget_one_scope() {
    let (mock, redis) = (five_for_each(usual_headers).await, RedisServer::start().await);
    let policy = Policy::api(&mock, LEARN).sharing(&redis);
    let [one, other] = Gateway::nodes(&policy).await;
    for key in ["a", "b"] {
        one.api().post("/", "").key(key).await.assert_ok();
    }
    comes_to(&other, &["stated stated rate"]).await;

    let forgot = other.operate(&["forget", "api", "--account", "acme"]).run().await.assert_ok();

    assert_eq!(forgot.stdout, "Forgot what was learned of stated in 1 scope.\n");
    comes_to(&one, &["stated open rate"]).await;
    comes_to(&Gateway::start(&policy).await, &["stated open rate"]).await;
    for (request, status) in [
        (json!({ "provider": "api", "scope": "account=acme" }), 404),
        (json!({ "provider": "api", "limit": "hourly" }), 400),
        (json!({ "provider": "api", "scope": "acme" }), 400),
        (json!({ "provider": "api", "key": "b" }), 200),
    ] {
        let call = one.admin().post("/v1/learned/forget", request.to_string());
        call.header("content-type", "application/json").await.assert_status(status);
    }
}

#[tokio::test]
async fn what_is_learned_is_bounded_by_max_scopes() {
    let mock = five_for_each(usual_headers).await;
    let policy = Policy::api(&mock, LEARN).provider("api", &mock, "max_scopes: 10");
    let mut gateway = Gateway::start(&policy).await;
    for key in 0..40 {
        gateway.api().post("/", "").key(&key.to_string()).no_wait().await;
    }
    gateway.stop().await;

    let state = rusqlite::Connection::open(gateway.path(".outpace/state.db")).unwrap();
    let rows: i64 = state.query_row("SELECT count(*) FROM learned", [], |row| row.get(0)).unwrap();
    assert!((1..=10).contains(&rows), "{rows}");
}

#[tokio::test]
async fn every_view_says_where_an_amount_came_from() {
    let mock = five_for_each(usual_headers).await;
    let limits = "limits: { own: { rate: 50, per: 1m }, guessed: { rate: auto, start: 70, per: 1h, observe: { limit: X-Other } } }";
    let gateway = Gateway::start(&Policy::api(&mock, LEARN).provider("api", &mock, limits)).await;
    let reply = gateway.api().post("/", "").key("a").await.assert_ok();

    assert!(reply.header("ratelimit-policy").unwrap().contains(r#""stated";q=5;"#));
    assert_eq!(
        origins(&gateway).await,
        ["guessed assumed rate", "own typed rate", "stated stated rate"]
    );
    for (limit, origin) in [("guessed", "assumed"), ("stated", "stated")] {
        let labels = [("account", "acme"), ("limit", limit), ("origin", origin)];
        gateway.metric_reaches("outpace_limit_origin", &labels, 1.0).await;
    }
    gateway
        .metric_reaches("outpace_limit_info", &[("limit", "own"), ("origin", "typed")], 1.0)
        .await;
    std::fs::write(gateway.path("demand.yaml"), "tasks: { sync: { provider: api, every: 5m } }")
        .unwrap();
    for command in
        [&["status"][..], &["check"], &["explain", "GET", "/api/"], &["plan", "demand.yaml"]]
    {
        let text = gateway.operate(command).run().await.assert_ok().stdout;
        let has_row =
            |words: [&str; 2]| text.lines().any(|line| words.iter().all(|it| line.contains(it)));
        assert!(has_row(["guessed", "assumed"]) && has_row(["own", "typed"]), "{text}");
        assert!(!text.contains("500,000,000,000"), "{text}");
    }
    let explained = gateway.operate(&["explain", "GET", "/api/", "--json"]).run().await.assert_ok();
    assert_eq!(
        serde_json::from_str::<Value>(&explained.stdout).unwrap()["limits"][0]["origin"],
        "assumed"
    );
}
