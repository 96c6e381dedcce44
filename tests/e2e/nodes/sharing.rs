//! Limits, pauses and slots while the store is up.

use std::time::Instant;

use futures_util::future::join_all;
use outpace_testkit::*;
use serde_json::json;
use tokio::time::sleep;

use super::{HOURLY, nodes, spend, spend_all, throttle};

const ONE_SLOT: &str = "{ limits: { parallel: { concurrency: 1 } }, queue: { max_wait: 1m } }";

#[tokio::test]
async fn three_nodes_keep_one_limit_of_each_kind() {
    clear_of_midnight("UTC").await;
    for limit in ["rate: 10, per: 1h", "bucket: 10, refill: 1, per: 1h", "quota: 10, per: day"] {
        let mock = Mock::ok(Wire::Plain).await;
        let (_redis, nodes) = nodes::<3>(&mock, &format!("limits: {{ a: {{ {limit} }} }}")).await;

        assert_eq!((spend_all(&nodes).await, mock.count()), (10, 10), "{limit}");
        let budgets = nodes[0].admin().get("/v1/budgets").await.assert_ok().json();
        assert_eq!(budgets["budgets"][0]["used"].as_f64().map(f64::ceil), Some(10.0), "{budgets}");
    }
}

#[tokio::test]
async fn calls_that_wait_on_three_nodes_are_all_served_within_the_contract() {
    let contract = Contract {
        windows: vec![(10, secs(1))],
        concurrency: Some(3),
        latency: |_| millis(20),
        ..Contract::default()
    };
    let provider = Strict::start(Wire::Plain, contract).await;
    let yaml = "{ limits: { second: { rate: 10, per: 1s }, parallel: { concurrency: 3 } },
        margin: 10s, latency_credit: false, queue: { max_wait: 1m } }";
    let (_redis, nodes) = nodes::<3>(&provider, yaml).await;

    let calls = (0..36).map(|at| nodes[at % 3].api().post("/", "").into_future());
    join_all(calls).await.into_iter().for_each(|reply| drop(reply.assert_ok()));

    assert_eq!((provider.count(), provider.rejected()), (36, 0));
}

#[tokio::test]
async fn a_waiting_node_does_not_poll() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let (redis, [holder, waiter]) = nodes(&mock, ONE_SLOT).await;
    let first = holder.api().get("/first").spawn();
    mock.received(1).await;
    let second = waiter.api().get("/second").spawn();
    waiter.queued(1).await;

    redis.query::<()>(&["CONFIG", "RESETSTAT"]).await;
    let start = Instant::now();
    sleep(secs(2)).await;
    let stats: String = redis.query(&["INFO", "commandstats"]).await;
    let runs =
        stats.split_once("cmdstat_evalsha:calls=").and_then(|(_, rest)| rest.split_once(','));
    let runs: u64 = runs.map_or(0, |(runs, _)| runs.parse().unwrap());
    // Each node reports once a second, and the slot is renewed.
    assert!(runs <= 3 * (start.elapsed().as_secs() + 1), "{stats}");

    assert_eq!(mock.count(), 1);
    latch.open();
    first.await.unwrap().assert_ok();
    second.await.unwrap().assert_ok();
}

#[tokio::test]
async fn a_busy_node_does_not_starve_a_quiet_one() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let (_redis, [busy, quiet]) = nodes(&mock, ONE_SLOT).await;
    let mut calls: Vec<_> = (0..60).map(|_| busy.api().post("/busy", "").spawn()).collect();
    busy.queued(59).await;
    calls.push(quiet.api().post("/quiet", "").spawn());
    quiet.queued(1).await;

    latch.open();
    join_all(calls).await.into_iter().for_each(|reply| drop(reply.unwrap().assert_ok()));

    let place = mock.targets().iter().position(|target| target == "/quiet").unwrap();
    assert!(place <= 3, "the quiet node's call was number {place}");
}

#[tokio::test]
async fn a_slot_is_renewed_through_a_long_call_and_comes_back_when_its_node_dies() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let (_redis, [mut holder, other]) = nodes(&mock, ONE_SLOT).await;
    let _long = tokio::spawn(holder.api().get("/long").attempt());
    mock.received(1).await;
    let next = other.api().get("/next").spawn();

    // Longer than a node may be silent.
    sleep(secs(12)).await;
    assert_eq!(mock.count(), 1);
    holder.kill().await;
    let died = Instant::now();
    latch.open();

    next.await.unwrap().assert_ok();
    assert!(mock.last().at - died < secs(15));
    other.has_peers(1).await;
}

#[tokio::test]
async fn one_nodes_throttle_stops_that_account_on_the_others_and_no_other_account() {
    let mock = Mock::answering_first(Wire::Plain, throttle(600)).await;
    let (_redis, nodes) = nodes::<3>(&mock, "account: { header: Authorization }").await;

    nodes[0].api().get("/throttled").key("a").await.assert_status(429);

    for node in &nodes[1..] {
        let refusal = node.api().get("/held").key("a").await.assert_refused(429, "paused");
        assert!((540..=602).contains(&refusal.number("retry-after")), "{refusal:?}");
        node.api().get("/other").key("b").await.assert_ok();
        assert_eq!(node.incidents_reach(1).await[0]["observed"]["retry_after"], json!(["600"]));
    }
    assert_eq!(mock.targets(), ["/throttled", "/other", "/other"]);
}

#[tokio::test]
async fn one_probe_goes_out_for_all_nodes() {
    let (mock, latch) =
        Mock::latched_after(Wire::Plain, Some(throttle(1)), || MockReply::ok("")).await;
    let (_redis, nodes) = nodes::<3>(&mock, "queue: { max_wait: 1m }").await;
    nodes[0].api().get("/").await.assert_status(429);

    let calls: Vec<_> = (0..9).map(|at| nodes[at % 3].api().post("/", "").spawn()).collect();
    mock.received(3).await;

    // The others wait until the probe has been silent for two seconds.
    let arrivals = mock.arrivals();
    assert!(arrivals[1].at - arrivals[0].at >= secs(1));
    assert!(arrivals[2].at - arrivals[0].at >= secs(3));

    latch.open();
    join_all(calls).await.into_iter().for_each(|reply| drop(reply.unwrap().assert_ok()));
}

#[tokio::test]
async fn an_operator_pauses_at_one_node_and_resumes_at_another() {
    let mock = Mock::ok(Wire::Plain).await;
    let (_redis, [one, other]) = nodes(&mock, "").await;
    let order = json!({ "provider": "api", "reason": "migration" });

    one.admin().call("POST", "/v1/pauses").json(order.clone()).await.assert_ok();
    other.api().get("/").await.assert_refused(429, "paused");
    other.admin().call("POST", "/v1/pauses/resume").json(order).await.assert_ok();

    one.api().get("/").await.assert_ok();
}

#[tokio::test]
async fn what_one_node_learns_of_costs_and_counts_binds_the_other() {
    let mock = Mock::answering(Wire::Plain, |call| match call.path() {
        "/costly" => MockReply::ok("").header("x-cost", 95),
        _ => MockReply::ok("").header("x-left", 0).header("x-reset", 600),
    });
    let mock = mock.await;
    let yaml = "account: { header: Authorization }
cost: { tokens: { estimate: 10, settle: { header: X-Cost } } }
limits:
  tokens: { rate: 100, per: 1h, unit: tokens }
  calls: { rate: 100, per: 1h, observe: { remaining: X-Left, reset: X-Reset } }";
    let (_redis, [one, other]) = nodes(&mock, yaml).await;

    for (key, limit, left) in [("costly", "tokens", 5), ("counted", "calls", 0)] {
        one.api().get(&format!("/{key}")).key(key).await.assert_ok();
        // A node's steps reach the store in order, so the other then has them too.
        for node in [&one, &other] {
            let refusal = node.api().get("/").key(key).await.assert_refused(429, "limit");
            assert_eq!(refusal.remaining(limit), left);
        }
    }
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn steady_latency_comes_off_the_time_for_which_a_shared_unit_counts() {
    // The first reply sets a floor that no delay on a busy machine can undercut.
    let slow = async |call: Arrival| {
        sleep(millis(if call.index == 0 { 2500 } else { 4000 })).await;
        MockReply::ok("")
    };
    let mock = Mock::start(Wire::Plain, slow).await;
    let yaml = "{ margin: 1m, routes: { once: { match: GET /once } },
        limits: { hour: { rate: 1, per: 1h, routes: [once] } } }";
    let (_redis, [one, other]) = nodes(&mock, yaml).await;
    join_all((0..20).map(|_| one.api().post("/", "").into_future())).await;

    one.api().get("/once").await.assert_ok();

    for node in [&one, &other] {
        let refusal = node.api().get("/once").await.assert_refused(429, "limit");
        assert!((3540..=3598).contains(&refusal.number("retry-after")), "{refusal:?}");
    }
}

#[tokio::test]
async fn keys_carry_the_prefix_and_version_hold_no_credential_and_expire() {
    let mock = Mock::answering_first(Wire::Plain, throttle(1)).await;
    let redis = RedisServer::configured("rdbcompression no", &[]).await;
    let yaml = "{ account: { header: Authorization }, accounts: { named: { keys: [planted-2] } },
        limits: { window: { rate: 10, per: 11s }, parallel: { concurrency: 2 } } }";
    let policy = Policy::api(&mock, yaml).sharing(&redis);
    let policy = policy.with(
        "server: { secret: planted-planted-planted, store: { prefix: team, share_for: 5s } }",
    );
    let [mut node] = Gateway::nodes(&policy).await;
    for key in ["planted-1", "planted-2", "planted-3"] {
        node.api().get("/planted?token=planted").key(key).await;
    }
    node.incidents_reach(1).await;

    let keys = async |pattern| redis.query::<Vec<String>>(&["KEYS", pattern]).await;
    assert!(
        redis.query(&["HEXISTS", "team:2:{budgets}:api:meters:window", "account=named"]).await
            && keys("*:api:pauses").await.len() == 1
    );
    for key in keys("*").await {
        let value: Option<Vec<u8>> = redis.query(&["DUMP", &key]).await;
        let stored = format!("{key} {}", value.unwrap_or_default().escape_ascii());
        assert!(key.starts_with("team:") && !stored.contains("planted"), "{stored}");
        let expires = redis.query::<i64>(&["PTTL", &key]).await != -1;
        assert!(
            expires || key.ends_with(":names") || key == "team:1:{*}:nodes",
            "{key} never expires"
        );
    }
    node.stop().await;
    // The pause is remembered for ten minutes, and these others for longer.
    let kept = [":pauses", "team:1:", ":incidents", ":names", ":{*usage}:", "{*cache}"];
    eventually("the keys to expire", async || {
        keys("*").await.iter().all(|key| kept.iter().any(|part| key.contains(part)))
    })
    .await;
}

#[tokio::test]
async fn spend_outlasts_every_node() {
    let mock = Mock::ok(Wire::Plain).await;
    let (_redis, [mut node]) = nodes(&mock, HOURLY).await;
    spend(&node, 5).await;

    node.kill().await;
    node.start_again().await;

    assert_eq!(spend_all([&node]).await, 7);
    assert!(!node.path(".outpace").exists());
}

#[tokio::test]
async fn nodes_end_tls_only_with_a_ca_that_they_are_given() {
    let mock = Mock::ok(Wire::Tls).await;
    let (redis, [bare]) = nodes(&mock, "").await;
    let connect = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", mock.host());
    let refusal = bare.raw().await.request(connect).await.assert_refused(503, "no_ca");
    assert!(refusal.text().contains("outpace ca"));

    let policy = Policy::api(&mock, "").sharing(&redis);
    let setup = Setup::new(&policy.with("server: { ca: { cert: a ca/ca.pem, key: a ca/ca.key } }"));
    setup.command(&["ca", "a ca"]).run().await.assert_ok();
    let ca = std::fs::read_to_string(setup.path("a ca/ca.pem")).unwrap();
    setup.command(&["ca", "a ca"]).run().await.assert_failed(&["ca.pem exists"]);

    let node = setup.start().await;
    node.client(Way::Tunnel, &mock).trusting(ca).get("/").await.assert_ok();
}

#[tokio::test]
async fn a_cache_hit_says_where_it_stands_without_asking_the_store() {
    let fresh = |_: &Arrival| MockReply::ok("").header("cache-control", "max-age=600");
    let mock = Mock::answering(Wire::Plain, fresh).await;
    let limits = "limits: { hour: { rate: 50, per: 1h }, day: { rate: 5000, per: 1d } }";
    let (redis, [node, other]) = nodes(&mock, limits).await;
    node.api().get("/").await.assert_ok();
    other.api().get("/other").await.assert_ok();
    let left = async || {
        let hit = node.api().get("/").await;
        (hit.remaining("hour"), hit.remaining("day"))
    };
    eventually("the other node's call to show", async || left().await.0 == 48).await;

    redis.freeze().await;

    assert_eq!((left().await, mock.count()), ((48, 4999), 2));
    assert_eq!(node.readiness().await["store"], "ok");
}
