//! `outpace run --take-over`: a new process replaces a running one, and no call notices.

mod failures;
mod service;
mod state;

use outpace_testkit::*;
use tokio::process::Child;

async fn exits_cleanly(mut old: Child) {
    assert!(with_timeout("the old process to exit", old.wait()).await.unwrap().success());
}

/// Holds the calls to `/slow` until the latch opens, and then gives them `reply`.
async fn slow(wire: Wire, reply: fn() -> MockReply) -> (Mock, Latch) {
    let latch = Latch::default();
    let held = latch.clone();
    let mock = Mock::start(wire, move |call| {
        let latch = held.clone();
        async move {
            if call.path() != "/slow" {
                return MockReply::ok(call.body);
            }
            latch.opened().await;
            reply()
        }
    });
    (mock.await, latch)
}

fn ok() -> MockReply {
    MockReply::ok("ok")
}

#[tokio::test]
async fn a_call_in_flight_keeps_its_slot_and_the_waiting_calls_are_served_on_every_way_in() {
    let (mock, latch) = slow(Wire::Tls, ok).await;
    let limits = "limits: { one: { concurrency: 1 }, hour: { rate: 100, per: 1h } }";
    let policy = Policy::api(&mock, limits).with("callers: { app: { password: a-long-password } }");
    let mut gateway = Gateway::start(&policy).await;
    let clients = Way::ALL.map(|way| gateway.client(way, &mock).caller("app", "a-long-password"));
    let in_flight = clients[0].get("/slow").spawn();
    mock.received(1).await;
    let body = "a body ".repeat(50_000);
    let waiting = clients
        .each_ref()
        .map(|it| it.post("/waits?a=1", body.clone()).header("egress-request-id", "mine").spawn());
    gateway.queued(4).await;
    let ports = (gateway.address, gateway.admin_address);

    let old = gateway.take_over().await;

    assert_eq!((gateway.address, gateway.admin_address), ports);
    gateway.queued(4).await;
    assert_eq!(mock.count(), 1);
    latch.open();
    in_flight.await.unwrap().assert_ok();
    for call in waiting {
        let reply = call.await.unwrap().assert_ok();
        assert_eq!(reply.text(), body);
        assert_eq!(reply.header("egress-request-id").unwrap(), "mine");
        assert!(reply.header("server-timing").unwrap().contains("desc=\"one\""));
    }
    assert_eq!(mock.targets()[1..], ["/waits?a=1"; 4]);
    assert!(mock.last().header("proxy-authorization").is_none());
    assert_eq!(clients[0].get("/new").await.assert_ok().remaining("hour"), 94);
    drop(clients);
    exits_cleanly(old).await;
}

#[tokio::test]
async fn open_connections_go_on_working_and_are_told_to_move() {
    let (mock, latch) = slow(Wire::Plain, ok).await;
    let policy = Policy::api(&mock, "{}").with("callers: { app: { password: a-long-password } }");
    let mut gateway = Gateway::start(&policy).await;
    let _held = gateway.api().caller("app", "a-long-password").get("/slow").spawn();
    mock.received(1).await;
    let (mut known, mut stranger) = (gateway.raw().await, gateway.raw().await);

    let old = gateway.take_over().await;

    let head = "GET /api/a\"b HTTP/1.1\r\nHost: localhost\r\n";
    let reply = known
        .request(format!("{head}Egress-Caller: app:a-long-password\r\n\r\n"))
        .await
        .assert_ok();
    assert_eq!(reply.header("connection").unwrap(), "close");
    let refusal = stranger.request(format!("{head}\r\n")).await.assert_status(407);
    assert!(refusal.header("proxy-authenticate").is_some());
    latch.open();
    exits_cleanly(old).await;
    gateway.metric_reaches("outpace_requests_total", &[("outcome", "forwarded")], 1.0).await;
}

#[tokio::test]
async fn a_blind_tunnel_stays_with_the_old_process_and_does_not_close_the_port() {
    let (mock, other) = (Mock::ok(Wire::Plain).await, Mock::ok(Wire::TlsH1).await);
    let policy =
        Policy::api(&mock, "{}").with("server: { allow_private: [127.0.0.0/8, '::1/128'] }");
    let mut gateway = Gateway::start(&policy).await;
    let tunnel = gateway.client(Way::Tunnel, &other).trusting_mocks();
    tunnel.get("/before").await.assert_ok();

    let old = gateway.take_over().await;

    gateway.api().get("/new").await.assert_ok();
    tunnel.get("/after").await.assert_ok();
    assert_eq!(other.last().connection, 0);
    drop(tunnel);
    exits_cleanly(old).await;
}

#[tokio::test]
async fn a_slot_is_kept_through_several_take_overs() {
    let (mock, latch) = slow(Wire::Plain, ok).await;
    let mut gateway = Gateway::before(&mock, "limits: { one: { concurrency: 1 } }").await;
    let (in_flight, mut old) = (gateway.api().get("/slow").spawn(), Vec::new());
    mock.received(1).await;
    let waiting = gateway.api().get("/waits").spawn();
    for _ in 0..3 {
        gateway.queued(1).await;
        old.push(gateway.take_over().await);
    }
    gateway.queued(1).await;
    assert_eq!(mock.count(), 1);

    latch.open();

    in_flight.await.unwrap().assert_ok();
    waiting.await.unwrap().assert_ok();
    for process in old {
        exits_cleanly(process).await;
    }
    gateway.api().get("/free").no_wait().await.assert_ok();
}

#[tokio::test]
async fn the_old_process_exits_after_drain_and_its_slots_come_back() {
    let (mock, _latch) = slow(Wire::Plain, ok).await;
    let policy =
        Policy::api(&mock, "limits: { one: { concurrency: 1 } }").with("server: { drain: 1s }");
    let mut gateway = Gateway::start(&policy).await;
    let in_flight = tokio::spawn(gateway.api().get("/slow").attempt());
    mock.received(1).await;

    exits_cleanly(gateway.take_over().await).await;

    assert!(in_flight.await.unwrap().is_err());
    gateway.api().get("/next").await.assert_ok();
}

#[tokio::test]
async fn with_nothing_running_it_is_an_ordinary_start() {
    let mock = Mock::ok(Wire::Plain).await;
    let deep = format!("server: {{ state_dir: {} }}", "a-long-name/".repeat(12));
    let policy = Policy::api(&mock, "limits: { hour: { rate: 5, per: 1h } }").with(&deep);
    let mut gateway = Gateway::start(&policy).await;
    gateway.api().get("/a").await.assert_ok();
    exits_cleanly(gateway.take_over().await).await;
    for is_clean in [true, false] {
        if is_clean {
            gateway.stop().await
        } else {
            gateway.kill().await
        }
        drop(gateway.take_over().await);
        gateway.api().get("/b").await.assert_ok();
    }
    assert_eq!(gateway.api().get("/c").await.remaining("hour"), 1);
}
