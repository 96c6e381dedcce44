//! What a call costs: reserved from the request, settled from the reply, or given back.

use std::io::Write;

use outpace_testkit::*;
use serde_json::json;

use crate::streaming::fed_mock;

const USAGE: &str = r#"{"text":"hello","usage":{"total":30}}"#;

/// 1,000 tokens an hour. `GET /left` costs more than there is once anything is spent.
async fn priced(mock: &Mock, cost: &str, limit: &str) -> Gateway {
    let provider = format!(
        "cost: {{ tokens: {cost} }}
routes: {{ left: {{ match: GET /left, cost: {{ tokens: 1000 }} }} }}
throttle: {{ pause: [route] }}
limits: {{ tokens: {{ rate: 1000, per: 1h, unit: tokens, {limit} }} }}"
    );
    Gateway::before(mock, &provider).await
}

/// What has been spent once the first call is over.
async fn spent(gateway: &Gateway) -> u64 {
    gateway.metric_reaches("outpace_requests_total", &[], 1.0).await;
    let reply = gateway.api().get("/left").no_wait().await;
    if reply.status == 429 { 1000 - reply.remaining("tokens") } else { 0 }
}

fn compress(encoding: &str, text: &str) -> Vec<u8> {
    let (mut packed, level) = (Vec::new(), flate2::Compression::default());
    let mut encoder: Box<dyn Write> = match encoding {
        "gzip" => Box::new(flate2::write::GzEncoder::new(&mut packed, level)),
        "deflate" => Box::new(flate2::write::ZlibEncoder::new(&mut packed, level)),
        "br" => Box::new(brotli::CompressorWriter::new(&mut packed, 4096, 5, 22)),
        "zstd" => Box::new(zstd::Encoder::new(&mut packed, 3).unwrap().auto_finish()),
        _ => Box::new(&mut packed),
    };
    encoder.write_all(text.as_bytes()).unwrap();
    drop(encoder);
    packed
}

#[tokio::test]
async fn an_estimate_is_read_from_the_request() {
    let body = json!({ "max": 70, "rows": [1, 2, 3] });
    for (estimate, cost) in [
        ("{ json: max }", 70),
        ("{ json: absent, default: 9 }", 9),
        ("{ length: rows, weight: 4 }", 12),
        ("[5, { size: true, weight: 2 }]", 5 + 2 * body.to_string().len() as u64),
    ] {
        let mock = Mock::ok(Wire::Plain).await;
        let gateway = priced(&mock, &format!("{{ estimate: {estimate} }}"), "").await;
        gateway.api().call("POST", "/").json(body.clone()).await.assert_ok();
        assert_eq!(spent(&gateway).await, cost, "{estimate}");
        assert_eq!(mock.last().body, body.to_string());
    }
}

#[tokio::test]
async fn a_fixed_cost_that_can_never_fit_is_a_bad_request() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = priced(&mock, "1001", "").await;
    gateway.api().post("/", "").await.assert_refused(400, "cost_too_high");
    assert_eq!(mock.count(), 0);
}

#[tokio::test]
async fn an_estimate_over_the_whole_limit_goes_and_is_charged_in_full() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = priced(&mock, "{ estimate: { json: max } }", "").await;
    gateway.api().call("POST", "/").json(json!({ "max": 1500 })).await.assert_ok();
    gateway.metric_reaches("outpace_spent_total", &[], 1500.0).await;
}

#[tokio::test]
async fn a_header_settles_the_cost_up_or_down() {
    for (stated, cost) in [("30", 30), ("400", 400), ("many", 100), ("-5", 100)] {
        let mock =
            Mock::answering(Wire::Plain, move |_| MockReply::ok("").header("x-used", stated));
        let mock = mock.await;
        let gateway = priced(&mock, "{ estimate: 100, settle: { header: X-Used } }", "").await;
        gateway.api().post("/", "").await.assert_ok();
        assert_eq!(spent(&gateway).await, cost, "{stated}");
    }
}

#[tokio::test]
async fn a_body_settles_the_cost_in_any_encoding_and_passes_unchanged() {
    let events =
        format!("data: {{\"usage\":{{\"total\":1}}}}\n\ndata: {USAGE}\n\ndata: [DONE]\n\n");
    for encoding in ["identity", "gzip", "deflate", "br", "zstd"] {
        for (kind, text) in [("application/json", USAGE), ("text/event-stream", &events)] {
            let packed = compress(encoding, text);
            let body = packed.clone();
            let mock = Mock::answering(Wire::Plain, move |_| {
                let answer = MockReply::ok(body.clone()).header("content-type", kind);
                answer.header("content-encoding", encoding)
            })
            .await;
            let cost = "{ estimate: 100, settle: { json: usage.total } }";
            let gateway = priced(&mock, cost, "").await;
            assert_eq!(gateway.api().post("/", "").await.assert_ok().body, packed);
            assert_eq!(spent(&gateway).await, 30, "{kind} in {encoding}");
        }
    }
}

#[tokio::test]
async fn a_stream_is_not_delayed_and_its_usage_counts_even_if_it_is_cut_off() {
    for whole in [true, false] {
        let (mock, mut feeds) = fed_mock(Wire::Tls).await;
        let gateway = priced(&mock, "{ estimate: 100, settle: { json: usage.total } }", "").await;
        let mut reply = gateway.api().post("/", "").open().await;
        let feed = feeds.recv().await.unwrap();

        for piece in ["data: {\"text\":\"a\"}\n\n", "data: ", USAGE, "\n\n"] {
            feed.send(piece);
            assert_eq!(reply.read_until(piece).await, piece);
        }
        if whole {
            drop(feed)
        } else {
            feed.cut()
        }

        assert_eq!(reply.finish().await.is_ok(), whole);
        assert_eq!(spent(&gateway).await, 30);
    }
}

#[tokio::test]
async fn a_304_or_a_throttle_is_given_back_only_where_the_policy_says() {
    for (status, refund, cost) in [
        (304, "", 100),
        (429, "", 100),
        (304, "refund: not_modified", 0),
        (429, "refund: not_modified", 100),
        (429, "refund: throttled", 0),
        (500, "refund: [throttled, not_modified]", 100),
    ] {
        // An estimate that is too high, and one that is too low.
        for estimate in [300, 10] {
            let answer = move |_: &Arrival| MockReply::status(status).header("x-used", 100);
            let mock = Mock::answering(Wire::Plain, answer).await;
            let price = format!("{{ estimate: {estimate}, settle: {{ header: X-Used }} }}");
            let gateway = priced(&mock, &price, refund).await;
            gateway.api().get("/").header("if-none-match", "\"a\"").await.assert_status(status);
            gateway.metric_reaches("outpace_requests_total", &[], 1.0).await;
            let next = gateway.api().get("/left").no_wait().await;
            let spent = if mock.count() == 2 { 0 } else { 1000 - next.remaining("tokens") };
            assert_eq!(spent, cost, "{status} with {refund:?}, estimated at {estimate}");
        }
    }
}

#[tokio::test]
async fn time_spent_is_given_back_too() {
    let mock = Mock::answering(Wire::Plain, |_| MockReply::status(304)).await;
    let limits = "limits: { time: { rate: 10, per: 1h, unit: seconds, refund: not_modified } }";
    let gateway = Gateway::before(&mock, limits).await;

    gateway.api().get("/").header("if-none-match", "\"a\"").await.assert_status(304);

    gateway.metric_reaches("outpace_requests_total", &[], 1.0).await;
    assert_eq!(gateway.metrics().await.sum("outpace_spent_total", &[]), 0.0);
}

#[tokio::test]
async fn the_providers_lower_count_wins() {
    for source in ["remaining: X-Left", "used: X-Used", "remaining: { json: left }"] {
        let mock = Mock::answering(Wire::Plain, |call| {
            let left = 2 - call.index;
            let answer =
                MockReply::status(200).json(json!({ "left": left })).header("x-reset", 600);
            answer.header("x-left", left).header("x-used", 1000 - left)
        })
        .await;
        let observe = format!("observe: {{ {source}, reset: X-Reset }}");
        let gateway = priced(&mock, "1", &observe).await;

        for done in 1..=3 {
            gateway.api().post("/", "").await.assert_ok();
            gateway.metric_reaches("outpace_requests_total", &[], done.into()).await;
        }
        let refused = gateway.api().post("/", "").await.assert_refused(429, "limit");
        assert!((500..=600).contains(&refused.number("retry-after")), "{source}: {refused:?}");
        assert_eq!(mock.count(), 3);
    }
}

#[tokio::test]
async fn an_unenforced_limit_only_reports() {
    let mock = Mock::ok(Wire::Plain).await;
    let gateway = priced(&mock, "400", "enforce: false").await;

    for _ in 0..5 {
        assert_eq!(gateway.api().post("/", "").await.assert_ok().header("ratelimit"), None);
    }
    assert_eq!(mock.count(), 5);
    gateway.metric_reaches("outpace_unenforced_total", &[("limit", "tokens")], 3.0).await;
    gateway.metric_reaches("outpace_spent_total", &[("limit", "tokens")], 2000.0).await;
}
