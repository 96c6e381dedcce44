//! A slow or silent caller at each stage. The gateway's clocks are moved, so no test waits it out.

use std::pin::pin;
use std::time::Instant;

use outpace_testkit::*;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::{READS_BODIES, has_room};

/// A gateway with room for one connection and one call.
struct Rig {
    mock: Mock,
    clock: FakeClock,
    gateway: Gateway,
    began: Instant,
}

impl Rig {
    async fn start() -> Rig {
        let mock = Mock::answering(Wire::Tls, |call| match call.path() {
            "/endless" => MockReply::status(200).stream(Body::filler(u64::MAX)),
            "/only-a-head" => MockReply::status(204).header("x-filler", "x".repeat(15_000)),
            _ => MockReply::ok("ok"),
        });
        let (mock, clock) = (mock.await, FakeClock::every());
        let policy = Policy::api(&mock, READS_BODIES)
            .provider(
                "api",
                &mock,
                "{ timeout: { idle: 1d }, limits: { one: { concurrency: 1 } } }",
            )
            .with("server: { max_connections: 1, allow_private: [127.0.0.0/8] }");
        let gateway = clock.install(Setup::new(&policy)).await.start().await;
        Rig { mock, clock, gateway, began: Instant::now() }
    }

    async fn sending(&self, bytes: &str) -> Raw {
        let mut raw = self.gateway.raw().await;
        raw.send(bytes).await;
        raw
    }

    /// `end` must take `seconds` on the gateway's clocks. The allowance after that is for a timer
    /// that a busy machine starts late.
    async fn ends_after<T>(&self, seconds: i64, end: impl Future<Output = T>) -> T {
        let mut end = pin!(end);
        let mut passed = 0;
        for (fifths, wait) in [(0, 300), (4, 700), (2, 3_000), (6, 10_000), (6, 30_000)] {
            self.clock.step(seconds * fifths / 5);
            passed += seconds * fifths / 5;
            if let Ok(ended) = timeout(millis(wait), &mut end).await {
                let passed = passed + self.began.elapsed().as_secs() as i64;
                assert!(passed >= seconds - 1, "it ended after {passed} s");
                return ended;
            }
        }
        panic!("it has not ended after {passed} s");
    }

    /// The one connection is closed, and its slot is free.
    async fn is_let_go_after(&self, seconds: i64) {
        let room = async {
            while !has_room(&self.gateway).await {
                sleep(millis(50)).await;
            }
        };
        self.ends_after(seconds, room).await;
        self.assert_serves().await;
    }

    async fn assert_serves(&self) {
        let served = async || {
            sleep(millis(50)).await;
            self.gateway.api().get("/").attempt().await.is_ok_and(|reply| reply.status == 200)
        };
        eventually("a call to be served", served).await;
    }
}

#[tokio::test]
async fn a_connection_may_be_idle_for_two_minutes() {
    let rig = Rig::start().await;
    let _new = rig.gateway.raw().await;
    rig.is_let_go_after(120).await;

    for way in [Way::BaseUrl, Way::Tunnel, Way::TunnelH2] {
        let rig = Rig::start().await;
        let kept_alive = rig.gateway.client(way, &rig.mock);
        kept_alive.get("/").await.assert_ok();
        rig.is_let_go_after(120).await;
    }

    let rig = Rig::start().await;
    let _tunnel = rig.sending(&format!("CONNECT {} HTTP/1.1\r\n\r\n", rig.mock.host())).await;
    rig.is_let_go_after(120).await;
}

#[tokio::test]
async fn a_head_or_a_handshake_has_ten_seconds() {
    let rig = Rig::start().await;
    let mut raw = rig.sending("GET /api/ HTTP/1.1\r\nHost: loc").await;
    rig.ends_after(10, raw.reply()).await.assert_refused(408, "caller_timeout");

    let rig = Rig::start().await;
    let _tls = rig.sending(&format!("CONNECT {} HTTP/1.1\r\n\r\n\x16\x03", rig.mock.host())).await;
    rig.is_let_go_after(10).await;

    let rig = Rig::start().await;
    let mut h2 = rig.gateway.client(Way::TunnelH2, &rig.mock).raw().await.unwrap();
    h2.send("PRI * HTTP/2.0").await;
    rig.is_let_go_after(10).await;
}

#[tokio::test]
async fn a_body_may_stop_for_a_minute() {
    for path in ["/read", "/streamed"] {
        let rig = Rig::start().await;
        let head = format!("POST /api{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9");
        let mut raw = rig.sending(&format!("{head}\r\n\r\nhalf")).await;
        if path == "/streamed" {
            rig.mock.received(1).await;
        }

        rig.ends_after(60, raw.reply()).await.assert_refused(408, "caller_timeout");

        drop(raw);
        rig.assert_serves().await;
    }
}

#[tokio::test]
async fn a_body_that_must_be_read_first_has_ten_minutes() {
    let rig = Rig::start().await;
    let head = "POST /api/read HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n";
    let mut raw = rig.sending(&format!("{head}Expect: 100-continue\r\n\r\n")).await;
    raw.reply().await.assert_status(100);

    for _ in 0..30 {
        rig.clock.step(25);
        // The last few find the connection closed.
        let _ = raw.0.write_all(b" ").await;
        sleep(millis(50)).await;
    }

    raw.reply().await.assert_refused(408, "caller_timeout");
    assert_eq!(rig.mock.count(), 0);
}

#[tokio::test]
async fn a_reply_may_go_unread_for_a_minute() {
    let rig = Rig::start().await;
    let _download = rig.sending("GET /api/endless HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    rig.mock.received(1).await;
    rig.is_let_go_after(60).await;

    let rig = Rig::start().await;
    let heads = "POST /api/only-a-head HTTP/1.1\r\nHost: localhost\r\n\r\n".repeat(900);
    let _pipelined = rig.sending(&heads).await;
    let buffers_are_full = async || {
        let before = rig.mock.count();
        sleep(secs(1)).await;
        before > 0 && rig.mock.count() == before
    };
    eventually("the gateway to stall", buffers_are_full).await;
    rig.is_let_go_after(60).await;
}

#[tokio::test]
async fn so_may_one_stream_of_an_h2_connection() {
    let rig = Rig::start().await;
    let client = rig.gateway.client(Way::TunnelH2, &rig.mock);
    let _unread = client.get("/endless").open().await;

    let slot = async {
        while client.get("/").no_wait().await.status != 200 {
            sleep(millis(50)).await;
        }
    };
    rig.ends_after(60, slot).await;
}

#[tokio::test]
async fn a_blind_tunnel_may_be_quiet_for_an_hour() {
    let (rig, unlisted) = (Rig::start().await, Mock::ok(Wire::Plain).await);
    let mut tunnel = rig.gateway.client(Way::Tunnel, &unlisted).raw().await.unwrap();

    for _ in 0..2 {
        rig.clock.step(3000);
        sleep(millis(400)).await;
        tunnel.request("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.assert_ok();
    }

    rig.is_let_go_after(3600).await;
}

#[tokio::test]
async fn the_admin_port_waits_for_no_one() {
    let body = "POST /v1/pauses HTTP/1.1\r\nHost: localhost\r\n\
                Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{";
    for (sent, seconds) in [("", 10), ("GET /healthz HT", 10), (body, 120)] {
        let rig = Rig::start().await;
        let mut raw = Raw::connect(rig.gateway.admin_address).await.unwrap();
        raw.send(sent).await;
        rig.ends_after(seconds, raw.rest()).await;
    }
}
