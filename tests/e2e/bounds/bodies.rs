//! Heads and bodies: each, in total, and decompressed.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use outpace_testkit::*;

use super::{MIB, READS_BODIES, assert_grew_under};

async fn reading() -> (Mock, Gateway, u64) {
    let mock = Mock::streaming(Wire::Tls, async |request| {
        MockReply::ok(Body::measure(request.into_body()).await.unwrap_or(0).to_string())
    });
    let mock = mock.await;
    let gateway = Gateway::before(&mock, READS_BODIES).await;
    let before = gateway.memory("VmRSS");
    (mock, gateway, before)
}

fn post(path: &str, length: u64) -> String {
    format!("POST /api{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n")
}

#[tokio::test]
async fn a_head_may_have_64_kib_and_256_headers() {
    let (mock, gateway, before) = reading().await;
    let head = |query: usize, lines: usize, each: usize| {
        let lines = format!("X-Filler: {}\r\n", "x".repeat(each)).repeat(lines);
        format!("GET /api/?{} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n", "q".repeat(query))
    };

    gateway.raw().await.request(head(4000, 90, 40)).await.assert_ok();
    for (query, lines, each) in [(70_000, 0, 0), (0, 1, 70_000), (0, 256, 1)] {
        let reply = gateway.raw().await.request(head(query, lines, each)).await;
        assert!(reply.assert_refused(431, "head_too_large").text().contains("64 KiB"));
    }
    let mut endless = gateway.raw().await;
    endless.send("GET /api/").await;
    endless.fill(&[b'x'; 1 << 16]).await;
    let h2 = gateway.client(Way::TunnelH2, &mock).get("/").header("x-filler", "x".repeat(70_000));
    assert!(!h2.attempt().await.is_ok_and(|reply| reply.status != 431));

    assert_eq!(mock.count(), 1);
    assert_grew_under(&gateway, before, 32);
}

#[tokio::test]
async fn a_head_just_under_the_bound_passes_both_ways() {
    let reply = format!("HTTP/1.1 204 No Content\r\nX-Filler: {}\r\n\r\n", "x".repeat(200_000));
    let provider =
        Faulty::start(Wire::Plain, move |_| (reply.clone().into(), Then::NextCall)).await;
    let policy = format!("providers: {{ api: {{ base_url: '{}' }} }}", provider.url());
    let gateway = Gateway::start(&Policy::new(&policy)).await;

    let call = gateway.api().get(&format!("/?{}", "q".repeat(32_000))).key(&"k".repeat(32_000));

    assert_eq!(call.await.assert_status(204).header("x-filler").unwrap().len(), 200_000);
    assert_eq!(provider.targets()[0].len(), 32_002);
}

#[tokio::test]
async fn a_body_that_must_be_read_may_have_32_mib() {
    let (mock, gateway, before) = reading().await;
    let image = format!(r#"{{"image":"{}","points":7}}"#, "x".repeat(31 << 20));

    let reply = gateway.api().post("/read", image.clone()).await.assert_ok();
    assert_eq!((reply.remaining("points"), reply.text()), (993, image.len().to_string()));

    let declared = gateway.raw().await.request(post("/read", 32 * MIB + 1)).await;
    assert!(declared.assert_refused(413, "body_too_large").text().contains("32 MiB"));
    for way in [Way::BaseUrl, Way::TunnelH2] {
        let call = gateway.client(way, &mock).call("POST", "/read").stream(Body::filler(33 * MIB));
        call.await.assert_refused(413, "body_too_large");
    }
    assert_eq!(mock.count(), 1);
    assert_grew_under(&gateway, before, 160);
}

#[tokio::test]
async fn all_bodies_together_may_have_256_mib() {
    let (mock, gateway, before) = reading().await;
    let most = vec![b' '; 30 << 20];

    // None ends, so none leaves the pool. The ninth finds it full.
    let mut callers = Vec::new();
    for _ in 0..9 {
        let mut raw = gateway.raw().await;
        raw.send(post("/read", 31 * MIB)).await;
        raw.send(&most).await;
        callers.push(raw);
    }
    let refused = with_timeout(
        "a refusal",
        futures_util::future::select_all(callers.iter_mut().map(|raw| Box::pin(raw.reply()))),
    );
    refused.await.0.assert_refused(503, "overloaded");

    assert_eq!(gateway.api().post("/streamed", most).await.assert_ok().text(), "31457280");
    assert_grew_under(&gateway, before, 400);
    drop(callers);
    let large = Bytes::from(vec![b' '; 20 << 20]);
    eventually("room", async || gateway.api().post("/read", large.clone()).await.status == 200)
        .await;
    assert_eq!(mock.count(), 2);
}

#[tokio::test]
async fn the_bodies_of_calls_that_wait_leave_room_for_those_that_must_be_read() {
    let (mock, _latch) = Mock::latched(Wire::Plain).await;
    let other = Mock::ok(Wire::Plain).await;
    let waiting = "{ queue: { max_wait: 1h }, limits: { one: { concurrency: 1 } } }";
    let policy = Policy::api(&mock, waiting).provider("other", &other, READS_BODIES);
    let gateway = Gateway::start(&policy).await;
    let (before, body) = (gateway.memory("VmRSS"), Bytes::from(vec![b' '; 1 << 20]));

    let _calls: Vec<_> = (0..300).map(|_| gateway.api().post("/", body.clone()).spawn()).collect();
    gateway.queued(299).await;
    eventually("bodies to be read", async || gateway.memory("VmRSS") > before + 120 * MIB).await;

    gateway.base_url("other").post("/read", vec![b' '; 20 << 20]).await.assert_ok();
    assert_grew_under(&gateway, before, 256);
}

/// A gigabyte of spaces in a megabyte.
fn bomb() -> Vec<u8> {
    let mut member = GzEncoder::new(Vec::new(), Compression::default());
    member.write_all(&vec![b' '; 1 << 20]).unwrap();
    member.finish().unwrap().repeat(1024)
}

#[tokio::test]
async fn a_request_is_decompressed_to_64_mib_in_a_bounded_window() {
    let (mock, gateway, before) = reading().await;
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
    zstd.window_log(30).unwrap();
    zstd.write_all(b"{}").and_then(|()| zstd.flush()).unwrap();
    let wide = brotli::enc::BrotliEncoderParams {
        large_window: true,
        lgwin: 25,
        quality: 5,
        ..Default::default()
    };
    let mut brotli = Vec::new();
    brotli::BrotliCompress(&mut &b"{}"[..], &mut brotli, &wide).unwrap();

    for (encoding, body) in [("gzip", bomb()), ("zstd", zstd.finish().unwrap()), ("br", brotli)] {
        let call = gateway.api().post("/read", body).header("content-encoding", encoding);
        assert!(call.await.assert_refused(400, "bad_request").text().contains("decompressed"));
    }

    assert_eq!(mock.count(), 0);
    assert_grew_under(&gateway, before, 32);
}

#[tokio::test]
async fn a_reply_that_decompresses_too_far_passes_and_keeps_its_estimate() {
    let script = |_: &Arrival| MockReply::ok(bomb()).header("content-encoding", "gzip");
    let mock = Mock::answering(Wire::Plain, script).await;
    let provider = "cost: { points: { estimate: 7, settle: { json: points } } }
limits: { points: { rate: 10, per: 1h, unit: points } }";
    let gateway = Gateway::before(&mock, provider).await;
    let before = gateway.memory("VmRSS");

    assert!(gateway.api().post("/", "").await.assert_ok().body == bomb());

    assert_eq!(gateway.api().post("/", "").await.assert_status(429).remaining("points"), 3);
    assert_grew_under(&gateway, before, 32);
}
