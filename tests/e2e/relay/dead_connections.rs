//! A connection that has died without a word stops getting calls. `timeout.idle` is ten minutes, so
//! no test here can pass by waiting for that.

use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::time::sleep;

use super::*;

async fn behind_relay(mock: &Mock) -> (Relay, Gateway) {
    let relay = Relay::start(mock.address, millis(0)).await;
    let scheme = if mock.wire == Wire::Plain { "http" } else { "https" };
    let gateway = Gateway::start(&provider_at(&format!("{scheme}://{}", relay.address), "")).await;
    (relay, gateway)
}

#[tokio::test]
async fn a_read_goes_again_on_a_new_connection_and_a_write_is_told() {
    let cases = [
        (Wire::Tls, Relay::swallow as fn(&Relay)),
        (Wire::Tls, Relay::drop_packets),
        (Wire::TlsH1, Relay::drop_packets),
        (Wire::Plain, Relay::drop_packets),
    ];
    let cases = cases.into_iter().flat_map(|case| [(case, "GET"), (case, "POST")]);
    join_all(cases.map(async |((wire, lose), method)| {
        let mock = Mock::ok(wire).await;
        let (relay, gateway) = behind_relay(&mock).await;
        gateway.api().get("/before").await.assert_ok();

        lose(&relay);
        let reply = gateway.api().call(method, "/lost").await;

        match method {
            "GET" => drop(reply.assert_ok()),
            _ => assert_eq!(reply.assert_refused(502, "upstream_failed").json()["sent"], true),
        }
        gateway.api().post("/after", "").await.assert_ok();
        assert_eq!(mock.count(), if method == "GET" { 3 } else { 2 });
    }))
    .await;
}

#[tokio::test]
async fn one_lost_call_clears_the_pool_of_http1_connections_that_died_with_its_own() {
    let (mock, latch) = Mock::latched(Wire::Plain).await;
    let (relay, gateway) = behind_relay(&mock).await;
    let calls: Vec<_> = (0..8).map(|_| gateway.api().post("/", "").spawn()).collect();
    mock.received(8).await;
    latch.open();
    join_all(calls).await;
    // A caller has its reply before the connection is back in the pool.
    gateway.metric_reaches("outpace_requests_total", &[], 8.0).await;

    relay.swallow();
    let lost = gateway.api().post("/", "").spawn();
    relay.has_swallowed().await;
    drop(lost);
    gateway.metric_reaches("outpace_requests_total", &[], 9.0).await;

    gateway.api().post("/", "").await.assert_ok();
}

#[tokio::test]
async fn a_tunnel_closes_whether_or_not_its_caller_is_sending() {
    join_all([false, true].map(async |is_sending| {
        let mock = Mock::ok(Wire::Plain).await;
        let relay = Relay::start(mock.address, millis(0)).await;
        let policy = Policy::api(&mock, "").with("server: { allow_private: [127.0.0.0/8] }");
        let gateway = Gateway::start(&policy).await;
        let mut tunnel =
            gateway.proxy(Way::Tunnel, &format!("http://{}", relay.address)).raw().await.unwrap();
        let request = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
        tunnel.request(request).await.assert_ok();

        relay.drop_packets();
        if is_sending {
            tunnel.send(request).await;
        }

        assert_eq!(tunnel.rest().await, "");
    }))
    .await;
}

#[tokio::test]
async fn a_provider_that_is_slow_to_read_and_to_answer_is_not_taken_for_dead() {
    join_all([Wire::Plain, Wire::Tls].map(async |wire| {
        let mock = Mock::streaming(wire, async |request| {
            sleep(secs(20)).await;
            MockReply::ok(Body::measure(request.into_body()).await.unwrap().to_string())
        })
        .await;
        let gateway = Gateway::before(&mock, "").await;

        let calls = [0, 16 << 20]
            .map(|size| (size, gateway.api().call("POST", "/").stream(Body::filler(size)).spawn()));

        for (size, call) in calls {
            assert_eq!(call.await.unwrap().assert_ok().text(), size.to_string());
        }
    }))
    .await;
}

#[tokio::test]
async fn a_connection_is_closed_before_the_time_that_its_provider_announces() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let gateway = Gateway::start(&provider_at(&url, "")).await;
    let accept =
        async || Raw(Box::new(with_timeout("a connection", listener.accept()).await.unwrap().0));

    let call = gateway.api().get("/").spawn();
    let mut first = accept().await;
    first.read_until("\r\n\r\n").await;
    first.send("HTTP/1.1 204 No Content\r\nKeep-Alive: timeout=2, max=100\r\n\r\n").await;
    call.await.unwrap().assert_status(204);
    sleep(millis(1100)).await;

    let _call = gateway.api().post("/", "").spawn();
    assert!(with_timeout("the first to close", first.0.read_u8()).await.is_err());
    accept().await.read_until("POST").await;
}
