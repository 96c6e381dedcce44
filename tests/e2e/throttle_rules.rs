//! Rules that read a reply's body, however that body comes.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use outpace_testkit::*;
use serde_json::json;

const RULES: &str = "
routes: { a: { match: /a }, b: { match: /b } }
limits: { daily: { quota: 100, per: day } }
throttle:
  backoff: { first: 5m, max: 5m }
  rules:
    - { status: 429, when: { json: code, matches: lock }, outcome: ignore }
    - { status: 429, when: { json: code, matches: route }, pause: [route] }
    - { status: 429, when: { json: code, matches: credit }, outcome: exhausted, probe: 1h }
    - { status: [200, 403], when: { json: code, matches: slow }, wait: { json: wait, format: duration } }
    - { status: 200, when: { header: x-throttled }, wait: { json: wait, format: duration } }
    - { status: 403, when: { json: code, matches: daily }, wait: { reset: daily } }
";

async fn after(first: MockReply, policy: &str) -> (Mock, Gateway) {
    let mock = Mock::answering_first(Wire::Tls, first).await;
    let gateway = Gateway::before(&mock, policy).await;
    (mock, gateway)
}

#[tokio::test]
async fn a_compressed_body_is_judged_and_relayed_as_it_came() {
    let text = br#"{"code": "slow", "wait": "1h30m"}"#;
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(text).unwrap();
    let mut brotli = Vec::new();
    brotli::CompressorWriter::new(&mut brotli, 4096, 5, 22).write_all(text).unwrap();
    let zstd = zstd::encode_all(&text[..], 3).unwrap();

    for (encoding, body) in [("gzip", gzip.finish().unwrap()), ("br", brotli), ("zstd", zstd)] {
        let answer = MockReply::status(403).header("content-encoding", encoding).body(body.clone());
        let (_mock, gateway) = after(answer, RULES).await;

        assert_eq!(gateway.api().get("/a").await.assert_status(403).body, body);
        let refusal = gateway.api().get("/b").await.assert_refused(429, "paused");
        assert!((5300..=5402).contains(&refusal.number("retry-after")), "{refusal:?}");
    }
}

#[tokio::test]
async fn a_slow_body_corrects_the_pause_that_its_head_caused() {
    for (code, same_route, other_route) in [
        ("lock", None, None),
        ("route", Some("paused"), None),
        ("credit", Some("exhausted"), Some("exhausted")),
        ("other", Some("paused"), Some("paused")),
    ] {
        let (feed, body) = Body::fed();
        let (mock, gateway) = after(MockReply::status(429).stream(body), RULES).await;

        let mut reply = gateway.api().get("/a").open().await;
        gateway.api().get("/b").await.assert_refused(429, "paused");
        assert_eq!(mock.count(), 1);
        feed.send(json!({ "code": code }).to_string());
        drop(feed);
        assert_eq!(reply.finish().await.unwrap().json()["code"], code);

        for (path, reason) in [("/a", same_route), ("/b", other_route)] {
            let reply = gateway.api().get(path).await;
            match reason {
                Some(reason) => reply.assert_refused(429, reason),
                None => reply.assert_ok(),
            };
        }
    }
}

#[tokio::test]
async fn a_body_that_is_cut_off_or_huge_leaves_the_head_to_decide() {
    let (feed, cut) = Body::fed();
    feed.send(r#"{"code": "lo"#);
    feed.cut();
    for (body, whole) in [(cut, false), (Body::filler(2_000_000), true)] {
        let mock = Mock::answering_first(Wire::Plain, MockReply::status(429).stream(body)).await;
        let gateway = Gateway::before(&mock, RULES).await;

        assert_eq!(gateway.api().get("/a").attempt().await.is_ok(), whole);
        gateway.api().get("/b").await.assert_refused(429, "paused");
        gateway.incidents_reach(1).await;
    }
}

#[tokio::test]
async fn a_late_body_does_not_take_back_another_replys_pause() {
    let (feed, body) = Body::fed();
    let first = parking_lot::Mutex::new(Some(MockReply::status(429).stream(body)));
    let mock = Mock::answering(Wire::Plain, move |call| match call.path() {
        "/long" => MockReply::status(429).header("retry-after", 600),
        _ => first.lock().take().unwrap_or_else(|| MockReply::ok("ok")),
    })
    .await;
    let policy = Policy::api(&mock, RULES);
    let quick = "throttle: { backoff: { first: 100ms }, ramp: 0 }";
    let gateway = Gateway::start(&policy.provider("api", &mock, quick)).await;

    let mut slow = gateway.api().get("/a").open().await;
    gateway.api().get("/probe").await.assert_ok();
    gateway.api().get("/long").await.assert_status(429);
    feed.send(r#"{"code": "lock"}"#);
    drop(feed);
    slow.finish().await.unwrap();

    gateway.api().get("/early").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn a_success_whose_head_says_stop_pauses_before_its_body_ends() {
    let (_feed, body) = Body::fed();
    let (_mock, gateway) =
        after(MockReply::status(200).header("x-throttled", 1).stream(body), RULES).await;

    let _reply = gateway.api().get("/a").open().await;

    gateway.api().get("/b").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn a_throttle_in_a_stream_counts_though_the_caller_hangs_up_on_it() {
    let (feed, body) = Body::fed();
    let answer = MockReply::status(200).header("content-type", "text/event-stream").stream(body);
    let (_mock, gateway) = after(answer, RULES).await;

    let mut reply = gateway.api().get("/a").open().await;
    feed.send("data: {\"code\": \"slow\"}\n\n");
    reply.read_until("\n\n").await;
    drop(reply);

    gateway.incidents_reach(1).await;
    gateway.api().get("/b").await.assert_refused(429, "paused");
}

#[tokio::test]
async fn a_throttle_inside_a_200_is_relayed_but_neither_retried_nor_cached() {
    let policy = "
retry: { attempts: 3 }
throttle: { rules: [{ status: 200, when: { json: 'errors[].type', matches: limited } }] }";
    let body = json!({"errors": [{"type": "other"}, {"type": "LIMITED"}]});
    let answer = MockReply::status(200).header("cache-control", "max-age=600").json(body.clone());
    let (mock, gateway) = after(answer, policy).await;

    assert_eq!(gateway.api().get("/").await.json(), body);
    assert_eq!(gateway.api().get("/").await.text(), "ok");

    assert!(mock.last().at - mock.arrivals()[0].at >= secs(1));
}

#[tokio::test]
async fn a_spent_daily_quota_waits_for_its_reset() {
    let (_mock, gateway) =
        after(MockReply::status(403).json(json!({"code": "daily"})), RULES).await;

    gateway.api().get("/a").await.assert_status(403);

    let incident = &gateway.incidents_reach(1).await[0];
    let resume_at = incident["decided"]["resume_at"].as_str().unwrap();
    // Just before midnight the backoff is the longer wait.
    assert!(resume_at.contains("T00:0") && pause_of(incident) >= 300.0, "{incident}");
}

#[tokio::test]
async fn an_exhausted_scope_is_refused_at_once_until_a_probe_gets_through() {
    let policy = "
retry: { attempts: 3 }
queue: { max_wait: 5m }
throttle: { rules: [{ status: 402, outcome: exhausted, probe: 2s }] }";
    let (mock, gateway) = after(MockReply::status(402), policy).await;

    gateway.api().get("/").await.assert_status(402);
    eventually("a probe", async || {
        let reply = gateway.api().get("/").await;
        reply.status == 200 || reply.assert_refused(429, "exhausted").status == 200
    })
    .await;

    assert!(mock.count() == 2 && mock.last().at - mock.arrivals()[0].at >= secs(2));
    assert_eq!(gateway.incidents_reach(1).await[0]["decided"]["decision"], "stop");
}
