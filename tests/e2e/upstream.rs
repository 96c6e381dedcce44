//! The provider's side: verified TLS, pooled connections, and failures that name themselves.

use http::Version;
use outpace_testkit::*;
use tokio::net::TcpSocket;

#[tokio::test]
async fn a_certificate_that_does_not_verify_gets_no_call() {
    for (wire, why) in
        [(Wire::TlsUntrusted, "UnknownIssuer"), (Wire::TlsMisnamed, "not valid for name")]
    {
        let mock = Mock::ok(wire).await;
        let gateway = Gateway::before(&mock, "").await;

        for way in Way::ALL {
            let reply =
                gateway.client(way, &mock).get("/").await.assert_refused(502, "upstream_tls");
            let text = reply.text();
            assert!(
                text.contains("TLS failed: invalid peer certificate") && text.contains(why),
                "{text}"
            );
        }
        assert_eq!(mock.count(), 0);
    }
}

#[tokio::test]
async fn connections_are_reused() {
    let wires = [Wire::Plain, Wire::TlsH1, Wire::Tls];
    for (wire, version) in
        wires.into_iter().zip([Version::HTTP_11, Version::HTTP_11, Version::HTTP_2])
    {
        let mock = Mock::ok(wire).await;
        let gateway = Gateway::before(&mock, "").await;
        let client = gateway.api();

        for _ in 0..20 {
            client.post("/", "text").await.assert_ok();
        }
        // A call may come before the last one's connection is back in the pool.
        assert!(mock.arrivals().iter().all(|call| call.connection < 3), "{wire:?}");
        assert_eq!(mock.last().version, version);
    }
}

#[tokio::test]
async fn calls_at_once_share_an_h2_connection() {
    let first = Some(MockReply::ok(""));
    let (mock, latch) = Mock::latched_after(Wire::Tls, first, || MockReply::ok("ok")).await;
    let gateway = Gateway::before(&mock, "").await;
    // A connection carries one call until the provider's settings arrive, which a reply follows.
    gateway.api().get("/").await.assert_ok();

    let mut calls = Vec::new();
    for sent in 2..=9 {
        calls.push(gateway.api().post("/", "").spawn());
        mock.received(sent).await;
    }
    latch.open();

    for call in calls {
        call.await.unwrap().assert_ok();
    }
    assert!(mock.arrivals().iter().all(|call| call.connection == 0));
}

#[tokio::test]
async fn a_provider_that_is_down_gives_502() {
    // Bound but not listening, so the port stays ours and refuses.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let policy = Policy::new(&format!("providers: {{ api: {{ base_url: '{url}' }} }}"));
    let gateway = Gateway::start(&policy).await;

    let reply = gateway.api().get("/").await.assert_refused(502, "connect_failed");
    assert_eq!(reply.json()["sent"], false);
}

#[tokio::test]
async fn a_write_is_not_sent_again_when_its_connection_drops() {
    for wire in [Wire::Plain, Wire::TlsH1, Wire::Tls] {
        let script =
            |call: &Arrival| if call.index == 1 { MockReply::reset() } else { MockReply::ok("") };
        let mock = Mock::answering(wire, script).await;
        let gateway = Gateway::before(&mock, "limits: { one: { concurrency: 1 } }").await;
        let client = gateway.api();

        client.get("/warm").await.assert_ok();
        let reply = client.post("/pay", "10").await.assert_refused(502, "upstream_failed");
        client.get("/after").await.assert_ok();

        assert_eq!(reply.json()["sent"], true);
        assert_eq!(mock.targets(), ["/warm", "/pay", "/after"]);
    }
}

#[tokio::test]
async fn a_silent_provider_gives_504() {
    for wire in [Wire::Plain, Wire::Tls] {
        let (mock, _latch) = Mock::latched(wire).await;
        let gateway = Gateway::before(&mock, "timeout: { idle: 300ms }").await;

        let reply = gateway.api().post("/", "").await.assert_refused(504, "upstream_timeout");
        assert_eq!(reply.json()["sent"], true);
    }
}

#[tokio::test]
async fn the_gateway_ignores_its_own_proxy_variables() {
    let (mock, proxy) = (Mock::ok(Wire::Tls).await, Mock::ok(Wire::Plain).await);
    let names = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "ALL_PROXY"];
    let setup = Setup::new(&Policy::api(&mock, ""));
    let gateway =
        names.iter().fold(setup, |setup, name| setup.env(name, &proxy.url(""))).start().await;

    gateway.api().get("/").await.assert_ok();
    assert_eq!((mock.count(), proxy.count()), (1, 0));
}
